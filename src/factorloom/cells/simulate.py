"""Simulated cells with known weights and factors, and the scoring of a fit against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment

from factorloom.cells.arrays import Floats, Integers
from factorloom.errors import InputError, name_some

# Along a side of an image, as in the paper's simulations.
PIXELS = 50


class Fit(Protocol):
    """What scoring needs of a fitted FISHFactor."""

    weights_: pd.DataFrame
    cells_: pd.DataFrame

    def factors_at(self, points: pd.DataFrame) -> pd.DataFrame: ...


@dataclass(frozen=True)
class SimulatedCells:
    """Molecules, and the truth that they were drawn from.

    Attributes
    ----------
    molecules : a row for each molecule: x, y, [z], gene, cell.
    weights : genes x factors, the share of a gene's molecules from each factor.
    points : where the true factors are given: x, y, [z], cell.
    factors : points x factors.
    outlines : vertices of cells and nuclei (cell, kind, x, y), where cells have a shape.
    """

    molecules: pd.DataFrame
    weights: pd.DataFrame
    points: pd.DataFrame
    factors: Floats
    outlines: pd.DataFrame | None = None

    def score(self, model: Fit) -> tuple[float, float]:
        """The weight r and the factor r of a fit, over the cells that it holds.

        Factors are matched by the Hungarian method. Weight r is the mean Pearson correlation of
        the columns of weights, and factor r the mean over cells and factors at `points`.

        Parameters
        ----------
        model : FISHFactor
            Fitted to these molecules, or to some of them.

        Returns
        -------
        weight_r, factor_r : float
        """
        true, fitted = self.weights.loc[model.weights_.index], model.weights_
        agreement = np.corrcoef(true.T, fitted.T)[: true.shape[1], true.shape[1] :]
        rows, columns = linear_sum_assignment(-agreement)
        held = self.points["cell"].isin(model.cells_.index).to_numpy()
        cell = self.points["cell"].to_numpy()[held]
        pair = [
            pd.DataFrame(self.factors[held][:, rows]),
            pd.DataFrame(model.factors_at(self.points[held]).to_numpy()[:, columns]),
        ]
        cell = pd.factorize(cell)[0]
        a, b = (side - side.groupby(cell).transform("mean") for side in pair)
        ab, aa, bb = (product.groupby(cell).sum() for product in (a * b, a * a, b * b))
        return agreement[rows, columns].mean(), np.mean((ab / np.sqrt(aa * bb)).to_numpy())


def draw_weights(n_genes: int, n_factors: int, random: np.random.Generator) -> Floats:
    """The paper's weights: softplus of a normal, each non-zero with probability 0.7."""
    active = random.random((n_genes, n_factors)) < 0.7
    active[np.arange(n_genes), random.integers(n_factors, size=n_genes)] |= ~active.any(axis=1)
    weights = active * np.logaddexp(0, random.normal(size=active.shape))
    return weights / weights.sum(axis=1, keepdims=True)


def draw_patterns(n_patterns: int, random: np.random.Generator) -> Floats:
    """Images (patterns, y, x) of a few blurred brush strokes."""
    images = np.zeros((n_patterns, PIXELS, PIXELS))
    pixels, along = np.indices((PIXELS, PIXELS)).T / PIXELS, np.linspace(0, 1, 20)[:, None]
    for image in images:
        for start, bend, end in random.uniform(0.05, 0.95, (random.integers(1, 4), 3, 2)):
            curve = (1 - along) ** 2 * start + 2 * along * (1 - along) * bend + along**2 * end
            image[np.linalg.norm(pixels[:, :, None] - curve, axis=3).min(axis=2) < 0.1] = 1
    return gaussian_filter(images, (0, PIXELS / 10, PIXELS / 10))


