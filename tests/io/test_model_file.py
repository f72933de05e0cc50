import datetime

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from factorloom.errors import InputError
from factorloom.io.model_file import (
    create_model,
    model_kind,
    open_model,
    read_model,
    read_tree,
    write_model,
    write_tree,
)


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_same(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(found, wanted, check_exact=True)
    elif isinstance(wanted, pd.Series):
        pd.testing.assert_series_equal(found, wanted, check_exact=True)
    elif isinstance(wanted, pd.Index):
        pd.testing.assert_index_equal(found, wanted, exact=True)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model.h5"


@pytest.fixture
def saved(tmp_path):
    write_model(tmp_path / "model.h5", "Kind", {"values": np.arange(5000.0)})
    return tmp_path / "model.h5"


labels = st.text() | st.sampled_from(["a/b", ".", "..", "", ".contents", "item-0", "NA"])
plain = st.none() | st.booleans() | st.integers() | st.floats() | labels
numeric = arrays.arrays(
    st.sampled_from([bool, np.int8, np.uint64, np.float32, float]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
indexes = st.lists(plain, max_size=5).map(lambda items: pd.Index(items, dtype=object))
values = st.recursive(
    plain | numeric | indexes,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(labels, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(labels, values, max_size=4))
def test_any_tree_reads_back_the_same(path, tree):
    write_model(path, "Kind", tree)
    assert_same(read_model(path, "Kind"), tree)


def test_pandas_labels_types_and_missing_values_survive(path):
    table = pd.DataFrame(
        {
            "float": [1.5, np.nan, -np.inf],
            "text": ["007", None, "é/\0"],
            7: [2**62 + 1, 2, 3],
            "category": pd.Categorical(["b", None, "a"], ["b", "a", "c"], ordered=True),
            "nullable": pd.array([2**62 + 1, None, 3], "Int64"),
            "flag": pd.array([True, None, False], "boolean"),
            "string": pd.array(["a", None, ""], "string"),
            "arrow": pd.array([1, None, 2], "int64[pyarrow]"),
            "day": pd.to_datetime(["2020-01-01", None, "2021-05-06"]),
            "band": pd.cut([1, 5, 9], [0, 4, 10]),
            "mixed": [1, "1", datetime.date(2020, 1, 2)],
            "single": np.float32([1, 2, 3]),
            "float again": [0.1, 0.2, 0.3],
        },
        index=pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["run", None]),
    )
    tree = {
        "table": table,
        "no rows": table.iloc[:0],
        "no columns": table.iloc[:, :0],
        "columns": [table[name] for name in table],
        "unicode": np.array([["a", "bc"]]),
        "pair": (1, "a"),
    }
    write_model(path, "Kind", tree)
    assert_same(read_model(path, "Kind"), tree)


def test_blocks_are_streamed_and_read_one_at_a_time(path):
    with create_model(path, "Kind") as root:
        for block in range(3):
            write_tree(root.create_group(f"blocks/{block}"), {"state": np.full(2, block)})
        write_tree(root, {"n_blocks": 3})
    assert model_kind(path) == "Kind"
    with open_model(path, "Kind") as root:
        assert read_tree(root) == {"n_blocks": 3}
        assert read_tree(root["blocks/2"])["state"].tolist() == [2, 2]


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_truncated_file(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(InputError, match="damaged or incomplete"):
        read_model(saved, "Kind")


def test_changed_byte_is_noticed(saved):
    content = bytearray(saved.read_bytes())
    content[len(content) // 2] ^= 1
    saved.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_model(saved, "Kind")


def test_foreign_missing_wrong_and_newer_files(saved, tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n")
    h5py.File(tmp_path / "other.h5", "w").close()
    for name, message in [("table.csv", "not a factorloom"), ("other.h5", "not a factorloom")]:
        with pytest.raises(InputError, match=message):
            model_kind(tmp_path / name)
    with pytest.raises(InputError, match="no model file"):
        model_kind(tmp_path / "absent.h5")
    with pytest.raises(InputError, match="holds a Kind model, where a Rival"):
        read_model(saved, "Rival")
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match="newer factorloom"):
        read_model(saved, "Kind")


def test_data_in_other_files_is_not_read(saved, tmp_path):
    write_model(tmp_path / "other.h5", "Kind", {"values": np.ones(3)})
    with h5py.File(saved, "r+") as file:
        del file["values"]
        file["values"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "values")
    with pytest.raises(InputError, match="links to other data"):
        read_model(saved, "Kind")
    with h5py.File(saved, "r+") as file:
        del file["values"]
        file.create_dataset("values", (8,), "u1", external=[(tmp_path / "other.h5", 0, 8)])
    with pytest.raises(InputError, match="another file"):
        read_model(saved, "Kind")


def test_failed_write_keeps_the_old_file_and_leaves_nothing(saved):
    saved.with_name(".model.h5.0123abcd.partial").write_text("left by a killed process")
    with pytest.raises(TypeError, match="cannot hold"):
        write_model(saved, "Kind", {"code": print})
    assert list(saved.parent.iterdir()) == [saved]
    assert len(read_model(saved, "Kind")["values"]) == 5000
