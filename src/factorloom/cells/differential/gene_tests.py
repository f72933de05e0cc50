"""Where each gene lies: a pattern in a word, a radial profile, effect sizes and a test.

The test asks whether a gene differs from its *reference*: its cells' other molecules, or an even
spread. The profile and the word describe the gene itself. Equation numbers refer to docs/genes.md.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import gammaincc, ndtr, rel_entr

from factorloom.backend import open_backend
from factorloom.cells.arrays import Flags, Floats, Integers
from factorloom.cells.differential.gene_sums import (
    FOCUS_RADII,
    N_ZONES,
    Against,
    GeneSums,
    gene_sums,
)
from factorloom.cells.differential.groups import find_samples
from factorloom.cells.geometry.blocks import ALONE, Imaging, MergeRepeats
from factorloom.cells.settings import FEWEST_MOLECULES, check_settings
from factorloom.cells.store import (
    CellChoice,
    CellStore,
    OutlineInput,
    Selection,
    cell_filter,
    learning_blocks,
    map_blocks,
    open_store,
)
from factorloom.codes import chosen_labels
from factorloom.errors import InputError
from factorloom.io.molecules.reader import MoleculesLike, read_molecules
from factorloom.parallel import seed_of
from factorloom.studies.effects.moderation import benjamini_hochberg
from factorloom.tissue.estimator import Spillover

# The false discovery rate at which commands and reports call a gene.
FDR = 0.05
# The tests that go with a fit use about this many molecules, or this many for each gene.
SAMPLED_MOLECULES, SAMPLED_PER_GENE = 2_000_000, 1_000
# Cleaning leaves each gene a faint false gradient, which a slide's molecules would find. Over the
# cells' foreign share, it is below this in `benchmarks/tissue_accuracy.py patterns`.
CLEANING_ERROR = 0.06
# An even spread is known only as well as the outlines and their grids: to this many of a score's
# standard deviations. A hull spans a cell's bays, which only many molecules would show.
OUTLINE_ERROR, HULL_ERROR = 0.03, 0.1
# Repeated detections can go unnoticed, or be left by merging, up to this many pairs a molecule.
MOST_TWINS = 0.02

# For each score: what `evidence` calls it, its part of the test's level, and whether it counts.
GRADIENTS = (
    ("radial", 1.0, False),  # the rank from the middle to the edge
    ("radial", 1.0, True),  # in the nucleus
    ("radial", 1.0, False),  # near the nucleus
    ("radial", 1.0, False),  # near the edge
    ("radial", 0.5, True),  # in a protrusion
    ("crowding", 0.5, False),
    ("depth", 1.0, False),  # top against bottom
    ("depth", 0.5, False),  # middle against both
)
# The same for pairs: within two radii, in two tilings, and on one side of the cell.
PATCHES = ((0.5, True), (1.0, True), (0.25, True), (0.25, True), (1.0, False))
# A count has half its part of the level at this variance. With less it seldom can be significant.
FEW = 2.0

# The rest are conventions of description, which do not bear on the test.
# A word needs this many standard errors.
NAMED = 2.0
# By so much, a region's odds of holding a molecule must surely exceed those of an even spread.
LEAST_ODDS = 1.1
# A gene that is like its reference is named if this share of its molecules follow one pattern.
MOST_MOLECULES = 0.5
# Without outlines, a nuclear gene alone makes the whole cell look like nucleus.
LARGEST_NUCLEUS = 0.75
# A shift of the gene's centre, in standard deviations of the cell's extent, that is polar.
LEAST_POLARITY = 0.3
# Foci give a molecule at least this many more close neighbours.
LEAST_NEIGHBOURS = 0.1
# Pairs within a radius, over those from there to twice as far, are 1/3 in a smooth pattern and 1
# along a line, such as the cell's edge. Foci have more.
LOOSE, TIGHT = 0.5, 1.0
Z_95 = 1.96

Sums = dict[str, Floats]


def test_genes(
    molecules: MoleculesLike,
    *,
    outlines: OutlineInput = None,
    by: str | None = None,
    against: Against = "auto",
    cells: CellChoice = None,
    genes: Collection[str] | None = None,
    dimensions: int = 2,
    spillover: Literal["auto", "keep"] | Spillover = "auto",
    merge_repeats: MergeRepeats = "auto",
    min_molecules: int = 10,
    max_molecules: int | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Say where each gene lies in its cells, and test whether it has a pattern. Needs no fit.

    Parameters
    ----------
    molecules, outlines, cells
        As `FISHFactor.fit` takes them.
    by : column, optional
        Give a row for each gene in each group of cells. In tissue, "type" holds the cell types
        that the cleaning found.
    against : "auto", "others" or "even"
        Test against the cell's other molecules, or against an even spread. "auto" takes the
        others, unless the gene is mostly alone in its cells.
    genes : labels, optional
        Use only these, both to test and as the cells' molecules.
    dimensions : 2 or 3
        3 also tests depth.
    spillover, merge_repeats
        As `FISHFactor` takes them.
    min_molecules : int
        Skip cells with fewer.
    max_molecules : int, optional
        Use an even sample of the cells that holds about this many. By default all.
    n_jobs : int, optional
        Threads; by default all that the process may use.

    Returns
    -------
    DataFrame with a row for each gene, or for each group and gene that has molecules
        `gene`, its `pattern` in a word, `nuclear_fraction` and `expected_nuclear_fraction`,
        `p_value`, `q_value` (Benjamini and Hochberg's, within each group), what it was tested
        `against`, effect sizes, and the radial profile `density_1` to `density_5` with 95%
        intervals. docs/genes.md explains every column. `attrs["n_cells"]` is the number of cells
        used, and `attrs["notes"]` say what became of spill-over and repeated detections.

    Examples
    --------
    >>> import factorloom as fl
    >>> cells = fl.simulate_cells(10, 1, molecules=200, patterns=["nucleus"])
    >>> table = fl.test_genes(cells.molecules, outlines=cells.outlines)
    >>> table.loc[0, ["pattern", "against"]].tolist()
    ['nuclear', 'even']
    """
    min_molecules = max(min_molecules, FEWEST_MOLECULES)
    check_settings(
        dimensions=dimensions,
        min_molecules=min_molecules,
        n_jobs=n_jobs,
        merge_repeats=merge_repeats,
    )
    selection = Selection(
        chosen_labels(genes),
        0,
        min_molecules,
        dimensions,
        cell_filter(cells),
        merge_repeats=merge_repeats,
    )
    source = read_molecules(molecules, outlines=outlines)
    with open_backend(n_jobs) as backend:
        store = open_store(source, selection, backend, spillover, seed_of(0))
        return table_of_tests(store, by, against, max_molecules)