def simulate_painted(
    n_cells: int = 20,
    n_genes: int = 50,
    n_factors: int = 3,
    *,
    intensity: float = 100,
    patterns: Floats | None = None,
    random_state: int | None = 0,
) -> SimulatedCells:
    """Cells on the unit square, by the protocol of Walter, Stegle and Velten (2023).

    Each factor of each cell is one of the `patterns`, scaled to a maximum of 1, turned and flipped.

    Parameters
    ----------
    n_cells, n_genes, n_factors : int
    intensity : float
        Gene d has `intensity * w_d . z` molecules per unit area.
    patterns : array of shape (patterns, pixels, pixels), optional
        By default, 50 images of blurred brush strokes are drawn.
    random_state : int or None

    Returns
    -------
    SimulatedCells
        With a row of `molecules` for each molecule, and the true `weights`, genes x factors.

    Examples
    --------
    >>> import factorloom as fl
    >>> fl.simulate_painted(2, 10, 3).weights.shape
    (10, 3)
    """
    random = np.random.default_rng(random_state)
    images = draw_patterns(50, random) if patterns is None else np.asarray(patterns, float)
    images = images / images.max(axis=(1, 2), keepdims=True)
    side = images.shape[1]
    weights = draw_weights(n_genes, n_factors, random)
    factors, drawn = np.empty((n_cells, n_factors, side * side), np.float32), []
    for own in factors:
        genes, places = [], []
        for k, chosen in enumerate(random.choice(len(images), n_factors, replace=False)):
            turned = np.rot90(images[chosen], int(random.integers(4)))
            own[k] = turned[:: random.choice([1, -1])].ravel()
            counts = random.poisson(intensity * weights[:, k] * own[k].mean())
            pixel = random.choice(side * side, counts.sum(), p=own[k] / own[k].sum(dtype=float))
            genes.append(np.repeat(np.arange(n_genes), counts))
            places.append(np.stack([pixel % side, pixel // side]) + random.random((2, len(pixel))))
        drawn.append((np.hstack(places) / side, np.concatenate(genes)))
    centres = (np.indices((side, side))[::-1].reshape(2, -1) + 0.5) / side
    shares = weights * factors.mean(axis=(0, 2))
    return _assemble(drawn, shares, [centres] * n_cells, list(factors))


@dataclass(frozen=True)
class _Cell:
    """A wavy disc of radius about 1, which `to_slide` stretches, turns and moves."""

    waves: Floats
    nucleus: Floats
    nucleus_radius: float
    focus: Floats
    placing: Floats
    centre: Floats

    def radius(self, angle: Floats) -> Floats:
        orders = np.arange(2, 2 + self.waves.shape[1])
        return 1 + np.cos(angle[:, None] * orders + 100 * self.waves[1]) @ self.waves[0]

    def to_membrane(self, points: Floats) -> Floats:
        return self.radius(np.arctan2(points[1], points[0])) - np.hypot(points[0], points[1])

    def past_nucleus(self, points: Floats) -> Floats:
        return np.linalg.norm(points[:2].T - self.nucleus, axis=1) - self.nucleus_radius

    def to_slide(self, points: Floats) -> Floats:
        return np.vstack([self.placing @ points[:2] + self.centre[:, None], 3 * points[2:]])


def _bump(distance: Floats, width: float) -> Floats:
    return np.exp(-0.5 * (distance / width) ** 2)


# Each takes points (x, y, depth) of the disc, and is at most 1.
PATTERNS: dict[str, Callable[[_Cell, Floats], Floats]] = {
    "nucleus": lambda cell, at: 0.5 - 0.5 * np.tanh(cell.past_nucleus(at) / 0.05),
    "cytoplasm": lambda cell, at: 0.5 + 0.5 * np.tanh(cell.past_nucleus(at) / 0.05),
    "focus": lambda cell, at: _bump(np.linalg.norm(at[:2].T - cell.focus, axis=1), 0.16),
    "perinuclear": lambda cell, at: _bump(cell.past_nucleus(at) - 0.12, 0.1),
    "edge": lambda cell, at: _bump(cell.to_membrane(at), 0.14),
    "uniform": lambda cell, at: np.ones(at.shape[1]),
    "apical": lambda cell, at: _bump(at[2] - 1, 0.7),
    "basal": lambda cell, at: _bump(at[2] + 1, 0.7),
}


def simulate_cells(
    n_cells: int = 60,
    n_genes: int = 100,
    *,
    molecules: float = 2000,
    patterns: Sequence[str] = ("nucleus", "cytoplasm", "focus"),
    weights: Floats | None = None,
    abundance: Floats | None = None,
    elongation: float = 2.0,
    dimensions: int = 2,
    random_state: int | None = 0,
) -> SimulatedCells:
    """Cells about 20 units wide, with a nucleus and a hard edge, spread over a slide.

    Parameters
    ----------
    n_cells, n_genes : int
    molecules : float
        The mean number in a cell.
    patterns : list of str
        One for each factor, from nucleus, cytoplasm, focus, perinuclear, edge, uniform, and
        (differing in depth only) apical and basal.
    weights : array of shape (genes, factors), optional
        By default drawn as in the paper.
    abundance : array of shape (genes,), optional
        Each gene's relative count; by default log-normal.
    elongation : float
        A cell's length over its width.
    dimensions : 2 or 3
        3 keeps the z column.
    random_state : int or None

    Returns
    -------
    SimulatedCells
        With a row of `molecules` for each molecule, the `outlines` of cells and nuclei, and the
        true `weights`, genes x factors.

    Examples
    --------
    >>> import factorloom as fl
    >>> cells = fl.simulate_cells(4, 20, molecules=300)
    >>> list(cells.molecules.columns)
    ['x', 'y', 'gene', 'cell']
    >>> cells.weights.shape
    (20, 3)
    """
    if unknown := set(patterns) - set(PATTERNS):
        raise InputError(f"Unknown pattern {name_some(unknown)}. Use: {', '.join(PATTERNS)}.")
    random = np.random.default_rng(random_state)
    shares = draw_weights(n_genes, len(patterns), random) if weights is None else np.array(weights)
    amounts = random.lognormal(size=len(shares)) if abundance is None else np.array(abundance)
    rates = molecules * shares * (amounts / amounts.sum())[:, None]
    side = (np.arange(PIXELS) + 0.5) / PIXELS * 2.4 - 1.2
    lattice = np.stack([*np.meshgrid(side, side), random.uniform(-1, 1, (PIXELS, PIXELS))])
    lattice, angle = lattice.reshape(3, -1), np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.stack([np.cos(angle), np.sin(angle)])
    drawn, points, factors, rings = [], [], [], []
    for index in range(n_cells):
        cell = _draw_cell(index, n_cells, elongation, random)
        counts = random.poisson(rates).T
        places = [
            _sample(cell, PATTERNS[name], total, random)
            for name, total in zip(patterns, counts.sum(axis=1), strict=True)
        ]
        genes = np.repeat(np.tile(np.arange(len(shares)), len(patterns)), counts.ravel())
        drawn.append((cell.to_slide(np.hstack(places))[:dimensions], genes))
        inside = lattice[:, cell.to_membrane(lattice) > 0]
        points.append(cell.to_slide(inside)[:dimensions])
        values = np.stack([PATTERNS[name](cell, inside) for name in patterns])
        factors.append(values / values.mean(axis=1, keepdims=True))
        rings.append(cell.to_slide(ring * cell.radius(angle)))
        rings.append(cell.to_slide(ring * cell.nucleus_radius + cell.nucleus[:, None]))
    outlines = _table([np.hstack(pair) for pair in zip(rings[::2], rings[1::2], strict=True)])
    outlines["kind"] = np.tile(np.repeat(["cell", "nucleus"], len(angle)), n_cells)
    return _assemble(drawn, shares, points, factors, outlines)


def _draw_cell(index: int, n_cells: int, elongation: float, random: np.random.Generator) -> _Cell:
    turn, side = random.uniform(0, 2 * np.pi, 2)
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    return _Cell(
        waves=random.uniform(0, 0.05, (2, 3)),
        nucleus=random.uniform(-0.15, 0.15, 2),
        nucleus_radius=random.uniform(0.36, 0.46),
        focus=0.68 * np.array([np.cos(side), np.sin(side)]),
        placing=10 * rotation * elongation ** np.array([0.5, -0.5]),
        centre=24 * np.sqrt(elongation) * (1 + np.array(divmod(index, int(np.sqrt(n_cells))))),
    )


def _sample(
    cell: _Cell, pattern: Callable[[_Cell, Floats], Floats], count: int, random: np.random.Generator
) -> Floats:
    accepted = np.empty((3, 0))
    while accepted.shape[1] < count:
        tried = random.uniform(-1, 1, (3, 8 * count + 100)) * [[1.2], [1.2], [1]]
        tried = tried[:, random.random(tried.shape[1]) < pattern(cell, tried)]
        accepted = np.hstack([accepted, tried[:, cell.to_membrane(tried) > 0]])
    return accepted[:, :count]


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index + 1:0{len(str(count))}}" for index in range(count)]


def _table(by_cell: Sequence[Floats]) -> pd.DataFrame:
    table = pd.DataFrame(dict(zip("xyz", np.hstack(by_cell), strict=False)))
    cell = np.repeat(np.arange(len(by_cell)), [points.shape[1] for points in by_cell])
    return table.assign(cell=pd.Categorical.from_codes(cell, _names("cell", len(by_cell))))


def _assemble(
    drawn: Sequence[tuple[Floats, Integers]],
    shares: Floats,
    points: Sequence[Floats],
    factors: Sequence[Floats],
    outlines: pd.DataFrame | None = None,
) -> SimulatedCells:
    genes = pd.Index(_names("gene", len(shares)), name="gene")
    molecules = _table([places for places, _ in drawn])
    codes = np.concatenate([codes for _, codes in drawn])
    molecules.insert(molecules.shape[1] - 1, "gene", pd.Categorical.from_codes(codes, genes))
    weights = pd.DataFrame(
        shares / shares.sum(axis=1, keepdims=True),
        genes,
        [f"factor_{k + 1}" for k in range(shares.shape[1])],
    )
    return SimulatedCells(molecules, weights, _table(points), np.hstack(factors).T, outlines)
