import sys

import numpy as np
import pandas as pd
import pytest
import shapely

from factorloom import read_molecules
from factorloom.errors import InputError

sd = pytest.importorskip("spatialdata")
from anndata import AnnData  # noqa: E402
from geopandas import GeoDataFrame  # noqa: E402
from spatialdata import models  # noqa: E402
from spatialdata.transformations import Affine, Identity, Scale  # noqa: E402

XY = ("x", "y")
MASK = np.zeros((16, 24), np.uint16)
MASK[0:4, 0:8], MASK[8:12, 12:20] = 4, 9
HALF = Scale([0.5, 0.5], XY)


def points(to=None, **columns):
    frame = pd.DataFrame({"x": [0.1, 3.9, 9.9], "y": [0.1, 1.9, 4.1], **columns})
    frame["gene"] = pd.Categorical(["A", "B", "A"])
    return models.PointsModel.parse(frame, feature_key="gene", transformations=to)


def shapes(to=None, scale=1, ids=(4, 9)):
    boxes = shapely.box(*(scale * np.array([[0, 0, 4, 2], [6, 4, 10, 6]])).T)
    return models.ShapesModel.parse(GeoDataFrame(geometry=boxes, index=ids), transformations=to)


def labels(mask=MASK, **options):
    options = {"transformations": {"global": HALF}} | options
    return models.Labels2DModel.parse(mask, dims=("y", "x"), **options)


def table(regions, ids, types):
    obs = pd.DataFrame({"of": pd.Categorical(regions), "id": ids, "type": pd.Categorical(types)})
    data = AnnData(obs=obs.rename(str))
    return models.TableModel.parse(data, list(dict.fromkeys(regions)), "of", "id")


@pytest.fixture
def both(tmp_path):
    """The object of these elements, and its store."""

    def write(options=None, **elements):
        data = sd.SpatialData.init_from_elements(elements)
        try:
            data.write(tmp_path / "s.zarr", **(options or {}))
        except TypeError:  # spatialdata 0.7 cannot write pixels through a recent ome-zarr
            assert sd.__version__.startswith("0.7") and (data.images or data.labels)
            return (data,)
        return data, tmp_path / "s.zarr"

    return write


def assert_outlined(sources, ids=("4", "9"), **options):
    for source in sources:
        molecules = read_molecules(source, **options)
        assert molecules.to_pandas()["cell"].tolist() == [ids[0], ids[0], ids[1]]
        assert molecules.outlines.cells[ids[1]].bounds == pytest.approx((6, 4, 10, 6))
    return molecules


def test_an_affine_may_give_its_axes_in_another_order(both):
    swapped = Affine([[0, 0.5, 0], [0.5, 0, 0], [0, 0, 1]], XY, ("y", "x"))
    assert_outlined(both(spots=points(), cells=shapes({"global": swapped}, 2)))


def test_deep_points_under_a_flat_affine(both):
    to = {"global": Affine([[9, 1, 350], [0, 9, 20], [0, 0, 1]], XY, XY)}
    assert_outlined(both(spots=points(dict(to), z=3.0), region_0_polygons=shapes(dict(to))))


def test_elements_may_share_two_systems(both):
    spots = points({"global": Identity(), "other": Identity()})
    assert_outlined(both(spots=spots, cells=shapes({"global": HALF, "other": Identity()}, 2)))


def test_elements_may_be_linked_through_an_image(both):
    to = {"pixels": Identity(), "global": HALF}
    image = models.Image2DModel.parse(MASK[None], dims=("c", "y", "x"), transformations=to)
    assert_outlined(both(spots=points(), cells=shapes({"pixels": Identity()}, 2), dapi=image))


def test_elements_that_nothing_links_are_refused(both):
    for source in both(spots=points(cell=4), cells=shapes({"pixels": Identity()})):
        with pytest.raises(InputError, match="cannot be laid over"):
            assert read_molecules(source).outlines
        assert read_molecules(source, outlines=False).outlines is None


