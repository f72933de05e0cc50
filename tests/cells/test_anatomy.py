import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

from factorloom import FISHFactor, simulate_cells, simulate_painted
from factorloom.report.cell_words import factor_name, findings


def fit(patterns, outlines=True, dimensions=2, **simulation):
    simulation = {"n_cells": 20, "n_genes": 40, "molecules": 800} | simulation
    data = simulate_cells(patterns=patterns, dimensions=dimensions, **simulation)
    model = FISHFactor(len(patterns), dimensions=dimensions)
    return data, model.fit(data.molecules, outlines=data.outlines if outlines else None)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ({"nucleus": "nuclear", "cytoplasm": "cytoplasmic", "focus": "polar"}, {}),
        (
            {"nucleus": "nuclear", "perinuclear": "perinuclear", "edge": "peripheral"},
            {"n_cells": 300, "molecules": 100},
        ),
        ({"nucleus": "central", "edge": "peripheral", "focus": "polar"}, {"outlines": False}),
        ({"apical": "top", "basal": "bottom", "nucleus": "nuclear"}, {"dimensions": 3}),
        ({"uniform": "even"}, {}),
    ],
)
def test_each_simulated_pattern_gets_its_word(words, options):
    data, model = fit(list(words), **options)
    matched = (data.weights.T @ (model.weights_ - model.weights_.mean())).idxmax(axis=1)
    assert model.factors_["pattern"][matched].tolist() == list(words.values())


def test_a_profile_is_the_mean_of_the_factor_at_that_radius():
    data, model = fit(["nucleus", "perinuclear", "edge"])
    rings = pd.cut(model.radii_at(data.points), np.linspace(-1, 1, 17))
    on_a_lattice = model.factors_at(data.points).groupby(rings, observed=False).mean()
    assert model.profiles_.index.name == "nucleus_to_membrane"
    assert np.abs(on_a_lattice.to_numpy() - model.profiles_.to_numpy()).mean() < 0.15


def test_the_examples_are_molecules_of_the_input():
    data, model = fit(["apical", "basal"], dimensions=3, n_cells=60)
    examples = model.examples_
    assert 4 <= examples["cell"].nunique() < 60
    distance, row = KDTree(data.molecules[["x", "y", "z"]]).query(examples[["x", "y", "z"]])
    assert distance.max() < 0.01
    for label in ("gene", "cell"):
        assert data.molecules[label].iloc[row].tolist() == examples[label].tolist()


def test_a_word_is_true_of_the_leading_genes_against_their_cells():
    """Both groups of genes are densest in the nucleus, and one is less so than the other."""
    weights = np.repeat([[0.95, 0.05], [0.6, 0.4]], 10, axis=0)
    data = simulate_cells(20, molecules=800, patterns=["nucleus", "uniform"], weights=weights)
    model = FISHFactor(2).fit(data.molecules, outlines=data.outlines)
    assert (model.profiles_.loc[:0].mean() > 1.5).all()
    more, less = model.weights_.loc[data.weights.index[[0, -1]]].idxmax(axis=1)
    assert model.factors_["pattern"][[more, less]].tolist() == ["nuclear", "cytoplasmic"]


def test_factors_of_one_word_are_told_apart():
    _, model = fit(["focus", "nucleus", "edge"], outlines=False)
    assert set(model.factors_["difference"]) == {""}
    model = FISHFactor(3).fit(simulate_painted(10, 30).molecules)
    shared = model.factors_[model.factors_["pattern"].duplicated(keep=False)]
    assert len(shared) > 1
    assert not shared.duplicated(["pattern", "difference"]).any()
    for factor, difference in shared["difference"].items():
        assert difference
        assert difference in factor_name(model, factor)
        assert difference in " ".join(findings(model))
