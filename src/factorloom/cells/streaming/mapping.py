"""One pass over a store's blocks, on threads or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar

import numpy as np

from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.streaming.checkpoints import Checkpoints
from factorloom.cells.streaming.plan import split_tasks
from factorloom.cells.streaming.store import CellStore
from factorloom.progress import progress_bar

Sum = TypeVar("Sum")

_NO_CHECKPOINTS = Checkpoints()


def map_blocks(
    function: Callable[[CellPoints], Sum | None],
    store: CellStore,
    blocks: Sequence[int],
    label: str,
    checkpoints: Checkpoints = _NO_CHECKPOINTS,
) -> Iterator[Sum]:
    """Call `function` on the cells of each of these blocks, and yield the results in order.

    The results of each task's few blocks are added with `+` where they are made, so a statistic
    travels once for them all; a list keeps them apart. Tasks depend on the plan alone, so the
    sums are the same on every backend. For a cluster, `function` must pickle.
    """
    backend, tasks = store.backend, split_tasks(blocks)
    run = backend.run if backend.cluster is None else backend.cluster.run
    names = [f"blocks_{task[0]}" for task in tasks]
    n_cells = np.diff(store.plan.starts)
    # Work that is already done would make the time left look shorter than it is.
    to_do = [
        0 if name in checkpoints else int(n_cells[task].sum())
        for name, task in zip(names, tasks, strict=True)
    ]
    readers = ([store.reader(block) for block in task] for task in tasks)
    work = partial(_run_task, function, checkpoints)
    with progress_bar(label if all(to_do) else f"{label} (resumed)", sum(to_do)) as advance:
        for result, n_done in zip(run(work, names, readers), to_do, strict=True):
            advance(n_done)
            if result is not None:
                yield result


def _run_task(
    function: Callable[[CellPoints], Any],
    checkpoints: Checkpoints,
    name: str,
    readers: Sequence[Callable[[], CellPoints]],
) -> Any:
    def work() -> Any:
        results = filter(None, (function(read()) for read in readers))
        return reduce(add, results, next(results, None))

    return checkpoints.remember(name, work)
