"""Outlines from label masks, traced exactly along the edges of their pixels."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError
from factorloom.io.molecules.polygons import from_rings, shape_rows

SUFFIXES = (".tif", ".tiff", ".png", ".npy")
# The boxes around cells cover an image once or twice. Those around shades of grey each cover it.
_MOST_COVER = 10


def from_mask(source: Any, name: str, notes: list[str]) -> pd.DataFrame:
    """A file or array of y by x, or z by y by x. A pixel's centre is at its column and row."""
    from scipy import ndimage

    mask = np.squeeze(_load(source) if isinstance(source, Path) else np.asarray(source))
    if mask.ndim not in (2, 3) or mask.shape[-1] <= 4:
        raise InputError(
            f"{name} has the shape {mask.shape}. A mask has the axes y, x or z, y, x, and no "
            "colours or channels: save the labels of cells, and of nuclei, each on their own."
        )
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and (mask % 1).any()):
        raise InputError(f"{name} is no label mask: its values are not all whole numbers.")
    if (largest := int(mask.max())) <= 0:
        raise InputError(f"{name} holds no outlines: all of it is background.")
    if not any(((row > 0) & (row < largest)).any() for row in mask):
        regions, n_regions = ndimage.label(mask > 0)
        if n_regions > 1 or mask.dtype == bool:
            mask, largest = regions, n_regions
            notes.append(f"{name} has one label, so each connected region was taken for a cell.")
    labels = np.arange(largest + 1) if largest < 1e6 else np.union1d(0, mask[mask > 0].astype(int))
    found = []
    for z, plane in enumerate(mask.reshape(-1, *mask.shape[-2:])):
        if largest >= len(labels) or plane.dtype.kind == "f":
            plane = np.searchsorted(labels, plane)
        boxes = {label: box for label, box in enumerate(ndimage.find_objects(plane), 1) if box}
        if sum(plane[box].size for box in boxes.values()) > _MOST_COVER * plane.size:
            raise InputError(
                f"{name} is no label mask: each value is scattered over it. Give the segmentation, "
                "in which every cell has a number of its own, and not the image."
            )
        shapes = from_rings(_rings(plane[box] == label, box) for label, box in boxes.items())
        # Pixels that meet only at a corner are no fault of the mask.
        rows = shape_rows(shapes).assign(plane=float(z), mended=False)
        found.append(rows.set_axis(labels[list(boxes)].astype(str).astype(object)))
    return pd.concat(found)


def _rings(inside: np.ndarray, box: tuple[slice, ...]) -> list[np.ndarray]:
    from contourpy import contour_generator

    framed, rings = np.zeros(np.add(inside.shape, 2)), []
    framed[1:-1, 1:-1] = inside
    lines: Any = contour_generator(z=framed, line_type="Separate").lines(0.5)
    for line in lines:
        # Each step of a contour cuts off one corner of a pixel. Only those where it turns are kept.
        corners = np.floor((line[1:] + line[:-1]) / 2)
        around = np.concatenate([corners[-1:], corners, corners[:1]])
        turns = (around[2:] != around[:-2]).all(axis=1)
        rings.append(np.add(corners[turns], (box[1].start - 0.5, box[0].start - 0.5)))
    return rings


def _load(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return _load_numpy(path)
    if path.suffix.lower() != ".png":
        import tifffile

        with tifffile.TiffFile(path) as file:
            if {"C", "T"} & set(file.series[0].axes):
                raise InputError(
                    f"{path.name} has channels or times (its axes are {file.series[0].axes}). Save "
                    "the labels of cells, and of nuclei, each on their own, with planes as z."
                )
            if file.pages.first.compression in tifffile.TIFF.DECOMPRESSORS:
                pages = len(file.series) == len(file.pages) > 1  # saved a plane at a time
                return file.asarray(slice(None) if pages else None)
    from PIL import Image, ImageSequence  # which also knows LZW, as tifffile alone does not

    with Image.open(path) as image:
        return np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])


class _Inert:
    """Stands in for every class and function that a pickle names, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle._Unpickler):  # the one in C can fill the memory on a damaged file
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _load_numpy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if b"'|O'" not in file.readline():
            return np.load(path)
        # Cellpose's _seg.npy is a pickled array that holds one dict.
        _, shape, kind, by_column, values = _InertUnpickler(file).load().state[-1][0]["masks"].state
    mask = np.frombuffer(values, kind.state[1] + kind.arguments[0])
    return mask.reshape(shape, order="F" if by_column else "C")
