"""A simulated section of tissue, segmented as instruments do, with each molecule's true origin."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import ndtri

from factorloom.errors import InputError
from factorloom.parallel import uniform_of

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# In micrometres.
THICKNESS, NUCLEUS_RADIUS, EXPANSION, DISPLACEMENT, NICHE = 7.0, 3.0, 5.0, 2.5, 50.0
FACTORS = ("nuclear", "cytoplasmic", "polar")
# A marker's level in other types, over that of a gene which marks none.
MARKER_LEAK = 0.02
ELONGATION, HYBRID_SHARE, INDUCTION = 2.0, 0.03, 4.0


@dataclass(frozen=True)
class SimulatedTissue:
    """Molecules, and the truth that they were drawn from.

    Attributes
    ----------
    molecules : x, y, z, gene, cell (missing where unassigned) and in_nucleus.
    origins : for each molecule its `source` cell (missing if not segmented), its `type` and
        `factor` (missing if ambient), and whether it is `native`: of its holder's type.
    cells : each segmented cell's `type`, centre, `native_share`, and whether it is `induced`.
    profiles : types x genes, each type's expected shares of the genes.
    weights : genes x factors, the share of a gene's molecules from each subcellular factor.
    outlines : vertices of cells and nuclei (cell, kind, x, y).
    induced_genes : the genes that a neighbour of `type_2` induces in cells of `type_1`.
    """

    molecules: pd.DataFrame
    origins: pd.DataFrame
    cells: pd.DataFrame
    profiles: pd.DataFrame
    weights: pd.DataFrame
    outlines: pd.DataFrame
    induced_genes: pd.Index

    @property
    def scored(self) -> NDArray[np.bool_]:
        """The molecules in cells that are mostly of their own type. Others have no right answer."""
        mostly_own = np.append(self.cells["native_share"] > 0.5, False)
        return mostly_own[self.molecules["cell"].cat.codes]

    def score(self, native: pd.Series | Floats) -> tuple[float, float]:
        """The share of foreign molecules removed, and of native ones kept, at one half."""
        kept, truth = np.asarray(native)[self.scored] >= 0.5, self.origins["native"][self.scored]
        return 1 - kept[~truth].sum() / max((~truth).sum(), 1), kept[truth].mean()


def simulate_tissue(
    n_cells: int = 1000,
    n_genes: int = 300,
    n_types: int = 8,
    *,
    molecules: float = 160,
    spacing: float = 12.0,
    patterns: bool = True,
    markers: float = 0.5,
    variation: float = 0.3,
    displaced: float = 0.1,
    ambient: float = 0.02,
    segmentation: Literal["nuclei", "perfect"] = "nuclei",
    hybrid: bool = False,
    n_induced: int = 0,
    random_state: int | None = 0,
) -> SimulatedTissue:
    """A section 7 µm thick through packed cells, whose types gather in niches.

    Parameters
    ----------
    n_cells : about how many cells are segmented.
    molecules : about how many each holds.
    spacing : the distance between cells' centres, in µm.
    patterns : whether genes differ in their shares of a nuclear, a cytoplasmic and a polar factor.
    markers : the share of the genes that mark some type.
    variation : the standard deviation of a gene's log level between cells of one type.
    displaced : the share of molecules that move by about 2.5 µm from where they were made.
    ambient : the share that lie anywhere. Half are of the tissue's genes, and half false
        detections of any gene.
    segmentation : "nuclei" grows each nucleus that the section meets by 5 µm in the plane.
        "perfect" gives each molecule to the cell that made it.
    hybrid : make the last type a rare one that expresses the genes of the first two.
    n_induced : how many genes rise fourfold in cells of type 1 that touch one of type 2.
    n_genes, n_types, random_state : the panel's size, the number of cell types, and the seed.

    Returns
    -------
    SimulatedTissue
        `molecules`, (molecules, 6), and the truth behind them.

    Examples
    --------
    >>> import factorloom as fl
    >>> tissue = fl.simulate_tissue(300)
    >>> native = fl.Spillover().fit(tissue.molecules).origins(tissue.molecules)["native"]
    >>> removed, kept = tissue.score(native)
    """
    if segmentation not in ("nuclei", "perfect"):
        raise InputError(f'segmentation must be "nuclei" or "perfect", not {segmentation!r}.')
    if n_types < (least := 3 if hybrid else 2 if n_induced else 1):
        raise InputError(f"These settings need n_types of at least {least}.")
    random = np.random.default_rng(random_state)
    radius = NUCLEUS_RADIUS * min(spacing / 12, 1)
    side = np.sqrt(n_cells * spacing**3 / (THICKNESS + 1.2 * radius))
    centres = _packed_centres(side, spacing, random)
    kind = _types_in_niches(centres, n_types, hybrid, random)
    profiles = _profiles(n_genes, n_types, markers, hybrid, random)
    weights = random.dirichlet([0.9, 1.2, 0.4], n_genes) if patterns else np.ones((n_genes, 1))
    induced_genes = np.argsort(-np.minimum(*profiles[[0, min(1, n_types - 1)]]))[10:][:n_induced]
    pairs = KDTree(centres).query_pairs(1.2 * spacing, output_type="ndarray")
    pairs = np.vstack([pairs, pairs[:, ::-1]])
    induced = (kind == 0) & np.isin(np.arange(len(kind)), pairs[kind[pairs[:, 1]] == 1, 0])

    density = molecules * n_cells / (side**2 * THICKNESS)
    at, source, factor = _positions(
        centres, (profiles @ weights)[kind], side, spacing, radius, density, random
    )
    levels = _Levels(variation, induced, induced_genes, n_genes, int(random.integers(1 << 31)))
    gene = _genes(profiles[:, None] * weights.T, kind[source], factor, source, levels, random)
    moved = random.random(len(at)) < displaced
    at[moved] += random.normal(0, DISPLACEMENT / np.sqrt(3), (moved.sum(), 3))
    seen = (at >= 0).all(axis=1) & (at <= [side, side, THICKNESS]).all(axis=1)
    n_ambient = int(ambient * seen.sum())
    anywhere = (np.bincount(gene, minlength=n_genes) / len(gene) + 1 / n_genes) / 2
    at = np.vstack([at[seen], random.random((n_ambient, 3)) * [side, side, THICKNESS]])
    gene = np.append(gene[seen], random.choice(n_genes, n_ambient, p=anywhere))
    source, factor = (np.append(each[seen], np.full(n_ambient, -1)) for each in (source, factor))

    # A nucleus shows as its widest cut within the section.
    beyond = np.maximum(np.abs(centres[:, 2] - THICKNESS / 2) - THICKNESS / 2, 0)
    discs = np.sqrt(np.maximum(radius**2 - beyond**2, 0))
    found = np.flatnonzero((discs > 0.8 * radius) & (abs(centres[:, :2] / side - 0.5) < 0.5).all(1))
    if segmentation == "perfect":
        found = np.unique(source[source >= 0])
        holder = source
    else:
        distance, nearest = KDTree(centres[found, :2]).query(at[:, :2])
        holder = np.where(distance < discs[found[nearest]] + EXPANSION, found[nearest], -1)
    in_nucleus = (holder >= 0) & (np.hypot(*(at - centres[holder]).T[:2]) < discs[holder])

    genes, types = _names("gene", n_genes), _names("type", n_types)
    factors = list(FACTORS) if patterns else ["even"]
    names, row = _names("cell", len(found)), np.full(len(centres) + 1, -1)
    row[found] = np.arange(len(found))
    native = (source >= 0) & (holder >= 0) & (kind[source] == kind[holder])
    table = pd.DataFrame(dict(zip("xyz", at.astype(np.float32).T, strict=True))).assign(
        gene=pd.Categorical.from_codes(gene, genes),
        cell=pd.Categorical.from_codes(row[holder], names),
        in_nucleus=in_nucleus,
    )
    origins = {
        "source": pd.Categorical.from_codes(row[source], names),
        "type": pd.Categorical.from_codes(np.append(kind, -1)[source], types),
        "factor": pd.Categorical.from_codes(factor, factors),
        "native": native,
    }
    cells = {
        "type": pd.Categorical.from_codes(kind[found], types),
        "x": centres[found, 0],
        "y": centres[found, 1],
        "native_share": pd.Series(native).groupby(table["cell"], observed=False).mean().to_numpy(),
        "induced": induced[found] & (n_induced > 0),
    }
    return SimulatedTissue(
        table,
        pd.DataFrame(origins),
        pd.DataFrame(cells, names),
        pd.DataFrame(profiles, types, genes),
        pd.DataFrame(weights, genes, factors),
        _outlines(centres[found, :2], discs[found], names, segmentation == "nuclei"),
        genes[induced_genes],
    )


def _names(kind: str, count: int) -> pd.Index:
    return pd.Index([f"{kind}_{n + 1:0{len(str(count))}}" for n in range(count)], name=kind)


def _packed_centres(side: float, spacing: float, random: np.random.Generator) -> Floats:
    """A jittered lattice, tilted so that the section meets cells at every height."""
    across = np.arange(-spacing, side + 2 * spacing, spacing)
    centres = np.stack(np.meshgrid(across, across, spacing * np.arange(4)), axis=-1)
    centres[..., :2] += spacing / 2 * (np.arange(4) % 2)[:, None]
    centres[..., 2] += centres[..., :2] @ [0.23, 0.13]
    centres[..., 2] = centres[..., 2] % (4 * spacing) - 2 * spacing + THICKNESS / 2
    return centres.reshape(-1, 3) + random.normal(0, 0.17 * spacing, (centres[..., 0].size, 3))


def _types_in_niches(
    centres: Floats, n_types: int, hybrid: bool, random: np.random.Generator
) -> Indices:
    """Each type's log odds is a smooth random field over the section."""
    n_waves = 12
    waves = random.normal(0, 2 / NICHE, (2, n_types * n_waves))
    fields = np.cos(centres[:, :2] @ waves + random.uniform(0, 2 * np.pi, waves.shape[1]))
    fields = np.sqrt(2 / n_waves) * fields.reshape(-1, n_types, n_waves).sum(axis=2)
    odds = fields + random.normal(0, 0.4, n_types) + random.gumbel(size=fields.shape)
    if not hybrid:
        return odds.argmax(axis=1)
    return np.where(random.random(len(odds)) < HYBRID_SHARE, n_types - 1, odds[:, :-1].argmax(1))


