"""The options with which every `cells` command reads molecules, and their words in messages."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import factorloom as fl
from factorloom.cli.common import Texts, flag, option, split_names, split_pairs
from factorloom.errors import InputError

if TYPE_CHECKING:
    from factorloom.io.molecules.reader import Molecules


@dataclass(frozen=True)
class Inputs:
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...",
            help="An instrument's folder or file, a SpatialData store, or a table of x, y, gene "
            "and cell. Several inputs are several samples.",
        ),
    ]
    outlines: Annotated[
        list[Path] | None,
        option("FILE", "Outlines, ROIs or a label mask: once, or once for each input."),
    ] = None
    nuclei: Annotated[
        list[Path] | None, option("FILE", "Nuclei in a file of their own, for each --outlines.")
    ] = None
    pixel_size: Annotated[
        str | None, option("SIZE", "A pixel of --outlines in the molecules' units; or X,Y,Z.")
    ] = None
    no_outlines: Annotated[
        bool, flag("--no-outlines", "Leave out the outlines in an instrument's folder.")
    ] = False
    cells: Annotated[
        Path | None, option("SHEET", "A table or .h5ad with each cell's or sample's type, ...")
    ] = None
    where: Annotated[
        Texts, option("RULE", "Use only these cells, as in type=T,B or 'type!=T' or 'size>50'.")
    ] = None
    column: Annotated[
        Texts, option("ROLE=NAME", "Name a column, as in gene=target. With z= none is taken for z.")
    ] = None
    min_quality: Annotated[float, option("Q", "The lowest quality score (qv) to keep.")] = 20
    keep_controls: Annotated[
        bool, flag("--keep-controls", "Keep negative control probes and blanks.")
    ] = False
    unassigned: Annotated[Texts, option("A,B", "Further ids that mean 'in no cell'.")] = None
    trust_outlines: Annotated[
        bool, flag("--trust-outlines", "Assign by outline even if most molecules lie outside.")
    ] = False
    file_names: Annotated[
        str | None, option("PATTERN", "What the files' names tell, as in '{sample}_{gene}'.")
    ] = None
    encoding: Annotated[
        str | None, option("NAME", "Of text files, such as cp1250. By default it is detected.")
    ] = None

    @property
    def files(self) -> list[Path | None]:
        return [*self.paths, *(self.outlines or ()), *(self.nuclei or ()), self.cells]

    def open(self) -> "Molecules":
        return fl.read_molecules(
            self.paths,
            outlines=self._outlines(),
            cells=self.cells,
            columns={
                role.lower(): name or None
                for role, name in split_pairs(self.column, "--column", "ROLE=NAME").items()
            },
            min_quality=self.min_quality,
            keep_controls=self.keep_controls,
            unassigned=split_names(self.unassigned),
            trust_outlines=self.trust_outlines,
            file_names=self.file_names,
            encoding=self.encoding,
        )

    def _outlines(self) -> Any:
        outlines: list[Any] = self.outlines or []
        if self.nuclei or self.pixel_size:
            nuclei: list[Any] = self.nuclei or [None] * len(outlines)
            if not outlines or len(nuclei) != len(outlines):
                raise InputError("--pixel-size needs --outlines, and so does each --nuclei.")
            size: Any = self.pixel_size and self.pixel_size.split(",")
            outlines = [
                fl.read_outlines(cells, nuclei=inner, pixel_size=size, encoding=self.encoding)
                for cells, inner in zip(outlines, nuclei, strict=True)
            ]
        if not outlines:
            return False if self.no_outlines else None
        if self.no_outlines:
            raise InputError("Give --outlines or --no-outlines, not both.")
        return outlines[0] if len(outlines) == 1 else outlines


_QUOTED = r"""(?:'([^']*)'|"([^"]*)"|(NAME|\d+)|None)"""
_PYTHON_WORDS = {
    "trust_outlines=True": "--trust-outlines",
    "file_names=": "--file-names ",
    'replicate="cell"': "--replicate cell",
    "continuous=True": "--continuous",
    "continuous=False": "--groups",
    "dimensions=2": "--dimensions 2",
    "outlines=False": "--no-outlines",
    "or give outlines": "or give --outlines",
    "Give outlines for each input, as a list or as {sample: outlines}": (
        "Give --outlines once for each input, in the same order"
    ),
    "give read_outlines a pixel_size": "give --pixel-size",
    "Lower min_mean_count": "Lower --min-mean-count",
    " work_dir": " --work-dir",
    "Raise max_iter": "Raise --max-iter",
    "n_types must": "--n-types must",
    'spillover must be "auto", "keep" or a Spillover': "--spillover takes auto or keep",
    "n_factors must": "--factors must",
}


def as_options(message: str) -> str:
    """Reword advice that was written for callers in Python."""

    def typed(match: re.Match[str]) -> str:
        return next(filter(None, match.groups()[-3:]), "")

    message = re.sub(r"(?<=\d), '(?=\w+': \d)", "} columns={'", message)  # one for each role
    message = re.sub(
        rf"columns=\{{'(\w+)': {_QUOTED}\}}",
        lambda match: "--column " + shlex.quote(f"{match[1]}={typed(match)}"),
        message,
    )
    message = re.sub(
        rf"unassigned=\[{_QUOTED}\]", lambda m: "--unassigned " + shlex.quote(typed(m)), message
    )
    # So that a full stop is not read as the name of a column.
    message = re.sub(r"(--column \w+=)(?=[.;, ])", r"\1''", message)
    for python, typed_instead in _PYTHON_WORDS.items():
        message = message.replace(python, typed_instead)
    return message
