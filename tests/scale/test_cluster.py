import os
import runpy
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
from threadpoolctl import threadpool_info

import factorloom as fl
from factorloom import backend, cluster
from factorloom.cells.differential import shifts
from factorloom.cli import cells as cell_commands
from factorloom.cli.app import main
from factorloom.errors import InputError
from factorloom.tissue import layout

pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore:The weights were still moving")


start = runpy.run_path(Path(__file__).parents[2] / "benchmarks/loopback.py")["loopback_cluster"]


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with (
        patch.dict(os.environ, OPENBLAS_NUM_THREADS="2"),
        start(tmp_path_factory.mktemp("dask")) as started,
    ):
        yield started


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_workers_give_the_local_answer(dask, slide, reference, assert_same, finished):
    stem = f".factorloom-{socket.gethostname()}"
    Path(f"{stem}-{2**30}-0123abcd.molecules").touch()
    (in_use := Path(f"{stem}-{os.getpid()}-0123abcd.molecules")).touch()
    model = fl.FISHFactor(2, max_iter=4).fit(
        slide.molecules, outlines=slide.outlines, scheduler=dask[0]
    )
    assert_same(model, reference)
    assert len(finished) == 48
    assert list(Path().iterdir()) == [in_use]


def test_workers_clean_tiles_as_threads_do(dask, monkeypatch):
    monkeypatch.setattr(layout, "TILE_MOLECULES", 10_000)
    table = fl.simulate_tissue(300, 60, 3, molecules=100).molecules
    assert (
        fl.Spillover()
        .fit(table, scheduler=dask[0])
        .counts_.equals(fl.Spillover().fit(table).counts_)
    )
    remote, local = (fl.FISHFactor(2, max_iter=2).fit(table, scheduler=s) for s in (dask[0], None))
    assert remote.weights_.equals(local.weights_)


def test_the_command_projects_on_a_cluster(
    dask, slide, reference, assert_same, finished, monkeypatch
):
    monkeypatch.setattr(fl, "write_cell_report", lambda _, path, **__: path.touch())
    reference.save("model.h5")
    slide.molecules.to_parquet("new.parquet")
    address = dask[0].scheduler.address
    with pytest.raises(SystemExit, match="0"):
        main(["cells", "project", "model.h5", "new.parquet", "-o", "out", "--scheduler", address])
    assert len(finished) == 48
    assert_same(fl.load("out/model.h5"), reference.project(slide.molecules))
    assert {path.name for path in Path("out").iterdir()} <= set(cell_commands.FILES)


def test_workers_compare_groups_as_threads_do(dask, slide, reference, monkeypatch):
    monkeypatch.setattr(fl, "write_comparison_report", lambda _, __, path, **___: path.touch())
    reference.save("model.h5")
    slide.molecules.to_parquet("new.parquet")
    options = ["--by", "area", "-o", "out", "--scheduler", dask[0].scheduler.address]
    # Only the workers can fit a cell.
    with patch.object(shifts, "fit_cells", None), pytest.raises(SystemExit, match="0"):
        main(["cells", "compare", "model.h5", "new.parquet", *options])
    local = reference.comparison(slide.molecules, "area")
    for name, table in (("comparison", local.table), ("overall", local.overall)):
        remote = pd.read_csv(f"out/{name}.csv")["p_value"].sort_values().tolist()
        assert remote == pytest.approx(table["p_value"].sort_values().tolist(), 1e-5, nan_ok=True)
    assert {path.name for path in Path("out").iterdir()} <= set(cell_commands.COMPARISON_FILES)


def test_a_worker_that_cannot_see_the_folder_says_so(dask, tmp_path):
    with cluster.open_cluster(dask[0], tmp_path) as opened:
        opened.molecules.unlink()
        with pytest.raises(InputError, match="same path on every machine"):
            list(opened.run(abs, [1]))


def test_another_version_is_refused_before_reading(dask, slide, monkeypatch):
    monkeypatch.setattr(cluster, "__version__", "0.0")
    with pytest.raises(InputError, match="same version everywhere"):
        fl.FISHFactor(2, max_iter=4).fit(slide.molecules.assign(x=None), scheduler=dask[0])


def test_a_worker_without_factorloom_is_refused_however_late_it_joins(slide, tmp_path):
    with start(tmp_path, n_workers=1) as (client, _):
        with cluster.open_cluster(client, tmp_path) as opened:
            client.run(lambda: sys.modules.update({"factorloom.cluster": None}))
            with pytest.raises(InputError, match="joined late cannot import factorloom"):
                list(opened.run(abs, [1]))
        with pytest.raises(InputError, match=r"at tcp://127\.0\.0\.1:\d+ cannot import factorloom"):
            fl.FISHFactor(2).fit(slide.molecules.assign(x=None), scheduler=client)


def test_the_workers_file_is_closed_before_it_is_deleted(dask, slide, monkeypatch):
    unlink, deleted = Path.unlink, []

    def as_on_windows(path, **options):
        assert str(path) not in [file.path for file in psutil.Process().open_files()]
        deleted.append(path.suffix)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    fl.FISHFactor(1, max_iter=1).fit(slide.molecules, scheduler=dask[0])
    assert ".molecules" in deleted


def test_workers_get_their_blas_threads_back(dask, tmp_path):
    def blas_threads(*_):
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    client = dask[0]
    client.run(exec, "import scipy.linalg", {})
    before = client.run(blas_threads)
    with cluster.open_cluster(client, tmp_path) as opened:
        assert list(opened.run(blas_threads, range(4))) == [{1}] * 4
    assert client.run(blas_threads) == before


def test_an_absent_scheduler_is_named(slide, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECTING_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Dask scheduler answers at '{address}'"):
            fl.FISHFactor(2, max_iter=4).fit(slide.molecules, scheduler=address)


def test_a_killed_worker_changes_nothing(dask, slide, reference, assert_same, monkeypatch):
    client, workers = dask
    alive = []

    @contextmanager
    def killing(label, total):
        def advance(n_cells):
            alive.append(workers[0].poll() is None)
            if len(alive) == 2:
                workers[0].kill()
                workers[0].wait()

        yield advance

    monkeypatch.setattr(backend, "progress_bar", killing)
    model = fl.FISHFactor(2, max_iter=4).fit(
        slide.molecules, outlines=slide.outlines, scheduler=client, work_dir="work"
    )
    assert alive.count(True) == 2
    assert alive.count(False) > 6
    assert_same(model, reference)
