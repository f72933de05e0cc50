"""Small inputs that take the paths of large ones, because the limits are lowered."""

import pytest
from pandas.testing import assert_frame_equal

import factorloom as fl
from factorloom.cells import regrouping
from factorloom.cells.fitted import final_pass

LIMITS = {
    "BLOCK_SIZE": 4000,
    "LARGE_BLOCK_SIZE": 0,
    "LEARNING_MOLECULES": 0,
    "LEARNING_PER_GENE": 0,
    "TASK_SHARE": 0.25,
}


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LIMITS.items():
            patch.setattr(regrouping, name, value)
        yield LIMITS


@pytest.fixture(scope="session")
def slide():
    return fl.simulate_cells(240, 20, molecules=200)


@pytest.fixture(scope="module")
def reference(slide, small_limits):
    return fl.FISHFactor(2, max_iter=4).fit(slide.molecules, outlines=slide.outlines)


@pytest.fixture(scope="session")
def assert_same(slide):
    """Check that two models of the slide agree to the last bit."""

    def check(model, other):
        for name in ("weights_", "weights_sd_", "factors_"):
            assert_frame_equal(getattr(model, name), getattr(other, name), check_exact=True)
        cells = (each.cells_.drop(columns="sample") for each in (model, other))
        assert_frame_equal(*cells, check_exact=True)
        points = slide.molecules[::40]
        assert model.log_density(points).equals(other.log_density(points))

    return check


@pytest.fixture
def finished(monkeypatch):
    """The cells that this process fits from now on."""
    cells, fit_cells = [], final_pass.fit_cells

    def noting(block, *arguments):
        cells.extend(block.cells)
        return fit_cells(block, *arguments)

    monkeypatch.setattr(final_pass, "fit_cells", noting)
    return cells
