"""The first look at a store: what its learning cells say of the instrument, and their blocks."""

from functools import partial

import numpy as np
from scipy import sparse

from factorloom.cells.geometry.blocks import Block, Geometry, prepare_block
from factorloom.cells.geometry.survey import survey
from factorloom.cells.passes.keys import genes_of
from factorloom.cells.streaming.store import CellStore
from factorloom.errors import InputError, name_some

# Samples cannot share factors where less of their molecules than this are of common genes.
LEAST_IN_COMMON = 0.1
# A gene with fewer molecules in one sample may be missing from another by chance.
SURELY_MEASURED = 5


def learning_blocks(store: CellStore) -> tuple[Geometry, list[Block]]:
    """Prepare the learning blocks, and refuse input whose geometry makes no sense."""
    run = store.backend.run
    sample = list(run(store.points, range(store.plan.n_learning)))
    geometry = survey(sample, store.counted)
    blocks = list(filter(None, run(partial(prepare_block, geometry=geometry), sample)))
    if not blocks:
        raise InputError("Each cell's molecules lie on one line. Check the x and y columns.")
    misplaced = sum(block.n_misplaced for block in blocks)
    outlined = misplaced + sum(block.extents.outlined.sum() for block in blocks)
    if misplaced > outlined / 2:
        raise InputError(
            f"Most molecules lie outside their cell's outline, in {misplaced} of {outlined} cells "
            "checked. The outlines may be mirrored, shifted or in other units: convert them to "
            "the molecules' coordinates, or fit without them."
        )
    return geometry, blocks


def check_panels(store: CellStore, blocks: list[Block]) -> None:
    """Refuse samples that too few genes link: a factor of one could be any factor of another."""
    if len(store.sample_names) == 1:
        return
    gene = np.concatenate([genes_of(block.keys[block.filled]) for block in blocks])
    sample = np.concatenate([block.samples.repeat(block.counts) for block in blocks])
    counts = sparse.csr_array((np.ones(len(gene)), (sample, gene)))
    totals, sure = counts.sum(axis=1), counts * (counts >= SURELY_MEASURED)
    linked = (np.arange(len(totals)) == totals.argmax()) | (totals == 0)
    while not linked.all():
        pooled = linked @ counts
        only_theirs = sure @ (pooled == 0) / np.maximum(totals, 1)
        well_seen = pooled * (pooled >= SURELY_MEASURED)
        only_ours = (well_seen.sum() - counts.sign() @ well_seen) / pooled.sum()
        joining = ~linked & (np.minimum(only_theirs, only_ours) < 1 - LEAST_IN_COMMON)
        if not joining.any():
            names = store.sample_names[: len(totals)]
            raise InputError(
                f"Sample {name_some(names[~linked])} has too few genes in common with "
                f"{name_some(names[linked & (totals > 0)])} to tell which of their factors are the "
                "same. If they spell the genes differently, name them alike; otherwise fit them "
                "apart."
            )
        linked |= joining
