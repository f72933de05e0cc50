"""Posterior standard deviations of a cell's factors, and of the weights."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from factorloom.cells.fitting.basis import Basis
from factorloom.cells.fitting.refine import block_basis
from factorloom.cells.fitting.shared import Shared
from factorloom.cells.fitting.weights import Tally, covariances
from factorloom.cells.passes.arrays import Floats
from factorloom.cells.results.fitted import FittedBlock

# The coefficients with most prior variance are treated jointly, and the rest one by one.
MOST_JOINT = 1200
_POINTS, _MASSES = np.polynomial.hermite_e.hermegauss(9)


def factor_sd(block: FittedBlock, cell: int, shared: Shared, gene_shares: Floats) -> Floats:
    """The standard deviation of each factor at each node, (factors, nodes), given the weights.

    This is Laplace's approximation with the expected information at each node. It is too slow
    for every step of a fit, which spreads the information evenly instead.
    """
    means = block.means[cell, :, None].astype(float)
    factors = block.factors[cell] * means
    n_factors, n_nodes = factors.shape
    quadrature, fill = block.quadrature
    stretch = block.extents.boxes.stretch(fill)[cell : cell + 1]
    log_scales = block.log_scales[cell : cell + 1]
    basis = block_basis(block.shape, stretch, shared.smoothness, log_scales)
    prior = (np.exp(2 * log_scales[..., :1]) * basis.variance)[0].astype(float)

    weights, slope = shared.weights, -np.expm1(-factors)
    pairs = (gene_shares[:, None, None] * weights[:, :, None] * weights[:, None]).T
    information = pairs @ (1 / (weights @ factors)) * (block.counts[cell] * quadrature[cell])
    information *= slope[:, None] * slope

    ranked = np.argsort(-prior, axis=1)
    scale = np.sqrt(np.take_along_axis(prior, ranked, axis=1) * basis.damping[ranked])
    functions = np.take_along_axis(_functions(basis), ranked[..., None], axis=1) * scale[..., None]
    joint, rest = np.split(functions, [MOST_JOINT // n_factors], axis=1)
    precision = np.block(
        [
            [joint[k] * row[j] @ joint[j].T for j in range(n_factors)]
            for k, row in enumerate(information)
        ]
    )
    root = cholesky(precision + np.eye(len(precision)), lower=True)
    inverse = solve_triangular(root, np.eye(len(root)), lower=True)
    variance = np.empty((n_factors, n_nodes))
    for k, columns in enumerate(np.split(inverse, n_factors, axis=1)):
        alone = 1 / (1 + rest[k] ** 2 @ information[k, k])
        variance[k] = (columns.T @ columns @ joint[k] * joint[k]).sum(axis=0) + alone @ rest[k] ** 2

    field = factors + np.log(slope)
    drawn = np.logaddexp(0, field[..., None] + np.sqrt(variance)[..., None] * _POINTS)
    return np.sqrt((drawn - factors[..., None]) ** 2 @ (_MASSES / _MASSES.sum())) / means


def _functions(basis: Basis) -> Floats:
    """One cell's basis as a dense array (factors, functions, nodes)."""
    _, n_factors, n_functions = basis.variance.shape
    unit = np.eye(n_functions, dtype=np.float32)[:, None].repeat(n_factors, axis=1)
    return basis.to_grid(unit).swapaxes(0, 1).astype(float)


def weight_sd(tally: Tally, shared: Shared) -> Floats:
    """The standard deviation of each weight: its own noise, and that of the factors' meaning.

    The factors are the corners of the simplex that the genes fill, and a corner is placed about
    as precisely as a well-measured gene. That doubt grows with a weight's distance from the mean.
    """
    weights = shared.weights
    own = np.einsum("gkk->gk", covariances(tally.information, weights, shared.pseudocounts))
    own = np.maximum(own, 1e-12)
    departure = (weights - weights.mean(axis=0)) ** 2
    typical = 1 / np.mean(1 / own.mean(axis=1))
    variance = own + typical * departure / (departure.mean(axis=0) + typical)
    # Laplace's approximation does not know that a share lies between 0 and 1.
    return np.sqrt(np.minimum(variance / (1 + variance / 0.25), weights * (1 - weights)))