# Or pytest would take it for a test, in any file that imports it.
vars(test_genes)["__test__"] = False


def table_of_tests(
    store: CellStore, by: str | None, against: Against, max_molecules: int | None = None
) -> pd.DataFrame:
    if against not in ("auto", "others", "even"):
        raise InputError(f'against must be "auto", "others" or "even", not {against!r}.')
    survey = _survey(store, learning_blocks(store)[0], by, against, max_molecules)
    return survey.by_gene() if by is None else survey.by_group()


def sampled_tests(store: CellStore, imaging: Imaging) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The tables that go with a fit: by gene and, in tissue, by cell type and gene.

    They use few enough cells to add little to its time.
    """
    most = max(SAMPLED_MOLECULES, SAMPLED_PER_GENE * len(store.genes))
    if store.types is None:
        return _survey(store, imaging, None, "auto", most).by_gene(), None
    by = "type_found" if "type_found" in store.cells else "type"
    survey = _survey(store, imaging, by, "auto", most)
    return survey.by_gene(), survey.by_group().rename(columns={by: "type"})


def with_tests(genes: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """A model's table of genes with their tests, which follow its own columns."""
    return genes.join(tests.set_index("gene").rename(columns={"molecules": "tested_molecules"}))


def without_tests(genes: pd.DataFrame) -> pd.DataFrame:
    return genes.loc[:, :"well_determined"]


def one_gene_a_cell(molecules: pd.DataFrame) -> bool:
    """Whether most cells have a single gene, as in classic smFISH."""
    counts = molecules.groupby(["cell", "gene"], observed=True).size()
    return bool(counts.groupby("cell", observed=True).max().sum() >= ALONE * counts.sum())


