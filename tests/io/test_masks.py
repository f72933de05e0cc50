import io
import zipfile

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi, roiwrite
from scipy import ndimage
from typer.testing import CliRunner

from factorloom import read_molecules, read_outlines
from factorloom.cli.app import app
from factorloom.errors import InputError

MASK = np.zeros((20, 30), np.uint16)
MASK[2:8, 3:13], MASK[10:18, 15:20] = 4, 300
BOXES = {"4": shapely.box(2.5, 1.5, 12.5, 7.5), "300": shapely.box(14.5, 9.5, 19.5, 17.5)}
SQUARE = np.array([[0, 0], [6, 0], [6, 6], [0, 6]])


def areas(shapes):
    return shapes.map(shapely.area).to_dict()


def blobs(rng, shape):
    """Labels that touch, and have holes, islands and pixels that meet at a corner."""
    return ndimage.median_filter(rng.integers(5, size=shape), 2) * (rng.random(shape) < 0.9)


def mask_files(folder):
    tifffile.imwrite(folder / "deflated.tif", MASK, compression="zlib")
    tifffile.imwrite(folder / "FLOAT.TIFF", MASK.astype("f4"), byteorder=">")
    tifffile.imwrite(folder / "one plane.ome.tif", MASK[None, None].astype("u4"))
    Image.fromarray(MASK).save(folder / "lzw.tif", compression="tiff_lzw")
    Image.fromarray(MASK).save(folder / "image_cp_masks.png")
    np.save(folder / "plain.npy", np.where(MASK > 0, MASK.astype(int), -1))
    np.save(folder / "image_seg.npy", {"masks": MASK, "flows": [MASK * 0.5], "size": np.float32(3)})
    np.save(folder / "columns_seg.npy", {"masks": np.asfortranarray(MASK.astype(">i4"))})
    return sorted(folder.iterdir())


def test_every_file_of_labels_gives_the_pixels_edges(tmp_path):
    for source in (MASK, *mask_files(tmp_path)):
        outlines = read_outlines(source)
        assert list(outlines.cells.index) == list(BOXES)
        assert all(outlines.cells[name].equals(box) for name, box in BOXES.items())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("depth", "size"), [(1, None), (1, 0.1), (5, None), (3, (0.1, 0.2, 0.5))])
def test_a_molecule_gets_the_label_of_its_pixel(seed, depth, size):
    rng = np.random.default_rng(seed)
    mask = blobs(rng, (depth, 12, 15)) * rng.choice([1, 10**9])
    at = rng.uniform(-0.5, np.array(mask.shape) - 0.5, (2000, 3))
    at[:500] = at[:500].round()
    label = mask[tuple(at.round().astype(int).T)]
    scale = size if isinstance(size, tuple) else (size or 1, size or 1, 1)
    frame = pd.DataFrame(at[:, ::-1] * scale, columns=list("xyz")).assign(gene="A")
    molecules = read_molecules(frame, outlines=read_outlines(mask, pixel_size=size))
    assert molecules.to_pandas()["cell"].astype(int).tolist() == label[label > 0].tolist()
    assert shapely.is_valid(molecules.outlines.cells).all()
    assert molecules.outlines.n_repaired == 0


def test_stacks_however_they_were_saved(tmp_path):
    stack = np.stack([MASK, MASK * (MASK == 4), MASK])
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "b.tif", stack, photometric="rgb", planarconfig="separate")
    for plane in stack:
        tifffile.imwrite(tmp_path / "c.tif", plane, append=True)
    for path in tmp_path.iterdir():
        assert read_outlines(path).planes.loc["300", "plane"].tolist() == [0, 2]


def test_nuclei_go_to_the_cell_that_holds_them():
    nuclei = np.zeros_like(MASK)
    nuclei[3:5, 4:6], nuclei[3:5, 9:12], nuclei[12:14, 14:18], nuclei[0, 25] = 300, 7, 4, 9
    outlines = read_outlines(MASK, nuclei=nuclei, pixel_size=2)
    assert areas(outlines.nuclei) == {"4": 40, "300": 32}
    assert outlines.notes == ("Nuclei left out, as they lie in no cell: 1.",)
    with pytest.raises(InputError, match="No nucleus lies in a cell"):
        read_outlines(MASK, nuclei=nuclei == 9)


