import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorloom.errors import InputError
from factorloom.io.molecules.reader import read_molecules


def table(cell, gene="ACTB", **others):
    position = np.arange(len(cell), dtype=float)
    return pd.DataFrame({"x": position, "y": -position, "gene": gene, "cell": cell, **others})


def saved(folder, content, name="molecules.csv"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content if isinstance(content, str) else content.to_csv(index=False))
    return folder / name


def column(source, name="cell", **options):
    return read_molecules(source, **options).to_pandas()[name].tolist()


def test_only_empty_minus_one_and_unassigned_are_no_cell(tmp_path):
    frame = table(["0", "", "-1", "UNASSIGNED", "a-1", "007", "7", "NA"], "NA")
    for source in (frame, saved(tmp_path, frame)):
        molecules = read_molecules(source)
        assert column(molecules) == ["0", "a-1", "007", "7", "NA"]
        assert molecules.gene_names.tolist() == ["NA"]
        assert (molecules.n_read, molecules.dropped) == (8, {"unassigned": 3})
        assert "'NA'" in molecules.notes[0]


def test_an_id_that_places_cannot_judge_is_refused_and_the_advice_works():
    frame = table(["NA"] * 30 + ["1", "2"])
    with pytest.raises(InputError, match=r"unassigned=\['NA'\].*unassigned=\['-1'\]"):
        column(frame)
    assert column(frame, unassigned=["NA"]) == ["1", "2"]
    assert len(column(frame, unassigned=["-1"])) == 32
    assert column(table([0, 1.0]), unassigned=0) == ["1"]


def test_long_ids_beside_an_empty_one_stay_intact(tmp_path):
    ids = ["1997283000004200110", "1997283000004200106"]
    path = saved(tmp_path, table([*ids, ""]))
    assert column(path) == ids
    pd.read_csv(path, dtype={"cell": "Int64"}).to_parquet(tmp_path / "m.parquet")
    assert column(tmp_path / "m.parquet") == ids
    for rounded in (pd.read_csv(path), table(["1,99728E+18"])):
        with pytest.raises(InputError, match="lost digits"):
            column(rounded)


def test_controls_are_dropped_and_genes_never():
    controls = ["Blank-12", "BLANK_0001", "NegControlProbe_00042", "notarget001", "NegPrb3"]
    controls += ["Negative7", "SystemControl10", "FalseCode2", "UnassignedCodeword_5"]
    genes = ["NEGR1", "blanks", "Negative_regulator", "NOTCH1", "BLNK", "HOXA-AS2", "Neg1"]
    frame = table([1] * 16, controls + genes)
    assert column(frame, "gene") == genes
    assert read_molecules(frame).dropped == {"control probe": 9}
    assert column(frame, "gene", keep_controls=True) == controls + genes


def test_a_count_column_is_the_same_as_repeated_rows():
    frame = table([1, 2, 2, -1, 3], list("ABCDE"), count=[2, 0, 3, 4, 1])
    repeated = frame.loc[frame.index.repeat(frame["count"])].drop(columns="count")
    counted, expected = read_molecules(frame), read_molecules(repeated)
    pd.testing.assert_frame_equal(counted.to_pandas(), expected.to_pandas().assign(from_count=True))
    assert (counted.n_read, counted.dropped) == (10, {"unassigned": 4})


def test_large_counts_come_in_bounded_batches():
    sizes = [len(b) for b in read_molecules(table([1] * 9, count=700_000)).batches()]
    assert sum(sizes) == 6_300_000
    assert max(sizes) < 3_000_000


def test_columns_are_found_by_loose_names_or_named():
    frame = table(["a"]).set_axis([" X ", "Y", "Gene Name", "CellID"], axis=1)
    assert column(frame) == ["a"]
    frame = table(["a"], nucleus_id="b", row=5.0).rename(columns={"gene": "probe"})
    found = read_molecules(frame, columns={"gene": "probe", "cell": "nucleus_id", "y": "row"})
    assert found.to_pandas().iloc[0, :4].tolist() == [0, 5, "ACTB", "b"]
    assert column(table(["a"]).set_index("cell")) == ["a"]


def test_coordinates_are_not_copied():
    frame = table([1, 2]).astype({"x": "float32"})
    (batch,) = read_molecules(frame).batches()
    assert np.shares_memory(batch.x, frame["x"].to_numpy())
    assert (batch.gene.dtype, batch.cell.dtype) == (np.int32, np.int32)
    assert batch.z is batch.in_nucleus is None


@pytest.mark.parametrize(
    "flags", [[True, False, None], [1, 0, np.nan], ["TRUE", "FALSE", "NA"], [1, 0, -1]]
)
def test_nucleus_flags(flags):
    (batch,) = read_molecules(table([1, 1, 2], in_nucleus=flags)).batches()
    assert batch.in_nucleus.tolist() == [1, 0, -1]
    assert batch.in_nucleus.dtype == np.int8


