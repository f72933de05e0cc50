import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import factorloom as fl
from factorloom.cells.differential.states import Positions, choose_mixture
from factorloom.cells.experiments import (
    move_genes,
    repeat_detections,
    shuffle_genes,
    simulate_samples,
)
from factorloom.cells.simulate import draw_weights

RANDOM = np.random.default_rng(0)
WEIGHTS, AMOUNTS = draw_weights(50, 3, RANDOM), RANDOM.lognormal(sigma=0.7, size=50)
MOVED = move_genes(WEIGHTS, slice(10), RANDOM)


def simulate(weights, abundance=None, n_cells=1, molecules=1000):
    """`n_cells` for each of the weights."""
    abundance = [AMOUNTS] * len(weights) if abundance is None else abundance
    table = simulate_samples(weights, abundance, n_cells, molecules=molecules)
    return table.assign(x=table["x"] + 1000 * table["sample"]).drop(columns="sample")


@pytest.fixture(scope="module")
def two_states():
    molecules = simulate([WEIGHTS] * 7 + [MOVED] * 3, n_cells=4)
    return molecules, fl.FISHFactor(3).fit(molecules)


@pytest.fixture(scope="module")
def varying():
    """Cells whose weights are Dirichlet about the genes', with a variation of 0.1."""
    weights = np.random.default_rng(1).gamma(np.tile(9 * WEIGHTS, (40, 1, 1))) + 1e-12
    weights /= weights.sum(axis=2, keepdims=True)
    molecules = simulate(weights)
    return molecules, fl.FISHFactor(3).fit(molecules), weights


def as_true(model):
    """The model's factors, in the order of the true ones."""
    return model.weights_.columns[np.corrcoef(WEIGHTS.T, model.weights_.T)[:3, 3:].argmax(axis=1)]


def test_scores_cover_and_beat_raw_shares_and_shared_weights(varying):
    molecules, model, weights = varying
    found, factors = model.cell_variation(molecules), as_true(model)
    scores = found.scores
    truth = weights[scores["cell"].astype(int), scores["gene"].cat.codes]
    pairs = [molecules["cell"].astype(str), molecules["gene"].astype(str)]
    by_pair = model.factor_probabilities(molecules).groupby(pairs)
    rows = pd.MultiIndex.from_frame(scores[["cell", "gene"]].astype(str))
    assert len(scores) == by_pair.ngroups
    np.testing.assert_array_equal(scores["molecules"], by_pair.size().loc[rows])
    np.testing.assert_allclose(scores[factors].sum(axis=1), 1, atol=1e-5)

    errors = scores[factors].to_numpy() - truth
    for other in by_pair.mean().loc[rows], model.weights_.loc[scores["gene"]]:
        assert errors.std() < 0.9 * (other[factors].to_numpy() - truth).std()
    assert 0.92 < (np.abs(errors) < 1.96 * scores[factors + "_sd"].to_numpy()).mean() < 0.99
    assert found.genes["variation"].median() == pytest.approx(0.1, rel=0.35)
    assert (found.genes["q_value"] < 0.05).mean() > 0.3


def test_states_and_their_genes_are_found(two_states):
    molecules, model = two_states
    found = model.cell_states(molecules)
    moved = found.states.index.astype(int) >= 28
    assert found.states.tolist() == np.where(moved, "state_2", "state_1").tolist()
    assert (found.probabilities.max(axis=1) > 0.9).all()
    differs = found.genes["differs"].to_numpy()
    assert differs[:10].sum() >= 9
    assert not differs[10:].any()
    weights = found.weights[as_true(model)]
    shift = weights.loc["state_2"] - weights.loc["state_1"]
    assert np.abs(shift - (MOVED - WEIGHTS)).mean(axis=None) < 0.025

    first = model.cell_variation(molecules).embedding["component_1"]
    assert abs(np.corrcoef(first, moved)[0, 1]) > 0.95
    assert model.find_states(molecules, 3).cat.categories.size == 3


def test_a_factor_that_follows_the_moving_genes_hides_no_state():
    before, after = WEIGHTS.copy(), WEIGHTS.copy()
    before[:10], after[:10] = (1, 0, 0), (0, 1, 0)
    molecules = simulate([before, before, after], n_cells=8, molecules=2000)
    found = fl.FISHFactor(4).fit(molecules).cell_states(molecules)
    assert "only a blend" in found.notes[-1]
    assert adjusted_rand_score(found.states.index.astype(int) >= 16, found.states) == 1
    assert (found.genes["shift"].iloc[:10] > 0.6).all()


