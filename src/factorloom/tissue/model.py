"""The posterior of each molecule's origin, given its gene, its place and its neighbours.

The equations are numbered as in docs/tissue-model.md. With K the kernel of `neighbours`,
W_i = sum_j K_ij over its usual value, and c the type of the cell that holds molecule i:

    E_it   = sum_j K_ij log_evidence_t(gene_j)        what the neighbours' genes say of type t
    L_it   = sum_j K_ij P(t | gene_j, holder_j)       normalised: the share of type t nearby
    tau_it ~ (h_i [t = c] + b L_it + pi_t) exp(beta E_it / (W_i + w)),  log h_i = theta . f_i  (3)
    P(t, gene_i) ~ (tau_it + mu L_it + nu [t = c]) phi_t(gene_i)                          (4)
    P(ambient, gene_i) ~ (alpha m(gene_i) + gamma / genes) / (W_i + 0.2)

tau is the type whose cell body lies at the molecule. mu and nu are for molecules that moved from a
cell nearby or from the holder, alpha for ambient RNA and gamma for false detections.

The constants were set on the sections of `benchmarks/tissue_accuracy.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from factorloom.compiling import WIDE, compiled
from factorloom.parallel import Mapper
from factorloom.tissue import celltypes
from factorloom.tissue.celltypes import TypeAssignment, assign_types
from factorloom.tissue.layout import Floats, Integers
from factorloom.tissue.neighbours import (
    COLUMNS,
    N_PARTS,
    WEIGHT,
    Kernel,
    Points,
    kernel_for,
    neighbour_sums,
    sum_by,
)

# theta, by feature, and then the logs of the other coefficients: where each starts.
FEATURES = {
    "constant": 0.0,
    "in_nucleus": 0.5,
    "radius_squared": -1.0,
    "depth_squared": -1.0,
    "relative_radius": 0.0,
    "inside_outline": 0.0,
    "log_molecules": 0.0,
    "native_share": 1.0,
    "native_side": 1.0,
    "native_depth": 1.0,
    "own_neighbours": 0.0,
    "log_density": 0.0,
}
LOGS = {"b": -1.0, "beta": 1.4, "w": -1.0, "mu": -1.2, "nu": -3.0, "alpha": -3.3, "gamma": -4.0}
START = np.array([*FEATURES.values(), *LOGS.values()])
# In P(t | gene, holder), the prior odds of another type than the holder's.
OTHER_TYPES = 0.3

ROUNDS, SCORING_STEPS, PROFILE_STEPS = 3, 4, 4
# The molecules that set the coefficients, the scale of z, and the kernel's radius.
SCORED, COMPARED, SURVEYED = 30_000, 4_000, 2_000
CHUNK = 8192
# z may be in any unit, or mere noise. These are tried for a cell's half height, in cell radii.
DEPTH_SCALES = (0.1, 0.3, 0.7, 1.2)
# The precision of the coefficients' normal prior, and the longest step of any.
PRIOR_PRECISION, LONGEST_STEP = 1.0, 1.5
# Spill-over that is spread evenly passes for a type's own expression, so the model underestimates
# it. The profiles allow for this many times as much.
FOREIGN_INFLATION = 2.0
# Ambient and false molecules are each at most this share. With more, their even profile would
# stand in for the compartment that the types' profiles fit least.
MOST_AMBIENT = 0.04


@dataclass(frozen=True)
class Parameters:
    counts: Floats  # (types, genes): the native molecules that the profiles rest on
    own: Floats  # (types, genes): one molecule's part in those, which must not predict itself
    mean: Floats  # (genes,): m
    frequencies: Floats  # (types,): pi
    alike: NDArray[np.bool_]  # (types, types)
    coefficients: Floats  # as in START
    kernel: Kernel
    molecules: float  # in a typical cell

    @cached_property
    def ratios(self) -> Floats:
        return celltypes.enrichment(self.counts, self.mean)

    @cached_property
    def own_ratios(self) -> Floats:
        return celltypes.enrichment(self.counts, self.mean, self.own)


@dataclass(frozen=True)
class Predictors:
    """All that the posterior needs of some molecules. The last axis is the molecules'."""

    evidence: Floats  # (types, molecules): E, over the usual sum of K
    nearby: Floats  # (types, molecules): L
    holder: NDArray[np.bool_]  # (types, molecules): [t = c]
    ratios: Floats  # (types, molecules): phi_t(gene) / m(gene)
    features: Floats  # (features, molecules): f
    density: Floats  # W
    rarity: Floats  # 1 / (genes m(gene))


