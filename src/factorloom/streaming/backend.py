"""Where a fit runs, and where it keeps its files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factorloom.errors import InputError
from factorloom.locks import claim_folder
from factorloom.threads import Mapper, block_threads

if TYPE_CHECKING:
    from factorloom.streaming.cluster import Cluster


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
                from factorloom.streaming.cluster import open_cluster
            except ModuleNotFoundError as error:
                raise InputError(
                    "A scheduler needs Dask. Install factorloom with its cluster extra."
                ) from error
            cluster = stack.enter_context(open_cluster(scheduler, folder))
        yield Backend(stack.enter_context(block_threads(n_jobs)), n_jobs, folder, cluster)
