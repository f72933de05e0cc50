"""The `factorloom` command."""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from factorloom import __version__
from factorloom.cli import cells, demo, studies
from factorloom.cli.common import command_group, notes_of, say
from factorloom.errors import InputError

app = command_group("Probabilistic factor models for biomedicine.")
app.command()(demo.demo)
app.add_typer(cells.app, name="cells")
app.add_typer(studies.app, name="studies")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"factorloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. What a user can mend gets one message; only a fault gets a traceback."""
    # Searching the numerical stack's objects for garbage would take a second, half of it at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            app(arguments, prog_name="factorloom")
    except InputError as error:
        _fail(str(error), error)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), error)
    except MemoryError as error:
        _fail("There is not enough memory for this input. Use less data, or more memory.", error)


def _fail(message: str, error: BaseException) -> NoReturn:
    say(f"Error: {message}", *notes_of(error), error=True)
    sys.exit(1)