class Neighbourhoods:
    """Computes the `Predictors` of any of a tile's molecules."""

    def __init__(self, points: Points, assignment: TypeAssignment, parameters: Parameters) -> None:
        self.points, self.parameters = points, parameters
        self.holder = assignment.types.take(points.cell)
        self._table = _neighbour_table(points.gene, self.holder, parameters)
        self._native = assignment.native
        self._sums = np.vstack([points.moments(assignment.native), points.even_moments]).astype(
            "f4"
        )

    def predictors(self, queries: Integers, kernel: Kernel | None = None) -> Predictors:
        points, parameters, n_types = self.points, self.parameters, len(self.parameters.counts)
        sums, total, own = neighbour_sums(points, queries, kernel or parameters.kernel, self._table)
        sums, density = sums[: 2 * n_types] / WEIGHT, total / WEIGHT
        frequencies = parameters.frequencies.astype(np.float32)[:, None]
        gene, holder = points.gene[queries], self.holder[queries] == np.arange(n_types)[:, None]
        own_ratios = parameters.own_ratios[self.holder[queries], gene]
        cell = self._cell_features(queries)
        return Predictors(
            sums[:n_types],
            (sums[n_types:] + 0.1 * frequencies) / (density + 0.1),
            holder,
            np.where(holder, own_ratios, parameters.ratios.take(gene, axis=1)),
            np.array([*cell, own / WEIGHT / (density + 0.1), np.log(density + 0.1)], np.float32),
            density,
            (1 / len(parameters.mean) / parameters.mean).astype(np.float32).take(gene),
        )

    def _cell_features(self, queries: Integers) -> list[np.ndarray]:
        """Where molecules lie in their cells, and on which side the other native ones lie."""
        points, native = self.points, self._native[queries]
        cell, offsets = points.cell[queries], points.offsets.take(queries, axis=1)
        sums = self._sums.take(cell, axis=1)
        middle = (sums[5:] - offsets) / sums[4]
        native_middle = (sums[1:4] - native * offsets) / (sums[0] - native + 1)
        alignment = (10 * (native_middle - middle) * (offsets - middle)).clip(-5, 5)
        across, deep = (each[queries] for each in points.squares)
        return [
            np.ones_like(native),
            points.in_nucleus[queries],
            np.minimum(2 * across, 9),
            np.minimum(3 * deep, 9),
            np.minimum(np.sqrt(across / (points.mean_squares[0][queries] + 1e-6)), 2),
            3 * points.inside[queries].clip(-0.3, 1),
            np.log(sums[4] / self.parameters.molecules),
            (sums[0] - native) / sums[4],
            alignment[0] + alignment[1],
            alignment[2],
        ]


class Posterior:
    """The model at some coefficients. `likelihood` is P(gene) / m(gene) for each molecule."""

    def __init__(self, predictors: Predictors, coefficients: Floats, frequencies: Floats) -> None:
        self.predictors, theta = predictors, coefficients[: len(FEATURES)].astype(np.float32)
        self._rates = np.exp(coefficients[len(FEATURES) :]).astype(np.float32)
        b, beta, w, mu, nu, alpha, gamma = self._rates
        # tau_it ~ (h_i [t = c] + b L_it + pi_t) exp(beta E_it / (W_i + w))    (3)
        # A matrix product's last bit would depend on a molecule's place in the array.
        self._h = np.exp((theta[:, None] * predictors.features).sum(axis=0).clip(-30, 30))
        self._prior = self._h * predictors.holder + b * predictors.nearby
        self._prior += frequencies.astype(np.float32)[:, None]
        self._logits = predictors.evidence * (beta / (predictors.density + w))
        self._tau = self._prior * np.exp(np.maximum(self._logits - self._logits.max(axis=0), -50))
        self._tau /= self._tau.sum(axis=0)
        # P(t, g_i) / m_g ~ (tau_it + mu L_it + nu [t = c]) u_tg    (4)
        self.mixture = self._tau + mu * predictors.nearby + nu * predictors.holder
        self.joint = self.mixture * predictors.ratios
        # P(ambient, g_i) / m_g ~ (alpha + gamma / (G m_g)) / (W_i + 0.2)    (4)
        self._sparse, self._held = 1 / (predictors.density + 0.2), predictors.holder.any(axis=0)
        self.ambient = (alpha + gamma * predictors.rarity) * self._sparse
        self.total = self.joint.sum(axis=0) + self.ambient
        self.normaliser = 1 + mu + nu * self._held + (alpha + gamma) * self._sparse

    @property
    def likelihood(self) -> Floats:
        return self.total / self.normaliser

    def scores(self) -> Floats:
        """(coefficients, molecules): the gradient of each molecule's log likelihood."""
        predictors, total, normaliser = self.predictors, self.total, self.normaliser
        b, _, w, mu, nu, alpha, gamma = self._rates
        # The gradient by the log of tau's unnormalised entries.
        slope = (
            self._tau * (predictors.ratios - (self._tau * predictors.ratios).sum(axis=0)) / total
        )
        by_prior, by_logits = slope / self._prior, (slope * self._logits).sum(axis=0)
        nearby, own = (
            (each * predictors.ratios).sum(axis=0)
            for each in (predictors.nearby, predictors.holder)
        )
        return np.vstack(
            [
                predictors.features * self._h * (by_prior * predictors.holder).sum(axis=0),
                b * (by_prior * predictors.nearby).sum(axis=0),
                by_logits,
                -by_logits * w / (predictors.density + w),
                mu * (nearby / total - 1 / normaliser),
                nu * (own / total - self._held / normaliser),
                alpha * self._sparse * (1 / total - 1 / normaliser),
                gamma * self._sparse * (predictors.rarity / total - 1 / normaliser),
            ]
        )


