"""The fast fit against slow, independent statements of the same mathematics."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.gaussian_process.kernels import Matern

import factorloom as fl
from factorloom.backend import Backend
from factorloom.cells.arrays import invert, multiply
from factorloom.cells.fitted.cells import Located
from factorloom.cells.geometry import extent
from factorloom.cells.kernels import genes_of, positions_of
from factorloom.cells.model import laplace
from factorloom.cells.model.fit import best_weights, iterate
from factorloom.cells.model.laplace import WeightStats, fit_cells, loo_step
from factorloom.cells.model.prior import GlobalParams, make_basis
from factorloom.cells.model.start import Embedding, first_weights
from factorloom.cells.settings import FitSettings
from factorloom.cells.store import CellStore, Selection, learning_blocks
from factorloom.tissue.origins import read_whole


def one_block(cells, dimensions=2):
    store = CellStore(
        read_whole(fl.read_molecules(cells.molecules), Backend()),
        Selection(None, 0, 10, dimensions),
    )
    weights = 0.9 * cells.weights.loc[store.genes].to_numpy() + 0.1 / cells.weights.shape[1]
    return learning_blocks(store)[1][0], GlobalParams.from_weights(weights, dimensions, 1.5)


def interpolation(block):
    """The matrix from the first cell's nodes to its molecules, by SciPy."""
    axes = [axis for axis, size in enumerate(block.shape) if size > 1]
    sizes = [block.shape[axis] for axis in axes]
    nodes = np.eye(np.prod(sizes)).reshape(*sizes, -1)
    places = positions_of(block.keys[0, : block.counts[0]])[axes].T
    return RegularGridInterpolator([np.linspace(0, 1, size) for size in sizes], nodes)(places)


def log_likelihood(block, weights, to_molecules, field):
    factors = np.logaddexp(0, field)
    own = weights[genes_of(block.keys[0, : block.counts[0]])]
    rates = (own * (to_molecules @ factors.T)).sum(axis=1)
    return np.log(rates).sum() - own.sum(axis=0) @ factors @ block.quadrature[0]


def dense_basis(basis):
    size = basis.variance.shape[-1]
    return basis.to_grid(np.eye(size, dtype=np.float32)[:, None])[:, 0].T.astype(float)


def nodes_of(shape, sides):
    axes = [np.linspace(0, side, size) for side, size in zip(sides, shape, strict=True)]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(shape))


@pytest.mark.parametrize(("dimensions", "n_factors"), [(2, 1), (2, 3), (2, 6), (3, 5)])
def test_gradient_agrees_with_finite_differences(dimensions, n_factors):
    cells = fl.simulate_cells(
        1, 8, molecules=150, patterns=["uniform"] * n_factors, dimensions=dimensions
    )
    block, params = one_block(cells, dimensions)
    random, to_molecules = np.random.default_rng(0), interpolation(block)
    field = random.normal(0.5, 1.5, (n_factors, np.prod(block.shape))).astype(np.float32)
    gradient = laplace.grad_loglik(block, params.padded_weights, field[None])[0]
    for direction in random.normal(size=(5, *field.shape)):
        above, below = (
            log_likelihood(block, params.weights, to_molecules, field + step * direction)
            for step in (1e-5, -1e-5)
        )
        assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-5, abs=1e-3)


@pytest.mark.parametrize(("smoothness", "tolerance"), [(0.5, 0.07), (1.5, 0.05), (2.5, 0.04)])
@pytest.mark.parametrize("length", [0.15, 0.3, 0.6, 1.2, 3.0])
@pytest.mark.parametrize("width", [1.0, 0.3])
def test_basis_reproduces_the_matern_covariance(smoothness, tolerance, length, width):
    basis = make_basis((1, 20, 24), smoothness, np.log([[[length / width, length]]]))
    functions = dense_basis(basis)
    exact = Matern(length, nu=smoothness)(nodes_of((20, 24), (width, 1)))
    error = functions * basis.variance[0, 0] @ functions.T - exact
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(exact)


def test_basis_in_depth_is_a_product_of_matern_kernels():
    basis = make_basis((5, 10, 10), 1.5, np.log([[[0.7, 0.4, 0.4]]]))
    functions, nodes = dense_basis(basis), nodes_of((5, 10, 10), (1, 1, 1))
    exact = Matern(0.7, nu=1.5)(nodes[:, :1]) * Matern(0.4, nu=1.5)(nodes[:, 1:])
    error = functions * basis.variance[0, 0] @ functions.T - exact
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(exact)


def test_slopes_of_the_variances_agree_with_finite_differences():
    shape, lengths, step = (5, 12, 16), np.log([[[0.7, 0.5, 0.3]]]), 0.02
    basis = make_basis(shape, 1.5, lengths)
    functions, nodes = dense_basis(basis), nodes_of(shape, (1 / 0.7, 1 / 0.5, 1 / 0.3))

    def log_variances(in_plane, in_depth):
        exact = Matern(np.exp(in_depth))(nodes[:, :1]) * Matern(np.exp(in_plane))(nodes[:, 1:])
        return np.log((functions * (exact @ functions)).sum(axis=0))

    for slopes, move in zip(basis.slopes, step * np.eye(2), strict=True):
        expected = (log_variances(*move) - log_variances(*-move)) / (2 * step)
        np.testing.assert_allclose(slopes[0, 0], expected, atol=0.1)


