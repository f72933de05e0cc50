"""The neighbour sums, the posterior and the cells' mixtures, against independent oracles."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial.distance import cdist

import factorloom as fl
from factorloom.backend import Backend
from factorloom.streaming import hold
from factorloom.tissue import celltypes, neighbours
from factorloom.tissue import model as learning
from factorloom.tissue.cleaning import model_section
from factorloom.tissue.layout import REACH, UNIT, sample_tile
from factorloom.tissue.model import FEATURES, START, Neighbourhoods, Posterior
from factorloom.tissue.neighbours import Points


@pytest.fixture(scope="module")
def small():
    """A section in which one cell has a stray molecule, which takes its centre out of reach."""
    tissue = fl.simulate_tissue(70, 40, 3, molecules=50)
    table = tissue.molecules.drop(columns="in_nucleus")
    table.loc[table["cell"].first_valid_index(), "x"] += 400
    held = hold(fl.read_molecules(table, outlines=tissue.outlines), Backend(), unassigned=True)
    model, section = model_section(held, 0)
    return tissue, table, sample_tile(section, 10**6, 0, True), model.parameters


def dense_kernel(points, kernel):
    at = np.column_stack([points.x, points.y, kernel.depth_scale * points.z])
    values = np.maximum(1 - cdist(at, at, "sqeuclidean") / kernel.steps**2, 0) ** 2
    anchors = np.column_stack([points.anchor_x, points.anchor_y])
    in_reach = cdist(anchors, anchors, "chebyshev") <= REACH
    assert (values[~in_reach] > 0).any()
    repeat = round(neighbours.REPEAT * kernel.steps)
    same = (cdist(at[:, :2], at[:, :2]) <= repeat) & (points.gene[:, None] == points.gene)
    assert same.sum() > len(at)
    return values * in_reach * ~same


@pytest.mark.parametrize(("height", "stride"), [(200, 1), (1500, 1), (900, 7)])
def test_neighbour_sums_are_those_of_the_dense_kernel(small, height, stride):
    points, kernel = Points.of(small[2], height), neighbours.Kernel(1.1, 0.7)
    queries, dense = np.arange(0, len(points.x), stride), dense_kernel(points, kernel)
    table = np.random.default_rng(0).normal(size=(len(points.x), 8)).astype(np.float32)
    sums, total, own = neighbours.neighbour_sums(points, queries, kernel, table)
    np.testing.assert_allclose(sums.T, (dense @ table)[queries], atol=1e-4)
    np.testing.assert_allclose(total, dense.sum(axis=1)[queries], atol=1e-4)
    same = points.cell[:, None] == points.cell
    np.testing.assert_allclose(own, (dense * same).sum(axis=1)[queries], atol=1e-4)

    types = np.append(np.arange(points.n_cells) % 3, -1)
    wanted = np.eye(3, dtype=bool)[queries % 3]
    cells, weights = neighbours.nearest_cells(points, queries, kernel, types, wanted)
    by_cell = ((dense * ~same) @ np.eye(len(types))[points.cell])[queries]
    by_cell *= types == queries[:, None] % 3
    np.testing.assert_allclose(weights, by_cell.max(axis=1), atol=1e-4)
    np.testing.assert_allclose(by_cell[np.arange(len(cells)), cells], weights, atol=1e-4)


def test_distances_to_outlines_and_nuclei_are_shapelys(small):
    tissue, table, tile, _ = small
    points, shapes = Points.of(tile, 900), fl.read_outlines(tissue.outlines)
    rows = (
        table.iloc[np.concatenate(tile.pieces)[:, -1]]
        .loc[points.row]
        .assign(inside=points.inside * UNIT / tile.placing[0, 2], nuclear=points.in_nucleus)
    )
    rows = rows[rows["cell"].notna() & (rows["x"] < 300)]
    cells, nuclei = (
        each[rows["cell"].astype(str)].to_numpy() for each in (shapes.cells, shapes.nuclei)
    )
    at = shapely.points(rows[["x", "y"]].to_numpy())
    expected = shapely.distance(shapely.boundary(cells), at)
    np.testing.assert_allclose(rows["inside"].abs(), expected, atol=0.02)
    assert (rows["nuclear"] == shapely.contains(nuclei, at)).mean() > 0.995


@pytest.fixture(scope="module")
def predictors(small):
    points, parameters = Points.of(small[2], 900), small[3]
    assignment = celltypes.assign_types(points, parameters.ratios, parameters.frequencies)
    return Neighbourhoods(points, assignment, parameters).predictors(np.arange(len(points.x)))


def test_the_scores_are_the_log_likelihoods_gradient(small, predictors):
    frequencies = small[3].frequencies
    scores = Posterior(predictors, START, frequencies).scores()
    for at, step in enumerate(0.02 * np.eye(len(START))):
        up, down = (Posterior(predictors, START + s, frequencies).likelihood for s in (step, -step))
        np.testing.assert_allclose(scores[at], np.log(up / down) / 0.04, atol=0.01, rtol=0.02)
    assert np.abs(scores[len(FEATURES) :]).max(axis=1).min() > 0.05


def test_the_likelihood_sums_to_one_over_genes(small, predictors):
    parameters, total = small[3], 0
    shares = parameters.ratios * parameters.mean
    ratios = shares / shares.sum(axis=1, keepdims=True) / parameters.mean
    for gene, mean in enumerate(parameters.mean):
        given = {
            "ratios": np.broadcast_to(ratios[:, gene, None], predictors.ratios.shape),
            "rarity": np.full_like(predictors.rarity, 1 / len(parameters.mean) / mean),
        }
        one = type(predictors)(**vars(predictors) | given)
        total += mean * Posterior(one, START, parameters.frequencies).likelihood
    np.testing.assert_allclose(total, 1, atol=1e-4)


def test_scoring_raises_the_likelihood(small, predictors):
    start = learning.starting_parameters(small[3].counts, small[3].mean, 50)
    before, after = (
        np.log(Posterior(predictors, coefficients, start.frequencies).likelihood).mean()
        for coefficients in (START, learning.m_step_coefficients(predictors, start))
    )
    assert after > before + 0.005


@pytest.mark.parametrize("n_genes", [100, 5000])
def test_marker_shares_see_markers_and_not_noise(n_genes):
    random = np.random.default_rng(0)
    first = random.dirichlet(np.ones(n_genes))
    second = first * np.where(np.arange(n_genes) % 4, 1, 0.01)
    second /= second.sum()
    counts = np.array([random.multinomial(20_000, p) for p in (first, first, second)], float)
    found = celltypes.marker_shares(counts)
    assert found[0, 1] < 0.02
    assert found[0, 2] == pytest.approx(np.maximum(first - 3 * second, 0).sum(), abs=0.08)


def test_the_simulators_truth_describes_its_molecules(tissue):
    table, truth = tissue.molecules, tissue.origins
    holder = table["cell"].map(tissue.cells["type"]).astype(object)
    assert truth["native"].equals(holder == truth["type"].astype(object))
    assert 0.1 < 1 - truth["native"][table["cell"].notna()].mean() < 0.25
    seen = pd.crosstab(truth["type"], table["gene"], normalize="index")
    assert seen.corrwith(tissue.profiles, axis=1).min() > 0.98
    nuclear = table["in_nucleus"].groupby(table["gene"], observed=True).mean()
    assert nuclear.corr(tissue.weights["nuclear"]) > 0.8