def _neighbour_table(gene: Integers, holder: Integers, parameters: Parameters) -> Floats:
    """Each molecule's row: its `log_evidence` for each type, and then P(t | gene, holder)."""
    ratios, n_types = np.ascontiguousarray(parameters.ratios.T), len(parameters.counts)
    others = ratios * (OTHER_TYPES * parameters.frequencies).astype(np.float32)
    padding = np.zeros((len(ratios), -2 * n_types % COLUMNS), np.float32)
    table = np.hstack([celltypes.log_evidence(ratios), others, padding]).take(gene, axis=0)
    _add_holders(gene, holder, ratios, others.sum(axis=1), table)
    return table


@compiled
def _add_holders(
    gene: Integers, holder: Integers, ratios: Floats, others: Floats, table: Floats
) -> None:
    n_types = ratios.shape[1]
    for row in range(len(gene)):
        own = ratios[gene[row], holder[row]] if holder[row] >= 0 else np.float32(0)
        inverse = np.float32(1) / (others[gene[row]] + own)
        for column in range(np.uint64(n_types), np.uint64(2 * n_types)):
            table[row, column] *= inverse
        table[row, n_types + holder[row]] += own * inverse


def learn(
    points: Points, queries: Integers, start: Parameters, known: Floats, run: Mapper
) -> Parameters:
    """EM on the molecules `queries`. `known` counts, from another section, are added to theirs."""
    parameters = start
    for number in range(ROUNDS):
        assignment = assign_types(points, parameters.ratios, parameters.frequencies)
        frequencies = np.bincount(assignment.types[:-1], minlength=len(known)) + 0.5
        parameters = replace(parameters, frequencies=frequencies / frequencies.sum())
        neighbourhoods = Neighbourhoods(points, assignment, parameters)
        if number == 0:
            parameters = replace(parameters, kernel=_best_kernel(neighbourhoods, queries))
            neighbourhoods.parameters = parameters
        # The first profiles still hold spill-over, which would pass for there being none.
        else:
            predictors = neighbourhoods.predictors(_even_sample(queries, SCORED))
            coefficients = m_step_coefficients(predictors, parameters)
            neighbourhoods.parameters = parameters = replace(parameters, coefficients=coefficients)
        parameters = _m_step_profiles(
            neighbourhoods, queries[neighbourhoods.holder[queries] >= 0], known, run
        )
    return parameters


def starting_parameters(counts: Floats, mean: Floats, molecules: float) -> Parameters:
    frequencies = (counts.sum(axis=1) + 1) / (counts.sum() + len(counts))
    return Parameters(
        counts=counts,
        own=np.minimum(counts, 0.7),
        mean=mean,
        frequencies=frequencies,
        alike=celltypes.alike(counts),
        coefficients=START,
        kernel=Kernel(1.0, 0.0),
        molecules=molecules,
    )