def _profiles(
    n_genes: int, n_types: int, markers: float, hybrid: bool, random: np.random.Generator
) -> Floats:
    marked = random.permutation(n_genes) % (n_types - hybrid)
    is_marker = random.random(n_genes) < markers
    own = marked == np.arange(n_types)[:, None]
    levels = random.lognormal(0, 1, n_genes) * random.lognormal(0, 0.5, (n_types, n_genes))
    levels *= np.where(is_marker, np.where(own, n_types - hybrid, MARKER_LEAK), 1)
    profiles = levels / levels.sum(axis=1, keepdims=True)
    if hybrid:
        profiles[-1] = profiles[:2].mean(axis=0)
    return profiles


def _positions(
    centres: Floats,
    shares: Floats,
    side: float,
    spacing: float,
    radius: float,
    density: float,
    random: np.random.Generator,
) -> tuple[Floats, Indices, Indices]:
    """Each molecule's position, cell and factor.

    A cell fills the space nearest to its nucleus, by a distance that is shorter along its own axis.
    """
    tree, box = KDTree(centres), np.array([side, side, THICKNESS]) + 2 * DISPLACEMENT
    poles, axes = directions = random.normal(size=(2, *centres.shape)) * [1, 1, 0.5]
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    amounts = shares * random.lognormal(-0.045, 0.3, (len(centres), 1))

    def draw(n: int) -> tuple[Floats, Indices, Floats]:
        """Even points, their cells, and the level there of each factor but the nuclear."""
        at = random.random((n, 3)) * box - DISPLACEMENT
        at = at[np.argsort(at[:, 0])]  # the tree answers points in order more quickly
        distances, near = tree.query(at, 4)
        along = np.einsum("nkd,nkd->nk", at[:, None] - centres[near], axes[near])
        stretched = distances**2 - (1 - ELONGATION**-2) * along**2
        best = np.where(distances[:, 0] < radius, 0, stretched.argmin(axis=1))
        distance, cell = distances[np.arange(n), best], near[np.arange(n), best]
        if amounts.shape[1] == 1:
            return at, cell, np.ones((n, 1))
        outside = 0.5 + 0.5 * np.tanh((distance - radius) / 0.4)
        facing = np.einsum("nd,nd->n", at - centres[cell], poles[cell]) / distance
        polar = outside * (0.5 + 0.5 * np.tanh((facing - 0.4) / 0.15))
        return at, cell, np.column_stack([outside, polar])

    n_nuclear = int(amounts.shape[1] > 1)
    rates = amounts[:, n_nuclear:] / draw(20_000)[2].mean(axis=0)
    most = np.quantile(rates.sum(axis=1), 0.99)
    at, cell, levels = draw(int(density * box.prod() * most))
    passed = most * random.random((len(at), 1)) > np.cumsum(levels * rates[cell], axis=1)
    kept = ~passed[:, -1]

    counts = random.poisson(n_nuclear * density * spacing**3 * amounts[:, 0])
    nucleus = np.repeat(np.arange(len(centres)), counts)
    offsets = random.normal(size=(len(nucleus), 3))
    lengths = radius * np.cbrt(random.random(len(nucleus))) + random.normal(0, 0.35, len(nucleus))
    offsets *= (lengths / np.linalg.norm(offsets, axis=1))[:, None]
    within = np.abs(centres[nucleus, 2] + offsets[:, 2] - THICKNESS / 2) < box[2] / 2
    return (
        np.vstack([at[kept], (centres[nucleus] + offsets)[within]]),
        np.append(cell[kept], nucleus[within]),
        np.append(n_nuclear + passed[kept].sum(axis=1), np.zeros(within.sum(), np.intp)),
    )


