"""`factorloom demo`: simulate data, then run the commands on it as a user would."""

import shlex
from pathlib import Path

from factorloom.cli.common import Output, Overwrite, say
from factorloom.errors import InputError
from factorloom.io.output import claim_folder

_MARK = ".factorloom-demo"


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
        _cells(output / "cells")
        say("")
        _tissue(output / "tissue")
        say("")
        _studies(output / "studies")


def _run(*arguments: object) -> None:
    from factorloom.cli.app import app

    words = [str(argument) for argument in (*arguments, "--overwrite")]
    say(f"$ factorloom {shlex.join(words)}")
    if status := app(words, prog_name="factorloom", standalone_mode=False):
        raise SystemExit(status)


def _cells(folder: Path) -> None:
    from factorloom.cells.simulate import simulate_cells
    from factorloom.io.writers import write_csv

    say("Simulating 60 cells whose genes lie in the nucleus, the cytoplasm or one focus.")
    say("The first run compiles the fitting code, which takes some seconds.")
    data = simulate_cells()
    assert data.outlines is not None
    folder.mkdir(exist_ok=True)
    table, outlines = folder / "simulated.csv", folder / "simulated_outlines.csv"
    write_csv(data.molecules.round(3), table, index=False)
    write_csv(data.outlines.round(3), outlines, index=False)
    _run("cells", "fit", table, "--outlines", outlines, "-o", folder)


def _tissue(folder: Path) -> None:
    from factorloom.tissue.simulate import simulate_tissue

    say("Simulating a section of 8 cell types, whose outlines hold molecules of their neighbours.")
    folder.mkdir(exist_ok=True)
    simulate_tissue().molecules.to_parquet(table := folder / "simulated.parquet")
    _run("cells", "clean", table, "-o", folder)
    _run("cells", "fit", table, "-o", folder / "patterns")


def _studies(folder: Path) -> None:
    import numpy as np
    import pandas as pd

    from factorloom.io.writers import write_csv
    from factorloom.studies.simulate import simulate_studies

    say("Simulating three studies with 4 shared factors and 1 each of their own, and survival.")
    data = simulate_studies(n_samples=(120, 90, 60), n_factors=4, n_specific=1, n_covariates=2)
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
