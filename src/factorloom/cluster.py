"""Mapping a function over blocks, on the workers of a Dask cluster."""

import os
import pickle
import re
import secrets
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
from distributed import Client, KilledWorker

from factorloom import __version__
from factorloom.errors import InputError
from factorloom.io.stored_arrays import RawFile
from factorloom.parallel import TASKS_PER_THREAD, SharedLimit, map_in_order

CONNECTING_SECONDS = 10
_limit_blas = SharedLimit()


class Cluster:
    """Dask's workers, and the file `molecules` from which they read their blocks."""

    def __init__(self, client: Client, molecules: Path) -> None:
        self._client, self.molecules = client, molecules
        self._file: RawFile | None = None
        molecules.touch(0o600)

    def empty_file(self) -> RawFile:
        """The workers' file, for the next pass to fill."""
        self._file = self._file or RawFile.open(self.molecules, "r+b")
        self._file.clear()
        return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        _delete(self.molecules)

    def check(self) -> None:
        """A worker that cannot do the work should say so now, and not after hours of reading."""
        answers = self._client.run(pickle.loads, self._sealed(int), on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, ImportError):
                raise _not_installed(f"The worker at {address}", answer) from answer
            if isinstance(answer, InputError):
                raise answer

    def run(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
        """`map`, on the workers."""
        client = self._client

        def most_in_flight() -> int:
            """Asked each time, since workers come and go."""
            return TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)

        def submit(*call: object) -> Any:
            return client.submit(pickle.loads, self._sealed(*call), pure=False)

        if not client.nthreads():
            warnings.warn("The scheduler has no workers yet. Waiting for one.", stacklevel=2)
        try:
            yield from map_in_order(submit, most_in_flight, function, *iterables)
        except ImportError as error:
            raise _not_installed("A worker that joined late", error) from error
        except KilledWorker as error:
            raise InputError(
                "Several workers died on the same cells. Give each more memory; their logs say "
                "more."
            ) from error

    def _sealed(self, *call: object) -> bytes:
        """Bytes whose unpickling makes the call.

        Dask waits for ever on a task that a worker cannot unpickle. It can always unpickle bytes,
        and what then fails to import is an ordinary error of the task.
        """
        return pickle.dumps(_Task(self.molecules, cloudpickle.dumps(call)))


@contextmanager
def open_cluster(scheduler: Client | str, folder: Path | None) -> Iterator[Cluster]:
    """`folder`, by default the current one, must have the same path on every worker."""
    with ExitStack() as stack:
        if isinstance(scheduler, Client):
            client = scheduler
        else:
            client = stack.enter_context(_connect(scheduler))
        cluster = Cluster(client, _fresh_path(folder))
        stack.callback(cluster.close)
        cluster.check()
        yield cluster


def _connect(address: str) -> Client:
    try:
        return Client(address, timeout=CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r}. Start one with `dask scheduler`, and give "
            f"the address that it prints, such as tcp://HOST:8786. ({error})"
        ) from error


def _fresh_path(work_dir: Path | None) -> Path:
    """A name for the workers' file. Those that killed runs left are deleted."""
    folder, host = work_dir or Path.cwd(), socket.gethostname()
    for path in folder.iterdir():
        # A work folder serves one fit at a time, but others may be running in the current one.
        left = re.fullmatch(r"\.factorloom-(.+)-(\d+)-[0-9a-f]{8}\.molecules", path.name)
        if left and (work_dir or (left[1] == host and not psutil.pid_exists(int(left[2])))):
            _delete(path)
    return folder / f".factorloom-{host}-{os.getpid()}-{secrets.token_hex(4)}.molecules"


def _delete(path: Path) -> None:
    """Windows refuses while a worker has the file open. The next run then deletes it."""
    with suppress(FileNotFoundError, PermissionError):
        path.unlink()


def _not_installed(worker: str, error: ImportError) -> InputError:
    return InputError(
        f"{worker} cannot import factorloom ({error}). Install version {__version__}, with its "
        "cluster extra, for every worker."
    )


@dataclass(frozen=True)
class _Task:
    molecules: Path
    call: bytes  # unpickled only once the worker's version is known to be right

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (__version__, self.molecules, self.call)


def _on_worker(version: str, path: Path, call: bytes) -> Any:
    host = socket.gethostname()
    if version != __version__:
        raise InputError(
            f"The worker on {host} has factorloom {__version__}, and this is {version}. "
            "Install the same version everywhere."
        )
    if not os.access(path, os.R_OK):
        raise InputError(
            f"The worker on {host} cannot read the folder {path.parent}. Run the workers as "
            "yourself, and choose a work_dir that has the same path on every machine."
        )
    function, *arguments = pickle.loads(call)
    with _limit_blas():
        return function(*arguments)
