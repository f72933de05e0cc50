import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest

import factorloom as fl
from factorloom import streaming
from factorloom.backend import Checkpoints
from factorloom.cli import cells as cell_commands
from factorloom.cli.app import main

pytestmark = pytest.mark.filterwarnings("ignore:The weights were still moving")

FIT = ["cells", "fit", "molecules.parquet", "--outlines", "outlines.parquet", "-o", "out"]
FIT += ["--factors", "2", "--max-iter", "4", "--threads", "2"]
# The command, which is sent a signal as it starts on its 18th block.
STOPPED = """
import itertools, os, sys
from factorloom.cells import regrouping
from factorloom import streaming
from factorloom.cells.fitted import final_pass
from factorloom.cli.app import main
vars(regrouping).update({limits})
streaming.MOST_HELD, fit_cells, calls = 0, final_pass.fit_cells, itertools.count(1)
def stopping(*arguments):
    if next(calls) == 18:
        os.kill(os.getpid(), {number})
    return fit_cells(*arguments)
final_pass.fit_cells = stopping
main(sys.argv[1:])
"""


@pytest.fixture
def command(slide, tmp_path, monkeypatch, capsys):
    """Fit the slide into `out`, with a blank report, and return the exit status and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fl, "write_cell_report", lambda _, path, **__: path.touch())
    slide.molecules.to_parquet("molecules.parquet")
    slide.outlines.to_parquet("outlines.parquet")

    def run(*more):
        with pytest.raises(SystemExit) as stop:
            main([*FIT, *more])
        return stop.value.code, capsys.readouterr().err

    return run


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_stopped_command_resumes(command, small_limits, reference, assert_same, finished, number):
    assert command("--seed", "1")[0] == 0
    earlier = contents("out")
    script = STOPPED.format(limits=small_limits, number=int(number))
    stopped = subprocess.run(
        [sys.executable, "-c", script, *FIT, "--overwrite"], capture_output=True
    )
    expected = (-9, b"") if number == signal.SIGKILL else (130, b"Stopped")
    assert (stopped.returncode, stopped.stderr.split(b".")[0]) == expected
    assert earlier.items() <= contents("out").items()

    finished.clear()
    assert command("--overwrite")[0] == 0
    assert 48 < len(finished) < 220
    assert_same(fl.load("out/model.h5"), reference)
    assert contents("out").keys() == earlier.keys()


@pytest.mark.parametrize(
    ("size", "most_held"),
    [(200_000, 0), (50_000, 10**9), (400_000, 10**9)],
    ids=["spilling", "checkpoint", "saving"],
)
def test_a_command_resumes_after_running_out_of_space(
    command, reference, assert_same, monkeypatch, size, most_held
):
    monkeypatch.setattr(streaming, "MOST_HELD", most_held)
    with files_of_at_most(size):
        status, message = command()
    assert status == 1
    assert re.search(r"^Error: .*out/.*: File too large\.$", message, re.MULTILINE)
    assert command()[0] == 0
    assert_same(fl.load("out/model.h5"), reference)
    assert contents("out").keys() <= set(cell_commands.FILES)


def test_ctrl_c_during_the_report_does_not_bar_the_same_command(command, monkeypatch, finished):
    with monkeypatch.context() as patch:
        patch.setattr(fl, "write_cell_report", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert command("--work-dir", "scratch")[0] == 130
    finished.clear()
    assert command("--work-dir", "scratch")[0] == 0
    assert len(finished) == 48
    assert contents("scratch") == {}


def _moved(table):
    return table.assign(x=table["x"].mask(table.index == 700, table["x"] + 0.01))


@pytest.mark.parametrize("change", ["molecule", "gene", "outline", "cells", "seed", "smoothness"])
def test_work_is_not_reused_after_a_change(slide, tmp_path, finished, change):
    (tmp_path / "notes.txt").write_text("mine")
    model, given = (
        fl.FISHFactor(1, max_iter=1),
        {"molecules": slide.molecules, "outlines": slide.outlines},
    )
    model.fit(**given, work_dir=tmp_path)
    before = contents(tmp_path).keys()
    given |= {
        "molecule": {"molecules": _moved(slide.molecules)},
        "gene": {"molecules": slide.molecules.assign(gene=slide.molecules["gene"].array[::-1])},
        "outline": {"outlines": _moved(slide.outlines)},
        "cells": {"cells": slide.molecules["cell"].cat.categories[1:]},
    }.get(change, {})
    model.set_params(**{"seed": {"random_state": 1}, "smoothness": {change: 2.5}}.get(change, {}))
    finished.clear()
    model.fit(**given, work_dir=tmp_path)
    assert len(finished) == len(model.cells_)
    assert before & contents(tmp_path).keys() == {"notes.txt"}


def test_learning_is_read_back_and_not_repeated(slide, tmp_path):
    model = fl.FISHFactor(1, max_iter=1).fit(slide.molecules, work_dir=tmp_path)
    [path] = tmp_path.glob("*-learned.checkpoint")
    os.utime(path, (0, 0))
    model.fit(slide.molecules, work_dir=tmp_path)
    assert path.stat().st_mtime == 0


def test_a_projection_resumes_only_with_the_same_weights(
    slide, reference, assert_same, tmp_path, finished
):
    first = reference.project(slide.molecules, work_dir=tmp_path)
    other = fl.FISHFactor(2, max_iter=4, random_state=1).fit(slide.molecules[:5000])
    finished.clear()
    assert_same(reference.project(slide.molecules, work_dir=tmp_path), first)
    assert len(finished) == 48
    other.project(slide.molecules, work_dir=tmp_path)
    assert len(finished) == 48 + 240


def test_a_checkpoint_that_is_cut_short_or_names_a_function_is_redone(tmp_path):
    checkpoints = Checkpoints.open(tmp_path, "stage", lambda: "causes")
    checkpoints.remember("part", lambda: 1)
    assert checkpoints.remember("part", lambda: 2) == 1
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert checkpoints.remember("part", lambda: 3) == 3
    function = pickle.dumps(print)
    path.write_bytes(zlib.crc32(function).to_bytes(4, "little") + function)
    assert checkpoints.remember("part", lambda: 4) == 4
