import gzip
import json

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import box

from factorloom.errors import InputError
from factorloom.io import tables as files
from factorloom.io.molecules.outlines import read_outlines
from factorloom.io.molecules.reader import read_molecules

SHAPES = {
    "7": box(0, 0, 4, 4),
    "holed": box(10, 0, 14, 4) - box(11, 1, 12, 2),
    "pieces": box(20, 0, 22, 2) | box(23, 0, 24, 1),
}


def vertices(shapes, **others):
    tables = [
        pd.DataFrame(shapely.get_coordinates(shape), columns=["x", "y"]).assign(cell=cell, **others)
        for cell, shape in shapes.items()
    ]
    return pd.concat(tables, ignore_index=True)


def points(x, y, **others):
    return pd.DataFrame({"x": x, "y": y, "gene": "A", **others})


def assert_same(found, expected):
    assert set(found.index) == set(expected)
    assert all(found[cell].equals(shape) for cell, shape in expected.items())


def features(key):
    return [
        {"type": "Feature", "geometry": shape.__geo_interface__, **key(cell)}
        for cell, shape in SHAPES.items()
    ]


def as_files(folder):
    vertices(SHAPES).to_csv(folder / "vertices.csv", sep=";", decimal=",")
    shapes = pd.Series(SHAPES)
    pd.DataFrame({"geometry": shapes.map(shapely.to_wkb)}).to_parquet(folder / "indexed.parquet")
    pd.DataFrame({"Cell": shapes.index, "WKT": shapes.map(str)}).to_csv(folder / "text.csv")
    collection = {"type": "FeatureCollection", "features": features(lambda cell: {"id": cell})}
    (folder / "cells.geojson").write_text(json.dumps(collection))
    listed = features(lambda cell: {"id": "x", "properties": {"cell": cell}})
    (folder / "cells.json.gz").write_bytes(gzip.compress(json.dumps(listed).encode()))
    return [*folder.iterdir(), collection]


def test_every_form_keeps_pieces_and_holes(tmp_path):
    for source in (SHAPES, pd.Series(SHAPES), vertices(SHAPES), *as_files(tmp_path)):
        outlines = read_outlines(source)
        assert_same(outlines.cells, SHAPES)
        assert (len(outlines.nuclei), outlines.n_repaired, outlines.n_unusable) == (0, 0, 0)


def test_geodataframes_and_their_parquet(tmp_path):
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.GeoDataFrame(geometry=list(SHAPES.values()), index=list(SHAPES))
    frame.to_parquet(tmp_path / "cells.parquet")
    for source in (
        frame,
        frame.geometry,
        frame.reset_index(names="cell_id"),
        tmp_path / "cells.parquet",
    ):
        assert_same(read_outlines(source).cells, SHAPES)
    circle = geopandas.GeoDataFrame({"radius": [2.0]}, geometry=[shapely.Point(0, 0)])
    assert read_outlines(circle).cells["0"].area == pytest.approx(4 * np.pi, rel=0.01)


def test_broken_outlines_are_repaired_or_left_out():
    drawn = {
        1: [(0, 0), (1, 1)],
        2: [(0, 0), (2, 2), (2, 0), (0, 2)],
        3: [(0, 0), (1, 1), (2, 2)],
        4: [(0, 0), (np.nan, 1), (2, 0)],
        5.0: [(0, 0), (2, 0), (0, 2)],
    }
    table = pd.DataFrame([(c, *xy) for c in drawn for xy in drawn[c]], columns=["cell", "x", "y"])
    for source in (drawn, table):
        molecules = read_molecules(points(1, 1, cell=range(1, 6)), outlines=source)
        assert molecules.outlines.cells.map(shapely.area).to_dict() == {"2": 2, "5": 2}
        assert molecules.outlines.cells.map(shapely.is_valid).all()
        assert [note[-2:] for note in molecules.notes] == ["1.", "3."]
    assert read_molecules(points(1, 1, cell=[1]), outlines={1: drawn[1]}).outlines.cells.empty