def test_a_pattern_that_some_cells_lack_makes_a_state_unless_its_genes_are_silent():
    even, gathered = np.tile([1.0, 0], (2, 30, 1))
    gathered[:10] = 0.3, 0.7
    options = {"n_cells": 8, "molecules": 1000, "patterns": ("uniform", "nucleus")}
    molecules = simulate_samples([even, even, gathered], np.ones((3, 30)), **options)
    molecules["x"] += 1000 * molecules.pop("sample")
    model = fl.FISHFactor(2).fit(molecules)
    found = model.cell_states(molecules)
    assert adjusted_rand_score(found.states.index.astype(int) >= 16, found.states) == 1
    assert np.flatnonzero(found.genes["shift"] > 0.5).tolist() == list(range(10))

    silent = np.where(np.arange(30) < 10, 0.02, 1)
    molecules = simulate_samples([gathered] * 2, [silent, np.ones(30)], **options)
    molecules["x"] += 1000 * molecules.pop("sample")
    assert model.find_states(molecules).nunique() == 1


def test_variation_or_expression_alone_makes_one_state(varying):
    molecules, model, _ = varying
    assert model.find_states(molecules).nunique() == 1
    other = AMOUNTS * np.random.default_rng(2).lognormal(size=50)
    types = simulate([WEIGHTS] * 2, [AMOUNTS, other], n_cells=20)
    model = fl.FISHFactor(3).fit(types)
    assert model.find_states(types).nunique() == 1
    second = pd.Series(model.cells_.index.astype(int) >= 20, model.cells_.index)
    assert model.cells_[model.weights_.columns].corrwith(second).abs().max() > 0.9
    assert model.cell_variation(types).embedding.corrwith(second).abs().max() < 0.5


def test_shuffled_genes_with_repeats_do_not_vary(two_states):
    molecules, model = two_states
    shuffled = repeat_detections(shuffle_genes(molecules), 0.5, 0.01)
    assert (model.cell_variation(shuffled).genes["p_value"] < 0.05).mean() <= 0.1
    assert model.find_states(shuffled).nunique() == 1


def test_rows_units_and_threads_do_not_matter(two_states):
    molecules, model = two_states
    few = molecules[molecules["cell"] % 4 == 0]
    other = few.sample(frac=1, random_state=0).assign(x=few["x"] * 8, y=few["y"] * 8)
    expected = model.cell_gene_scores(few)
    scores = model.set_params(n_jobs=1).cell_gene_scores(other)
    pd.testing.assert_frame_equal(scores, expected, atol=1e-3)


@pytest.mark.parametrize("only", ["cell == 0", "gene == 'gene_01' and cell < 6"])
def test_one_cell_or_one_gene_is_one_state(two_states, only):
    molecules, model = two_states
    few = molecules.query(only)
    assert model.find_states(few).unique().tolist() == ["state_1"]
    assert model.cell_gene_scores(few).notna().all(axis=None)


def test_one_factor_and_impossible_numbers_of_states(two_states):
    molecules, model = two_states
    few = molecules[molecules["cell"] < 3]
    flat = fl.FISHFactor(1).fit(few)
    assert flat.find_states(few).nunique() == 1
    assert (flat.cell_gene_scores(few)["factor_1"] == 1).all()
    for fitted, n_states in (flat, 2), (model, 4), (model, 0), (model, "many"):
        with pytest.raises(fl.InputError, match="states"):
            fitted.find_states(few, n_states)


def observed(places, noise):
    return Positions(
        np.arange(len(places)),
        places @ np.linalg.inv(noise),
        np.tile(np.linalg.inv(noise), (len(places), 1, 1)),
    )


def test_evidence_is_that_of_a_noisy_gaussian():
    random = np.random.default_rng(3)
    places, means = random.normal(size=(2, 4, 2))
    noise, covariance = np.array([[1, 0.3], [0.3, 0.5]]), np.array([[2, -1], [-1, 1.5]])
    evidence = observed(places, noise).posterior(means, covariance)[0]
    expected = np.array([multivariate_normal(m, covariance + noise).logpdf(places) for m in means])
    np.testing.assert_allclose(evidence.T, expected - multivariate_normal(cov=noise).logpdf(places))


def test_a_gradient_or_an_outlier_is_no_state_but_a_rare_group_is():
    random = np.random.default_rng(4)
    cases = [
        (random.uniform(size=400), 1),
        (np.append(random.normal(size=100), 12), 1),
        (random.normal(8.0 * (np.arange(400) < 20)), 2),
        (random.normal(8.0 * (np.arange(90) % 3)), 3),
    ]
    for places, n_states in cases:
        places = (places - places.mean()) / places.std() + random.normal(0, 0.1, len(places))
        mixture = choose_mixture(observed(places[:, None], np.array([[0.01]])), "auto")
        assert len(mixture.sizes) == n_states
