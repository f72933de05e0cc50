import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from factorloom import InputError, read_studies
from factorloom.io.studies.ids import id_keys

IDS = ["007", "7", "NA", "1e3", "2020-01-02", "a-1", *(f"s{i}" for i in range(6))]
GENES = ["TP53", "MARCH1", "ID1", "OS9", "1,5-AG"]


@pytest.fixture
def X():
    values = np.random.default_rng(0).normal(size=(12, 5)).round(4)
    values[2, 3] = np.nan
    return pd.DataFrame(values, pd.Index(IDS, name="sample"), GENES)


@pytest.fixture
def sheet(X):
    facts = {"centre": ["01", "1", "NA"] * 4, "age": np.arange(40.0, 76, 3), "sex": ["F", "M"] * 6}
    return pd.DataFrame(facts, X.index)


def save(table, path, **options):
    if path.suffix == ".parquet":
        table.to_parquet(path, **options)
    elif path.suffix == ".xlsx":
        table.to_excel(path, **options)
    else:
        table.to_csv(path, **{"sep": "\t" if ".tsv" in path.name else ",", **options})
    return path


def check(data, X, sheet):
    pd.testing.assert_frame_equal(data.X, X)
    assert data.study.tolist() == sheet["centre"].tolist()
    pd.testing.assert_frame_equal(data.covariates, sheet[["age", "sex"]])


def read(tables, **options):
    return read_studies(tables, study="Centre", covariates="AGE, sex", **options)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "t.csv.bz2", "t.parquet", "t.xlsx"])
@pytest.mark.parametrize("layout", ["together", "sheet", "genes in rows", "all turned"])
def test_every_format_and_layout_gives_the_same(tmp_path, X, sheet, name, layout):
    shuffled = sheet.sample(frac=1, random_state=0)
    samples = None if layout == "together" else save(shuffled, tmp_path / f"sheet-{name}")
    if layout == "all turned":
        samples = save(shuffled.astype(str).T, samples)
    table = {"together": sheet.join(X), "sheet": X}.get(layout, X.T)
    check(read(save(table, tmp_path / name), samples=samples), X, sheet)


def test_objects_in_memory(X, sheet):
    check(read(sheet.join(X)), X, sheet)
    check(read(X.T, samples=sheet[::-1].reset_index()), X, sheet)


def test_table_from_a_european_spreadsheet(tmp_path, X, sheet):
    table = sheet.join(X).rename(columns={"TP53": " TP53 "})
    table.loc["Total"] = table.sum(numeric_only=True)
    text = table.to_csv(sep=";", decimal=",", lineterminator="\r\n")
    text = text.replace("\r\n", "\r\n;;years;;mg;mg;mg;mg;mg\r\n", 1)
    (tmp_path / "t.csv").write_bytes(f"Expression;;\r\n\r\n{text};;;;;;;;\r\n".encode("utf-8-sig"))
    data = read(tmp_path / "t.csv")
    check(data, X, sheet)
    assert any("'Total'" in note for note in data.notes)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_anndata_layer(tmp_path, X, sheet, store):
    anndata = pytest.importorskip("anndata")
    data = anndata.AnnData(np.zeros(X.shape), sheet, pd.DataFrame(index=GENES))
    data.layers["logged"] = store(X.to_numpy())
    data.write_h5ad(tmp_path / "t.h5ad")
    check(read(tmp_path / "t.h5ad", layer="logged"), X, sheet)
    check(read(data, layer="logged"), X, sheet)
    with pytest.raises(InputError, match=r"no layer 'counts'.*'logged'"):
        read(data, layer="counts")


@pytest.mark.parametrize("turn", [False, True])
def test_one_table_for_each_study_is_matched_by_feature(tmp_path, X, turn):
    second = X[6:].iloc[:, :0:-1].rename(columns=str.lower)
    paths = [
        save((table.T if turn else table).rename_axis(None), tmp_path / name)
        for table, name in [(X[:6], "Oslo.csv.gz"), (second, "GSE1.2.tsv")]
    ]
    data = read_studies(paths)
    X.iloc[6:, 0] = np.nan
    pd.testing.assert_frame_equal(data.X, X)
    assert data.study.tolist() == ["Oslo"] * 6 + ["GSE1.2"] * 6
    assert any("only some tables" in note and "TP53" in note for note in data.notes)


def test_tables_that_number_their_samples_alike(X):
    data = read_studies({"a": X, "b": X + 1})
    assert data.X.index[[0, 12]].tolist() == ["a:007", "b:007"]
    with pytest.raises(InputError, match="in two tables, with the same values"):
        read_studies({"a": X, "b": X})
    with pytest.raises(InputError, match="no feature in common"):
        read_studies([X[:6], X[6:].add_prefix("other ")], features_in="columns")


