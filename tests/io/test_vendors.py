import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import shapely

from factorloom.errors import InputError
from factorloom.io.molecules.outlines import read_outlines
from factorloom.io.molecules.reader import read_molecules

SQUARE = [(0, 0), (4, 0), (4, 4), (0, 4), (0, 0)]


def rows_of(source, *names, **options):
    frame = read_molecules(source, **options).to_pandas()
    return [tuple(row) for row in frame[list(names)].to_numpy()]


def xenium_folder(folder):
    folder.mkdir(parents=True)
    table = {
        "transcript_id": range(6),
        "cell_id": [b"aaaaficg-1", b"aaaaficg-1", b"UNASSIGNED", b"UNASSIGNED", b"b-1", b"b-1"],
        "overlaps_nucleus": pa.array([1, 0, 0, 0, 0, 0], pa.uint8()),
        "feature_name": [b"CXCR4", b"BLANK_0006", b"CXCR4", b"ACTB", b"ACTB", b"CD4"],
        **{f"{axis}_location": np.arange(6, dtype="float32") for axis in "xyz"},
        "qv": [40, 40, 40, 3, 19.9, 20],
        "fov_name": ["A1"] * 6,
    }
    pq.write_table(pa.table(table), folder / "transcripts.parquet")
    (folder / "transcripts.csv.gz").write_text("not read, since there is Parquet")
    ring = pd.DataFrame(SQUARE, columns=["vertex_x", "vertex_y"]).assign(cell_id="b-1", label_id=1)
    ring.to_parquet(folder / "cell_boundaries.parquet")
    second = ring.assign(vertex_x=ring["vertex_x"] + 9, label_id=2)
    pd.concat([ring, second]).to_csv(folder / "nucleus_boundaries.csv.gz")
    return folder


def test_xenium_with_binary_names(tmp_path):
    folder = xenium_folder(tmp_path / "run")
    for source in (folder, folder / "transcripts.parquet"):
        molecules = read_molecules(source)
        assert rows_of(molecules, "gene", "cell", "in_nucleus", "sample") == [
            ("CXCR4", "aaaaficg-1", True, "run"),
            ("CD4", "b-1", False, "run"),
        ]
        assert molecules.dropped == {"unassigned": 2, "control probe": 1, "low quality": 1}
        assert molecules.formats == ["Xenium"]
        assert list(molecules.cell_table) == ["sample"]
        assert molecules.outlines.nuclei["b-1"].area == 2 * molecules.outlines.cells["b-1"].area
    assert len(rows_of(folder, "x", min_quality=None)) == 3
    assert read_molecules(folder, outlines=False).outlines is None


def test_a_folder_of_runs_is_several_samples(tmp_path):
    for name in ("left", "right"):
        xenium_folder(tmp_path / name)
    molecules = read_molecules(tmp_path)
    assert list(molecules.outlines.cells.index) == ["left:b-1", "right:b-1"]
    assert set(molecules.outlines.cells.index) < set(molecules.cell_names)


def test_xeniums_is_gene_overrules_names():
    frame = pd.DataFrame({"feature_name": ["antisense_custom", "Odd_1"], "is_gene": [True, False]})
    frame = frame.assign(x_location=1, y_location=1, cell_id=1)
    assert rows_of(frame, "gene") == [("antisense_custom",)]


def test_cosmx_ids_start_again_in_each_field(tmp_path):
    (tmp_path / "S1_tx_file.csv").write_text(
        "fov,cell_ID,x_global_px,y_global_px,x_local_px,y_local_px,z,target,CellComp\n"
        "1,1,10,10,0,0,-1,A,Nuclear\n2,1,90,10,0,0,1,A,Membrane\n2,1,91,10,0,0,1,A,None\n"
        "1,0,5,5,0,0,1,A,Nuclear\n2,0,5,5,0,0,1,A,0\n2,1,90,10,0,0,1,NegPrb3,Cytoplasm\n"
    )
    ring = pd.DataFrame(SQUARE, columns=["x_global_px", "y_global_px"])
    ring.assign(fov=2, cellID=1).to_csv(tmp_path / "S1-polygons.csv", index=False)
    molecules = read_molecules(tmp_path)
    assert rows_of(molecules, "x", "cell") == [(10, "1_1"), (90, "2_1"), (91, "2_1")]
    assert next(molecules.batches()).in_nucleus.tolist() == [1, 0, -1]
    assert molecules.dropped == {"unassigned": 2, "control probe": 1}
    assert list(molecules.outlines.cells.index) == ["2_1"]

    newer = pd.read_csv(tmp_path / "S1_tx_file.csv").assign(cell=list("abbccb"))
    assert rows_of(newer, "cell") == [("a",), ("b",), ("b",)]
    local = newer.drop(columns=["cell", "x_global_px", "y_global_px"])
    assert rows_of(local, "cell") == [("1_1",), ("2_1",), ("2_1",)]


