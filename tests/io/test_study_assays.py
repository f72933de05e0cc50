"""Several assays of the same samples, detection limits and subjects."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from factorloom import InputError, read_studies

IDS = pd.Index([f"T{7 * i + 100}-a" for i in range(12)], name="sample")
GENES = [f"G{j}" for j in range(30)]


def table(names, ids=IDS, seed=0):
    values = np.random.default_rng(seed).uniform(1, 9, (len(ids), len(names))).round(3)
    return pd.DataFrame(values, ids, names)


@pytest.fixture
def assays():
    return {"mrna": table(GENES), "protein": table(["P1", "P2", "P3", "P4"], IDS[:2:-1], seed=1)}


@pytest.fixture
def sheet():
    facts = {"batch": list("ab") * 6, "age": np.arange(40.0, 52), "patient": list("uvwxyz") * 2}
    return pd.DataFrame(facts, IDS)


@pytest.mark.parametrize("turned", [(), ("mrna",), ("mrna", "protein")])
@pytest.mark.parametrize("with_sheet", [False, True])
def test_assays_are_joined_by_sample(tmp_path, assays, sheet, turned, with_sheet):
    paths = [tmp_path / f"{name}.csv" for name in assays]
    for path, own in zip(paths, assays.values(), strict=True):
        (own.T if path.stem in turned else own).rename_axis(None).to_csv(path)
    data = read_studies(paths, samples=sheet if with_sheet else None)
    assert_frame_equal(data.X, assays["mrna"].join(assays["protein"]))
    assert data.views.tolist() == ["mrna"] * 30 + ["protein"] * 4
    assert data.study.equals(sheet["batch"]) if with_sheet else data.study is None
    assert any("as assays of the same 12 samples" in note for note in data.notes)
    assert any("without the assay 'protein': 'T100-a'" in note for note in data.notes)


def test_facts_come_from_any_assay_and_must_agree(assays, sheet):
    first, second = (own.join(sheet[["batch", "age"]]) for own in assays.values())
    second.index = second.index.str.replace("-", ".")  # as R writes them
    data = read_studies([first[:-1], second], covariates="age")
    assert data.X.shape == (12, 34)
    assert data.covariates["age"].tolist() == sheet["age"].tolist()
    assert data.study.tolist() == sheet["batch"].tolist()
    assert "age" in read_studies([first, second]).annotations
    with pytest.raises(InputError, match="both have a column 'age', and they differ"):
        read_studies([first, second.assign(age=1)], covariates="age")


def test_a_gene_in_two_assays_is_told_apart_in_the_fit_and_later(assays):
    mrna, protein = assays["mrna"], table(GENES[:4], seed=1)
    data = read_studies({"mrna": mrna, "protein": protein})
    assert_frame_equal(data.X, mrna.add_prefix("mrna:").join(protein.add_prefix("protein:")))
    assert read_studies(data.X).views.equals(data.views)
    fitted = data.X.columns
    assert_frame_equal(read_studies([protein, mrna], features=fitted).X[fitted], data.X)
    for alone in (protein, protein.T, {"new protein": protein}):
        later = read_studies(alone, features=fitted)
        assert_frame_equal(later.X, data.X.iloc[:, 30:])
    assert read_studies({"mrna": mrna[GENES[:4]]}, features=fitted).X.columns.equals(fitted[:4])


def test_assays_of_the_very_same_genes_need_the_option_and_their_names():
    tables = {"mrna": table(GENES), "protein": table(GENES, seed=1)}
    assert read_studies(tables).X.shape == (24, 30)
    fitted = read_studies(tables, views=True).X.columns
    assert read_studies(tables, features=fitted).X.shape == (12, 60)
    with pytest.raises(InputError, match="any of the model's assays"):
        read_studies(tables["protein"], features=fitted)


@pytest.mark.parametrize("names", [GENES, GENES[:5], [*GENES[5:], "H1", "H2"]])
def test_studies_that_count_their_samples_alike_stay_studies(names):
    ids = pd.Index(range(1, 13), name="sample")
    data = read_studies({"a": table(GENES, ids), "b": table(names, ids, seed=1)})
    assert data.views is None
    assert data.study.tolist() == ["a"] * 12 + ["b"] * 12


def test_open_cases_are_refused_until_the_option_settles_them():
    half = [table(GENES[:20]), table(GENES[10:], seed=1)]
    levels = [table(GENES[k::2], IDS.rename(None)) + 9 * np.arange(15) for k in (0, 1)]
    for tables, as_assays, as_studies in ((half, 40, 24), (levels, 30, 30)):
        with pytest.raises(InputError, match="--views or --no-views"):
            read_studies(tables)
        assert read_studies(tables, views=True).X.shape == (12, as_assays)
        assert len(read_studies(tables, views=False).X) == as_studies
    turned = [levels[0].T.rename_axis("sample").add_prefix(study) for study in "ab"]
    assert read_studies(turned).X.shape == (24, 15)  # the corner names the header
    with pytest.raises(InputError, match="--views needs"):
        read_studies([half[0][:6], half[0][6:]], views=True)


def test_the_assay_in_front_of_a_name():
    def views(first, second, **options):
        names = [f"{front}_{gene}" for front in (first, second) for gene in GENES[:3]]
        found = read_studies(table(names), **options).views
        return found if found is None else found.tolist()

    assert views("RNA", "protein") == ["RNA"] * 3 + ["protein"] * 3
    assert views("RNA", "protein", views=False) is views("PC", "TG") is views("rna", "x") is None
    assert views("PC", "TG", views=True) == ["PC"] * 3 + ["TG"] * 3


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet", None])
@pytest.mark.parametrize("turn", [False, True])
def test_values_below_a_limit_are_censored(tmp_path, name, turn):
    X = table(GENES[:6])
    written = X.astype(str)
    written.iloc[:, 0] = "<0.2"
    written.iloc[:7, 1] = ["<LOD", "< LOD", "<loq", "BLQ", "BLOQ", "below LOD", "<\xa0LLOQ"]
    written.iloc[:4, 2] = ["<0.05", "≤ 0.5", "BLQ (<0.1)", "0.3"]
    written.iloc[:2, 3] = ["NA", "<1e-2"]
    source = written.T.rename_axis("gene") if turn else written
    if name:
        getattr(source, "to_" + name[2:].replace("xlsx", "excel"))(tmp_path / name)
    data = read_studies(tmp_path / name if name else source)
    least = X["G1"][7:].min()
    assert data.limits.drop("G1").to_dict() == {"G0": 0.2, "G2": 0.5, "G3": 0.01}
    assert 0.99 * least < data.limits["G1"] < least
    assert data.censored.sum().tolist() == [12, 7, 4, 1, 0, 0]
    X.iloc[0, 3] = np.nan
    assert_frame_equal(data.X, X.mask(data.censored, data.limits, axis=1))
    assert any("24 of 72" in note and "1 are numbers" in note for note in data.notes)


def test_limits_with_decimal_commas_and_under_the_header_that_r_writes(tmp_path):
    rows = ["s1;s2;s3", "A;<LOD;<LOD;<LOD", "B;<0,05;2,5;3", "C;1,5;2;4", "D;0;BLQ;7"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    data = read_studies(tmp_path / "t.csv", features_in="rows")
    assert data.limits.to_dict() == pytest.approx({"A": 1.5, "B": 0.05, "D": 7}, rel=0.002)
    assert data.censored.sum().tolist() == [3, 1, 0, 2]
    assert any("'A' are below an unstated limit" in warning for warning in data.warnings)


def test_limits_follow_their_features_through_studies_and_assays():
    low, high = (table(GENES[:9], seed=seed).astype(object) for seed in (0, 1))
    low.iloc[0], high.iloc[1, 0] = "<0.1", "<0.5"
    data = read_studies([low[:6], high[:6].rename(columns=str.lower)])
    assert data.limits.tolist() == [0.5] + [0.1] * 8
    assert data.censored.sum(axis=1).tolist() == [9, *[0] * 6, 1, *[0] * 4]
    data = read_studies({"a": high, "b": low[["G0"]]})
    assert data.limits.to_dict() == {"a:G0": 0.5, "b:G0": 0.1}


@pytest.mark.parametrize(
    "text", ["feature,limit\ng0,3\nG1,4.5", "G0;3\nG1;4,5", ",0\nG0,3\nG1,4.5"]
)
def test_declared_limits(tmp_path, text):
    X = table(GENES[:3])
    (tmp_path / "limits.csv").write_text(text)
    for limits in (tmp_path / "limits.csv", {"G0": 3, "G1": 4.5}):
        data = read_studies(X, limits=limits, log=True)
        assert data.limits.to_dict() == {"G0": np.log1p(3), "G1": np.log1p(4.5)}
        assert_frame_equal(data.X, np.log1p(X.clip([3, 4.5, 0])))
        assert_frame_equal(data.censored, X <= [3, 4.5, 0])
    assert_frame_equal(read_studies(X, limits=2).censored, X <= 2)
    assert read_studies(X).limits is read_studies(X).censored is None
    assert "'H1'" in read_studies(X, limits={"G0": 3, "H1": 1}).warnings[0]
    with pytest.raises(InputError, match="limits for 'H1', which are no features"):
        read_studies(X, limits={"H1": 1})
    assert read_studies(X, features=pd.Index(["G0", "H1"]), limits={"H1": 1}).limits is None


def test_age_groups_are_labels_and_no_limits():
    data = read_studies(table(GENES).assign(band=["<40", "<60"] * 6), covariates="band")
    assert (set(data.covariates["band"]), data.limits) == ({"<40", "<60"}, None)


@pytest.mark.parametrize("layout", ["no ids", "beside", "sheet", "in both", "turned"])
def test_subjects_are_neither_features_nor_ids(sheet, layout):
    X = table(GENES)
    both = sheet[["patient"]].join(X).reset_index()[["patient", "sample", *GENES]]
    source, samples = {
        "no ids": (both.drop(columns="sample"), None),
        "beside": (both.rename(columns={"sample": "specimen"}), None),
        "sheet": (X.T, sheet),
        "in both": (both.rename(columns={"sample": "specimen"}), both[["patient", "sample"]]),
        "turned": (sheet[["patient"]].join(X).T, None),
    }[layout]
    data = read_studies(source, samples=samples, subject="Patient")
    np.testing.assert_array_equal(data.X, X)
    assert data.subject.tolist() == sheet["patient"].tolist()


def test_a_sample_without_its_subject_is_refused_or_dropped():
    X = table(GENES).assign(animal=[None, *range(11)])
    with pytest.raises(InputError, match="'animal' has no value for the samples 'T100-a'"):
        read_studies(X, subject="animal")
    data = read_studies(X, subject="animal", drop_incomplete=True)
    assert (data.X.shape, data.subject.iloc[0]) == ((11, 30), "0")


@pytest.mark.parametrize("sheet_name", [None, "brca_samples.csv"])
def test_three_real_assays(public_data, sheet_name):
    folder = public_data / "studies/omics"
    data = read_studies(sorted(folder.glob("brca*.gz")), samples=sheet_name and folder / sheet_name)
    assert (len(data.X), data.study, data.warnings) == (150, None, [])
    assert data.views.value_counts().tolist() == [200, 184, 142]
