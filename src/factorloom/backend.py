"""Where a fit's tasks run, on threads or a Dask cluster, and how finished ones are resumed."""

import io
import os
import pickle
import re
import secrets
import socket
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
import joblib
import psutil
from distributed import Client, KilledWorker

from factorloom import __version__
from factorloom.errors import InputError
from factorloom.io.output import claim_folder
from factorloom.io.stored_arrays import RawFile, naming
from factorloom.parallel import TASKS_PER_THREAD, Mapper, SharedLimit, block_threads, map_in_order
from factorloom.progress import progress_bar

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

        def submit(*call: Any) -> Any:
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

    def _sealed(self, *call: Any) -> bytes:
        """Bytes whose unpickling makes the call.

        Dask waits for ever on a task that a worker cannot unpickle. It can always unpickle bytes,
        and what then fails to import is an ordinary error of the task.
        """
        return pickle.dumps(_Task(self.molecules, cloudpickle.dumps(call)))


@contextmanager
def open_cluster(scheduler: Any, folder: Path | None) -> Iterator[Cluster]:
    """`folder`, by default the current one, must have the same path on every worker."""
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            client = stack.enter_context(_connect(scheduler))
        cluster = Cluster(client, _fresh_path(folder))
        stack.callback(cluster.close)
        cluster.check()
        yield cluster


def _connect(address: Any) -> Client:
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


if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Backend:
    run: Mapper = map  # in this process
    n_jobs: int | None = None
    folder: Path | None = None  # for checkpoints and spills; without one nothing resumes
    cluster: "Cluster | None" = None


@contextmanager
def open_backend(
    n_jobs: int | None,
    scheduler: Any = None,
    work_dir: str | PathLike[str] | None = None,
) -> Iterator[Backend]:
    """Threads and, given a Dask scheduler's address or a client, its workers."""
    folder = cluster = None
    with ExitStack() as stack:
        if work_dir is not None:
            folder = Path(work_dir).expanduser().absolute()
            stack.enter_context(claim_folder(folder, "Choose another work_dir."))
        if scheduler is not None:
            try:
                pass
            except ModuleNotFoundError as error:
                raise InputError(
                    "A scheduler needs Dask. Install factorloom with its cluster extra."
                ) from error
            cluster = stack.enter_context(open_cluster(scheduler, folder))
        yield Backend(stack.enter_context(block_threads(n_jobs)), n_jobs, folder, cluster)


Result = TypeVar("Result")

_FILE = re.compile(r"factorloom-(([a-z]+)-[0-9a-f]{32})-\w+\.checkpoint")
_ARRAY_PARTS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


@dataclass(frozen=True)
class Checkpoints:
    """Files named for all that their contents depend on. Without a folder, nothing is kept."""

    folder: Path | None = None
    key: str = ""

    @classmethod
    def open(cls, folder: Path | None, stage: str, causes: Callable[[], object]) -> "Checkpoints":
        """The checkpoints of the work that has these causes. The stage's others are deleted."""
        if folder is None:
            return cls()
        key = f"{stage}-{joblib.hash((__version__, causes()))}"
        for path in folder.iterdir():
            if (match := _FILE.fullmatch(path.name)) and match[2] == stage and match[1] != key:
                path.unlink(missing_ok=True)
        return cls(folder, key)

    def __contains__(self, name: str) -> bool:
        return self.folder is not None and self._path(name).exists()

    def remember(self, name: str, work: Callable[[], Result]) -> Result:
        """What `work` returns, now or in an earlier run: arrays, in containers and records."""
        if self.folder is None:
            return work()
        path = self._path(name)
        with suppress(FileNotFoundError, pickle.UnpicklingError):
            saved = path.read_bytes()
            # A kill or a full disk leaves a short file, and a power cut one with holes.
            if saved[:4] == _checksum(saved[4:]):
                return _RecordsOnly(io.BytesIO(saved[4:])).load()
        result = work()
        contents = pickle.dumps(result, protocol=5)
        with naming(self.folder), path.open("wb") as file:
            file.writelines([_checksum(contents), contents])
        return result

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"factorloom-{self.key}-{name}.checkpoint"


class _RecordsOnly(pickle.Unpickler):
    """Builds arrays and this package's records, and calls nothing else that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ARRAY_PARTS:
            return super().find_class(module, name)
        if module.startswith(("factorloom.cells.", "factorloom.tissue.")) and "." not in name:
            found = super().find_class(module, name)
            if is_dataclass(found) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _checksum(contents: bytes) -> bytes:
    return zlib.crc32(contents).to_bytes(4, "little")


def run_tasks(
    tasks: Iterable[Callable[[], Result]],
    names: Sequence[str],
    sizes: Sequence[int],
    label: str,
    backend: Backend,
    checkpoints: Checkpoints,
) -> Iterator[Result]:
    """Yield the tasks' results in order. For a cluster, the tasks must pickle."""
    run = backend.run if backend.cluster is None else backend.cluster.run
    # Work that is already done would make the time left look shorter than it is.
    to_do = [0 if name in checkpoints else size for name, size in zip(names, sizes, strict=True)]
    results = run(partial(Checkpoints.remember, checkpoints), names, tasks)
    with progress_bar(label if all(to_do) else f"{label} (resumed)", sum(to_do)) as advance:
        for result, n_done in zip(results, to_do, strict=True):
            advance(n_done)
            yield result