def m_step_coefficients(predictors: Predictors, parameters: Parameters) -> Floats:
    """The M-step of the coefficients: Fisher scoring, with the scores' outer product."""

    # step = (sum_i s_i s_i' + lambda I)^-1 (sum_i s_i - lambda (theta - theta_0)), s_i the score
    def evaluate(coefficients: Floats) -> tuple[Posterior, float]:
        posterior = Posterior(predictors, coefficients, parameters.frequencies)
        penalty = PRIOR_PRECISION / 2 * np.sum((coefficients - START) ** 2)
        return posterior, np.log(posterior.likelihood).sum(dtype=float) - penalty

    coefficients = parameters.coefficients
    posterior, objective = evaluate(coefficients)
    for _ in range(SCORING_STEPS):
        scores = posterior.scores()
        information = scores @ scores.T + PRIOR_PRECISION * np.eye(len(START))
        gradient = scores.sum(axis=1) - PRIOR_PRECISION * (coefficients - START)
        step = np.linalg.solve(information, gradient)
        step *= LONGEST_STEP / max(np.abs(step).max(), LONGEST_STEP)
        step[-2:] = np.minimum(step[-2:], np.log(MOST_AMBIENT) - coefficients[-2:])
        for length in (1, 1 / 3, 1 / 9):
            tried, value = evaluate(coefficients + length * step)
            if value > objective:
                coefficients, posterior, objective = coefficients + length * step, tried, value
                break
    return coefficients


def _even_sample(queries: Integers, most: int) -> Integers:
    """An even sample, in short runs, since the search for neighbours takes a run at once."""
    n_runs = len(queries) // WIDE
    if len(queries) <= most:
        return queries
    runs = np.linspace(0, n_runs - 1, most // WIDE).astype(np.intp)
    return queries[: n_runs * WIDE].reshape(-1, WIDE)[runs].ravel()


def _best_kernel(neighbourhoods: Neighbourhoods, queries: Integers) -> Kernel:
    points, parameters = neighbourhoods.points, neighbourhoods.parameters
    in_cells = _even_sample(queries[neighbourhoods.holder[queries] >= 0], SURVEYED)
    scales = DEPTH_SCALES if np.ptp(points.z) else DEPTH_SCALES[:1]

    def log_likelihood(kernel: Kernel) -> float:
        predictors = neighbourhoods.predictors(_even_sample(queries, COMPARED), kernel)
        return np.log(Posterior(predictors, START, parameters.frequencies).likelihood).mean()

    return max((kernel_for(points, in_cells, scale) for scale in scales), key=log_likelihood)


def _e_step(neighbourhoods: Neighbourhoods, queries: Integers) -> tuple[Floats, Floats]:
    """The E-step.

    Returns each molecule's odds of being native, over its gene's ratio u in the holder's type.
    And (types, types): the molecules in each type's cores, by their posterior.
    """
    parameters, predictors = neighbourhoods.parameters, neighbourhoods.predictors(queries)
    posterior = Posterior(predictors, parameters.coefficients, parameters.frequencies)
    alike = parameters.alike.take(neighbourhoods.holder[queries], axis=1)
    own = (posterior.mixture * alike).sum(axis=0)
    foreign = FOREIGN_INFLATION * (posterior.joint * ~alike).sum(axis=0) + posterior.ambient
    in_core = neighbourhoods.points.part[queries] % N_PARTS == 0
    in_cores = (predictors.holder * (in_core / posterior.total)) @ posterior.joint.T
    return own / foreign, in_cores


def _m_step_profiles(
    neighbourhoods: Neighbourhoods, queries: Integers, known: Floats, run: Mapper
) -> Parameters:
    """The M-step of the profiles, from each type's own cells.

    With the other types held fixed an EM step costs little, so it takes several.
    """
    parameters, (n_types, n_genes) = neighbourhoods.parameters, known.shape
    chunks = np.array_split(queries, len(queries) // CHUNK + 1)
    by_chunk, in_cores = zip(*run(partial(_e_step, neighbourhoods), chunks), strict=True)
    odds = np.concatenate(by_chunk)
    keys = neighbourhoods.holder[queries] * n_genes + neighbourhoods.points.gene[queries]
    for _ in range(PROFILE_STEPS):
        # n_tg = sum_i P(native_i) over type t's molecules of gene g, which gives u by (1)
        posterior_odds = odds * parameters.own_ratios.take(keys)
        native = posterior_odds / (1 + posterior_odds)
        counts, squares = (sum_by(keys, each, (n_types, n_genes)) for each in (native, native**2))
        own_part = squares / np.maximum(counts, 1e-9)
        parameters = replace(parameters, counts=known + counts, own=own_part)
    confused = celltypes.confused(parameters.counts, np.sum(in_cores, axis=0))
    return replace(parameters, alike=parameters.alike | confused)