@pytest.mark.parametrize("scale_factors", [None, [2]])
def test_labels_of_cells_and_nuclei(both, scale_factors):
    nuclei = np.zeros_like(MASK)
    nuclei[9:11, 13:15] = 4
    cells = labels(scale_factors=scale_factors)
    sources = both(spots=points(), cell_labels=cells, nucleus_labels=labels(nuclei))
    assert assert_outlined(sources).outlines.nuclei.map(shapely.area).to_dict() == {"9": 1}


def test_labels_in_planes(both):
    to = {"global": Scale([0.5, 0.5, 3], ("x", "y", "z"))}
    stack = np.stack([MASK, MASK, MASK * 2])
    mask = models.Labels3DModel.parse(stack, dims=("z", "y", "x"), transformations=to)
    for source in both(spots=points(z=[0, 5.9, 6]), mask=mask):
        assert read_molecules(source).to_pandas()["cell"].tolist() == ["4", "4", "18"]


def test_geoarrow(both):
    options = {"shapes_geometry_encoding": "geoarrow"}
    assert_outlined(both(options, spots=points(), cell_boundaries=shapes()))


def test_the_first_format(both):
    from spatialdata._io import format as formats

    early = [formats.SpatialDataContainerFormatV01(), formats.ShapesFormatV01()]
    assert_outlined(both({"sdata_formats": early}, spots=points(), cell_boundaries=shapes()))


def test_each_part_of_a_concatenation_has_its_own_outlines_and_rows(both):
    elements = {"transcripts-a": points(), "cell_boundaries-a": shapes(scale=3)}
    elements |= {"transcripts-b": points(), "cell_boundaries-b": shapes()}
    regions = np.repeat(["cell_boundaries-a", "cell_boundaries-b"], 2).tolist()
    _, store = both(**elements, table=table(regions, [4, 9, 9, 4], list("WXYZ")))
    molecules = assert_outlined([store / "points/transcripts-b"])
    assert molecules.cell_table["type"].to_dict() == {"4": "Z", "9": "Y"}


def test_outlines_with_other_ids_are_matched_by_position(both):
    cosmx = {"fov": 1, "cell_ID": [1, 1, 2], "target": "A", "x_global_px": 5e3, "y_global_px": 1e5}
    sources = both(points=points(**cosmx), cells_polygons=shapes())
    assert "matched by position" in assert_outlined(sources, ("1_1", "1_2")).notes[-1]


def test_an_element_that_is_not_recognised_is_mentioned_and_can_be_named(both):
    data, store = both(spots=points(cell=[4, 4, 9]), drawn=shapes({"global": HALF}, 2))
    assert "None of 'drawn'" in read_molecules(store).notes[0]
    assert_outlined([data, store], outlines="drawn")
    assert_outlined([store], outlines=store / "shapes/drawn")


def test_a_table_describes_the_cells(both):
    data, store = both(
        spots=points(cell=[4, 4, 9]),
        cell_boundaries=shapes(),
        cell_circles=shapes(),
        squares=shapes(),
        bins=table(["squares"] * 2, [4, 9], ["bin", "bin"]),
        table=table(["cell_circles"] * 2, [9, 4], ["B", "T"]),
    )
    molecules = read_molecules({"a": data, "b": store})
    assert molecules.cell_table["type"].tolist() == ["T", "B", "T", "B"]
    assert "'bins' was not used" in molecules.notes[0]
    sheet = pd.DataFrame({"cell": [4], "type": ["NK"]})
    assert read_molecules(store, cells=sheet).cell_table["type"].tolist() == ["NK", "B"]


def test_the_library_is_needed_only_to_move_outlines(both, monkeypatch):
    spots = points({"global": Scale([0.5, 0.5], XY)}, z=1.0)
    _, store = both(spots=spots, cells=shapes({"global": HALF}), other=shapes())
    monkeypatch.setitem(sys.modules, "spatialdata", None)
    assert_outlined([store])
    with pytest.raises(InputError, match="scverse extra"):
        read_molecules(store, outlines="other").to_pandas()
