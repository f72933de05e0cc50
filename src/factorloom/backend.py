"""Where a fit's tasks run, on threads or a Dask cluster, and how finished ones are resumed."""

import io
import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import joblib

from factorloom import __version__
from factorloom.errors import InputError
from factorloom.io.output import claim_folder
from factorloom.io.stored_arrays import naming
from factorloom.parallel import Mapper, block_threads
from factorloom.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

    from factorloom.cluster import Cluster

Scheduler: TypeAlias = "Client | str | None"  # a Dask client, or its scheduler's address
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
class Backend:
    run: Mapper = map  # in this process
    n_jobs: int | None = None
    folder: Path | None = None  # for checkpoints and spills; without one nothing resumes
    cluster: "Cluster | None" = None


@contextmanager
def open_backend(
    n_jobs: int | None,
    scheduler: Scheduler = None,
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
                from factorloom.cluster import open_cluster
            except ModuleNotFoundError as error:
                raise InputError(
                    "A scheduler needs Dask. Install factorloom with its cluster extra."
                ) from error
            cluster = stack.enter_context(open_cluster(scheduler, folder))
        yield Backend(stack.enter_context(block_threads(n_jobs)), n_jobs, folder, cluster)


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