@given(st.integers(0, 10_000), st.sampled_from([1, 0.1]))
def test_every_ring_is_valid_and_only_invalid_ones_are_changed(seed, unit):
    rng = np.random.default_rng(seed)
    rings = [unit * rng.integers(5, size=(size, 2)) for size in rng.integers(4, 7, 100)]
    drawn = pd.Series([shapely.Polygon(ring) for ring in rings]).rename(str)
    table = pd.DataFrame(np.concatenate(rings), columns=["x", "y"])
    found = read_outlines(table.assign(cell=drawn.index.repeat(list(map(len, rings))))).cells
    assert shapely.is_valid(found).all()
    valid = drawn[shapely.is_valid(drawn) & (shapely.area(drawn) > 0)]
    assert shapely.equals_exact(found[valid.index], valid).all()


@pytest.mark.parametrize("scattered", [False, True])
def test_outlines_may_span_batches(tmp_path, monkeypatch, scattered):
    table = vertices(SHAPES)
    if scattered:
        table = table.iloc[np.argsort(table.groupby("cell").cumcount(), kind="stable")]
    table.to_parquet(tmp_path / "cells.parquet", index=False)
    monkeypatch.setattr(files, "BATCH_ROWS", 4)
    assert_same(read_outlines(tmp_path / "cells.parquet").cells, SHAPES)


def test_three_cells_and_two_nuclei():
    nuclei = {"7": box(1, 1, 2, 2), "holed": box(13, 1, 14, 2) | box(13, 3, 14, 4)}
    table = pd.concat([vertices(SHAPES, kind="cell"), vertices(nuclei, kind="Nucleus")])
    outlines = read_outlines(table)
    assert_same(outlines.cells, SHAPES)
    assert_same(outlines.nuclei, nuclei)


def test_qupath_keeps_the_nucleus_beside_the_cell():
    inner = box(1, 1, 2, 2)
    found = features(lambda cell: {"id": cell, "nucleusGeometry": inner.__geo_interface__})[:1]
    found.append({"geometry": inner.__geo_interface__, "properties": {"objectType": "annotation"}})
    outlines = read_outlines({"type": "FeatureCollection", "features": found})
    assert_same(outlines.cells, {"7": SHAPES["7"]})
    assert_same(outlines.nuclei, {"7": inner})


def test_ids_and_numbers_as_a_spreadsheet_shows_them(tmp_path):
    (tmp_path / "cells.csv").write_text("cell;size\n7;0,5\n1.503;1.200,25\n")
    shapes, cells = {"1,503": SHAPES["7"]}, tmp_path / "cells.csv"
    molecules = read_molecules(points(1, 1, cell=[7, 1503]), outlines=shapes, cells=cells)
    assert_same(molecules.outlines.cells, {"1503": SHAPES["7"]})
    assert molecules.cell_table["size"].tolist() == ["0.5", "1200.25"]


def test_vertices_may_be_interleaved_and_carry_their_own_z():
    squares = {"a": box(0, 0, 1, 1), "b": box(2, 2, 4, 4)}
    table = vertices(squares).assign(z=np.linspace(1, 2, 10))
    interleaved = table.iloc[np.argsort(table.index % 5, kind="stable")]
    assert_same(read_outlines(interleaved).cells, squares)


def test_outlines_of_fields_that_share_ids_stay_apart():
    table = pd.concat(
        [vertices({1: box(0, 0, 1, 1)}, fov=1), vertices({1: box(0, 0, 2, 2)}, fov=2)]
    )
    assert read_outlines(table).cells.map(shapely.area).to_dict() == {"1_1": 1, "2_1": 4}
    assert list(read_outlines(table[:5]).cells.index) == ["1"]


def test_molecules_are_assigned_by_flat_outlines_whatever_their_z():
    frame = points([1, 11.5, 13, 23.5, 21, 3.5, 9], [1, 1.5, 3, 0.5, 1, 3.5, 9], z=range(7))
    molecules = read_molecules(frame, outlines=SHAPES | {"over": box(3, 3, 5, 5)})
    assert molecules.to_pandas()["cell"].tolist() == ["7", "holed", "pieces", "pieces"]
    assert molecules.dropped == {"outside every outline": 2, "in overlapping outlines": 1}
    assert "z played no part" in molecules.notes[0]


