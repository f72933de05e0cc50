"""Options and messages that every command shares."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from factorloom.errors import InputError
from factorloom.io.output import results_folder

Command = Callable[..., None]
Texts = list[str] | None
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace earlier results in that folder.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")]
SavedModel = Annotated[Path, typer.Argument(metavar="MODEL", help="The model.h5 of a fit.")]


def option(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description)


def flag(name: str, description: str) -> Any:
    return typer.Option(name, help=description)


def command_group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def grouped(command: Command) -> Command:
    """Let commands share a group of options: Typer sees a dataclass parameter as its fields."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def regroup(**given: object) -> None:
        for name, group in groups.items():
            values = {field.name: given.pop(field.name) for field in fields(group)}
            given[name] = group(**values)  # type: ignore[operator]
        command(**given)

    shown = [p for name, p in own.items() if name not in groups]
    for group in groups.values():
        shown += inspect.signature(group).parameters.values()  # type: ignore[arg-type]
    shown = [p.replace(kind=p.KEYWORD_ONLY) for p in shown]
    vars(regroup)["__signature__"] = inspect.Signature(shown)
    regroup.__annotations__ = {p.name: p.annotation for p in shown}
    return regroup


def split_names(values: Iterable[str] | None) -> list[str]:
    """The names in an option that can be repeated, or given as A,B."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def split_pairs(values: Texts, option: str, form: str) -> dict[str, str]:
    """The two sides of each A=B in an option that can be repeated."""
    parts = [text.partition("=") for text in values or ()]
    if bare := [text for text, equals, _ in parts if not equals]:
        raise InputError(f"{option} takes {form}, not {bare[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in parts}


def count_or_auto(text: str, option: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    if not text.strip().isdecimal():
        raise InputError(f"{option} takes a whole number or 'auto', not {text!r}.")
    return int(text)


def say(*lines: object, error: bool = False) -> None:
    """Print lines. Control characters in users' labels never reach the terminal."""
    stream = sys.stderr if error else sys.stdout
    for line in lines:
        text = "".join(c if c.isprintable() or c == "\n" else " " for c in str(line))
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


@contextmanager
def results_in(
    output: Path,
    names: Collection[str],
    overwrite: bool,
    inputs: Iterable[Path | str | None],
    work: Path | None = None,
) -> Iterator[Path]:
    """A command's `results_folder`, and its last word."""
    try:
        with results_folder(output, names, overwrite=overwrite, inputs=inputs, work=work) as folder:
            yield folder
    except KeyboardInterrupt as stop:
        say("Stopped. This run is incomplete.", *notes_of(stop), error=True)
        raise
    say(f"Open {output / 'report.html'}")


def notes_of(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])
