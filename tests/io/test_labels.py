import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorloom.codes import Vocabulary, encode_labels


def spelled(column):
    codes, names = encode_labels(column)
    assert codes.dtype == np.int32
    assert names.is_unique
    return [names[code] if code >= 0 else None for code in codes]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([7, 0, None, 7], dtype="Int64"),
        pd.Series([7, 0, None, 7], dtype="int32[pyarrow]"),
        pd.Series([7.0, 0.0, np.nan, 7.0]),
        pd.Series([7.0, -0.0, np.nan, 7.0], dtype="float32"),
        pd.Series(["7", "0", None, " 7 "], dtype=object),
        pd.Series(["7", "0", "", "7.0"], dtype="string[pyarrow]"),
        pd.Series(["7", "0", None, "7"], dtype="string[python]"),
        pd.Series([7, "0", np.nan, 7.0], dtype=object),
        pd.Series([b"7", b"0", None, "b'7'"]),
        pd.Series([7.0, 0, None, 7]).astype("category"),
        pd.Series(pd.Categorical(["7", "0", None, "7 "], ["unused", "0", "7 ", "7"])),
        pa.array(["x", "7", "0", None, "7"]).dictionary_encode()[1:],
        pa.chunked_array([[b"7", b"0"], [None, b"7"]]),
        np.array(["7", "0", "", "7"]),
        [7, 0, None, 7],
    ],
)
def test_every_type_gives_the_same_text(column):
    assert spelled(column) == ["7", "0", None, "7"]


def test_labels_are_not_taken_for_numbers_or_missing_values():
    labels = ["007", "7", "NA", "nan", "1e5", "1.10", "1.1", "1" * 39, "1" * 38 + "2", "é"]
    assert spelled(pd.Series(labels)) == labels
    assert spelled(np.array([2**64 - 1, 2**63], np.uint64)) == [str(2**64 - 1), str(2**63)]
    assert spelled(pd.Series([True, False])) == ["True", "False"]


def test_one_label_has_one_spelling():
    labels = ["T cell", "T\xa0cell", "\xe9", "e\u0301", "100000", "1e+05"]
    assert spelled(pd.Series(labels)) == np.repeat(labels[::2], 2).tolist()


texts = st.lists(st.text("ab\0é", max_size=20), max_size=40)


@given(st.lists(texts, max_size=4), st.sampled_from([object, "string[pyarrow]"]))
def test_codes_last_from_batch_to_batch(batches, dtype):
    vocabulary = Vocabulary()
    codes = [vocabulary.encode(pd.Series(batch, dtype=dtype)) for batch in batches]
    for batch, found in zip(batches, codes, strict=True):
        assert vocabulary.spell(found).to_pylist() == [text or None for text in batch]
    assert len(vocabulary) == len({text for batch in batches for text in batch if text})


@pytest.mark.parametrize("form", [np.asarray, lambda ids: ids.astype(str).astype(object)])
def test_many_labels_agree_with_pandas(form):
    ids = np.random.default_rng(0).integers(100_000, size=300_000) << 20
    codes, names = encode_labels(form(ids))
    expected, distinct = pd.factorize(ids)
    np.testing.assert_array_equal(codes, expected)
    assert names.tolist() == distinct.astype(str).tolist()
