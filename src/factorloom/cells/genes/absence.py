"""Patterns that only some groups have.

Where a pattern is absent, its factor copies the others, and its genes keep their weights on it.
Their move would then be hidden. So each unit's weights on such a factor count only as far as the
factor is distinct in that unit, and the rest goes to the factors that it copies.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from factorloom.cells.genes.blends import distances, nearest_blend
from factorloom.cells.genes.groups import Codes
from factorloom.cells.genes.shifts import Shifts, contrasts, pool
from factorloom.cells.passes.arrays import Floats

# A factor is faint in a group where its distance from the rest is under this share of that across
# the groups. Too few molecules also make it so, but not this share of those where it is clearest.
FAINT, ENOUGH_MOLECULES = 0.15, 0.5


@dataclass(frozen=True)
class Absences:
    absent: NDArray[np.bool_]  # (groups, factors)
    unseen: NDArray[np.bool_]  # the same shape: faint, but perhaps only for want of molecules
    # For each factor that is absent anywhere: itself, less the blend that it copies there.
    gaps: dict[int, Floats]

    def merging(self) -> Floats:
        """The matrix that gives the weights on those factors to their blends."""
        merge = np.eye(self.absent.shape[1])
        for factor, gap in self.gaps.items():
            merge -= np.outer(merge[:, factor], gap)
        return merge


def find_absences(shifts: Shifts, weights: Floats, group: Codes, n_cells: Codes) -> Absences:
    """`group` and `n_cells` are each unit's."""
    every, members = np.arange(weights.shape[1]), np.eye(group.max() + 1)[group]
    pooled, by_group = shifts.factor_covariances(group)
    distinctness = distances(by_group, every)
    faint = distinctness < FAINT * distances(pooled[None], every)
    # A molecule tells a factor from the rest as far as its gene's weight on it is unusual.
    telling = members.T @ shifts.molecules.T @ (weights - np.median(weights, axis=0)) ** 2
    telling /= np.maximum(n_cells @ members, 1)[:, None]
    absent = faint & (telling >= ENOUGH_MOLECULES * telling[distinctness.argmax(axis=0), every])
    absent &= ~faint.all(axis=0)
    gaps = {}
    # Two factors that coincide are both faint. The pattern is that of the one with less weight.
    for factor in weights.sum(axis=0).argsort().tolist():
        lacking, others = faint[:, factor].copy(), every[every != factor]
        if not lacking.any():
            continue
        gap = np.eye(len(every))[factor]
        gap[others] = -nearest_blend(by_group[lacking].mean(axis=0), factor, others)[0]
        copied = np.ix_(lacking, gap < -0.5)
        absent[copied] = faint[copied] = False
        if absent[:, factor].any():
            gaps[factor] = gap
    return Absences(absent, faint & ~absent, gaps)


def discount(shifts: Shifts, weights: Floats, group: Codes, absences: Absences) -> Shifts:
    """Scale each unit's weights on a factor that is absent anywhere by its strength there."""
    if not absences.gaps:
        return shifts
    # What is left to measure, every unit measures as well as its molecules allow.
    fraction = shifts.molecules / np.maximum(shifts.molecules.sum(axis=1, keepdims=True), 1)
    overall = pool(shifts.values, shifts.fraction, np.ones((len(group), 1)))[0]
    stretch = shifts.fraction / np.maximum(fraction, 1e-12)
    values = overall + (shifts.values - overall) * stretch[..., None]

    by_unit, basis = shifts.factor_covariances(np.arange(len(group)))[1], contrasts(len(weights.T))
    for factor, gap in absences.gaps.items():
        strength = by_unit @ gap @ gap
        present = ~(absences.absent | absences.unseen)[group, factor]
        strength = np.where(absences.unseen[group, factor], 1, strength / strength[present].mean())
        own = weights[:, factor, None] + values @ basis[:, factor]
        values = values + (own * (strength - 1))[..., None] * (basis @ gap)
    return replace(shifts, values=values, fraction=fraction)