class DenseFit:
    """The mode and Laplace variances of one cell under an exact Matérn process on its nodes."""

    def __init__(self, block, params, log_scales):
        self.block, self.weights, self.to_molecules = block, params.weights, interpolation(block)
        nodes = nodes_of(block.shape[1:], np.exp(-block.stretch[0]))
        self.roots = np.array(
            [
                scale * np.linalg.cholesky(Matern(length)(nodes) + 1e-9 * np.eye(len(nodes)))
                for scale, length in np.exp(log_scales)
            ]
        )
        self.mean = np.array([np.interp(block.place[0], range(len(p)), p) for p in params.profiles])
        self.own = self.weights[genes_of(block.keys[0, : block.counts[0]])]

    def mode(self, counted=1.0):
        def objective(white):
            field = self.mean + np.einsum("kij,kj->ki", self.roots, white.reshape(self.mean.shape))
            factors, own = np.logaddexp(0, field), self.own * np.reshape(counted, (-1, 1))
            rates = (self.own * (self.to_molecules @ factors.T)).sum(axis=1)
            exposure = np.outer(own.sum(axis=0), self.block.quadrature[0])
            slope = expit(field) * ((own / rates[:, None]).T @ self.to_molecules - exposure)
            value = (counted * np.log(rates)).sum() - (exposure * factors).sum() - white @ white / 2
            self.field = field
            return -value, white - np.einsum("kij,ki->kj", self.roots, slope).ravel()

        minimize(objective, np.zeros(self.mean.size), jac=True, method="L-BFGS-B", tol=1e-11)
        factors = np.logaddexp(0, self.field)
        return factors / (factors @ self.block.quadrature[0])[:, None]


@pytest.fixture(scope="module")
def small():
    cells = fl.simulate_painted(1, 12, 2, intensity=80, random_state=1)
    block, params = one_block(cells)
    posterior = laplace.first_posterior(block, params)
    for _ in range(6):
        fixed = replace(posterior, scale_offsets=0 * posterior.scale_offsets)
        posterior = laplace.laplace_step(block, fixed, params, 5, learning=False)[0]
    return block, params, posterior, DenseFit(block, params, params.log_scales)


def test_fit_agrees_with_an_exact_dense_gaussian_process(small):
    block, _, posterior, dense = small
    factors, exact = laplace.softplus(posterior.field)[0][0], dense.mode()
    error = factors / (factors @ block.quadrature[0])[:, None] - exact
    assert np.sqrt(error**2 @ block.quadrature[0]).max() < 0.04  # the factors have mean 1
    assert exact.std(axis=1).min() > 0.4