MERSCOPE = (
    ",barcode_id,global_x,global_y,global_z,x,y,fov,gene,transcript_id,cell_id\n"
    "0,1,1.5,2.5,0.0,700,800,0,Comt,T1,1535046800001100032\n"
    "1,1,3.5,2.5,1.0,700,800,0,Comt,T1,-1\n"
    "2,9,1.5,2.5,0.0,700,800,0,Blank-3,-1,1535046800001100032\n"
)


def test_merscope_uses_global_coordinates(tmp_path):
    (tmp_path / "detected_transcripts.csv").write_text(MERSCOPE)
    molecules = read_molecules(tmp_path)
    assert rows_of(molecules, "x", "y", "cell") == [(1.5, 2.5, "1535046800001100032")]
    assert molecules.dropped == {"unassigned": 1, "control probe": 1}


def test_early_merscope_has_outlines_for_each_field_and_plane(tmp_path):
    lines = [line.rsplit(",", 1)[0] for line in MERSCOPE.splitlines()]
    (tmp_path / "detected_transcripts.csv").write_text("\n".join(lines))
    (tmp_path / "cell_boundaries").mkdir()
    for field, (cell, planes) in enumerate({"1" * 39: [0], "2" * 39: [1, 2]}.items()):
        with h5py.File(tmp_path / f"cell_boundaries/feature_data_{field}.hdf5", "w") as file:
            file[f"featuredata/{cell}/z_coordinates"] = planes
            for plane in planes:
                file[f"featuredata/{cell}/zIndex_{plane}/p_0/coordinates"] = [SQUARE]
    assert rows_of(tmp_path, "cell") == [("1" * 39,), ("2" * 39,)]


@pytest.mark.parametrize("noise_id", ["", "0"])
def test_baysor_overrules_the_instruments_cells(tmp_path, noise_id):
    (tmp_path / "segmentation.csv").write_text(
        "cell_id,gene,x,y,qv,cell,confidence,is_noise\n"
        f"old,A,1,1,40,CR1-1,1,false\nold,A,1,1,40,{noise_id},0,true\nold,A,1,1,9,CR1-1,1,false\n"
    )
    shape = {"id": "CR1-1", "geometry": {"type": "Polygon", "coordinates": [SQUARE[:-1]]}}
    (tmp_path / "segmentation_polygons_2d.json").write_text(json.dumps({"features": [shape]}))
    molecules = read_molecules(tmp_path)
    assert rows_of(molecules, "cell") == [("CR1-1",)]
    assert molecules.dropped == {"unassigned": 1, "low quality": 1}
    assert molecules.outlines.cells["CR1-1"].area == 16
    (tmp_path / "transcripts.csv").touch()
    with pytest.raises(InputError, match="several programs"):
        read_molecules(tmp_path)


@pytest.mark.parametrize(
    ("none", "background"), [(4294967295, [0, 1, 1]), (None, [False, True, True])]
)
def test_proseg_uses_observed_positions_and_counts_cells_from_0(tmp_path, none, background):
    frame = pd.DataFrame({"assignment": pd.array([0, 0, none], "UInt32"), "background": background})
    frame = frame.assign(x=9.0, y=9.0, observed_x=1.0, observed_y=2.0, gene="A")
    frame.to_parquet(tmp_path / "transcript-metadata.parquet")
    assert rows_of(tmp_path, "x", "y", "cell") == [(1, 2, "0")]
    assert read_molecules(tmp_path).dropped == {"unassigned": 1, "background": 1}


def test_spatialdata_objects_and_stores(tmp_path):
    spatialdata = pytest.importorskip("spatialdata")
    from geopandas import GeoDataFrame
    from spatialdata.models import PointsModel, ShapesModel
    from spatialdata.transformations import Affine, Scale, Sequence, Translation

    axes = ("x", "y")
    frame = pd.DataFrame({"x": [1.0, 2, 3], "y": 1.0, "z": 5.0, "owner": [4, -1, 4]})
    frame["probe"] = pd.Categorical(["A", "B", "B"])
    moved = {"global": Sequence([Scale([2, 2], axes), Translation([10, 0], axes)])}
    swapped = {"global": Affine([[0, 1, 0], [1, 0, 0], [0, 0, 1]], axes, axes)}
    points = PointsModel.parse(
        frame, feature_key="probe", instance_key="owner", transformations=moved, npartitions=2
    )
    shapes = GeoDataFrame(geometry=[shapely.box(0, 10, 4, 18)], index=[4])
    shapes = {"cell_boundaries": ShapesModel.parse(shapes, transformations=swapped)}
    data = spatialdata.SpatialData(points={"spots": points}, shapes=shapes)
    data.write(tmp_path / "data.zarr")
    for source in (data, tmp_path / "data.zarr", tmp_path / "data.zarr/points/spots"):
        molecules = read_molecules(source)
        assert rows_of(molecules, "x", "gene", "cell") == [(1, "A", "4"), (3, "B", "4")]
        assert molecules.outlines.cells["4"].equals(shapely.box(0, 0, 4, 2))
    assert rows_of(data["spots"], "gene", "cell") == [("A", "4"), ("B", "4")]


