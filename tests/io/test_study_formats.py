"""What instruments and pipelines write: known tools, long tables, and a file for each sample."""

import contextlib
import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from factorloom import InputError, read_studies
from factorloom.io.writers import write_csv

IDS = [f"K{i}" for i in range(1, 13)]
GENES = [f"{'ABCDE'[j % 5]}{'FGHIJKL'[j % 7]}{j}" for j in range(30)]
RNG = np.random.default_rng(0)
COUNTS = pd.DataFrame(RNG.poisson(np.geomspace(30, 9000, 30), (12, 30)), IDS, GENES)
SHEET = pd.DataFrame({"sample": IDS, "site": list("aab") * 4, "age": np.arange(12) * 3 + 30})[::-1]


@pytest.fixture
def save(tmp_path):
    def write(table, name="table.tsv", above="", **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(above + table.to_csv(**{"sep": "\t", "index": False, **options}), "utf-8")
        return path

    return write


def matrix(first="gene", form="{}", values=COUNTS, **described):
    """Features in rows, with the columns that describe them in front."""
    front = pd.DataFrame({first: GENES, **described})
    return front.join(values.T.reset_index(drop=True).rename(columns=form.format))


def long(sample="sample", feature="gene", value="value"):
    return COUNTS.rename_axis(index=sample, columns=feature).stack().reset_index(name=value)


def check(data, values=COUNTS, sheet=False):
    assert_array_equal(data.X, values)
    assert data.X.columns.tolist() == list(values.columns)
    assert data.warnings == []
    if sheet:
        assert data.study.tolist() == list("aab") * 4


WIDE = {
    "DIA-NN": matrix("Protein.Group", r"E:\raw\2024\{}.d", **{"Genes": "x", "N.Sequences": 3}),
    "Spectronaut": matrix("PG.ProteinGroups", "[1] {}.raw.PG.Quantity", **{"PG.Qvalue": 0.01}),
    "FragPipe": matrix("Protein", "{} MaxLFQ Intensity", **{"Protein ID": "x", "Length": 9}),
    "MZmine": matrix("row ID", "{}.mzML Peak area", **{"row m/z": 80.5, "row CCS": 1.5}),
    "featureCounts": matrix(
        "Geneid", "bam/{}/out.bam", Chr=1, Start=5, End=9, Strand="+", Length=4
    ),
    "MaxQuant's peptides": matrix("Sequence", "Intensity {}", Proteins="x", PEP=0.01, Mass=900.5),
    "FragPipe's peptides": matrix(
        "Peptide Sequence", "{} Intensity", **{"Protein": "x", "Protein ID": "x", "Charges": 2}
    ),
    "TMT-Integrator": matrix("Index", NumberPSM=3, MaxPepProb=0.9, ReferenceIntensity=20.5),
    "Proteome Discoverer": matrix("Accession", "Abundance: F1: {}", **{"# PSMs": 4, "MW": 9.5}),
    "GISTIC": matrix("Gene Symbol", **{"Locus ID": range(30), "Cytoband": "1p36"}),
    "BED": matrix(start=5, end=9).assign(chr="1p")[["chr", "start", "end", "gene", *IDS]],
    "cBioPortal": matrix("Hugo_Symbol", Entrez_Gene_Id=range(30)),
    "STAR's names": matrix(form="run_{}_Aligned.sortedByCoord.out.bam"),
}


@pytest.mark.parametrize("tool", WIDE)
def test_a_tools_matrix_with_and_without_a_sheet(save, tool):
    check(read_studies(save(WIDE[tool])))
    check(read_studies(save(WIDE[tool]), samples=SHEET), sheet=True)


def test_maxquant(save):
    lfq = COUNTS.mask(COUNTS < 35, 0)
    table = matrix("Protein IDs", "Intensity {}", 2 * COUNTS, Peptides="3;4", Intensity=9)
    table = table.join(matrix(form="LFQ intensity {}", values=lfq).iloc[:, 1:]).assign(id=range(30))
    table.loc[28, "Reverse"] = table.loc[29, "Potential contaminant"] = "+"
    path, kept = save(table), lfq.iloc[:, :28].replace(0, np.nan)
    check(read_studies(path), kept)
    for form in ("{}", "LFQ intensity {}"):
        sheet = SHEET.assign(sample=SHEET["sample"].map(form.format))
        check(data := read_studies(path, samples=sheet), kept, sheet=True)
    assert any(repr(GENES[29]) in note for note in data.notes)
    raw = SHEET.assign(sample="Intensity " + SHEET["sample"])
    for choice in ({"samples": raw}, {"values": "Intensity"}):
        check(read_studies(path, **choice), 2 * COUNTS.iloc[:, :28])


def test_the_sheet_says_which_columns_are_samples(save):
    path = save(matrix(form="{}", gc=0.4, hits="1;2").assign(K1_pvalue=0.5, baseMean=7.5))
    check(data := read_studies(path, samples=SHEET), sheet=True)
    assert any("'gc', 'hits', 'K1_pvalue', 'baseMean'" in note for note in data.notes)
    with pytest.raises(InputError, match="no row for the samples 'K12'"):
        read_studies(path, samples=SHEET[1:])
    assert (
        "'K3b'" in read_studies(matrix().rename(columns={"K3": "K3b"}), samples=SHEET).warnings[0]
    )
    path = save(matrix(gc=0.4))
    assert "'gc'" in read_studies(path).warnings[0]
    check(read_studies(path, exclude="gc"))


def test_gct(save):
    table = matrix("id", entrez=range(30), symbol="x").astype(str)
    facts = [["plate", "na", "na", *"aab" * 4], ["dose", "na", "na", *np.linspace(0.1, 5, 12)]]
    table = pd.concat([pd.DataFrame(facts, columns=table.columns), table])
    check(read_studies(save(table, "t.gct", "#1.3\n30\t12\t2\t2\n"), study="plate"), sheet=True)
    check(read_studies(save(matrix("Name", Description="na"), "t.gct", "#1.2\n30\t12\n")))


def test_cbioportals_sheet(save):
    sheet = SHEET.assign(age=["[Not Available]", *range(11)], sex="F")
    sheet.loc[10, "sex"] = "[Not Available]"
    path = save(sheet, above="#Id\tSite\tAge\tSex\n#STRING\tSTRING\tNUMBER\tSTRING\n#1\t1\t1\t1\n")
    data = read_studies(matrix(), samples=path, covariates="age,sex", drop_incomplete=True)
    check(data, COUNTS[:10])


def test_a_row_of_labels_is_set_aside_and_an_open_orientation_is_refused(save):
    table = matrix("Sample")
    labels = pd.DataFrame([["Label", *"xy" * 6]], columns=table.columns)
    data = read_studies(save(pd.concat([labels, table])))
    check(data)
    assert data.annotations["Label"].tolist() == [*"xy" * 6]
    scaled = (COUNTS - COUNTS.mean()) / COUNTS.std()
    for table in (matrix("Sample"), matrix(""), matrix("name", values=scaled.round(3))):
        with pytest.raises(InputError, match="--features-in rows or --features-in columns"):
            read_studies(save(table))
        assert read_studies(save(table), features_in="rows").X.shape == (12, 30)
    check(read_studies(save(COUNTS, index=True)))
    check(read_studies(save(matrix()[[*IDS, "gene"]])))
    check(read_studies(save(matrix(), index=True)))


@pytest.mark.parametrize("header", [IDS, ["ctrl_1", "ctrl_2", "dosed_1", "dosed_2"]])
@pytest.mark.parametrize("step", [1, 6])
def test_a_matrix_without_feature_names_is_not_read_sideways(save, header, step):
    values = COUNTS.iloc[: len(header), ::step].set_axis(header)
    path = save(values.T)
    with pytest.raises(InputError, match="--features-in rows"):
        read_studies(path)
    numbered = values.set_axis([str(j + 1) for j in range(values.shape[1])], axis=1)
    check(read_studies(path, features_in="rows"), numbered)
    check(read_studies(path, samples=pd.DataFrame({"sample": header})), numbered)
    check(read_studies(save(values, "upright.tsv")), values)
    with pytest.raises(InputError, match="no column of feature names"):
        read_studies([path, save(values.T.add_prefix("b"), "b.tsv")], features_in="rows")


def test_a_header_like_samples_leaves_it_open_where_the_values_tell_nothing(save):
    scaled = ((COUNTS - COUNTS.mean()) / COUNTS.std()).set_axis([f"S{i}" for i in range(12)])
    for path in (save(scaled.T), save(scaled.T[:5], "few.tsv", index=True)):
        with pytest.raises(InputError, match="--features-in rows"):
            read_studies(path)


def test_an_id_of_the_features_does_not_make_them_samples(save):
    with pytest.raises(InputError, match="--features-in rows"):
        read_studies(save(matrix("clade_name", NCBI_tax_id="2|1239")))


def test_a_second_measurement_is_no_second_sample(save):
    p_values = matrix(form="{}.Detection Pval", values=1 / COUNTS).iloc[:, 1:]
    path = save(matrix("ID_REF", "{}.AVG_Signal").join(p_values))
    with pytest.raises(InputError, match="--values"):
        read_studies(path)
    for options in ({"values": "AVG_Signal"}, {"samples": SHEET}):
        check(read_studies(path, **options))
    path = save(matrix(pvalue=0.01, padj=0.2))
    with pytest.raises(InputError, match=r"'pvalue', 'padj' have another range.*--exclude"):
        read_studies(path)
    check(read_studies(path, exclude="pvalue,padj"))


@pytest.mark.parametrize("name", ["npx.csv", "npx.xlsx"])
def test_olinks_wide_export(tmp_path, name):
    npx = np.log2(COUNTS).round(3)
    rows = [
        ["A project", "NPX Manager"],
        ["NPX data"],
        ["Panel", *["Olink Inflammation"] * 33],
        ["Assay", GENES[0], *GENES[:1], *GENES[2:], "Plate ID", "QC Warning", "Inc Ctrl 1"],
        ["Uniprot ID", *["P05231"] * 30],
        ["OlinkID", *(f"OID{j}" for j in range(30))],
        [],
        *([i, *npx.loc[i], p, "Pass", 0.1] for i, p in zip(IDS, "aab" * 4, strict=True)),
        ["CONTROL_SAMPLE 1", *[2.5] * 30, "a", "Pass", 0.2],
        [],
        ["LOD", *[0.5] * 30],
        ["Missing Data freq.", *["3%"] * 30],
    ]
    write = pd.DataFrame.to_csv if name == "npx.csv" else pd.DataFrame.to_excel
    write(pd.DataFrame(map(pd.Series, rows)), tmp_path / name, header=False, index=False)
    npx.columns = [f"{GENES[0]}_OID0", f"{GENES[0]}_OID1", *GENES[2:]]
    check(read_studies(tmp_path / name, study="Plate ID"), npx, sheet=True)
    check(read_studies(tmp_path / name, samples=SHEET), npx, sheet=True)


def test_tables_without_a_header(save):
    totals = pd.DataFrame([["__no_feature", *range(12)]], columns=matrix().columns)
    data = read_studies(save(pd.concat([matrix(), totals]), header=False))
    check(data)
    assert data.X.index[0] == "1"
    for options in ({}, {"features_in": "rows"}, {"samples": SHEET}):
        with pytest.raises(InputError, match="has no header"):
            read_studies(save(matrix(), header=False), **options)
    numbers = dict(zip(IDS, RNG.permutation(12) + 500, strict=True))
    check(read_studies(save(matrix().rename(columns=numbers))))


def one_sample(kind, counts):
    top = pd.DataFrame({"a": ["N_unmapped", "N_ambiguous"], "b": 5, "c": 5, "d": 5})
    columns = {
        "salmon": {"Name": GENES, "EffectiveLength": 9.5, "TPM": 0.5, "NumReads": counts + 0.25},
        "kallisto": {"target_id": GENES, "eff_length": 9.5, "est_counts": counts + 0.25, "tpm": 1},
        "StringTie": {"Gene ID": GENES, "Coverage": 2.5, "FPKM": 0.5, "TPM": counts},
        "HTSeq": {"a": [*GENES, "__ambiguous"], "b": [*counts, 7]},
        "STAR": {"a": GENES, "b": counts, "c": 1, "d": 2},
        "plain": {"gene": GENES, "count": counts},
    }
    table = pd.DataFrame(columns[kind])
    return pd.concat([top, table]) if kind == "STAR" else table


@pytest.mark.parametrize("kind", ["salmon", "kallisto", "StringTie", "HTSeq", "STAR", "plain"])
@pytest.mark.parametrize("name", ["{}/quant.sf", "{}.counts.txt"])
def test_a_file_for_each_sample(save, kind, name):
    tables = [one_sample(kind, row) for row in COUNTS.to_numpy()]
    tables[3] = tables[3] if kind == "STAR" else tables[3][::-1]
    header = kind not in ("HTSeq", "STAR")
    paths = [save(t, name.format(i), header=header) for t, i in zip(tables, IDS, strict=True)]
    check(data := read_studies(paths))
    assert data.study is None
    check(read_studies(paths, samples=SHEET), sheet=True)
    assert_array_equal(read_studies(paths[0]).X, COUNTS[:1]) if kind != "plain" else None


def test_files_with_several_measures_of_one_sample(save):
    tables = {
        i: pd.DataFrame({"gene": GENES, "fpkm": row / 7, "n": row}) for i, row in COUNTS.iterrows()
    }
    paths = [save(table, f"{name}.tsv") for name, table in tables.items()]
    with pytest.raises(
        InputError, match="If each file is one sample, name its column with --values"
    ):
        read_studies(paths)
    check(read_studies(paths, values="n"))


@pytest.mark.parametrize(
    "names",
    [("sample", "gene", "value"), ("cell_type", "gene", "n"), ("patient_id", "marker", "level")],
)
def test_long_tables(save, names):
    table = long(*names)
    check(read_studies(save(table[list(names[::-1])])))
    check(read_studies(table, samples=SHEET), sheet=True)
    check(read_studies(table.drop(index=40)), COUNTS.mask(np.arange(360).reshape(12, 30) == 40))


def test_a_long_table_with_facts_views_and_limits():
    table = long(feature="feature").astype({"value": str})
    table["group"], table["view"] = np.repeat([*"aab" * 4], 30), (["x"] * 20 + ["y"] * 10) * 12
    table.loc[0, "value"] = "<5"
    data = read_studies(table, study="group")
    assert data.views.tolist() == ["x"] * 20 + ["y"] * 10
    assert (data.study.tolist(), data.limits.tolist()) == ([*"aab" * 4], [5])


def test_a_long_table_that_leaves_its_columns_open():
    table = long("mouse", "marker", "level")
    with pytest.raises(InputError, match="--long SAMPLE,FEATURE,VALUE"):
        read_studies(table)
    check(read_studies(table, long="mouse,marker,level"))
    for other in (
        table.assign(q=0.5),
        long().assign(gene=[*range(30)] * 12).rename(columns={"gene": "k"}),
    ):
        with pytest.raises(InputError, match="--long SAMPLE,FEATURE,VALUE"):
            read_studies(other)
    with pytest.raises(InputError, match=f"several values for the sample 'K1' .* '{GENES[0]}'"):
        read_studies(pd.concat([table, table[:1].assign(level=1)]), long="mouse,marker,level")


def test_long_reports_of_olink_and_diann(save):
    table = long("SampleID", "Assay", "NPX").assign(OlinkID=[*range(30)] * 12, LOD=0.5, PlateID=1)
    control = table[:30].assign(SampleID="CONTROL_SAMPLE_AS 1")
    both = pd.concat([table, control]).replace(GENES[1], GENES[0])
    names = {GENES[0]: f"{GENES[0]}_0", GENES[1]: f"{GENES[0]}_1"}
    check(read_studies(save(both, sep=";"), samples=SHEET), COUNTS.rename(columns=names), True)
    report = long("Run", "Protein.Group", "PG.MaxLFQ")
    check(read_studies(save(pd.concat([report.assign(RT=1.5), report.assign(RT=2.5)]))))


def test_ensembl_versions_between_tables_and_against_a_model():
    def versioned(suffix):
        return COUNTS.set_axis([f"ENSG{j:011d}{suffix}" for j in range(30)], axis=1)

    old, new = versioned(".3")[:6], versioned(".12")[6:]
    check(read_studies([old.T, new.T]), versioned(".3"))
    check(read_studies(new.T, features=versioned("").columns), versioned("")[6:])


def test_tcga_aliquots_against_patients_samples_and_other_assays():
    patients = [f"TCGA-A{i % 3}-{1000 + i}" for i in range(12)]

    def aliquots(end):
        return COUNTS.set_axis([f"{patient}-{end}".replace("-", ".") for patient in patients])

    for end in ("", "-01"):
        sheet = SHEET.assign(sample=[patient + end for patient in patients[::-1]])
        check(read_studies(aliquots("01A-11R-A1-07").T, samples=sheet), sheet=True)
    paired = pd.concat([aliquots("01A"), aliquots("11A") + 1])
    data = read_studies(paired.T, samples=SHEET.assign(sample=patients[::-1]))
    assert data.study.tolist() == [*"aab" * 8]
    assays = {"mrna": aliquots("01A-11R"), "protein": aliquots("01A-21-A13").add_prefix("p")}
    assert read_studies(assays).X.shape == (12, 60)


def test_ids_are_not_matched_by_chance():
    numbered = SHEET.assign(sample=range(1, 13))
    with pytest.raises(InputError, match=r"no sample id in common.*'12'.*'ctrl_K12'"):
        read_studies(matrix(form="ctrl_{}"), samples=numbered)
    twice = matrix(form="{}_count").join(matrix(form="{}_tpm").iloc[:, 1:])
    with pytest.raises(InputError, match="match the same rows"):
        read_studies(twice, samples=SHEET)


def test_repeated_symbols(save):
    path = save(matrix().replace(GENES[1], GENES[0]))
    with pytest.raises(InputError, match=f"repeats the feature '{GENES[0]}'.*--duplicates"):
        read_studies(path)
    check(read_studies(path, exclude=GENES[0]), COUNTS.iloc[:, 2:])
    pair = COUNTS.iloc[:, :2]
    for how, merged in {
        "sum": pair.sum(axis=1),
        "mean": pair.mean(axis=1),
        "first": pair[GENES[0]],
    }.items():
        check(read_studies(path, duplicates=how), COUNTS.drop(columns=GENES[1]).assign(AF0=merged))


def test_further_missing_markers(save):
    written, wanted = COUNTS.astype(object), COUNTS.astype(float)
    written.iloc[0, :3], wanted.iloc[0, :3] = ["n.d.", "-999.0", 0], np.nan
    path = save(written.assign(dose=[0, 1] * 6), index=True)
    with pytest.raises(InputError, match=r"line 2, column 'AF0': 'n.d.'.*--missing"):
        read_studies(path)
    data = read_studies(path, missing="n.d.,-999,0", covariates="dose")
    check(data, wanted)
    assert data.covariates["dose"].sum() == 6


@pytest.mark.parametrize("odd", [["MYC", "ACTB", "XIST"], ["glucose", "lactate", "alanine"]])
def test_a_name_unlike_the_others_is_still_a_feature(odd):
    names = [f"PC {j}:{j % 4}" for j in range(100)]
    for order in ([*odd, *names], [*names, *odd]):
        assert (
            list(read_studies(pd.DataFrame(RNG.normal(size=(20, 103)), columns=order)).X) == order
        )


def test_labels_follow_one_rule_and_results_read_back(tmp_path):
    sites = ["Oslo", "\uff2f\uff53\uff4c\uff4f", "7", " 7.0", "-neg", "-neg"] * 2
    table = COUNTS.rename(columns={GENES[0]: "-CT1"}, index={"K1": "=K1"})
    write_csv(table.assign(site=sites), tmp_path / "t.csv")
    check(data := read_studies(tmp_path / "t.csv"), table)
    assert (data.X.index[0], set(data.study)) == ("=K1", {"Oslo", "7", "-neg"})


def test_options_settle_what_a_file_leaves_open(save):
    path = save(pd.DataFrame({"sample": IDS, "a": "1,250", "day": "01/02/2024"}))
    with pytest.raises(InputError, match="--decimal"):
        read_studies(path)
    for mark, value in ((",", 1.25), (".", 1250)):
        data = read_studies(path, decimal=mark, covariates="day", date_format="%d/%m/%Y")
        assert (data.X.iloc[0, 0], data.covariates["day"].iloc[0].month) == (value, 2)
    check(read_studies(save(matrix(), sep="~"), delimiter="~"))


@pytest.mark.filterwarnings("ignore")
def test_lazy_anndata(tmp_path):
    anndata = pytest.importorskip("anndata", minversion="0.12")
    obs = pd.DataFrame({"site": list("aab") * 4}, IDS)
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(COUNTS.astype(float), obs).write_zarr(tmp_path / "t.zarr")
    check(read_studies(anndata.experimental.read_lazy(tmp_path / "t.zarr")), sheet=True)


def test_damaged_files_are_read_or_refused_but_never_crash(tmp_path, seeds=range(150)):
    tables = [*WIDE.values(), long(), one_sample("salmon", COUNTS.iloc[0].to_numpy())]
    texts = [table.iloc[:40, :7].to_csv(sep="\t", index=False) for table in tables]
    texts.append(COUNTS.iloc[:, :3].assign(day="2024-01-31", site="a").to_csv(sep=";"))
    texts.append("Assay,A,B,Plate ID\nOlinkID,OID1,OID2,\nK1,1.5,2,a\nK2,3,4.5,b\nLOD,1,1,\n")
    texts.append(COUNTS.T[:8].assign(date=45300).to_csv(index=False))
    pieces = [*'\t\n\r;,"#.-< é\0', "", "NA", "<LOD", "1,5", "1e999", "\n\n", "K1", "#1.3\n3\t2\n"]
    for seed in seeds:
        rng = random.Random(seed)
        text = rng.choice(texts)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(min(len(text), rng.choice([60, 9999])) + 1)
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 5, 40, 9999]) :]
        (path := tmp_path / "t.txt").write_text(text, rng.choice(["utf-8", "cp1252"]))
        options = rng.choice(
            [
                {},
                {"samples": SHEET},
                {"samples": path},
                {"features_in": "rows"},
                {"covariates": "day"},
                {"study": "date"},
            ]
        )
        with contextlib.suppress(InputError):
            X = read_studies(rng.choice([path, [path, COUNTS]]), **options).X
            assert X.index.is_unique and X.columns.is_unique, seed