def test_left_out_factors_agree_with_refitting_without_the_molecule(small):
    block, params, posterior, dense = small
    slots = np.arange(0, block.counts[0], block.counts[0] // 8)
    whole = dense.to_molecules[slots] @ dense.mode().T
    exact = [
        dense.mode(1.0 * (np.arange(block.counts[0]) != slot)) @ dense.to_molecules[slot]
        for slot in slots
    ]
    ours, kept_in = (
        loo_step(
            block, replace(posterior, covariance=share * posterior.covariance), params
        ).factors[0, slots]
        for share in (1, 0)
    )
    shift, exact_shift = (ours - kept_in).ravel(), (np.array(exact) - whole).ravel()
    assert np.corrcoef(shift, exact_shift)[0, 1] > 0.8
    assert 0.7 < shift @ exact_shift / (exact_shift @ exact_shift) < 1.4


def test_the_objective_agrees_with_refitting_without_each_molecule():
    cells = fl.simulate_painted(1, 4, 2, intensity=30, random_state=1)
    block, params = one_block(cells)
    once = FitSettings(2, 2, 2, 1.5, max_iter=1, tol=0, device="cpu", seed=0)
    (objective,) = iterate([block], params, once, map).objective

    dense = DenseFit(block, params, params.log_scales)
    kept_in = np.log((dense.own * (dense.to_molecules @ dense.mode().T)).sum(axis=1)).mean()
    slots = np.arange(block.counts[0])
    left_out = [dense.mode(1.0 * (slots != n)) @ dense.to_molecules[n] for n in slots]
    exact = np.log((dense.own * left_out).sum(axis=1)).mean()
    assert kept_in - exact > 0.1
    assert abs(objective - exact) < 0.1 * (kept_in - exact)


def test_weight_stats_hold_the_gradient_of_each_genes_log_likelihood(small):
    block, params, _, _ = small
    loo = loo_step(block, fit_cells(block, params), params)
    factors, gene = loo.factors[0].astype(float), genes_of(block.keys[0])

    def by_gene(weights):
        shares = weights / weights.sum(axis=1, keepdims=True)
        return np.bincount(gene, np.log((shares[gene] * factors).sum(axis=1)))

    for k, step in enumerate(1e-6 * np.eye(2)):
        expected = (by_gene(params.weights + step) - by_gene(params.weights - step)) / 2e-6
        np.testing.assert_allclose(loo.stats.gradient[:, k], expected, atol=1e-3)


def test_best_weights_agree_with_a_general_optimiser():
    random = np.random.default_rng(0)
    root, centre = random.normal(0, 4, (3, 3)), np.array([0.2, 0.3, 0.5])
    stats, prior = (
        WeightStats(np.array([[30.0, -40, 5]]), (root @ root.T)[None]),
        np.array([0.5, 1, 2]),
    )

    def loss(logits):
        weights = np.exp(logits) / np.exp(logits).sum()
        moved = weights - centre
        quadratic = stats.gradient[0] @ moved - moved @ stats.information[0] @ moved / 2
        return -quadratic - prior @ np.log(weights)

    expected = np.exp(minimize(loss, np.zeros(3), tol=1e-10).x)
    found = best_weights(stats, centre[None], prior, n_steps=20, start=centre[None])[0]
    np.testing.assert_allclose(found, expected / expected.sum(), atol=1e-4)


def test_profile_knots_interpolate_linearly():
    place = np.array([[1.0, 2.25, 17.5, 18.0]], np.float32)
    used, knots = extent.knot_weights(place)
    table = np.random.default_rng(0).normal(size=extent.N_KNOTS)
    np.testing.assert_allclose(table[used] @ knots, np.interp(place, range(len(table)), table))


def stretched_axis(values, n_points):
    """Midpoints that reach to infinity, dense among the values, and the length of each piece."""
    angle = (np.arange(n_points) + 0.5) / n_points * np.pi - np.pi / 2
    scale = 1.7 * values.std()
    return values.mean() + scale * np.tan(angle), scale * np.pi / n_points / np.cos(angle) ** 2


@pytest.mark.parametrize(
    ("molecules", "outlined", "dimensions"),
    [(30, False, 2), (2000, False, 2), (300, True, 2), (300, False, 3)],
)
def test_log_density_integrates_to_one(molecules, outlined, dimensions):
    cells = fl.simulate_cells(3, 10, molecules=molecules, dimensions=dimensions)
    model = fl.FISHFactor(2, dimensions=dimensions)
    model.fit(cells.molecules, outlines=cells.outlines if outlined else None)
    own = cells.molecules.query("cell == 'cell_1'")
    axes = [
        stretched_axis(own[name], 400 if dimensions == 2 else 90) for name in "xyz"[:dimensions]
    ]
    grids = [np.meshgrid(*parts) for parts in zip(*axes, strict=True)]
    points = pd.DataFrame({name: grid.ravel() for name, grid in zip("xyz", grids[0], strict=False)})
    log_density = model.log_density(points.assign(cell="cell_1", gene=own["gene"].iloc[0]))
    assert np.isfinite(log_density).all()
    total = np.exp(log_density) @ np.prod(grids[1], axis=0).ravel()
    assert total == pytest.approx(1, abs=0.003 if dimensions == 2 else 0.02)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 2, 7, 5), (3, 2, 5, 13)),
        ((3, 2, 1, 6, 4), (3, 2, 5, 4, 4)),
        ((6, 3, 2, 9, 1), (3, 2, 1, 8)),
        ((1, 2, 1, 4, 5), (7, 2, 3, 5, 6)),
        ((3, 2, 3, 5), (3, 2, 5, 3)),
    ],
)
def test_products_of_tiny_matrices_agree_with_numpy(left, right):
    left, right = (np.random.default_rng(0).random(shape, np.float32) for shape in (left, right))
    np.testing.assert_allclose(multiply(left, right), left @ right, rtol=1e-5)


def test_inverses_of_tiny_matrices_agree_with_numpy():
    roots = np.random.default_rng(0).normal(size=(2, 7, 4, 6))
    matrices = roots @ roots.swapaxes(2, 3)
    found = invert(np.moveaxis(matrices, 1, 3).copy())
    np.testing.assert_allclose(np.moveaxis(found, 3, 1), np.linalg.inv(matrices))


@pytest.mark.parametrize("shape", [(1, 4, 6), (3, 5, 4)])
def test_points_are_interpolated_as_by_scipy(shape):
    random = np.random.default_rng(0)
    grids, fractions = random.random((2, 3, np.prod(shape))), random.uniform(-0.2, 1.2, (3, 50))
    axes = [np.linspace(0, 1, size) for size in shape if size > 1]
    by_scipy = RegularGridInterpolator(axes, grids[1].T.reshape(*map(len, axes), 3))
    expected = by_scipy(np.clip(fractions[-len(axes) :].T, 0, 1))
    found = Located(np.ones(50, int), fractions).interpolate(grids, shape)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_start_finds_the_corners_of_a_turned_and_stretched_simplex():
    random = np.random.default_rng(0)
    weights = random.dirichlet(np.full(8, 0.5), 1000)
    embedding = Embedding(weights @ random.normal(size=(8, 7)), np.ones(1000))
    agreement = np.corrcoef(weights.T, first_weights(embedding, 8, seed=0).T)[:8, 8:]
    assert agreement.max(axis=1).min() > 0.97
