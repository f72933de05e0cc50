import subprocess
import sys

import pytest

import factorloom


@pytest.mark.parametrize("arguments", [["--help"], ["studies", "fit", "--help"]])
def test_help_does_not_import_the_numerical_stack(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "factorloom", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: factorloom" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "pyarrow", "matplotlib", "numba"}


def test_version(run):
    assert run("--version").out == f"factorloom {factorloom.__version__}\n"


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (
            OSError(28, "No space left on device", "a.csv"),
            1,
            "Error: a.csv: No space left on device.\n",
        ),
        (factorloom.InputError("Bad \x1b[31mlabel."), 1, "Error: Bad  [31mlabel.\n"),
        (KeyboardInterrupt(), 130, "Stopped. This run is incomplete."),
    ],
)
def test_failures_get_one_message_and_leave_nothing(
    run, tmp_path, monkeypatch, error, status, message
):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("factorloom.read_studies", fail)
    assert run("studies", "fit", "a.csv", "-o", "out", status=status).err.strip() == message.strip()
    assert not list(tmp_path.iterdir())


def test_demo_runs_twice_and_spares_what_is_not_its_own(run, tmp_path):
    for _ in range(2):
        assert "4 factors, shared by all studies" in run("demo").out
    assert "Kaplan-Meier" in (tmp_path / "factorloom-demo/studies/report.html").read_text("utf-8")
    assert "What spilled" in (tmp_path / "factorloom-demo/tissue/report.html").read_text("utf-8")
    (tmp_path / "mine/studies").mkdir(parents=True)
    assert "not from the demo" in run("demo", "-o", "mine", status=1).err