def sample_notes(tests: pd.DataFrame, n_cells: int) -> list[str]:
    used = tests.attrs["n_cells"]
    if used >= n_cells:
        return []
    return [f"Genes were tested for a pattern on a sample of {used:,} cells."]


@dataclass(frozen=True)
class _Survey:
    """The sums of all cells. Cells without a group come after the last group."""

    sums: GeneSums
    genes: pd.Index
    groups: pd.Index
    cleaning_error: float
    notes: list[str]

    def by_gene(self) -> pd.DataFrame:
        rows, sums = np.arange(len(self.genes)), self.sums
        parts = (
            part.pooled(len(rows)).at(rows) for part in (sums.description, sums.others, sums.even)
        )
        return self._table({"gene": self.genes}, np.zeros_like(rows), *parts)

    def by_group(self) -> pd.DataFrame:
        rows, sums = self.sums.description.rows, self.sums
        group, gene = np.divmod(rows, len(self.genes))
        if self.groups.name == "gene":
            raise InputError("Each row is of one gene already. Leave out by.")
        labels = {
            "gene": self.genes[gene],
            str(self.groups.name): self.groups[group % len(self.groups)],
        }
        parts = (part.at(rows) for part in (sums.description, sums.others, sums.even))
        return self._table(labels, group, *parts)[group < len(self.groups)]

    @np.errstate(divide="ignore", invalid="ignore")
    def _table(
        self, labels: dict[str, pd.Index], group: Integers, sums: Sums, others: Sums, even: Sums
    ) -> pd.DataFrame:
        found = Description(sums)
        tests = _tests(others, found.inflation, self.cleaning_error)
        if found.alone.any():
            in_hulls = sums["in_hulls"] / sums["molecules"]
            error = np.hypot(self.cleaning_error, OUTLINE_ERROR + HULL_ERROR * in_hulls)
            lone = _tests(even, found.inflation, error) | {"clustering": found.clustering()}
            tests = {name: np.where(found.alone, lone[name], tests[name]) for name in tests}
        p_values = tests["p_value"]
        by_group = np.split(p_values, np.flatnonzero(np.diff(group)) + 1)
        q_values = np.concatenate([benjamini_hochberg(own) for own in by_group])
        words = found.words(q_values < FDR, tests["dipole"], tests["dipole_variance"])
        nuclear = _shares(found.nucleus)[..., 0]
        columns = {
            "pattern": np.where(np.isnan(p_values) & (words == "even"), np.array(None), words),
            "nuclear_fraction": nuclear[:, 0],
            "expected_nuclear_fraction": found.of_reference(nuclear),
            "p_value": p_values,
            "q_value": q_values,
            "against": np.where(found.alone, "even", "others"),
            "molecules": sums["molecules"].astype(int),
            **{name: tests[name] for name in ("evidence", "outward", "clustering")},
            "polarity": found.polarity,
            "focal_neighbours": found.in_loose_foci,
            "protrusion_fraction": _shares(sums["protrusion"])[:, 0, 0],
            **found.profile(),
        }
        # A column of groups may have any name, such as "pattern".
        labels = {f"{n}_given" if n in columns else n: values for n, values in labels.items()}
        table = pd.DataFrame(labels | columns)
        table.attrs = {"n_cells": self.sums.n_cells, "notes": self.notes}
        return table


def _survey(
    store: CellStore, imaging: Imaging, by: str | None, against: Against, max_molecules: int | None
) -> _Survey:
    of_cell, groups = np.zeros(len(store.cells), np.intp), pd.Index([])
    if by is not None:
        of_cell, groups = find_samples(store.cells, store.plan.order, by)
        of_cell[of_cell < 0] = len(groups)
    # Blocks are of about equal work, and in order of their cells' size.
    share = 1 if max_molecules is None else min(max_molecules / store.counts.sum(), 1)
    n_blocks = max(int(np.ceil(share * len(store.plan))), 1)
    chosen = ((np.arange(n_blocks) + 0.5) * len(store.plan) / n_blocks).astype(int)
    notes = list(store.notes)
    if imaging.repeat_radii:
        notes.append("Repeated detections of one molecule were tested as one.")
    if store.selection.merge_repeats:
        # The molecules of a row with a count lie at one place, and would pass for a focus.
        radii = {name: imaging.pixel_sizes.get(name, 1e-9) / 3 for name in store.counted}
        imaging = replace(imaging, repeat_radii=imaging.repeat_radii | radii)
    measure = partial(gene_sums, imaging, len(store.genes), of_cell, against)
    sums = reduce(add, map_blocks(measure, store, chosen.tolist(), "Testing genes in cells"))
    return _Survey(sums, store.genes, groups, CLEANING_ERROR * store.foreign_share, notes)


