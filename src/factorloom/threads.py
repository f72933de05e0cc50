"""Threads: how many to use, and mapping a function over them in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from joblib import cpu_count

from factorloom.blas import limit_blas

Mapper = Callable[..., Iterable[Any]]

# Enough tasks in flight that no thread waits, and few enough that results cannot pile up.
TASKS_PER_THREAD = 3


def count_threads(n_jobs: int | None) -> int:
    """By default, all the CPUs that the process may use."""
    return cpu_count() if n_jobs is None or n_jobs < 1 else n_jobs


class _InCaller(Executor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **options))
        return future


@contextmanager
def helper_threads(n_jobs: int | None, most: int) -> Iterator[Executor]:
    """Up to `most` threads beside the caller's. Where one thread is allowed, it does all itself."""
    n_threads = count_threads(n_jobs)
    pool = ThreadPoolExecutor(min(n_threads, most)) if n_threads > 1 else _InCaller()
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def block_threads(n_jobs: int | None, most: int | None = None) -> Iterator[Mapper]:
    """Yield a lazy `map` that keeps order."""
    n_threads = most or count_threads(n_jobs)
    with limit_blas(), helper_threads(n_jobs, n_threads) as pool:
        yield partial(map_in_order, pool.submit, lambda: TASKS_PER_THREAD * n_threads)


@contextmanager
def limit_arrow(n_jobs: int | None) -> Iterator[None]:
    """PyArrow decodes on a pool of its own, as large as the whole machine."""
    before = pa.cpu_count()
    pa.set_cpu_count(count_threads(n_jobs))
    try:
        yield
    finally:
        pa.set_cpu_count(before)


def map_in_order(
    submit: Callable[..., Any],
    most_in_flight: Callable[[], int],
    function: Callable[..., Any],
    *iterables: Iterable[Any],
) -> Iterator[Any]:
    """`map`, through anything that takes a call and returns a future."""
    futures: deque[Any] = deque()
    for arguments in zip(*iterables, strict=False):
        futures.append(submit(function, *arguments))
        if len(futures) >= most_in_flight():
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()