def test_nuclei_of_cells_that_lie_on_each_other():
    cells = np.repeat([1, 1, 2, 2], 100).reshape(4, 10, 10)
    nuclei = np.zeros_like(cells)
    nuclei[:2, 2:4, 2:4], nuclei[2:, 2:5, 2:5] = 2, 1
    assert areas(read_outlines(cells, nuclei=nuclei).nuclei) == {"1": 4, "2": 9}


@pytest.mark.parametrize("mask", [MASK > 0, 255 * (MASK > 0)])
def test_a_binary_mask_has_a_cell_for_each_region(mask):
    outlines = read_outlines(mask)
    assert areas(outlines.cells) == {"1": 60, "2": 40}
    assert "connected region" in outlines.notes[0]


def test_what_is_no_mask_is_refused(tmp_path):
    tifffile.imwrite(
        tmp_path / "two.tif", np.stack([MASK, MASK]), imagej=True, metadata={"axes": "CYX"}
    )
    for source, message in [
        (np.random.default_rng(0).integers(200, size=(50, 50)), "not the image"),
        (MASK / 7, "whole numbers"),
        (np.dstack([MASK] * 3), "no colours"),
        (tmp_path / "two.tif", "has channels"),
        (MASK * 0, "all of it is background"),
        (tmp_path / "absent.tif", "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            read_outlines(source)
    for size in (0, "wide", (1, 2), np.nan):
        with pytest.raises(InputError, match="one positive number"):
            read_outlines(MASK, pixel_size=size)


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Folder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "made",)

    np.save(tmp_path / "image_seg.npy", {"other": Folder(), "masks": MASK})
    assert len(read_outlines(tmp_path / "image_seg.npy").cells) == 2
    assert not (tmp_path / "made").exists()


def test_imagej_rois_zipped_unpacked_or_alone(tmp_path):
    path = [0, 0, 0, 1, 6, 0, 1, 6, 6, 1, 0, 6, 4, 0, 1, 1, 1, 3, 1, 1, 3, 3, 1, 1, 3, 4]
    holed = {"multi_coordinates": np.array(path, "f4"), "shape_roi_size": len(path)}
    line = ImagejRoi.frompoints(SQUARE, name="line")
    line.roitype = ROI_TYPE.POLYLINE
    rois = [
        ImagejRoi.frompoints(SQUARE + 10, name="0013-0013"),
        ImagejRoi.frompoints(SQUARE / 4, name="fine"),
        ImagejRoi(roitype=ROI_TYPE.RECT, left=1, top=2, right=4, bottom=4, name="box"),
        ImagejRoi(roitype=ROI_TYPE.OVAL, right=4, bottom=4, name="oval"),
        ImagejRoi(roitype=ROI_TYPE.RECT, right=6, bottom=6, name="holed", **holed),
        line,
    ]
    roiwrite(tmp_path / "RoiSet.zip", rois)
    with zipfile.ZipFile(tmp_path / "RoiSet.zip", "a") as archive:
        archive.writestr("__MACOSX/._box.roi", "a Mac's own")
        archive.extractall(tmp_path / "RoiSet")
    expected = {"0013-0013": 36, "fine": 2.25, "box": 6, "oval": 4 * np.pi, "holed": 32}
    for name in ("RoiSet.zip", "RoiSet"):
        outlines = read_outlines(tmp_path / name)
        assert areas(outlines.cells) == pytest.approx(expected, rel=0.01)
        assert outlines.n_unusable == 1
    assert read_outlines(tmp_path / "RoiSet/box.roi").cells["box"].bounds == (1, 2, 4, 4)


@pytest.mark.parametrize("mark", [",", "\t", " ", ";"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cellposes_lines_are_numbered_as_its_labels(tmp_path, mark, encoding):
    text = "\r\n0,0,4,0,4,4,,\r\n\r\n5,5,7,5,7,7,5,7\r\n\r\n".replace(",", mark)
    (tmp_path / "a_cp_outlines.txt").write_bytes(text.encode(encoding))
    outlines = read_outlines(tmp_path / "a_cp_outlines.txt")
    assert areas(outlines.cells) == {"1": 8, "2": 4}
    assert "Empty lines" in outlines.notes[0]
    (tmp_path / "table.txt").write_text("cell,x,y\na,0,0\na,4,0\na,4,4\n")
    assert areas(read_outlines(tmp_path / "table.txt").cells) == {"a": 8}


def images(folder, stems, depth=1):
    """A mask of its own beside each image, and a molecule in each pixel with the pixel's label."""
    rng, tables = np.random.default_rng(0), []
    for number, stem in enumerate(stems):
        mask = blobs(rng, (depth, 12, 15)).astype("u1")
        tifffile.imwrite(folder / f"{stem}_cp_masks.tif", mask, photometric="minisblack")
        tifffile.imwrite(folder / f"{stem}.tif", rng.integers(99, size=(12, 15)))
        spots = pd.DataFrame(np.argwhere(mask < 9), columns=list("zyx"))
        tables.append(spots.assign(gene="A", label=mask.ravel(), number=number))
    return pd.concat(tables).sample(frac=1, random_state=0)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("has_cells", [False, True])
@pytest.mark.parametrize(
    ("stems", "told", "name"),
    [
        (["fov_001", "fov_010", "fov_000"], {"fov": [1, 10, 0]}, "{fov}_{label}"),
        (["e2_img1", "e2_img2"], {"image": ["e2_img1.tif", "e2_img2.tif"]}, "{image}_{label}"),
        (["wt", "ko", "ko_rescue"], {"sample": ["WT", "KO", "KO rescue"]}, "{sample}:{label}"),
        (
            ["A_fov1", "A_fov2", "B_fov1"],
            {"sample": list("AAB"), "fov": [1, 2, 1]},
            "{sample}:{fov}_{label}",
        ),
    ],
)
def test_a_folder_has_a_mask_for_each_image(tmp_path, stems, told, name, has_cells, depth):
    spots = images(tmp_path, stems, depth)
    spots = spots.assign(**{key: np.take(each, spots["number"]) for key, each in told.items()})
    inside = spots[spots["label"] > 0]
    if has_cells:
        columns = {"cell": "label", "field": next(iter(told.keys() - {"sample"}), None)}
        molecules = read_molecules(inside, outlines=tmp_path, columns=columns)
    else:
        molecules = read_molecules(spots, outlines=tmp_path)
    found = molecules.to_pandas()
    assert list(found["cell"]) == [name.format(**row) for row in inside.to_dict("records")]
    shapes = molecules.outlines.cells[found["cell"]].to_numpy()
    assert shapely.contains_xy(shapes, found["x"], found["y"]).all()


def test_a_folder_serves_a_table_for_each_image_and_masks_may_be_arrays(tmp_path):
    spots = images(tmp_path, ["img1", "img2"])
    tables = {f"img{n + 1}_spots": spots[spots["number"] == n] for n in (1, 0)}
    arrays = {name: tifffile.imread(tmp_path / f"{name[:4]}_cp_masks.tif") for name in tables}
    for outlines in (tmp_path, arrays):
        found = read_molecules(tables, outlines=outlines).to_pandas()
        assert len(found) == (spots["label"] > 0).sum()
        assert list(found["cell"]) == [
            f"img{r.number + 1}_spots:{r.label}" for r in found.itertuples()
        ]


def test_images_that_no_mask_is_named_for_are_refused_and_the_advice_works(tmp_path):
    spots = images(tmp_path, ["img0", "img1"])
    with pytest.raises(InputError, match=r"columns=\{'field': NAME\}"):
        read_molecules(spots, outlines=tmp_path).to_pandas()
    assert (
        len(read_molecules(spots, outlines=tmp_path, columns={"field": "number"}).cell_names) == 8
    )
    with pytest.raises(InputError, match="named like '2'"):
        read_molecules(spots.assign(fov=spots["number"] + 1), outlines=tmp_path).to_pandas()
    (tmp_path / "img1_cp_masks.tif").unlink()
    with pytest.raises(InputError, match="Several images"):
        read_molecules(spots.assign(fov=spots["number"]), outlines=tmp_path).to_pandas()


def test_one_folder_may_hold_each_images_cells_and_nuclei(tmp_path):
    for name, mask in {"a": MASK, "b": MASK[::-1]}.items():
        np.save(tmp_path / f"{name}_cell_mask.npy", mask)
        np.save(tmp_path / f"{name}_nuclei_mask.npy", ndimage.binary_erosion(mask == 4))
    nuclei = read_outlines(tmp_path, nuclei=tmp_path).nuclei
    assert areas(nuclei) == {"a_cell_mask:4": 32, "b_cell_mask:4": 32}


def test_the_command_takes_masks_for_each_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, arguments = np.random.default_rng(0), ["cells", "fit", "-o", "out", "-k", "1"]
    for name, mask in {"a": MASK, "b": MASK[::-1]}.items():
        at = np.repeat(np.argwhere(mask), 4, axis=0) + rng.uniform(-0.4, 0.4, (400, 2))
        spots = pd.DataFrame(at / 10, columns=["y", "x"]).assign(gene=rng.choice(list("ABC"), 400))
        spots.to_csv(f"{name}.csv", index=False)
        np.save(f"{name}.npy", mask)
        np.save(f"{name}_nuclei.npy", ndimage.binary_erosion(mask))
        arguments += [f"{name}.csv", "--outlines", f"{name}.npy", "--nuclei", f"{name}_nuclei.npy"]
    assert "--pixel-size" in str((failed := CliRunner().invoke(app, arguments)).exception) + (
        failed.output
    )
    result = CliRunner().invoke(app, [*arguments, "--pixel-size", "0.1"])
    assert result.exit_code == 0, result.output
    assert set(pd.read_csv("out/cells.csv")["cell"]) == {"a:4", "a:300", "b:4", "b:300"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a_seg.npy", "a.roi", "a.txt", "a.geojson"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    np.save(pickled := io.BytesIO(), {"masks": MASK[:9, :9].astype("u1")})
    whole = {
        "a_seg.npy": pickled.getvalue(),
        "a.roi": ImagejRoi.frompoints(SQUARE).tobytes(),
        "a.txt": b"0,0,4,0,4,4\n5,5,7,5,7,7,5,7\n",
        "a.geojson": b'[{"geometry":{"type":"Polygon","coordinates":[[[0,0],[4,0],[4,4]]]}}]',
    }[name]
    rng = np.random.default_rng(0)
    for _ in range(100):
        start, other = rng.integers(len(whole), size=2)
        patch = whole[other:][: rng.integers(4)]
        (tmp_path / name).write_bytes(whole[:start] + patch + whole[start + rng.integers(4) :])
        try:
            assert shapely.is_valid(read_outlines(tmp_path / name).cells.to_numpy()).all()
        except InputError as error:
            assert name in str(error)


def test_one_mask_for_overlaid_images_is_refused_and_for_stitched_ones_is_not():
    spots = pd.DataFrame(np.argwhere(MASK > 0), columns=["y", "x"]).assign(gene="A")
    overlaid = pd.concat([spots.assign(image=name) for name in "ab"])
    with pytest.raises(InputError, match="several images"):
        read_molecules(overlaid, outlines=MASK).to_pandas()
    assert len(read_molecules(overlaid, outlines=MASK, trust_outlines=True).to_pandas()) > 0
    stitched = spots.assign(image=MASK[MASK > 0])
    assert len(read_molecules(stitched, outlines=MASK).to_pandas()) == len(spots)
