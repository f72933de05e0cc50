"""Mapping a function over worker processes, which never outlive their parent."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from threading import Thread
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor


@contextmanager
def process_map(n_processes: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """Yield a `map` that keeps order. Work that is unfinished when the block ends is given up."""
    if n_processes == 1:
        yield map
        return
    watched, held = Pipe(duplex=False)
    # Unlike the standard library's, these workers do not run the user's script again.
    pool = ProcessPoolExecutor(n_processes, initializer=_follow_parent, initargs=(watched,))

    def run(function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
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
