"""Tables as spot detectors and scripts write them, and ids that only their places can judge."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
import shapely
from typer.testing import CliRunner

import factorloom as fl
from factorloom.cli.app import app
from factorloom.cli.cell_work import chosen_genes
from factorloom.errors import InputError
from factorloom.io.writers import write_csv

GENES = ["ACTB", "CD4", "MALAT1"]


def image(n_cells=9, n_outside=0, outside=0, seed=0, first=1, size=60):
    """Round cells of radius 10 on a grid, in random order."""
    rng = np.random.default_rng(seed)
    side = int(np.ceil(n_cells**0.5))
    centres = 15 + 30 * (np.arange(n_cells) % side) + 1j * (15 + 30 * (np.arange(n_cells) // side))
    cell = np.repeat(np.arange(n_cells), size)
    at = centres[cell] + 9.5 * rng.random(len(cell)) ** 0.5 * np.exp(7j * rng.random(len(cell)))
    loose = 30 * side * rng.random((9 * n_outside, 2)) @ [1, 1j]
    at = np.append(at, loose[np.abs(loose[:, None] - centres).min(axis=1) > 11][:n_outside])
    frame = pd.DataFrame({"x": at.real, "y": at.imag, "z": rng.integers(6, size=len(at))})
    frame["gene"] = rng.choice(GENES, len(at))
    frame["cell"] = [*map(str, cell + first), *[str(outside)] * n_outside]
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def outlines(frame):
    return {
        cell: shapely.MultiPoint(own[["x", "y"]].to_numpy()).convex_hull.buffer(0.1)
        for cell, own in frame[frame["cell"] != "0"].groupby("cell")
    }


def counts(source, **options):
    found = fl.read_molecules(source, **options).to_pandas()
    return len(found), found["cell"].nunique(), found["gene"].nunique(), found["sample"].nunique()


@pytest.mark.parametrize("outside", [0, "NA", "nan", "None", "background", -2])
@pytest.mark.parametrize(("n_cells", "n_outside"), [(1, 40), (2, 30), (9, 20), (100, 30_000)])
def test_background_is_known_by_where_it_lies(outside, n_cells, n_outside):
    molecules = fl.read_molecules(image(n_cells, n_outside, outside))
    assert molecules.dropped == {"unassigned": n_outside}
    assert len(molecules.cell_table) == n_cells
    assert repr(str(outside)) in molecules.notes[0]


@pytest.mark.parametrize(("outside", "marker"), [(255, "255"), ("000", "000"), ("{}_0", "*_0")])
def test_background_under_a_usual_id_is_refused_and_the_advice_works(outside, marker):
    fields = [image(9, 200, str(outside).format(n), seed=n, first=10 * n) for n in (1, 2)]
    frame = pd.concat([fields[0], fields[1].assign(x=fields[1]["x"] + 90)])
    with pytest.raises(InputError, match=re.escape(f"unassigned=[{marker!r}]")):
        counts(frame)
    assert counts(frame, unassigned=[marker]) == (1080, 18, 3, 1)
    assert counts(frame, unassigned=[-1])[0] == 1480
    assert counts(image().replace({"cell": {"1": str(outside)}}))[1] == 9


@pytest.mark.parametrize("ascending", [True, False])
def test_background_is_found_at_either_end_of_a_sorted_file(tmp_path, monkeypatch, ascending):
    monkeypatch.setattr("factorloom.io.tables.BATCH_ROWS", 100)
    monkeypatch.setattr("factorloom.io.molecules.cell_ids._ROWS_EXAMINED", 200)
    image(16, 900).sort_values("cell", ascending=ascending).to_parquet(tmp_path / "m.parquet")
    assert counts(tmp_path / "m.parquet") == (960, 16, 3, 1)


@pytest.mark.parametrize("name", ["0", "NA"])
@pytest.mark.parametrize("form", ["usual", "large", "with a stray", "stacked", "alone"])
def test_a_real_cell_stays_one_whatever_its_id(name, form):
    frame = image(1 if form == "alone" else 9).replace({"cell": {"1": name}})
    own = frame["cell"] == name
    if form == "large":
        frame.loc[own, ["x", "y"]] = 4 * frame.loc[own, ["x", "y"]] - 120
    elif form == "with a stray":
        frame.loc[own.idxmax(), ["x", "y"]] = 5000
    elif form == "stacked":
        frame[["x", "y"]] -= frame.groupby("cell")[["x", "y"]].transform("mean")
        frame.loc[own, ["x", "y"]] *= 2
        frame = pd.concat([frame, *[frame[own]] * 3])
    molecules = fl.read_molecules(frame)
    assert name in molecules.cell_names
    assert not molecules.dropped


@pytest.mark.parametrize("name", ["tile", "ImageNumber", "Aufnahme"])
@pytest.mark.parametrize("first", [1, 15])
@pytest.mark.parametrize("stitched", [True, False])
def test_ids_that_start_again_are_refused_and_the_advice_works(name, first, stitched):
    one, two = image(20, 99), image(20, 99, seed=1, first=first)
    two = two.assign(x=two["x"] + 150) if stitched else two.assign(x=two["y"], y=150 - two["x"])
    frame = pd.concat([one.assign(**{name: 1}), two.assign(**{name: 2})])
    frame["kind"] = np.where(frame["x"] // 30 % 2, "T", "B")
    with pytest.raises(InputError, match=rf"columns=\{{'field': '{name}'\}}"):
        counts(frame)
    assert counts(frame, columns={"field": name}) == (2400, 40, 3, 1)
    assert counts(frame, columns={"field": None}, unassigned=0)[1] == 19 + first


@pytest.mark.parametrize("first", [1, 40])
@pytest.mark.parametrize("n_fields", [2, 6])
@pytest.mark.parametrize("stitched", [True, False])
def test_ids_that_start_again_need_no_column_to_be_noticed(first, n_fields, stitched):
    fields = [image(100, seed=n, size=20) for n in range(n_fields)]
    rng = np.random.default_rng(0)
    for n, field in enumerate(fields[1:], 1):
        field["x"] += 300 * n * stitched
        ids = first + rng.permutation(field["cell"].nunique())
        field["cell"] = ids[field["cell"].astype(int) - 1].astype(str)
    with pytest.raises(InputError, match=r"far apart.*columns=\{'field': None\}"):
        counts(pd.concat(fields))
    assert counts(pd.concat(fields), columns={"field": None})[0] == sum(map(len, fields))


@pytest.mark.parametrize("shift", [10, 20])
def test_ids_that_start_again_are_noticed_where_cells_touch(shift):
    one, two = (image(25, seed=seed).assign(Aufnahme=seed) for seed in (0, 1))
    frame = pd.concat([one, two.assign(x=two["x"] + shift * 1.5, y=two["y"])])
    for axis in "xy":  # each cell grows until it meets its neighbours
        middle = frame.groupby(["cell", "Aufnahme"])[axis].transform("mean")
        frame[axis] = middle + 1.6 * (frame[axis] - middle)
    with pytest.raises(InputError, match="'Aufnahme'"):
        counts(frame)


def test_cells_of_two_foci_are_cells():
    frame = image(25)
    offset = frame[["x", "y"]] % 30 - 15
    frame[["x", "y"]] -= 0.95 * offset
    frame["x"] += 8 * np.sign(offset["y"])
    assert counts(frame) == (1500, 25, 3, 1)


def test_an_instruments_names_do_not_vouch_for_a_scripts_ids():
    frame = image(9, 50).rename(columns={"x": "global_x", "y": "global_y"})
    assert counts(frame) == (540, 9, 3, 1)
    moved = frame.assign(global_x=frame["global_x"] + 500, part="b")
    with pytest.raises(InputError, match="'part'"):
        counts(pd.concat([frame.assign(part="a"), moved]))


def test_ids_that_start_again_at_two_levels():
    parts = [
        image(4).assign(well=well, tile=tile, x=lambda t, n=2 * well + tile: t["x"] + 99 * n)
        for well in (0, 1)
        for tile in (0, 1)
    ]
    with pytest.raises(InputError, match=r"columns=\{'sample': 'well'\}"):
        counts(pd.concat(parts), columns={"field": "tile"})
    assert counts(pd.concat(parts), columns={"field": "tile", "sample": "well"})[1] == 16


def test_parts_of_one_cell_are_not_taken_for_cells():
    frame = image(25, size=200)
    offset = frame[["x", "y"]] % 30 - 15
    frame = frame.assign(
        fov=(frame["x"] > 47).astype(int),
        compartment=np.where(np.hypot(offset["x"], offset["y"]) < 3, "nucleus", "cytoplasm"),
        channel=frame["gene"].str.len(),
        focus=np.where(offset["x"].abs() > 8, np.sign(offset["x"]), np.nan),
    )
    assert counts(frame.sort_values(["focus", "compartment"])) == (5000, 25, 3, 1)


def test_starfish_drops_what_it_did_not_decode(tmp_path):
    frame = image(9, 50, "nan").rename(columns={"gene": "target", "cell": "cell_id"})
    frame["passes_thresholds"] = frame.index % 10 > 0
    frame.loc[frame.index % 7 == 0, "target"] = "nan"
    frame.to_csv(tmp_path / "decoded.csv")
    good = frame["passes_thresholds"] & (frame[["target", "cell_id"]] != "nan").all(axis=1)
    assert counts(tmp_path / "decoded.csv") == (good.sum(), 9, 3, 1)


def test_trackmate_has_four_header_rows(tmp_path):
    frame = image(9, 50)
    head = "LABEL,QUALITY,POSITION_X,POSITION_Y\n" + "Label,Quality,X,Y\n" * 2 + ",(q),(um),(um)\n"
    rows = frame.assign(label="ID1", quality=3)[["label", "quality", "x", "y"]]
    (tmp_path / "ACTB.csv").write_text(head + rows.to_csv(header=False, index=False))
    molecules = fl.read_molecules(tmp_path / "ACTB.csv", outlines=outlines(frame))
    assert counts(molecules) == (540, 9, 1, 1)
    assert (molecules.formats, molecules.n_read) == (["TrackMate"], 590)


def test_a_table_without_a_header_loses_no_row(tmp_path):
    frame, path = image(), tmp_path / "A1_results.txt"
    frame.assign(cell="").to_csv(path, sep="\t", header=False, index=False)
    found = fl.read_molecules(path, outlines=outlines(frame)).to_pandas()
    assert found[list(frame)].astype(frame.dtypes).equals(frame)
    frame[["y", "x", "gene", "cell"]].to_csv(path, header=False, index=False)
    with pytest.raises(InputError, match="no header"):
        counts(path)
    found = fl.read_molecules(path, columns={"x": 2, "y": 1, "gene": 3, "cell": 4}).to_pandas()
    assert found["x"].tolist() == frame["x"].tolist()


def gene_files(folder, frame, columns, prefix="", **options):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{prefix}{gene}.csv" for gene in GENES]
    for path, (_, own) in zip(paths, frame.groupby("gene"), strict=True):
        own.assign(t=1, c=1, intensity=own["x"])[columns].to_csv(path, index=False, **options)
    return paths


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["z", "y", "x"], {"sep": ";", "header": False}),
        (["x", "y", "z", "t", "c", "intensity"], {}),
        (["y", "x", "intensity"], {}),
    ],
)
def test_a_file_for_each_gene(tmp_path, columns, options):
    frame = image(8, 50)
    one, two = (gene_files(tmp_path / name, frame, columns, **options) for name in ("a", "b"))
    found = fl.read_molecules(one, outlines=outlines(frame)).to_pandas()
    expected = frame[frame["cell"] != "0"].sort_values("x")[["gene", "cell"]]
    assert (found.sort_values("x")[["gene", "cell"]].to_numpy() == expected.to_numpy()).all()
    assert counts(one + two, outlines=[outlines(frame), outlines(frame)]) == (960, 16, 3, 2)
    named = fl.read_molecules({"s": one, "t": two}, outlines={s: outlines(frame) for s in "st"})
    assert set(named.cell_table["sample"]) == {"s", "t"}


def test_files_that_may_be_genes_or_images_are_refused_and_the_advice_works(tmp_path):
    first, second = (gene_files(tmp_path, image(), ["x", "y", "cell"], f"img{n}_") for n in (1, 2))
    with pytest.raises(InputError, match=r"file_names='\{gene\}'.*columns=\{'gene': None\}"):
        counts(first)
    assert counts(first, file_names="{gene}") == (540, 9, 3, 1)
    assert counts(first + second, file_names="{sample}_{gene}.csv") == (1080, 18, 3, 2)
    assert counts([first[0], second[0]], columns={"gene": None})[1:] == (18, 1, 2)
    with pytest.raises(InputError, match="does not end like"):
        counts(first, file_names="spots-{gene}")
    image().rename(columns={"gene": "probe"}).to_csv(first[0], index=False)
    with pytest.raises(InputError, match="lacks the column 'gene'"):
        counts(first[0])


def test_compressed_parquet_with_its_outlines(tmp_path):
    frame = image().rename(columns={"x": "x_location", "y": "y_location", "gene": "feature_name"})
    ring = pd.DataFrame({"cell_id": 1, "vertex_x": [0, 30, 30, 0], "vertex_y": [0, 0, 30, 30]})
    for name, table in {"transcripts": frame, "cell_boundaries": ring}.items():
        (tmp_path / f"GSM1_{name}.parquet.gz").write_bytes(gzip.compress(table.to_parquet()))
    assert counts(tmp_path) == (540, 9, 3, 1)
    assert fl.read_molecules(tmp_path).outlines.cells["1"].area == 900


def test_options_apply_to_opened_molecules_or_are_refused():
    opened = fl.read_molecules(image().assign(qv=np.arange(540) % 2 * 30 + 10), min_quality=5)
    assert counts(opened)[0] == counts(opened, keep_controls=True)[0] == 540
    assert counts(opened, min_quality=20)[0] == counts([opened], min_quality=39)[0] == 270
    assert counts(opened, unassigned=[1])[1] == 8
    with pytest.raises(InputError, match="first opening"):
        fl.read_molecules(opened, columns={"z": None})


def test_an_anndata_describes_the_cells(tmp_path):
    anndata = pytest.importorskip("anndata")
    data = anndata.AnnData(obs=pd.DataFrame({"type": ["T", "B"]}, index=["2", "1"]))
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(tmp_path / "cells.h5ad")
    for cells in (
        data,
        tmp_path / "cells.h5ad",
        anndata.experimental.read_lazy(tmp_path / "cells.h5ad"),
    ):
        found = fl.read_molecules(image(2), cells=cells).cell_table["type"]
        assert found.to_dict() == {"1": "B", "2": "T"}


def test_labels_guarded_against_spreadsheets_read_back(tmp_path):
    frame = image(2).replace({"cell": {"1": "-neg"}, "gene": {"CD4": "=x", "ACTB": "'UTR"}})
    write_csv(frame, tmp_path / "m.csv", index=False)
    write_csv(pd.DataFrame({"cell": ["-neg", "2"], "type": ["+pos", "b"]}), tmp_path / "cells.csv")
    molecules = fl.read_molecules(tmp_path / "m.csv", cells=tmp_path / "cells.csv")
    assert molecules.cell_table["type"].to_dict() == {"-neg": "+pos", "2": "b"}
    assert set(molecules.gene_names) == {"=x", "'UTR", "MALAT1"}
    write_csv(pd.DataFrame({"gene": ["=x"]}), tmp_path / "genes.csv", index=False)
    assert chosen_genes([str(tmp_path / "genes.csv")]) == ["=x"]


@pytest.mark.parametrize("name", ["count", "umi"])
def test_counts_reach_the_fit_whole(name):
    frame = image().assign(**{name: 1 + np.arange(540) % 3})
    model = fl.FISHFactor(1).fit(frame)
    assert (model.genes_["molecules"].sum(), model.dropped_) == (1080, {})


def test_counts_reach_the_fit_whole_through_a_table(tmp_path):
    inputs = {"a": image().assign(count=1 + np.arange(540) % 3), "b": image(seed=1)}
    frame = fl.read_molecules(inputs).to_pandas()
    frame.to_csv(tmp_path / "m.csv")
    assert fl.read_molecules(tmp_path / "m.csv").counted == {"a"}
    model = fl.FISHFactor(1).fit(frame)
    assert (model.genes_["molecules"].sum(), model.dropped_) == (1620, {})


def test_the_encoding_reaches_the_outlines(tmp_path):
    frame, square = image(1).assign(cell="Šľ"), [[0, 0], [30, 0], [30, 30], [0, 30]]
    table = pd.DataFrame(square, columns=["x", "y"]).assign(cell="Šľ")
    table.to_csv(tmp_path / "cells.csv", encoding="iso8859-2")
    text = f'{{"type": "Polygon", "cell": "Šľ", "coordinates": [{square}]}}'
    for encoding in ("iso8859-2", "utf-8"):
        (tmp_path / f"{encoding}.json").write_text(text, encoding=encoding)
    for path in tmp_path.iterdir():
        molecules = fl.read_molecules(frame, outlines=path, encoding="iso8859-2")
        assert molecules.outlines.cells["Šľ"].area == 900
    with pytest.raises(InputError, match="another encoding"):
        fl.read_outlines(tmp_path / "iso8859-2.json")


def test_a_umi_that_is_a_barcode_is_no_count():
    assert counts(image().assign(UMI="ACGT"))[0] == 540


def test_a_constant_z_is_refused_in_three_dimensions():
    for molecules in (image().assign(z=2), [image(), image().assign(z=0)]):
        with pytest.raises(InputError, match="constant"):
            fl.FISHFactor(1, dimensions=3).fit(molecules)


def test_the_command_line_takes_its_own_advice(tmp_path):
    frame = image().replace({"gene": {"CD4": "Šľ"}})[["x", "y", "gene", "cell"]]
    frame.to_csv(tmp_path / "m.csv", header=False, index=False, encoding="iso8859-2")
    command = ["cells", "fit", str(tmp_path / "m.csv"), "-k", "1", "-o", str(tmp_path / "out")]
    advice = "--column x=1 --column y=2 --column gene=3"
    assert advice in str(CliRunner().invoke(app, command).exception)
    command += [*advice.split(), "--column", "cell=4", "--encoding", "iso8859-2"]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert "Šľ" in set(pd.read_csv(tmp_path / "out/genes.csv")["gene"])


def damaged(text, rng):
    pieces = [*",;\t\n\"'#-. 0", "NA", "inf", "1e308", "\x01", "\x02", "é", "umi", "fov", "cell"]
    for at in rng.integers(len(text), size=rng.integers(1, 6)):
        at = at % 30 if rng.random() < 0.3 else at
        text = text[:at] + rng.choice(pieces) + text[at + rng.integers(4) :]
    return text


def test_damaged_tables_are_read_or_refused_in_words(tmp_path, seeds=range(120)):
    frame = image(3, 12, size=12).round(1).assign(tile=lambda t: t.index % 2, umi=1)
    shapes, path = fl.read_outlines(outlines(frame)), tmp_path / "ACTB.csv"
    forms = [
        frame.to_csv(index=False),
        frame[["x", "y", "z", "gene"]].to_csv(sep="\t", header=False, index=False),
        frame[["z", "y", "x"]].to_csv(sep=";", header=False, index=False),
    ]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        path.write_text(damaged(forms[max(seed % 4 - 1, 0)], rng), encoding="utf-8")
        try:
            molecules = fl.read_molecules(path, outlines=shapes)
            found = molecules.to_pandas()
        except InputError:
            continue
        assert len(found) == molecules.n_read - sum(molecules.dropped.values())
        assert np.isfinite(found[["x", "y"]]).all(axis=None)