# The test.


def _tests(sums: Sums, inflation: Floats, error: Floats | float) -> dict[str, np.ndarray]:
    n_rows = len(inflation)
    untested = {
        "detections": np.zeros(n_rows),
        "gradients": np.zeros((n_rows, 1, 4)),
        "patches": np.zeros((n_rows, len(PATCHES), 4)),
    }
    sums = untested | sums
    p_values, best = combine(*partial_tests(sums, inflation, error))
    names = [name for name, *_ in GRADIENTS[: sums["gradients"].shape[1]]]
    evidence = np.array(names + ["patches"] * len(PATCHES), object)[best]
    outward, tiles = sums["gradients"][:, 0], sums["patches"][:, 2]
    return {
        "p_value": p_values,
        "evidence": np.where(np.isnan(p_values), np.array(None), evidence),
        "outward": (outward[:, 0] - outward[:, 1]) / sums["detections"],
        "clustering": tiles[:, 0] / tiles[:, 1],
        "dipole": sums["patches"][:, -1, 0],
        "dipole_variance": sums["patches"][:, -1, 2],
    }


def partial_tests(sums: Sums, inflation: Floats, error: Floats | float) -> tuple[Floats, Floats]:
    """The p-value of each statistic, and its weight: both (statistics, rows).

    `error` is the standard deviation of an effect that the null allows in each molecule and pair.
    """
    n = sums["detections"] / inflation
    p_values, weights = [], []
    gradients, patches = (sums[name].transpose(1, 2, 0) for name in ("gradients", "patches"))
    for statistic, (_, weight, is_count) in zip(gradients, GRADIENTS, strict=False):
        # As a sum over fewer molecules that are independent.
        value, mean, variance, third = statistic / inflation
        varies = variance > 1e-6 * n
        variance = variance * (1 + error**2 * n)
        tail = upper_tail(abs(value - mean), variance, np.sign(value - mean) * third)
        p_values.append(np.minimum(2 * tail, 1))
        weights.append(weight * varies * (variance / (variance + FEW) if is_count else 1))
    # Twins that all genes have alike are no pattern.
    closest = sums["patches"][:, 0].sum(axis=0)
    twins = n * np.clip((closest[0] - closest[1]) / max(n.sum(), 1), 0, MOST_TWINS)
    for statistic, (weight, is_count) in zip(patches, PATCHES, strict=True):
        value, mean, by_chance, third = statistic
        variance = by_chance + twins + twins**2 + (error * by_chance) ** 2
        p_values.append(upper_tail(value - mean - twins - is_count / 2, variance, third + twins))
        weights.append(weight * (by_chance > 1e-6) * by_chance / (by_chance + FEW))
    return np.array(p_values), np.array(weights)


def upper_tail(excess: Floats, variance: Floats, third: Floats) -> Floats:
    """The chance of such an excess over the mean, in the shifted gamma with these cumulants.

    Without a positive skew that tail would end abruptly, and the normal one is used.
    """
    sd = np.sqrt(np.maximum(variance, 1e-12))
    z, skew = excess / sd, third / sd**3
    tail, skewed = ndtr(-z), skew > 0.01
    shape = 4 / skew[skewed] ** 2
    tail[skewed] = gammaincc(shape, np.maximum(shape + z[skewed] * np.sqrt(shape), 0))
    return tail


def combine(p_values: Floats, weights: Floats) -> tuple[Floats, Integers]:
    """The weighted test of Simes, and the statistic with the least p-value for its weight.

    p = sum(w) min_k p_(k) / (w_(1) + ... + w_(k)), with the p-values in rising order.
    """
    p_values = np.where(weights > 0, p_values, np.inf)
    order = p_values.argsort(axis=0)
    rising, passed = (np.take_along_axis(each, order, axis=0) for each in (p_values, weights))
    with np.errstate(divide="ignore", invalid="ignore"):
        combined = (rising / passed.cumsum(axis=0)).min(axis=0) * weights.sum(axis=0)
        return combined, (p_values / weights).argmin(axis=0)