@dataclass(frozen=True)
class _Levels:
    """Each cell's own level of each gene, as a share of the highest that any cell can have."""

    variation: float
    induced_cells: NDArray[np.bool_]
    induced_genes: Indices
    n_genes: int
    seed: int

    def __call__(self, cell: Indices, gene: Indices) -> Floats:
        normal = ndtri(uniform_of((cell * self.n_genes + gene).astype(np.uint64), self.seed))
        suppressed = self.induced_cells[cell] & ~np.isin(gene, self.induced_genes)
        others = INDUCTION if len(self.induced_genes) else 1
        return np.exp(self.variation * (normal - 2.5)) / np.where(suppressed, others, 1)


def _genes(
    rates: Floats,
    kind: Indices,
    factor: Indices,
    cell: Indices,
    levels: _Levels,
    random: np.random.Generator,
) -> Indices:
    """Draw from `rates` (types, factors, genes), and accept by the cell's own level."""
    _, n_factors, n_genes = rates.shape
    ladder = np.cumsum(rates / rates.sum(axis=2, keepdims=True))
    gene, waiting = np.empty(len(cell), np.intp), np.arange(len(cell))
    while len(waiting):
        lots = kind[waiting] * n_factors + factor[waiting] + random.random(len(waiting))
        gene[waiting] = np.searchsorted(ladder, lots) % n_genes
        waiting = waiting[random.random(len(waiting)) > levels(cell[waiting], gene[waiting])]
    return gene


def _outlines(centres: Floats, discs: Floats, names: pd.Index, grown: bool) -> pd.DataFrame:
    """Cells that were not grown from their nuclei have no flat outline."""
    points = shapely.points(centres)
    shapes = {"nucleus": shapely.buffer(points, discs, quad_segs=4)}
    if grown:
        nearest = shapely.voronoi_polygons(shapely.multipoints(points), ordered=True)
        reach = shapely.buffer(points, discs + EXPANSION, quad_segs=6)
        shapes["cell"] = shapely.intersection(reach, shapely.get_parts(nearest))
    parts = []
    for kind, polygons in shapes.items():
        xy, cell = shapely.get_coordinates(polygons, return_index=True)
        parts.append(
            pd.DataFrame({"cell": names[cell], "kind": kind, "x": xy[:, 0], "y": xy[:, 1]})
        )
    return pd.concat(parts, ignore_index=True)