def test_an_empty_z_column_is_no_z(tmp_path):
    assert "z" not in read_molecules(saved(tmp_path, table([1, 2], z=np.nan))).to_pandas()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,gene,cell\n1,A,1\n", {}, "lacks the column 'y'"),
        ("x,y,gene\n1,1,A\n", {}, "lacks the column 'cell'.*outlines"),
        ("x,y,gene,cell\n", {}, "empty"),
        ("x,y,gene,cell\n1,1,A,1\n\n2,inf,A,1\n", {}, "line 4, column 'y'.*inf.*finite"),
        ("x,y,gene,cell\n1,1,A,1\n,2,A,1\n", {}, "line 3, column 'x'.*missing"),
        ("x,y,gene,cell\n1,1,A,1\n1 um,2,A,1\n", {}, "line 3, column 'x': '1 um' is not a number"),
        ("x,y,gene,cell\n1,1,A,-1\n1,1,Blank-1,1\n", {}, "1 unassigned, 1 control probe"),
        ("x,y,gene,cell,count\n1,1,A,1,0.5\n", {}, "line 2, column 'count'.*whole number"),
        ("x,y,gene,cell,x\n1,1,A,1,2\n", {}, "2 columns named 'x'"),
        ("x,y,gene,cell\n1,1,A,1\n", {"columns": {"gene": "probe"}}, "no column 'probe'"),
        ("x,y,gene,cell\n1,1,A,1\n", {"columns": {"genes": "gene"}}, "no role"),
    ],
)
def test_a_fault_is_named(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        column(saved(tmp_path, content), **options)


def test_paths_that_hold_no_molecules(tmp_path):
    for path, message in [(tmp_path / "absent.csv", "does not exist"), (tmp_path, "no table")]:
        with pytest.raises(InputError, match=message):
            read_molecules(path)
    with pytest.raises(InputError, match="empty"):
        column(table([]))


def test_limits():
    with pytest.raises(InputError, match="more than 250,000 genes"):
        column(table(np.ones(250_001), np.arange(250_001)))


def test_two_runs_that_both_have_a_cell_1(tmp_path):
    first = saved(tmp_path, table([1, 2], "A", z=1.0, dose="low"), "one/molecules.csv")
    second = saved(tmp_path, table([1], "B", in_nucleus=1), "two/molecules.csv")
    molecules = read_molecules([first, second])
    frame = molecules.to_pandas()
    assert frame["cell"].tolist() == ["one/molecules:1", "one/molecules:2", "two/molecules:1"]
    assert frame["gene"].tolist() == ["A", "A", "B"]
    assert frame["in_nucleus"].isna().tolist() == [True, True, False]
    assert frame["dose"].isna().tolist() == [False, False, True]
    assert "z" not in frame
    assert column({"a": first, "b": read_molecules(second)}) == ["a:1", "a:2", "b:1"]
    assert column([table([1]), table([1])]) == ["sample_1:1", "sample_2:1"]
    with pytest.raises(InputError, match="given twice"):
        read_molecules([first, first])


def test_a_sample_column_enters_names_only_where_ids_repeat():
    assert column(table([1, 1, 2], sample=["a", "b", "b"])) == ["a:1", "b:1", "b:2"]
    assert column(table([1, 2], sample=["a", "b"])) == ["1", "2"]
    assert column(table([1, 2], sample=["a", None]), "sample") == ["a", "sample"]


def test_ids_that_start_again_in_each_field_are_not_merged():
    frame = table([1, 2, 1, 2], fov=[1, 1, 2, 2])
    with pytest.raises(InputError, match=r"columns=\{'field': 'fov'\}"):
        column(frame)
    assert column(frame, columns={"field": "fov"}) == ["1_1", "1_2", "2_1", "2_2"]
    assert column(frame, columns={"field": None}) == ["1", "2", "1", "2"]


def test_columns_that_are_constant_within_cells_describe_them():
    frame = table(["a", "b", "a", "-1"], kind=["T", "B", "T", "x"], dose=[0.5, 2, 0.5, 9])
    molecules = read_molecules(frame.assign(brightness=[1, 2, 3, 4], spots=[[1], [2], [1], []]))
    assert molecules.cell_table.to_dict("index") == {
        "a": {"sample": "sample", "kind": "T", "dose": 0.5},
        "b": {"sample": "sample", "kind": "B", "dose": 2},
    }
    assert "'brightness'" in molecules.notes[0]


@pytest.mark.parametrize(
    "sheet",
    [
        "Sample;Cell ID;type\nb;1;B\na;1;T\n",
        "cell,type\nb:1,B\na:1,T\n",
        ",type\nb:1,B\na:1,T\n",
        "barcode,type\nb:1,B\na:1,T\n",
        '"","sample","type"\n"1","b","B"\n"2","a","T"\n',
    ],
)
def test_a_sheet_of_cells_or_samples_is_matched_by_label(tmp_path, sheet):
    inputs = {"a": table([1]), "b": table([1.0]), "c": table([2])}
    molecules = read_molecules(inputs, cells=saved(tmp_path, sheet))
    assert molecules.cell_table["type"].fillna("").to_dict() == {"a:1": "T", "b:1": "B", "c:2": ""}
    assert molecules.cell_table["sample"].tolist() == ["a", "b", "c"]
    assert molecules.notes == ["Cells with no row in the sheet of cells: 1."]


def test_a_sheet_as_a_dataframe_may_give_the_samples():
    sheet = pd.DataFrame({"sample": ["s", "s", "t"], "age": [1, 2, 3]}, index=[8, 7, 9])
    cells = read_molecules(read_molecules(table([7, 8, 9])), cells=sheet).cell_table
    assert cells.to_dict("list") == {"sample": ["s", "s", "t"], "age": [2, 1, 3]}


def test_a_sheets_columns_get_no_role_when_the_table_is_read_back():
    sheet = pd.DataFrame({"cell": [1], "counts": 9, "x": 5, "global_x": 5, "global_y": 5})
    frame = read_molecules(table([1]), cells=sheet).to_pandas()
    assert frame["counts_of_cell"].tolist() == [9]
    pd.testing.assert_frame_equal(read_molecules(frame).to_pandas(), frame)


@pytest.mark.parametrize(
    ("ids", "message"), [([1, 1], "several rows for '1'"), ([1, 5], "No row.*matches")]
)
def test_an_ambiguous_sheet_is_refused(ids, message):
    with pytest.raises(InputError, match=message):
        column([table([1]), table([1])], cells=pd.DataFrame({"cell": ids, "type": "T"}))


def test_a_large_file_streams_in_bounded_memory_with_stable_codes(tmp_path):
    rng, size = np.random.default_rng(0), 4_200_000
    cell = rng.integers(-1, 50_000, size, np.int32)
    gene = pd.Categorical.from_codes(rng.integers(5000, size=size), np.arange(5000).astype(str))
    frame = pd.DataFrame({"x": cell.astype("float32"), "y": np.float32(0), "gene": gene})
    frame.assign(cell=cell).to_parquet(tmp_path / "m.parquet", row_group_size=300_000)
    molecules = read_molecules(tmp_path / "m.parquet")
    ids = molecules.cell_names.astype(int).to_numpy()
    per_gene = np.zeros(5000, int)
    tracemalloc.start()
    for batch in molecules.batches():
        np.testing.assert_array_equal(ids[batch.cell], batch.x)
        per_gene += np.bincount(batch.gene, minlength=5000)
        assert len(batch) < size / 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
    expected = frame["gene"][cell >= 0].value_counts()
    assert dict(zip(molecules.gene_names, per_gene, strict=True)) == expected.to_dict()


rows = st.tuples(
    st.floats(-1e6, 1e6),
    st.sampled_from(["ACTB", "NA", "1-Mar", "007", "Blank-1", ""]),
    st.sampled_from(["0", "1", "01", "a:1", "9" * 39, "-1", "UNASSIGNED", ""]),
    st.sampled_from(["a", "b"]),
)


@given(st.lists(rows, max_size=30), st.sampled_from(["frame", "csv", "european", "parquet"]))
def test_every_form_keeps_the_right_rows_and_reads_back(tmp_path_factory, rows, form):
    rows = [(0.5, "ACTB", "1", "a"), *rows]
    source = pd.DataFrame(rows, columns=["x", "gene", "cell", "sample"]).assign(y=1.5)
    path = tmp_path_factory.mktemp("forms") / "molecules"
    if form == "parquet":
        source.to_parquet(path)
    elif form != "frame":
        source.to_csv(path, **({"sep": ";", "decimal": ","} if form == "european" else {}))
    molecules = read_molecules(source if form == "frame" else path)
    found = molecules.to_pandas()

    assigned = [row for row in rows if row[2] not in ("-1", "UNASSIGNED", "")]
    kept = [row for row in assigned if row[1] not in ("Blank-1", "")]
    shared = len({row[2:] for row in assigned}) > len({row[2] for row in assigned})
    expected = [(x, gene, f"{s}:{cell}" if shared else cell, s) for x, gene, cell, s in kept]
    assert list(found[["x", "gene", "cell", "sample"]].itertuples(index=False)) == expected
    assert molecules.n_read - sum(molecules.dropped.values()) == len(kept)
    pd.testing.assert_frame_equal(read_molecules(found).to_pandas(), found)
    assert column(pd.read_csv(io.StringIO(found.to_csv()), dtype=str, na_filter=False)) == [
        row[2] for row in expected
    ]


def test_z_that_begins_after_the_first_batch_is_not_lost_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("factorloom.io.tables.BATCH_ROWS", 2)
    table = pd.DataFrame({"x": 1.0, "y": 2.0, "z": [None, None, None, 3], "gene": "a", "cell": 1})
    table.to_parquet(tmp_path / "m.parquet")
    with pytest.raises(InputError, match="row 4, column 'z' has a value"):
        read_molecules(tmp_path / "m.parquet").to_pandas()