def test_geo_matrix_with_annotation_columns_and_ids_changed_by_r(tmp_path, X, sheet):
    matrix = X.T.rename(columns={"007": "X007", "a-1": "a.1"}).rename_axis("ID_REF")
    matrix.insert(0, "Length", [1200, 900, 300, 4000, 77])
    matrix["description"] = "a gene"
    data = read(save(matrix, tmp_path / "t.tsv"), samples=sheet)
    np.testing.assert_array_equal(data.X, X)
    assert data.study.tolist() == sheet["centre"].tolist()
    assert any("'Length', 'description'" in note for note in data.notes)
    assert read_studies(tmp_path / "t.tsv").X.shape == X.shape


def test_ids_and_outcomes_beside_the_features_are_set_aside_and_named(X):
    facts = {
        "Patient ID": np.arange(12) * 7 + 1001,
        "debulk": [0, 1] * 6,
        "OS.time": np.linspace(30.5, 900, 12),
        "bmi": np.linspace(20.1, 30, 12),
        "histology": "serous",
    }
    table = pd.DataFrame(facts, X.index).join(X).assign(osEvent=[1, 1, 0] * 4, n=np.arange(12))
    data = read_studies(table)
    assert data.X.columns.tolist() == ["bmi", *GENES]
    for name in ["Patient ID", "debulk", "OS.time", "histology", "osEvent", "n"]:
        assert any(repr(name) in note for note in data.notes)
        assert name in data.annotations
    assert "'bmi'" in data.warnings[0]
    assert read_studies(table, features="debulk,tp53:id1").X.columns.tolist() == [
        "debulk",
        *GENES[:3],
    ]
    data = read_studies(table, exclude=["bmi", "1,5-AG"], outcomes=["os_time", "osEvent"])
    assert (data.X.columns.tolist(), data.warnings) == (GENES[:4], [])
    assert data.outcomes["osEvent"].sum() == 8


def test_row_numbers_give_way_to_sample_ids_and_batch_gives_the_studies(tmp_path, X):
    table = X.reset_index().assign(Batch=[1, 2] * 6)
    data = read_studies(save(table, tmp_path / "t.csv"))
    pd.testing.assert_frame_equal(data.X, X)
    assert data.study.tolist() == ["1", "2"] * 6


def test_covariates_of_every_type(tmp_path, X):
    facts = {"dose": 1.5, "smoker": ["TRUE", "false"] * 6, "region": ["NA", "EU"] * 6, "arm": 2}
    path = save(X.assign(**facts), tmp_path / "t.csv")
    covariates = read_studies(path, covariates=list(facts), categorical="arm").covariates
    assert covariates[:2].to_numpy().tolist() == [[1.5, 1, "NA", "2"], [1.5, 0, "EU", "2"]]


def test_log(X):
    counts = np.exp(4 + X).round()
    data = read_studies(counts, log=True)
    np.testing.assert_allclose(data.X, np.log1p(counts))
    with pytest.raises(InputError, match="--log needs values of zero or more"):
        read_studies(X, log=True)


def test_samples_without_their_facts_are_refused_or_dropped(X, sheet):
    with pytest.raises(InputError, match=r"no row for the samples '007'.*--drop-incomplete"):
        read(X, samples=sheet[1:])
    sheet.loc["7", "age"] = np.nan
    with pytest.raises(InputError, match="'age' has no value for the samples '7'"):
        read(X, samples=sheet)
    data = read(X, samples=sheet[1:], drop_incomplete=True)
    check(data, X[2:], sheet[2:])
    assert sum("were dropped" in note for note in data.notes) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.rename(index={"s1": "s0"}), "repeats the sample 's0'"),
        (lambda t: t.rename(columns={"ID1": "OS9"}), "repeats the feature 'OS9'"),
        (lambda t: t.assign(ID1=[*range(11), "n.d."]), "line 13, column 'ID1': 'n.d.'"),
        (lambda t: t.assign(ID1=["(2.5)"] * 12), "'.2.5.' may be negative"),
        (lambda t: t.assign(age=[*range(11), "old"]), "column 'age': 'old'"),
        (lambda t: t.rename(columns={"centre": "center"}), "no column 'Centre'.*'center'"),
        (lambda t: t.drop(columns=GENES), "no column of numbers"),
        (lambda t: t.rename(index={"s1": ""}), "line 9: there is no sample id"),
    ],
)
def test_mistakes_are_named(tmp_path, X, sheet, change, message):
    with pytest.raises(InputError, match=message):
        read(save(change(sheet.join(X)), tmp_path / "t.csv"))


