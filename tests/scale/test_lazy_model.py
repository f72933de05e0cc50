import copy
import pickle
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

import factorloom as fl
from factorloom.cells import saving
from factorloom.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The weights were still moving")


@pytest.fixture
def path(reference, tmp_path, monkeypatch):
    """A saved model, taken for one too large to read whole."""
    monkeypatch.setattr(saving, "MOST_HELD", 0)
    reference.save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


@pytest.fixture(scope="module")
def other(slide):
    molecules = slide.molecules
    return fl.FISHFactor(2, max_iter=4).fit(molecules.assign(x=-molecules["x"]))


def test_loading_leaves_the_cells_in_the_file(path, monkeypatch):
    def held():
        tracemalloc.start()
        model = fl.load(path)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del model
        return size

    held()
    lazy = held()
    monkeypatch.setattr(saving, "MOST_HELD", 10**9)
    with h5py.File(path) as file:
        assert held() - lazy > file["blocks/factors/values"].nbytes


def test_a_loaded_model_outlives_its_file(path, reference, other, assert_same):
    loaded = fl.load(path)
    loaded.save(path)
    again = fl.load(path)
    other.save(path)
    assert_same(loaded, reference)
    path.unlink()
    assert_same(again, reference)


def test_a_loaded_model_pickles_and_copies(path, reference, assert_same):
    loaded = fl.load(path)
    pickled, copied = pickle.dumps(loaded), copy.deepcopy(loaded)
    del loaded
    path.unlink()
    assert_same(pickle.loads(pickled), reference)
    assert_same(copied, reference)


def test_a_file_written_over_in_place_gives_no_wrong_answer(path, other, slide):
    loaded = fl.load(path)
    other.save(path.with_name("other.h5"))
    shutil.copyfile(path.with_name("other.h5"), path)
    with pytest.raises(InputError, match="written over in place"):
        loaded.factors_at(slide.molecules)


def test_one_changed_number_is_noticed(path, slide):
    with h5py.File(path, "r+") as file:
        file["blocks/factors/values"][5000] += 1
    with pytest.raises(InputError, match=r"model\.h5 is damaged"):
        fl.load(path).factors_at(slide.molecules)


def test_a_cell_can_be_read_as_the_manual_says(path, reference):
    block, place = reference._fitted_cells.find("cell_100")
    with h5py.File(path) as file:
        index, row = file["atlas/homes"][99]
        field = file["blocks/factors"]
        shapes = field["shapes"][...]
        start = shapes[:index].prod(axis=1).sum()
        factors = field["values"][start : start + shapes[index].prod()].reshape(shapes[index])
        assert np.array_equal(factors[row, file["atlas/factor_order"][...]], block.factors[place])
