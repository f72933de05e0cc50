"""Work on several threads or processes, with results that do not depend on their number."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from multiprocessing.connection import Connection, Pipe
from threading import Thread
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
Mapper = Callable[..., Iterable[Any]]

# Enough tasks in flight that no thread waits, and few enough that results cannot pile up.
TASKS_PER_THREAD = 3


@lru_cache(1)
def _libraries(n_modules: int) -> ThreadpoolController:
    """The search for libraries is slow, and only an import can bring another."""
    return ThreadpoolController()


def limit_blas() -> AbstractContextManager[object]:
    """A context manager that gives BLAS one thread until its block ends."""
    return _libraries(len(sys.modules)).limit(limits=1)


class SharedLimit:
    """`limit_blas` for threads that come and go in any order, as a Dask worker's do.

    Each would restore what it found, which may be another's limit. So one further thread sets the
    limit for the first to come, and lifts it after the last.
    """

    def __init__(self) -> None:
        self._keeper, self._limits, self._n_inside = ThreadPoolExecutor(1), ExitStack(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._keeper.submit(self._enter).result()
        try:
            with limit_blas():  # Some builds of BLAS have a limit for each thread.
                yield
        finally:
            self._keeper.submit(self._leave).result()

    def _enter(self) -> None:
        self._limits.enter_context(limit_blas())
        self._n_inside += 1

    def _leave(self) -> None:
        self._n_inside -= 1
        if not self._n_inside:
            self._limits.close()


def count_threads(n_jobs: int | None) -> int:
    """By default, all the CPUs that the process may use."""
    return cpu_count() if n_jobs is None or n_jobs < 1 else n_jobs


class _InCaller(Executor):
    def submit(
        self, function: Callable[..., Result], /, *arguments: object, **options: object
    ) -> Future[Result]:
        future: Future[Result] = Future()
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
def in_background(n_jobs: int | None, most: int) -> Iterator[Callable[..., None]]:
    """Yield a function that starts a call on another thread. The block's end waits for them all."""
    started: list[Future[object]] = []
    with helper_threads(n_jobs, most) as pool:
        try:
            yield lambda *call: started.append(pool.submit(*call))
        finally:
            for future in started:
                future.result()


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
    submit: Callable[..., Future[Result]],
    most_in_flight: Callable[[], int],
    function: Callable[..., Result],
    *iterables: Iterable[object],
) -> Iterator[Result]:
    """`map`, through anything that takes a call and returns a future."""
    futures: deque[Future[Result]] = deque()
    for arguments in zip(*iterables, strict=False):
        futures.append(submit(function, *arguments))
        if len(futures) >= most_in_flight():
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()


@contextmanager
def process_map(n_processes: int) -> Iterator[Mapper]:
    """Yield a `map` that keeps order. Work that is unfinished when the block ends is given up."""
    if n_processes == 1:
        yield map
        return
    watched, held = Pipe(duplex=False)
    # Unlike the standard library's, these workers do not run the user's script again.
    pool = ProcessPoolExecutor(n_processes, initializer=_follow_parent, initargs=(watched,))

    def run(function: Callable[..., Result], *iterables: Iterable[object]) -> Iterator[Result]:
        # `pool.map` cancels tasks on an error, and a pool whose workers then end trips over those.
        futures = [pool.submit(function, *each) for each in zip(*iterables, strict=True)]
        return (future.result() for future in futures)

    with watched, held, pool:
        try:
            yield run
        except BaseException:
            held.close()  # which ends the workers, as the end of this process would
            raise


def _follow_parent(pipe: Connection) -> None:
    """The system closes the parent's end of the pipe however that process ends."""

    def wait() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    Thread(target=wait, daemon=True).start()


def uniform_of(keys: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """A random number from 0 to 1 for each key, whatever the order of the keys."""
    mixed = keys ^ np.random.default_rng(seed).integers(1 << 64, dtype=np.uint64)
    for _ in range(3):
        mixed = (mixed ^ (mixed >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> 11) / float(1 << 53)


def seed_of(random_state: int | None) -> int:
    return int(np.random.default_rng(random_state).integers(1 << 31))
