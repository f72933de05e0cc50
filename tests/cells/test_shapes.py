import numpy as np
import pandas as pd
import pytest
import shapely

import factorloom as fl
from factorloom.cells.geometry.hulls import SHAPE_MEASURES, shape_measures
from factorloom.polygons import from_shapes


@pytest.fixture(scope="module")
def data():
    return fl.simulate_cells(6, 10, molecules=600, patterns=["uniform"])


def shapes(data, kind):
    rings = data.outlines[data.outlines["kind"] == kind].groupby("cell", observed=True)
    return np.array([shapely.Polygon(ring[["x", "y"]]) for _, ring in rings])


def test_measures_agree_with_shapely_for_bays_holes_and_pieces():
    box = shapely.box(0, 0, 6, 2)
    cells = np.array(
        [
            shapely.affinity.rotate(shapely.affinity.translate(box, 1e6, 2e6), 25),
            box - shapely.box(2, 1, 5, 3),
            box - shapely.box(1, 0.5, 2, 1.5),
            box | shapely.box(7, 3, 9, 6),
        ]
    )
    nuclei = np.array([None, *[shapely.Point(0.5, 1).buffer(0.4)] * 3])
    none = np.zeros(4)
    measures = shape_measures(from_shapes(cells), none, none == 0, from_shapes(nuclei), none)
    found = pd.DataFrame(measures, columns=SHAPE_MEASURES)
    area, length = shapely.area(cells), shapely.length(cells)
    expected = {
        "perimeter": length,
        "circularity": 4 * np.pi * area / length**2,
        "solidity": area / shapely.area(shapely.convex_hull(cells)),
        "nucleus_area": shapely.area(nuclei),
        "nuclear_area_ratio": shapely.area(nuclei) / area,
        "nucleus_offset": shapely.distance(shapely.centroid(cells), shapely.centroid(nuclei)),
    }
    np.testing.assert_allclose(found[list(expected)], pd.DataFrame(expected), rtol=1e-7)
    lattice = np.mgrid[0.01:9:0.02, 0.01:6:0.02].reshape(2, -1)
    axes = [
        np.linalg.eigvalsh(np.cov(lattice[:, shapely.contains_xy(c, *lattice)])) for c in cells[1:]
    ]
    ratios = [3, *(np.sqrt(long / short) for short, long in axes)]
    np.testing.assert_allclose(found["elongation"], ratios, rtol=1e-3)


def test_a_fit_saves_its_measures_and_keeps_a_given_column(data, tmp_path):
    molecules = data.molecules.assign(perimeter="mine", perimeter_given="mine too")
    model = fl.FISHFactor(1).fit(molecules, outlines=data.outlines)
    np.testing.assert_allclose(
        model.cells_["perimeter"], shapely.length(shapes(data, "cell")), 1e-5
    )
    assert set(model.cells_.filter(like="perimeter_").iloc[0]) == {"mine", "mine too"}
    model.save(tmp_path / "model.h5")
    saved = fl.load(tmp_path / "model.h5").cells_
    pd.testing.assert_frame_equal(saved[list(SHAPE_MEASURES)], model.cells_[list(SHAPE_MEASURES)])


def test_without_outlines_measures_are_estimated_or_missing(data):
    nuclei = shapely.union_all(shapes(data, "nucleus"))
    flagged = data.molecules.assign(
        in_nucleus=lambda t: shapely.contains_xy(nuclei, t["x"], t["y"])
    )
    estimated = fl.FISHFactor(1).fit(flagged).cells_
    exact = fl.FISHFactor(1).fit(flagged, outlines=data.outlines).cells_
    assert estimated[["circularity", "solidity"]].isna().all(axis=None)
    for name in ("perimeter", "elongation", "nucleus_area", "nuclear_area_ratio"):
        assert (estimated[name] / exact[name]).mean() == pytest.approx(1, abs=0.07)