# The public samples, each against a few lines of pandas.
CONTROLS = ("Neg", "BLANK", "Blank", "antisense", "Unassigned", "Deprecated", "Intergenic", "False")


def load(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pyarrow.csv.read_csv(path).to_pandas()


def assert_reads_as(source, n_read, x, y, gene, cell):
    molecules = read_molecules(source)
    assert rows_of(molecules, "x", "y", "gene", "cell") == list(zip(x, y, gene, cell, strict=True))
    assert molecules.n_read == n_read == len(x) + sum(molecules.dropped.values())
    return molecules


@pytest.mark.parametrize(
    "file",
    [
        "xenium_v1.0_mouse_brain/transcripts.csv",
        "xenium_v1.x_cell_lines/transcripts.parquet",
        "xenium_v1.x_quoted_csv/transcripts.csv",
        "xenium_v3_ovary/transcripts.parquet",
        "xenium_v3_prostate/transcripts.parquet",
        "spatialdata_stringified_bytes/part.0.parquet",
        "spatialdata_xenium_breast.zarr/points/transcripts/points.parquet",
    ],
)
def test_xenium_samples(public_data, file):
    raw = load(public_data / "cells/vendor" / file).rename(columns=lambda c: c.split("_loc")[0])
    raw["gene"] = raw["feature_name"].astype(str).str.removeprefix("b'").str.rstrip("'")
    raw["cell"] = raw["cell_id"].astype(str)
    real = ~raw["gene"].str.startswith(CONTROLS)
    kept = raw[real & (raw["qv"] >= 20) & ~raw["cell"].isin(["-1", "UNASSIGNED"])]
    folder = public_data / "cells/vendor" / file.split("/")[0]
    molecules = assert_reads_as(folder, len(raw), kept.x, kept.y, kept.gene, kept.cell)
    assert molecules.to_pandas()["in_nucleus"].sum() == kept["overlaps_nucleus"].sum()
    if molecules.outlines:
        outlined = kept[kept.cell.isin(molecules.outlines.cells.index)]
        shapes = molecules.outlines.cells[outlined.cell].to_numpy()
        assert shapely.contains_xy(shapes, outlined.x, outlined.y).mean() > 0.9
    assert bool(molecules.outlines) == any(word in file for word in ("brain", "lines", "breast"))


@pytest.mark.parametrize("folder", ["cosmx_legacy_lung12", "cosmx_mouse_brain"])
def test_cosmx_samples(public_data, folder):
    folder = public_data / "cells/vendor" / folder
    raw = load(next(folder.glob("*tx_file*")))
    kept = raw[(raw.cell_ID > 0) & ~raw.target.str.match(r"(NegPrb|FalseCode)\d")]
    cell = kept.fov.astype(str) + "_" + kept.cell_ID.astype(str)
    assert_reads_as(folder, len(raw), kept.x_global_px, kept.y_global_px, kept.target, cell)


def test_merscope_samples(public_data):
    folder = public_data / "cells/vendor/merscope_with_cell_id_9rows"
    raw = load(folder / "detected_transcripts.csv")
    assert_reads_as(folder, 9, raw.global_x, raw.global_y, raw.gene, raw.cell_id.astype(str))

    with pytest.raises(InputError, match="lacks the column 'cell'"):
        read_molecules(folder.with_name("merscope_no_cell_id"))

    folder = folder.with_name("merscope_brain_cancer")
    raw, cells = load(folder / "detected_transcripts.csv"), load(folder / "cell_boundaries.parquet")
    shapes = shapely.from_wkb(cells.Geometry.to_numpy())
    inside = shapely.contains_xy(shapes[:, None], raw.global_x.to_numpy(), raw.global_y.to_numpy())
    raw["cell"] = cells.EntityID.astype(str).to_numpy()[inside.argmax(axis=0)]
    kept = raw[(inside.sum(axis=0) == 1) & ~raw.gene.str.startswith("Blank-")]
    assert_reads_as(folder, len(raw), kept.global_x, kept.global_y, kept.gene, kept.cell)


def test_xenium_sample_with_several_nuclei_in_a_cell(public_data):
    folder = public_data / "cells/vendor/xenium_v2plus_boundaries"
    outlines, raw = read_outlines(folder), load(folder / "nucleus_boundaries.parquet")
    assert (len(outlines.cells), len(outlines.nuclei)) == (2198, 2195)
    rings = raw.groupby("label_id")[["vertex_x", "vertex_y"]]
    total = sum(shapely.Polygon(ring.to_numpy()).area for _, ring in rings)
    assert shapely.area(outlines.nuclei.to_numpy()).sum() == pytest.approx(total, rel=1e-3)