def test_sheets_that_match_nothing_or_both_ways(X, sheet):
    with pytest.raises(InputError, match="no sample id in common"):
        read(X, samples=sheet.set_axis([f"p{i}" for i in range(12)]))
    square = pd.DataFrame(np.arange(144.0).reshape(12, 12) / 7, X.index, IDS)
    with pytest.raises(InputError, match="--features-in"):
        read(square, samples=sheet)
    np.testing.assert_array_equal(read(square, samples=sheet, features_in="rows").X, square.T)


def test_too_many_values_are_refused_before_they_are_made_dense():
    anndata = pytest.importorskip("anndata")
    with pytest.raises(InputError, match="the limit is"):
        read_studies(anndata.AnnData(sparse.csr_matrix((50_000, 30_000))))


names = st.text("aeXé01 ,;\"'.-=$", min_size=1, max_size=6).map("g{}x".format)


@given(
    st.lists(names, min_size=8, max_size=8, unique_by=lambda name: id_keys([name])[0].as_py()),
    st.lists(st.floats(-1e6, 1e6), min_size=16, max_size=16),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_labels_and_values_come_back(tmp_path_factory, labels, values, delimiter, turn):
    X = pd.DataFrame(np.reshape(values, (4, 4)), pd.Index(labels[:4], name="sample"), labels[4:])
    sheet = pd.DataFrame({"study": list("aabb")}, X.index)
    path = save(X.T if turn else X, tmp_path_factory.getbasetemp() / "any.csv", sep=delimiter)
    data = read_studies(path, samples=sheet[::-1], features=X.columns)
    pd.testing.assert_frame_equal(data.X, X, check_exact=True)
    assert data.study.tolist() == list("aabb")


def test_matrix_with_its_names_last_and_a_total(X, sheet):
    matrix = X.assign(Total=X.sum(axis=1)).T
    check(read(matrix.reset_index(drop=True).assign(gene=matrix.index), samples=sheet), X, sheet)


def test_a_name_unlike_the_others_is_pointed_out(X):
    table = X.set_axis([f"x{j}" for j in range(5)], axis=1).assign(v=X["TP53"] + 1)
    assert "'v'" in read_studies(table).warnings[0]


def test_an_outcome_with_an_ordinary_name_is_no_silent_feature():
    values = np.random.default_rng(0).normal(7, 1, (20, 101))
    genes = [f"{'ABCDE'[j % 5]}{'FGHI'[j % 4]}{j if j % 3 else 'K' * j}" for j in range(100)]
    table = pd.DataFrame(values, columns=[*genes, "tumour_size"])
    assert "'tumour_size'" in read_studies(table).warnings[0]
    assert "'tumour_size'" in read_studies(table.iloc[:, 70:]).warnings[0]
    assert "'LDL'" in read_studies(table[genes].assign(LDL=20 * values[:, -1])).warnings[0]


def test_a_workbook_with_a_sheet_for_each_study(tmp_path, X, sheet):
    def book(**sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
            for name, table in sheets.items():
                table.to_excel(writer, sheet_name=name)
        return tmp_path / "book.xlsx"

    data = read_studies(book(Oslo=X[:5], Bergen=X[5:]))
    pd.testing.assert_frame_equal(data.X, X)
    assert data.study.tolist() == ["Oslo"] * 5 + ["Bergen"] * 7
    for other in (X + 1, sheet):
        with pytest.raises(InputError, match=r"'book.xlsx#raw' 'book.xlsx#other'.*--samples"):
            read_studies(book(raw=X, other=other))


def test_covariates_of_tables_with_different_decimal_marks(tmp_path, X):
    table = X.assign(dose=np.arange(12) + 0.5)
    paths = [
        save(table[:6], tmp_path / "a.csv"),
        save(table[6:], tmp_path / "b.csv", sep=";", decimal=","),
    ]
    assert read_studies(paths, covariates="dose").covariates["dose"].tolist() == [*table["dose"]]


def test_a_sheet_whose_ids_were_given_thousands_marks(X, sheet):
    numbers = pd.Index(np.arange(12) + 1500, name="sample")
    data = read(X.set_axis(numbers), samples=sheet.set_axis(numbers.map("{:,}".format))[::-1])
    assert data.covariates["age"].tolist() == sheet["age"].tolist()


def test_slips_of_letter_case_in_labels(X):
    table = X.assign(study=["Oslo"] * 10 + ["oslo", "OSLO."], genotype=["AA", "Aa", "aa"] * 4)
    data = read_studies(table, covariates="genotype")
    assert (set(data.study), data.covariates["genotype"].nunique()) == ({"Oslo"}, 3)
    assert any("'oslo'" in note for note in data.notes)


def test_hospital_numbers_name_the_samples_and_may_be_excluded(X):
    table = X.set_axis(pd.Index(np.arange(12) ** 3 + 5000, name="mrn")).reset_index()
    data = read_studies(table, exclude="MRN")
    assert (data.X.index[1], data.X.columns.tolist()) == ("5001", GENES)
    assert "mrn" in read_studies(table, features="mrn:TP53").X


def test_turned_table_with_a_row_of_studies(tmp_path, X, sheet):
    table = sheet.join(X).rename(columns={"centre": "study"}).T
    check(read_studies(save(table, tmp_path / "t.csv"), covariates="age,sex"), X, sheet)


def test_table_without_a_header_is_refused(tmp_path, X):
    with pytest.raises(InputError, match="Add a row of column names"):
        read_studies(save(X, tmp_path / "t.csv", header=False, index=False))


VISITS = pd.Series(pd.to_datetime(["2023-12-31", "2024-02-01", "2024-03-04"] * 4))


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m-%dT00:00:00Z", "%d/%m/%Y", "%m/%d/%y 12:00 AM", "%d.%m.%Y"),
        *("%d-%b-%y", "%d%b%Y", "%d%b%Y:00:00:00", "%B %d, %Y", "%Y%m%d"),
    ],
)
def test_dates_are_read_as_typed(X, tmp_path, form):
    path = save(X.assign(visit=VISITS.dt.strftime(form).to_numpy()), tmp_path / "table.csv")
    data = read_studies(path, covariates="visit")
    assert data.covariates["visit"].tolist() == VISITS.tolist()
    assert any("holds dates" in note for note in data.notes)
    batches = read_studies(path, covariates="visit", categorical="visit").covariates["visit"]
    assert batches.tolist() == VISITS.dt.strftime(form if form == "%Y%m%d" else "%F").tolist()


