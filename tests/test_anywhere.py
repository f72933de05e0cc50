"""Containers, full disks, kills and second runs, each met in a process of its own."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import factorloom as fl
from factorloom.cli.app import main
from factorloom.io.output import results_folder

LOOP = "from factorloom.compiling import compiled\n@compiled\ndef answer(): return {}\n"
ASK = "import loop; print(loop.answer())"


def python(code, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(
        command, cwd=folder, env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def started(code):
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def without_cache(folder):
    """A file in each cache's place bars it as permissions would, and bars root too."""
    for place in {path.parent for path in folder.rglob("*.py")}:
        (place / "__pycache__").touch()
    return dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(folder / "__pycache__"))


def test_loops_run_where_nothing_can_be_cached(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP.format(1))
    done = python(ASK, tmp_path, **without_cache(tmp_path))
    assert done.stdout == "1\n"
    assert "set NUMBA_CACHE_DIR" in done.stderr


def test_a_read_only_install_with_no_home_imports(tmp_path):
    pycache = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(fl.__file__).parent, tmp_path / "factorloom", ignore=pycache)
    (tmp_path / "use.py").write_text("from factorloom import *")
    python("import use", tmp_path, **without_cache(tmp_path))


def test_a_full_cache_disk_neither_stops_a_loop_nor_revives_its_old_code(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP.format(1))
    python(ASK, tmp_path)
    (tmp_path / "loop.py").write_text(LOOP.format(22))
    # Room for the cache's index, and not for the code.
    room = max(path.stat().st_size for path in tmp_path.rglob("*.nbi")) + 200
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    done = python(f"{limit}; {ASK}", tmp_path)
    assert done.stdout == "22\n"
    assert "Compiled code cannot be kept" in done.stderr
    assert python(ASK, tmp_path).stdout == "22\n"


def test_threads_that_overlap_leave_no_blas_limit(tmp_path):
    code = """if True:
        import numpy
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info
        from factorloom.parallel import SharedLimit

        limit, before = SharedLimit(), threadpool_info()
        turns = [(ThreadPoolExecutor(1), limit()) for _ in range(2)]
        for thread, block in turns:
            thread.submit(block.__enter__).result()
        for thread, block in turns:
            assert {each["num_threads"] for each in thread.submit(threadpool_info).result()} == {1}
            thread.submit(block.__exit__, None, None, None).result()
        assert threadpool_info() == before
    """
    python(code, tmp_path, OPENBLAS_NUM_THREADS="2")


@pytest.fixture
def table(tmp_path):
    fl.simulate_studies((40,), 20, n_factors=1).X.to_csv(tmp_path / "table.csv")
    return tmp_path / "table.csv"


def test_a_second_run_is_refused_until_the_first_is_killed(table, tmp_path, capsys):
    out = tmp_path / "out"
    code = f"""if True:
        import pathlib, time
        from factorloom.io.output import results_folder

        with results_folder(pathlib.Path({str(out)!r}), []) as place:
            (place / "model.h5").touch()
            print(flush=True)
            time.sleep(60)
    """
    with started(code) as first:
        first.stdout.readline()
        before = set(out.rglob("*"))
        for kind in ("studies", "cells"):
            assert command(kind, "fit", table, "-o", out, "--overwrite") == 1
            assert "Another run is still writing" in capsys.readouterr().err
        assert set(out.rglob("*")) == before
    assert command("studies", "fit", table, "-o", out) == 0
    assert not list(out.glob(".*"))


def test_a_work_folder_serves_one_fit_at_a_time(tmp_path):
    molecules = fl.simulate_cells(2, 5, molecules=50).molecules
    with results_folder(tmp_path, []), pytest.raises(fl.InputError, match="another work_dir"):
        fl.FISHFactor(1).fit(molecules, work_dir=tmp_path)


def test_a_late_ctrl_c_says_what_was_kept_and_bars_nothing(table, tmp_path, monkeypatch, capsys):
    fit = "studies", "fit", table, "-o", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(fl, "write_study_report", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert command(*fit) == 130
    [kept] = (tmp_path / "out").iterdir()
    message = capsys.readouterr().err
    assert "Stopped" in message
    assert f"kept in {kept}" in message
    assert fl.load(kept / "model.h5").n_factors_
    assert command(*fit) == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_busy_workers_end_with_their_parent(number, capfd):
    code = """if True:
        import os, time
        from factorloom.parallel import process_map

        def work(seconds):
            os.write(1, b"\\n")
            time.sleep(seconds)

        with process_map(2) as run:
            list(run(work, [60] * 40))
    """

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    with started(code) as parent:
        assert parent.stdout.read(2) == b"\n\n"
        left, deadline = psutil.Process(parent.pid).children(), time.monotonic() + 20
        parent.send_signal(number)
        while (left := list(filter(is_running, left))) and time.monotonic() < deadline:
            time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left
    assert "Exception in thread" not in capfd.readouterr().err
