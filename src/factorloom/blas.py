"""Keeping linear algebra to one thread where more would only wait on each other."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController


@lru_cache(1)
def _libraries(n_modules: int) -> ThreadpoolController:
    """The search for libraries is slow, and only an import can bring another."""
    return ThreadpoolController()


def limit_blas() -> Any:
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