@pytest.mark.parametrize("name", ["table.csv", "table.parquet", "table.xlsx", None])
def test_dates_keep_their_time_of_day(X, tmp_path, name):
    visits = VISITS + pd.to_timedelta(np.arange(12), "h")
    table = X.assign(visit=visits.to_numpy())
    data = read_studies(save(table, tmp_path / name) if name else table, covariates="visit")
    assert data.covariates["visit"].tolist() == visits.tolist()


def test_unclear_and_missing_dates_are_named(X):
    with pytest.raises(InputError, match="'01/02/2024' could have the day or the month first"):
        read_studies(X.assign(visit=["01/02/2024", "04/03/2024"] * 6), covariates="visit")
    with pytest.raises(InputError, match="no value for the samples '007'"):
        read_studies(X.assign(visit=["NA", *VISITS[1:].astype(str)]), covariates="visit")


@pytest.mark.parametrize("odd", ["unknown", "2024-02-30", "25/03/2024", "45300", "0224-03-04"])
def test_one_odd_date_is_named(X, odd):
    with pytest.raises(InputError, match=f"'{odd}' is no date, or is written unlike"):
        read_studies(X.assign(visit=[*VISITS[1:].astype(str), odd]), covariates="visit")


def test_excels_serial_numbers_are_dates_in_a_column_of_dates(X):
    serials = [45291, 45323, 45355] * 4
    for written in (serials, [*serials[:-1], "2024-03-04"]):
        data = read_studies(X.assign(visit_date=written), covariates="visit_date")
        assert data.covariates["visit_date"].tolist() == VISITS.tolist()
    assert read_studies(X.assign(RunDate=serials), study="RunDate").study.iloc[0] == "2023-12-31"
    other = X.assign(income=serials, birth_date=np.arange(12) + 1950)
    numbers = read_studies(other, covariates="income,birth_date").covariates
    assert numbers.iloc[0].tolist() == [45291, 1950]
    unclaimed = X.assign(**{"Sample date": serials, "HLA-DOB": 5000 + X["TP53"]})
    assert read_studies(unclaimed).X.columns.tolist() == [*GENES, "HLA-DOB"]


def test_two_digit_years_are_in_the_past(X):
    born = read_studies(X.assign(born=["25/03/55", "30/11/69", "01/02/01"] * 4), covariates="born")
    assert born.covariates["born"].dt.year.tolist()[:3] == [1955, 1969, 2001]
    with pytest.raises(InputError, match="'25/03/22' could be in either century"):
        read_studies(X.assign(born=["25/03/22", "30/11/60"] * 6), covariates="born")


@pytest.mark.parametrize("names", [["1-1-1", "1-2-1"], ["Mar-21", "Apr-21"], ["1.2.3", "1.2.4"]])
def test_labels_that_only_resemble_dates_stay(X, names):
    assert read_studies(X.assign(a=names * 6), covariates="a").covariates["a"].tolist() == names * 6


def test_unclear_dates_can_name_batches(X):
    data = read_studies(X.assign(run=["01/02/2021", "1/2/2021", "3/2/2021"] * 4), study="run")
    assert data.study.value_counts().tolist() == [8, 4]
