"""The model file: one HDF5 file of plain data, with a kind and a format version."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import h5py

from factorloom.errors import InputError
from factorloom.io.results.atomic import replacing
from factorloom.io.results.trees import read_tree, write_tree

FORMAT_VERSION = 2
_FORMAT = "factorloom model"


class _Bytes(io.FileIO):
    """A file for HDF5, which then takes no locks: cluster file systems often lack them.

    HDF5 cannot close a file after a failed write, so a failure is noted here and not raised.
    """

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


def write_model(path: str | PathLike[str], kind: str, tree: Mapping[str, Any]) -> None:
    """Save a tree (see `write_tree`). An earlier file is replaced only by a complete one."""
    with create_model(path, kind) as group:
        write_tree(group, tree)


def read_model(path: str | PathLike[str], kind: str) -> dict[str, Any]:
    """The tree that `write_model` saved."""
    with open_model(path, kind) as group:
        return read_tree(group)


def model_kind(path: str | PathLike[str]) -> str:
    """The name of the class that saved this file."""
    with open_model(path) as file:
        return str(file.attrs["kind"])


@contextmanager
def create_model(path: str | PathLike[str], kind: str) -> Iterator[h5py.Group]:
    """Yield the root of a new model file, which appears at `path` when the block succeeds."""
    with replacing(path) as partial, _Bytes(partial, "r+") as raw:
        try:
            # This layout of HDF5 keeps checksums of its own records.
            with h5py.File(raw, "w", libver=("v110", "v110")) as file:
                file.attrs.update(format=_FORMAT, format_version=FORMAT_VERSION, kind=kind)
                yield file
        finally:
            if raw.failure:
                raise OSError(raw.failure.errno, raw.failure.strerror, str(path))


@contextmanager
def open_model(path: str | PathLike[str], kind: str | None = None) -> Iterator[h5py.Group]:
    """Yield the root of a checked model file. What the block fails to read is taken for damage."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise InputError(f"{path} is a folder. Name the model file, such as {source / 'model.h5'}.")
    if not source.exists():
        raise InputError(f"There is no model file at {path}.")
    foreign = InputError(f"{path} is not a factorloom model. Use a file that a fit saved.")
    if not h5py.is_hdf5(source):
        raise foreign
    try:
        with _Bytes(source) as raw, h5py.File(raw, "r") as file:
            if str(file.attrs.get("format")) != _FORMAT or "kind" not in file.attrs:
                raise foreign
            if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                raise InputError(
                    f"{path} was saved by a newer factorloom (format {version}; this one reads up "
                    f"to {FORMAT_VERSION}). Upgrade factorloom to open it."
                )
            if kind not in (None, found := file.attrs["kind"]):
                raise InputError(f"{path} holds a {found} model, where a {kind} model is needed.")
            if file.id.links.visit(lambda _, to: to.type != h5py.h5l.TYPE_HARD or None, info=True):
                raise InputError(f"{path} links to other data, as no factorloom model does.")
            yield file
    except (InputError, PermissionError):
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged or incomplete. Copy it again, or repeat the fit. ({error})"
        ) from error