def test_molecules_are_assigned_plane_by_plane():
    lower = vertices({"a": box(0, 0, 2, 2), "b": box(2, 0, 4, 2)}, ZIndex=0)
    upper = vertices({"a": box(0, 0, 3, 2)}, ZIndex=1)
    frame = points([2.5, 2.5, 1, 3.5, 1], 1, z=[0, 1, 1, 1, 5])
    molecules = read_molecules(frame, outlines=pd.concat([lower, upper]))
    assert molecules.to_pandas()["cell"].tolist() == ["b", "a", "a"]
    assert_same(molecules.outlines.cells, {"a": box(0, 0, 3, 2), "b": box(2, 0, 4, 2)})


@pytest.mark.parametrize("scale", [(1, -1), (0.2, 0.2), (4.7, 4.7)])
def test_outlines_mirrored_or_in_other_units_are_refused(scale):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-100, 100, (60, 2))
    x, y = (centres[:, None] + rng.uniform(-3, 3, (60, 20, 2))).reshape(-1, 2).T
    shapes = pd.Series(box(*(centres - 3).T, *(centres + 3).T))
    assert len(read_molecules(points(x, y), outlines=shapes).to_pandas()) > 1000
    wrong = shapes.map(lambda shape: shapely.transform(shape, lambda xy: xy * scale))
    with pytest.raises(InputError, match=r"Most molecules .* lie outside"):
        read_molecules(points(x, y), outlines=wrong).to_pandas()
    few = read_molecules(points(x, y), outlines=shapes[:2], trust_outlines=True)
    assert few.to_pandas()["cell"].nunique() == 2


def test_each_sample_gets_its_own_outlines():
    small, large = {1: box(0, 0, 2, 2)}, {1: box(0, 0, 3, 3)}
    expected = {"a:1": small[1], "b:1": large[1]}
    together = pd.concat([vertices(small, sample="a"), vertices(large, sample="b")])
    for frame in (points([1], 1, cell=1), points([1], 1)):
        for outlines in ([small, large], {"b": large, "a": small}, together):
            molecules = read_molecules({"a": frame, "b": frame}, outlines=outlines)
            assert_same(molecules.outlines.cells, expected)
            assert molecules.to_pandas()["cell"].tolist() == ["a:1", "b:1"]
        with pytest.raises(InputError, match="sample"):
            assert read_molecules({"a": frame, "b": frame}, outlines=small).outlines
    stacked = points(1, 1, cell=1, sample=["a", "b"])
    assert_same(read_molecules(stacked, outlines=together).outlines.cells, expected)
    with pytest.raises(InputError, match="several samples"):
        read_molecules(stacked.drop(columns="cell"), outlines=together).to_pandas()


def test_outlines_can_be_attached_later():
    molecules = read_molecules(points([1], 1, cell=7.0))
    assert read_molecules(molecules) is molecules
    assert molecules.outlines is None
    assert_same(read_molecules(molecules, outlines=SHAPES).outlines.cells, {"7": SHAPES["7"]})


def test_faults_are_named(tmp_path):
    (tmp_path / "cut.geojson").write_text('{"type": "FeatureCollection", "features": [')
    for source, message in [
        (tmp_path / "cut.geojson", "not valid GeoJSON"),
        (vertices(SHAPES).drop(columns="y"), "lacks the column 'y'"),
        (vertices(SHAPES).assign(cell=""), "no outlines with an id"),
        (vertices(SHAPES, kind="vesicle"), "kind 'vesicle'"),
        ({"a": np.zeros((2, 9))}, r"cell 'a' has the shape \(2, 9\)"),
        ({"other": SHAPES["7"]}, "No outline belongs to a cell"),
    ]:
        with pytest.raises(InputError, match=message):
            assert read_molecules(points([1], 1, cell=7), outlines=source).outlines


@given(st.integers(0, 10_000), st.integers(1, 30))
def test_assignment_agrees_with_shapely(seed, n_cells):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(1, 1, (n_cells, 1, 1))
    scribbles = rng.uniform(0, 50, (n_cells, 1, 2)) + sizes * rng.normal(size=(n_cells, 6, 2))
    outlines = read_outlines(dict(enumerate(scribbles)))
    x, y = (
        (scribbles.mean(axis=1)[:, None] + sizes * rng.normal(size=(n_cells, 200, 2)))
        .reshape(-1, 2)
        .T
    )
    inside = shapely.contains_xy(outlines.cells.to_numpy()[:, None], x, y)
    alone = inside.sum(axis=0) == 1
    found = read_molecules(points(x, y), outlines=outlines, trust_outlines=True).to_pandas()
    np.testing.assert_array_equal(found["x"], x[alone])
    assert found["cell"].tolist() == outlines.cells.index[inside.argmax(axis=0)[alone]].tolist()


