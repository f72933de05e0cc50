"""FISHFactor's promises to a caller: labels, repeatability, and clear refusals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from slides import Slide

import factorloom as fl

FACTORS = ["factor_1", "factor_2", "factor_3"]


@pytest.fixture(scope="module")
def cells():
    return fl.simulate_cells(8, 30, molecules=600)


@pytest.fixture(scope="module")
def model(cells):
    return fl.FISHFactor(3).fit(cells.molecules)


def test_weights_are_labelled_shares_by_falling_importance(cells, model):
    assert list(model.weights_.columns) == FACTORS
    assert model.weights_.index.equals(cells.weights.index)
    np.testing.assert_allclose(model.weights_.sum(axis=1), 1)
    assert (model.genes_["molecules"] @ model.weights_).is_monotonic_decreasing


def test_table_of_cells_agrees_with_the_molecules_and_outlines(cells, model):
    assert (model.cells_["molecules"] == cells.molecules["cell"].value_counts(sort=False)).all()
    true_areas = fl.read_outlines(cells.outlines).cells.map(lambda shape: shape.area)
    np.testing.assert_allclose(model.cells_["area"], true_areas, rtol=0.15)
    outlined = fl.FISHFactor(3).fit(cells.molecules, outlines=cells.outlines)
    np.testing.assert_allclose(outlined.cells_["area"], true_areas, rtol=0.03)

    probabilities = model.factor_probabilities(cells.molecules)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    by_cell = probabilities.groupby(cells.molecules["cell"], observed=True).mean()
    np.testing.assert_allclose(model.cells_[FACTORS], by_cell, atol=0.02)


def test_a_seed_repeats_the_fit_whatever_the_row_order_and_threads(cells, model):
    shuffled = cells.molecules.sample(frac=1, random_state=1).astype({"gene": str, "cell": str})
    again = fl.FISHFactor(3, n_jobs=1).fit(shuffled)
    assert again.weights_.equals(model.weights_)
    assert again.log_density(cells.molecules).equals(model.log_density(cells.molecules))


def test_answers_follow_the_rows_of_the_question(cells, model):
    points = cells.molecules.sample(50, random_state=0)
    assert model.factors_at(points).equals(model.factors_at(cells.molecules).loc[points.index])
    assert model.factors_at(points[:0]).shape == (0, 3)


def test_density_is_per_unit_area_of_the_input(cells, model):
    scaled = cells.molecules.assign(x=cells.molecules["x"] * 8, y=cells.molecules["y"] * 8)
    other = fl.FISHFactor(3).fit(scaled)
    assert other.score(scaled) == pytest.approx(model.score(cells.molecules) - np.log(64), abs=1e-3)


def test_points_far_outside_and_unknown_genes_get_finite_answers(model):
    far = pd.DataFrame({"x": [1e9, -40], "y": [-1e9, 0], "cell": "cell_1", "gene": "new"})
    assert np.isfinite(model.log_density(far)).all()
    assert (model.factors_at(far) > 0).all(axis=None) and (model.factors_at(far) < 1e-3).all(
        axis=None
    )


def test_images_show_the_factors_where_they_are(model):
    images = model.factor_images("cell_2", pixels=40)
    row, column = np.nonzero(np.isfinite(images.values[0]))
    points = pd.DataFrame({"x": images.x[column], "y": images.y[row], "cell": "cell_2"})
    np.testing.assert_allclose(images.values[:, row, column].T, model.factors_at(points), rtol=1e-4)
    np.testing.assert_allclose(np.nanmean(images.values, axis=(1, 2)), 1, atol=0.2)


def test_extent_follows_a_bay_that_the_hull_would_fill():
    random = np.random.default_rng(0)
    x, y = random.random((2, 8000))
    in_cell = (x < 0.35) | (y < 0.35)
    bent = pd.DataFrame({"x": x, "y": y, "gene": random.choice(list("ab"), 8000), "cell": 0})
    area = fl.FISHFactor(1).fit(bent[in_cell]).cells_["area"].item()
    assert area == pytest.approx(1 - 0.65**2, abs=0.07)  # the hull's is 0.79


def test_a_stray_molecule_is_dropped_and_changes_nothing(cells, model):
    stray = cells.molecules[:1].assign(x=5000.0)
    other = fl.FISHFactor(3).fit(pd.concat([cells.molecules, stray]))
    assert other.dropped_ == {"far from the rest of its cell": 1}
    np.testing.assert_allclose(other.weights_, model.weights_, atol=1e-3)


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_every_smoothness_recovers_the_factors(cells, smoothness):
    assert min(cells.score(fl.FISHFactor(3, smoothness=smoothness).fit(cells.molecules))) > 0.85


def test_scales_are_learned_for_each_factor_and_cell(model):
    assert np.ptp(model.factors_["output_scale"]) > 0.5
    scales = model.cell_scales()
    assert scales.index.names == ["cell", "factor"] and len(scales) == 8 * 3
    assert (scales["length_scale"].groupby("factor").std() > 0).all()


def test_the_papers_filter_on_mean_count(cells):
    means = cells.molecules["gene"].value_counts() / 8
    kept = fl.FISHFactor(2, min_mean_count=15).fit(cells.molecules).weights_.index
    assert set(kept) == set(means.index[means >= 15]) and 2 < len(kept) < 30


def test_the_objective_rises_to_the_mean_fit_of_the_cells(model):
    objective = model.objective_
    assert objective.shape == (model.n_iter_,)
    gain = objective[-1] - objective[0]
    assert gain > 0.02 and np.diff(objective).min() > -0.05 * gain
    fit = np.average(model.cells_["fit"], weights=model.cells_["molecules"])
    assert objective[-1] == pytest.approx(fit, abs=0.1 * gain)


def test_the_objective_is_saved_and_format_1_has_none(model, tmp_path):
    model.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(fl.load(tmp_path / "model.h5").objective_, model.objective_)
    assert fl.load(Path(__file__).parents[1] / "models/format-1/cells.h5").objective_.size == 0


def test_says_when_it_has_not_converged(cells, model):
    assert model.converged_
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not fl.FISHFactor(3, max_iter=2).fit(cells.molecules).converged_


def test_gives_up_early_on_more_factors_than_sparse_cells_can_show():
    molecules = Slide(200, n_genes=40, n_factors=16).piece(0).to_pandas()
    with pytest.warns(ConvergenceWarning, match="too few molecules for so many factors"):
        assert fl.FISHFactor(16).fit(molecules).n_iter_ < 100


def test_follows_scikit_learns_conventions(cells, model):
    fresh = clone(model)
    assert fresh.get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        fresh.factors_at(cells.points)


def test_projection_leaves_the_model_alone(cells, model):
    before = model.factors_at(cells.points)
    other = model.project(fl.simulate_cells(2, 30, molecules=300, random_state=9).molecules)
    assert other.weights_.equals(model.weights_) and len(other.cells_) == 2
    assert model.factors_at(cells.points).equals(before)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda table: table.drop(columns="y"), {}, "'y'"),
        (lambda table: table.drop(columns="gene"), {}, "'gene'"),
        (lambda table: table.assign(x=table["x"].mask(table.index == 5, np.inf)), {}, "inf"),
        (lambda table: table[:0], {}, "empty|no (rows|molecules)"),
        (lambda table: table.assign(y=table["x"]), {}, "one line"),
        (lambda table: table.groupby("cell", observed=True).head(3), {}, "10 molecules"),
        (lambda table: table, {"n_factors": 31}, "more factors .* than genes"),
        (lambda table: table, {"n_factors": 0}, "n_factors"),
        (lambda table: table, {"dimensions": 3}, "z column"),
        (lambda table: table, {"smoothness": 2}, "smoothness"),
        (lambda table: table, {"min_mean_count": 1e4}, "min_mean_count"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(cells, change, settings, cause):
    with pytest.raises(ValueError, match=cause):
        fl.FISHFactor(**{"n_factors": 2} | settings).fit(change(cells.molecules))


def test_a_cell_that_the_model_never_saw_is_named(model):
    with pytest.raises(fl.InputError, match=r"'other'.*project"):
        model.factors_at(pd.DataFrame({"x": [0], "y": [0], "cell": ["other"]}))


def test_a_table_whose_samples_share_ids_can_be_asked_about_as_it_is(cells):
    number = cells.molecules["cell"].cat.codes
    table = cells.molecules.assign(cell=number % 4, sample=np.where(number < 4, "a", "b"))
    model = fl.FISHFactor(3).fit(table)
    named = table.assign(cell=table["sample"] + ":" + table["cell"].astype(str))
    assert len(model.cells_) == 8
    assert model.log_density(table).equals(model.log_density(named.drop(columns="sample")))


def test_molecules_that_share_a_coarse_pixel_are_not_taken_for_repeats(cells):
    assert not fl.FISHFactor(3).fit(cells.molecules.round({"x": 0, "y": 0})).dropped_


def test_a_molecule_far_off_in_depth_is_a_stray():
    molecules = fl.simulate_cells(2, 10, molecules=300, dimensions=3).molecules
    molecules.loc[3, "z"] = 1e4
    model = fl.FISHFactor(2, dimensions=3).fit(molecules)
    assert model.dropped_ == {"far from the rest of its cell": 1}


def test_repeats_in_one_sample_cost_a_sample_in_other_units_nothing(cells):
    twice = pd.concat([cells.molecules, cells.molecules.assign(x=cells.molecules["x"] + 0.02)])
    in_pixels = twice.assign(x=50 * twice["x"], y=50 * twice["y"])
    model = fl.FISHFactor(3).fit({"pixels": in_pixels, "micrometres": cells.molecules})
    kept = model.cells_.groupby("sample", observed=True)["molecules"].sum()
    assert kept["micrometres"] == len(cells.molecules)
    assert kept["pixels"] == pytest.approx(len(cells.molecules), rel=0.02)
