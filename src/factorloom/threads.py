"""Mapping a function over blocks, on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from joblib import cpu_count

from factorloom.blas import limit_blas

Mapper = Callable[..., Iterable[Any]]

# Enough tasks in flight that no thread waits, and few enough that results cannot pile up.
TASKS_PER_THREAD = 3


def count_threads(n_jobs: int | None) -> int:
    """By default, all the CPUs that the process may use."""
    return cpu_count() if n_jobs is None or n_jobs < 1 else n_jobs


@contextmanager
def block_threads(n_jobs: int | None) -> Iterator[Mapper]:
    """Yield a lazy `map` that keeps order."""
    n_threads = count_threads(n_jobs)
    pool = ThreadPoolExecutor(n_threads)
    try:
        with limit_blas():
            yield partial(map_in_order, pool.submit, lambda: TASKS_PER_THREAD * n_threads)
    finally:
        pool.shutdown(cancel_futures=True)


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