@pytest.mark.parametrize("names", [["T", "B", "T"], ["T", "T", "T"], ["T", None, "B"]])
def test_names_that_do_not_tell_cells_apart_give_way_to_ids(tmp_path, names):
    named = dict(zip(SHAPES, names, strict=True))
    found = features(lambda cell: {"id": cell, "properties": {"name": named[cell]}})
    frame = pd.DataFrame({"name": names, "id": list(SHAPES), "geometry": SHAPES.values()})
    for source in ({"type": "FeatureCollection", "features": found}, frame):
        assert_same(read_outlines(source).cells, SHAPES)


def test_a_repeated_label_is_a_cells_pieces_and_a_class_is_not():
    frame = pd.DataFrame({"geometry": [box(at, 0, at + 0.5, 1) for at in range(4)]})
    assert list(read_outlines(frame.assign(label=[5, 5, 6, 7])).cells.index) == ["5", "6", "7"]
    classed = read_outlines(frame.assign(label=["T", "T", "B", "B"]))
    assert (len(classed.cells), "'label'" in classed.notes[0]) == (4, True)


def test_geoarrow_and_an_index_that_is_a_range(tmp_path):
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.GeoDataFrame(geometry=list(SHAPES.values()), index=pd.RangeIndex(1, 4))
    for encoding in ("WKB", "geoarrow"):
        frame.to_parquet(tmp_path / "cells.parquet", geometry_encoding=encoding)
        assert_same(
            read_outlines(tmp_path / "cells.parquet").cells, frame.geometry.rename(str).to_dict()
        )


@pytest.mark.parametrize("name", ["segmentation_polygons_2d.json", "segmentation_polygons.json"])
def test_baysors_numbered_outlines_are_matched_by_position(tmp_path, name):
    spots = points([21, 1, 2], 1, cell=["CR-1", "CR-2", "CR-2"], is_noise=False)
    spots.to_csv(tmp_path / "segmentation.csv", index=False)
    shapes = [s.__geo_interface__ | {"cell": at} for at, s in enumerate(SHAPES.values())]
    (tmp_path / name).write_text(json.dumps({"type": "GeometryCollection", "geometries": shapes}))
    expected = {"CR-1": SHAPES["pieces"], "CR-2": SHAPES["7"]}
    assert_same(read_molecules(tmp_path).outlines.cells, expected)
    spots.assign(y=50).to_csv(tmp_path / "segmentation.csv", index=False)
    molecules = read_molecules(tmp_path)
    assert molecules.outlines.cells.empty
    assert "Only 0 of the 2 cells" in molecules.notes[-1]


def test_outlines_of_no_cell_are_counted():
    molecules = read_molecules(points([1], 1, cell=7), outlines=SHAPES)
    assert len(molecules.outlines.cells) == 1
    assert molecules.notes == ["Outlines that belong to no cell: 2."]


def test_prosegs_folder_gives_its_cell_polygons(tmp_path):
    found = features(lambda cell: {"properties": {"cell": cell}})
    (tmp_path / "cell-polygons.geojson").write_text(json.dumps({"features": found}))
    (tmp_path / "union-cell-polygons.geojson").write_text(json.dumps({"features": found[:1]}))
    assert_same(read_outlines(tmp_path).cells, SHAPES)


def test_scribbles_of_several_rings_give_valid_shapes():
    rng = np.random.default_rng(1)
    sizes = rng.integers(1, 14, 4000)
    table = pd.DataFrame(rng.integers(3, size=(sizes.sum(), 2)) / 10, columns=["x", "y"])
    found = read_outlines(table.assign(cell=np.repeat(np.arange(len(sizes)), sizes))).cells
    assert shapely.is_valid(found.to_numpy()).all()
