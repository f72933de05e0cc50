"""The options with which every `cells` command reads molecules, and their words in messages."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from factorloom.cli.common import flag, option
from factorloom.errors import InputError

Texts = list[str] | None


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


def with_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's parameter `inputs` to Typer as the fields of `Inputs`."""

    @wraps(command)
    def spread(**given: Any) -> None:
        inputs = Inputs(**{field.name: given.pop(field.name) for field in fields(Inputs)})
        with _in_options():
            command(inputs=inputs, **given)

    paths, *reading = inspect.signature(Inputs).parameters.values()
    own = [
        paths if p.name == "inputs" else p for p in inspect.signature(command).parameters.values()
    ]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *reading)]
    vars(spread)["__signature__"] = inspect.Signature(parameters)
    spread.__annotations__ = {p.name: p.annotation for p in parameters}
    return spread


_QUOTED = r"""(?:'([^']*)'|"([^"]*)"|(NAME|\d+)|None)"""
_PYTHON_WORDS = {
    "trust_outlines=True": "--trust-outlines",
    "file_names=": "--file-names ",
    "dimensions=2": "--dimensions 2",
    "outlines=False": "--no-outlines",
    "or give outlines": "or give --outlines",
    "Give outlines for each input, as a list or as {sample: outlines}": (
        "Give --outlines once for each input, in the same order"
    ),
    "give {sample: table} and {sample: outlines}": "give each sample's table and --outlines apart",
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


@contextmanager
def _in_options() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (as_options(str(error)),)
        raise
