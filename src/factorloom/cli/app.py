"""The `factorloom` command, and its demo, which runs the others as a user would."""

import atexit
import gc
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import factorloom as fl
from factorloom.cli import cells, studies
from factorloom.cli.common import Output, Overwrite, command_group, notes_of, say
from factorloom.errors import InputError
from factorloom.io.output import claim_folder

_MARK = ".factorloom-demo"

app = command_group("Probabilistic factor models for biomedicine.")
app.add_typer(cells.app, name="cells")
app.add_typer(studies.app, name="studies")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"factorloom {fl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def run() -> None:
    """The program's entry point. It owns the process, and so may set the garbage collector."""
    # Searching the numerical stack's objects for garbage would take a second, half of it at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. What a user can mend gets one message; only a fault gets a traceback."""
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


@app.command()
def demo(output: Output = Path("factorloom-demo"), overwrite: Overwrite = False) -> None:
    """Simulate data, fit it and write the reports."""
    # The demo replaces its own earlier results freely, and nobody else's.
    taken = [name for name in ("cells", "tissue", "studies") if (output / name).exists()]
    if taken and not overwrite and not (output / _MARK).exists():
        raise InputError(
            f"{output / taken[0]} exists, and is not from the demo. "
            "Choose another folder with -o, or add --overwrite."
        )
    with claim_folder(output, "Choose another folder with -o."):
        (output / _MARK).touch()
        _demo_cells(output / "cells")
        say("")
        _demo_tissue(output / "tissue")
        say("")
        _demo_studies(output / "studies")


def _run(*arguments: object) -> None:
    words = [str(argument) for argument in (*arguments, "--overwrite")]
    say(f"$ factorloom {shlex.join(words)}")
    if status := app(words, prog_name="factorloom", standalone_mode=False):
        raise SystemExit(status)


def _demo_cells(folder: Path) -> None:
    from factorloom.io.writers import write_csv

    say("Simulating 60 cells whose genes lie in the nucleus, the cytoplasm or one focus.")
    say("The first run compiles the fitting code, which takes some seconds.")
    data = fl.simulate_cells()
    assert data.outlines is not None
    folder.mkdir(exist_ok=True)
    table, outlines = folder / "simulated.csv", folder / "simulated_outlines.csv"
    write_csv(data.molecules.round(3), table, index=False)
    write_csv(data.outlines.round(3), outlines, index=False)
    _run("cells", "fit", table, "--outlines", outlines, "-o", folder)


def _demo_tissue(folder: Path) -> None:

    say("Simulating a section of 8 cell types, whose outlines hold molecules of their neighbours.")
    folder.mkdir(exist_ok=True)
    fl.simulate_tissue().molecules.to_parquet(table := folder / "simulated.parquet")
    _run("cells", "clean", table, "-o", folder)
    _run("cells", "fit", table, "-o", folder / "patterns")


def _demo_studies(folder: Path) -> None:
    import numpy as np
    import pandas as pd

    from factorloom.io.writers import write_csv

    say("Simulating three studies with 4 shared factors and 1 each of their own, and survival.")
    data = fl.simulate_studies(n_samples=(120, 90, 60), n_factors=4, n_specific=1, n_covariates=2)
    rng = np.random.default_rng(0)
    age, dose = data.covariates.to_numpy().T
    days = 900 * rng.exponential(np.exp(-0.8 * data.scores["factor_1"] - 0.3 * age))
    followed = rng.uniform(200, 2500, len(days))
    sheet = {
        "study": data.study,
        "age": (60 + 10 * age).round(1),
        "dose": (5 + dose).round(2),
        "days": np.ceil(np.minimum(days, followed)),
        "died": (days < followed).astype(int),
    }
    folder.mkdir(exist_ok=True)
    table, samples = folder / "simulated.csv", folder / "simulated_samples.csv"
    write_csv(data.X.round(3), table)
    write_csv(pd.DataFrame(sheet), samples)
    roles = "--study", "study", "--covariates", "age,dose", "--time", "days", "--event", "died"
    _run("studies", "fit", table, "--samples", samples, *roles, "-o", folder)
