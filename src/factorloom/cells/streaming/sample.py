"""The first look at a store: what its learning cells say of the instrument, and their blocks."""

from functools import partial

from factorloom.cells.geometry.blocks import Block, Geometry, prepare_block
from factorloom.cells.geometry.survey import survey
from factorloom.cells.streaming.store import CellStore
from factorloom.errors import InputError


def learning_blocks(store: CellStore) -> tuple[Geometry, list[Block]]:
    """Prepare the learning blocks, and refuse input whose geometry makes no sense."""
    run = store.backend.run
    sample = list(run(store.points, range(store.plan.n_learning)))
    geometry = survey(sample)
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