# The description.


class Description:
    """What the sums say of each row, without a test.

    A partition of the cell is (rows, 3, parts): as found, as the other molecules, as the area.
    """

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.alone: Flags = sums.get("alone", 0) > sums["molecules"] / 2
        self.nucleus = sums["nucleus"][..., :2]
        # The profile is of the kind of cell that holds most of the row's molecules.
        with_nucleus, without = sums["zones"][..., :N_ZONES], sums["zones"][..., N_ZONES:]
        self.from_nucleus = with_nucleus[:, 0].sum(axis=1) >= without[:, 0].sum(axis=1)
        self.zones = np.where(self.from_nucleus[:, None, None], with_nucleus, without)
        share, _, area = _shares(self.zones).swapaxes(0, 1)
        self.density = share / area
        self.detections = sums["zones"][:, 0].sum(axis=1)
        # Repeated detections raise the variance of a sum over them this many times.
        twins = np.maximum(sums.get("twins", 0), 0)
        self.inflation = 1 + 2 * twins / np.maximum(self.detections, 1)
        self.in_loose_foci = self._focal_neighbours(LOOSE)
        self.in_tight_foci = self._focal_neighbours(TIGHT)
        # What a detection is worth in independent molecules, as those of a focus also go together.
        self.worth = 1 / self.inflation / (1 + self.in_tight_foci)
        # The root mean square shift of the gene's centre, without that of chance.
        self.polarity = np.sqrt(np.maximum(sums["dipole"], 0) / sums["pairs"])

    def of_reference(self, shares: Floats) -> Floats:
        return np.where(self.alone, shares[:, 2], shares[:, 1])

    def profile(self) -> dict[str, np.ndarray]:
        """Each zone's share of the molecules over its share of the area, with Wilson's interval."""
        share, _, area = _shares(self.zones).swapaxes(0, 1)
        area = np.where(area > 0, area, np.nan)
        spread = Z_95**2 / (self.zones[:, 0].sum(axis=1) * self.worth)[:, None]
        middle = (share + spread / 2) / (1 + spread)
        half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
        low, high = np.clip(middle - half, 0, share), np.clip(middle + half, share, 1)
        columns = {"profile_from": np.where(self.from_nucleus, "nucleus", "centre")}
        for zone in range(N_ZONES):
            for end, values in (("", share), ("_low", low), ("_high", high)):
                columns[f"density_{zone + 1}{end}"] = values[:, zone] / area[:, zone]
        return columns

    def clustering(self) -> Floats:
        """Pairs within a disc of a sixteenth of the cell, over those of an even spread.

        The edge of a round cell of radius R cuts off a share 4 r / (3 pi R) of them.
        """
        pairs, by_area = self.sums["rings"].sum(axis=2).T
        return pairs / by_area / (1 - 4 * FOCUS_RADII[-1] / (3 * np.sqrt(np.pi)))

    def words(self, called: Flags, dipole: Floats, variance: Floats) -> np.ndarray:
        """The pattern that fits each row best. The `dipole` is the test's, against the reference.

        A word is always true against an even spread. For a called gene it is true against the
        reference too, if any is. Otherwise most of the molecules must surely follow it.
        """
        names, distinct, strong = [], [], []
        for word, partition, chosen in self._regions():
            shares = _shares(partition)[..., chosen].sum(axis=2)
            if word == "nuclear":
                shares[:, 2] = np.minimum(shares[:, 2], LARGEST_NUCLEUS)
            n, share, area = partition[:, 0].sum(axis=1) * self.worth, shares[:, 0], shares[:, 2]
            z = self._against_area(word, share, area, n)
            names.append(word)
            distinct.append(np.minimum(z, _z_score(share, self.of_reference(shares), n)))
            of_most = _z_score(share, area + MOST_MOLECULES * (1 - area), n) > NAMED
            # Only flags can show what the test against an even spread did not find.
            strong.append(z * (of_most & (called | ~self.alone | (word == "nuclear"))))
        # A shift of d standard deviations adds n d^2 to the deviance, and takes two parameters.
        polarity = np.minimum(self.polarity, np.sqrt(2 * dipole / variance))
        z = np.minimum(polarity * np.sqrt(self.detections * self.worth / 2), dipole / variance**0.5)
        names.append("polar")
        distinct.append(z * (polarity > LEAST_POLARITY))

        def best(scores: list[Floats]) -> np.ndarray:
            table = np.nan_to_num(scores)
            return np.where(table.max(axis=0) > NAMED, np.take(names, table.argmax(axis=0)), "even")

        alike, apart = best(strong), best(distinct)
        foci = np.array("foci")
        # The first that holds. Foci in the nucleus are nuclear.
        rules: list[tuple[Flags, np.ndarray]] = [
            (called & (self.in_tight_foci > LEAST_NEIGHBOURS) & (alike != "nuclear"), foci),
            (called & (apart != "even"), apart),
            (alike != "even", alike),
            (called & (self.in_loose_foci > LEAST_NEIGHBOURS), foci),
        ]
        return np.select([holds for holds, _ in rules], [word for _, word in rules], "even")

    def _regions(self) -> list[tuple[str, Floats, list[int]]]:
        """Each word, with a partition and the parts that it names."""
        from_nucleus = self.zones * self.from_nucleus[:, None, None]
        from_centre = self.zones - from_nucleus
        regions = [
            ("nuclear", self.nucleus, [0]),
            ("cytoplasmic", self.nucleus, [1]),
            ("perinuclear", from_nucleus, [1]),
            ("perinuclear", from_nucleus, [1, 2]),
            ("central", from_centre, [0, 1]),
            ("cytoplasmic", from_centre, [1, 2, 3, 4]),
            ("peripheral", self.zones, [4]),
            ("protrusion", self.sums["protrusion"], [0]),
        ]
        if "depth" in self.sums:
            halves = self.sums["depth"][..., [0, 2]]
            regions += [("top", halves, [0]), ("bottom", halves, [1])]
        return regions

    def _against_area(self, word: str, share: Floats, area: Floats, n: Floats) -> Floats:
        """The z score of a word's region, if it stands out from the regions of other words."""
        z = _z_score(share, area, n)
        if word == "perinuclear":
            z *= share / area >= self.density[:, 0]
        elif word == "protrusion":
            z *= _z_score(share, area * self.density[:, -1], n) > NAMED
        elif word == "peripheral":
            # Half of the score must be against the next ring, or the gene only avoids the middle.
            rings = self.zones[..., -2:]
            outer, _, its_area = _shares(rings)[..., 1].T
            z = np.minimum(z, 2 * _z_score(outer, its_area, rings[:, 0].sum(axis=1) * self.worth))
        denser = LEAST_ODDS * area / (1 + (LEAST_ODDS - 1) * area)
        return z * (_z_score(share, denser, n) > NAMED)

    def _focal_neighbours(self, ratio: float) -> Floats:
        """Eq. 4: the neighbours that foci add to a molecule, or 0 if that is unsure.

        Pairs within a radius are compared with `ratio` times those from there to twice as far.
        """
        pairs, area = self.sums["rings"].swapaxes(0, 1)
        n = self.sums["molecules"][:, None]
        inner, outer = np.maximum(pairs.cumsum(axis=1)[:, :-1] - MOST_TWINS * n, 0), pairs[:, 1:]
        odds = 3 * ratio * area.cumsum(axis=1)[:, :-1] / area[:, 1:]
        # Pairs that share a molecule are not independent.
        trials = np.minimum(inner + outer, n)
        sure = _z_score(inner / (inner + outer), odds / (1 + odds), trials) > NAMED
        return np.where(sure, 2 * (inner - odds * outer) / n, 0).max(axis=1)


def _shares(parts: Floats) -> Floats:
    total = parts.sum(axis=-1, keepdims=True)
    return np.where(total > 1e-6, parts / total, np.nan)


def _z_score(share: Floats, expected: Floats, n: Floats) -> Floats:
    """The signed root of a binomial deviance."""
    share, expected = share.clip(0, 1), expected.clip(1e-3, 1 - 1e-3)
    deviance = 2 * n * (rel_entr(share, expected) + rel_entr(1 - share, 1 - expected))
    return np.sign(share - expected) * np.sqrt(abs(deviance))
