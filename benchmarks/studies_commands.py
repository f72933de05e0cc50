"""Time what surrounds a study fit: reading, saving, reports, validation and the commands."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from measure import best_time, command

import factorloom as fl
from factorloom.io.writers import write_csv
from factorloom.studies.simulate import simulate_studies

SIZES = {"small": ([100] * 3, 200), "wide": ([100] * 2, 20_000), "long": ([100_000] * 2, 50)}


def measure(size, folder):
    data = simulate_studies(*SIZES[size], n_covariates=1)
    given = {"X": data.X, "study": data.study, "covariates": data.covariates}
    table, saved, out = folder / "table.csv", folder / "model.h5", ["-o", folder / "out"]
    write_csv(pd.concat([data.study, data.covariates, data.X.round(4)], axis=1), table)
    model = fl.FactorRegression().fit(**given)
    options = ["--covariates", "covariate_1", *out, "--overwrite"]
    actions = {
        "pandas.read_csv (peer)": partial(pd.read_csv, table),
        "read_studies": partial(fl.read_studies, table, covariates="covariate_1"),
        "save": partial(model.save, saved),
        "load": partial(fl.load, saved),
        "write_study_report": partial(fl.write_study_report, model, folder / "r.html", **given),
        "factorloom --help": command("--help"),
        "factorloom studies fit": command("studies", "fit", table, *options),
        "factorloom studies apply": command("studies", "apply", saved, table, *out, "--overwrite"),
    }
    if size == "small":
        actions["factorloom studies validate"] = command("studies", "validate", table, *options)
    print(f"{len(data.X):,} samples x {data.X.shape[1]:,} features")
    for name, action in actions.items():
        repeats = 1 if name.startswith("factorloom") else 2  # the first call imports
        print(f"{name:28} {best_time(action, repeats):6.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    with tempfile.TemporaryDirectory() as place:
        measure(parser.parse_args().size, Path(place))
