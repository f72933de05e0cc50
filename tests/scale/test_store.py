import threading
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import factorloom as fl
from factorloom import streaming
from factorloom.backend import Backend
from factorloom.cells import regrouping
from factorloom.cells.fitted import final_pass
from factorloom.cells.store import CellStore, Selection, cell_filter, map_blocks
from factorloom.io import tables
from factorloom.io.molecules import reader
from factorloom.parallel import TASKS_PER_THREAD, block_threads
from factorloom.tissue.origins import read_whole

pytestmark = pytest.mark.filterwarnings("ignore:The weights were still moving")

EVERYTHING = Selection(None, 0, 10, 2)


def spill(patch, most_held=0, rows=7000):
    patch.setattr(streaming, "MOST_HELD", most_held)
    patch.setattr(streaming, "BATCH_ROWS", rows)
    patch.setattr(regrouping, "SORTED_ROWS", 2 * rows)
    patch.setattr(regrouping, "LEAST_PIECE", 1)
    patch.setattr(final_pass, "MOST_HELD", most_held)


def random_molecules(n_rows, n_cells, n_genes, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": random.random(n_rows, np.float32),
            "y": random.random(n_rows),
            "z": random.random(n_rows),
            "gene": random.integers(n_genes, size=n_rows),
            "cell": (n_cells * random.random(n_rows) ** 2).astype(int),
            "in_nucleus": random.integers(2, size=n_rows),
        }
    )


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([0, 20_000, 10**9]), st.integers(100, 3000))
def test_blocks_hold_exactly_the_chosen_molecules(seed, most_held, rows):
    table = random_molecules(2000, 40, 6, seed)
    genes, cells = ["1", "2", "3", "5"], [str(cell) for cell in range(3, 40)]
    with pytest.MonkeyPatch.context() as patch:
        spill(patch, most_held, rows)
        stored = CellStore(
            read_whole(fl.read_molecules(table), Backend()),
            Selection(genes, 0, 20, 3, cell_filter(cells)),
        )
    served = pd.concat(
        pd.DataFrame({name: getattr(points, name) for name in table.columns.drop("cell")}).assign(
            gene=stored.genes[points.gene],
            cell=stored.cells.index[points.cells].repeat(points.counts),
        )
        for points in map(stored.points, range(len(stored.plan)))
    )
    table = table.astype({"gene": str, "cell": str})
    table = table[table["gene"].isin(genes) & table["cell"].isin(cells)]
    table = table[table.groupby("cell")["y"].transform("size") >= 20]
    assert np.array_equal(served[table.columns].sort_values("y"), table.sort_values("y"))


@pytest.mark.parametrize(("suffix", "n_jobs"), [("parquet", 1), ("csv", 3)])
def test_order_threads_and_spilling_change_nothing(
    slide, reference, assert_same, monkeypatch, tmp_path, suffix, n_jobs
):
    spill(monkeypatch, most_held=100_000)
    path = tmp_path / f"molecules.{suffix}"
    getattr(slide.molecules.sample(frac=1, random_state=0), f"to_{suffix}")(path, index=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = fl.FISHFactor(2, max_iter=4, n_jobs=n_jobs).fit(path, outlines=slide.outlines)
    assert_same(model, reference)
    assert list(tmp_path.iterdir()) == [path]


def test_a_spilled_store_holds_no_molecules(monkeypatch):
    spill(monkeypatch, rows=20_000)
    table = random_molecules(400_000, 100, 10)
    CellStore(read_whole(fl.read_molecules(table), Backend()), EVERYTHING)
    tracemalloc.start()
    stored = CellStore(read_whole(fl.read_molecules(table), Backend()), EVERYTHING)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < stored.counts.sum()


def test_learning_on_some_cells_agrees_with_learning_on_all(slide, monkeypatch):
    monkeypatch.setattr(regrouping, "BLOCK_SIZE", 50_000)
    some = fl.FISHFactor(3).fit(slide.molecules, outlines=slide.outlines)
    monkeypatch.setattr(regrouping, "LEARNING_CELLS", 1000)
    whole = fl.FISHFactor(3).fit(slide.molecules, outlines=slide.outlines)
    common = whole.genes_["molecules"] >= 1000
    assert not whole.weights_.equals(some.weights_)
    assert whole.weights_[common].corrwith(some.weights_[common]).min() > 0.99


def learning_cells(table):
    stored = CellStore(read_whole(fl.read_molecules(table), Backend()), EVERYTHING)
    rows = stored.plan.order[: stored.plan.starts[stored.plan.n_learning]]
    return stored.cells.index[rows].astype(int)


def test_learning_includes_rare_genes_and_rare_groups():
    random = np.random.default_rng(0)
    table = random_molecules(150_000, 1, 20).assign(cell=random.integers(5000, size=150_000))
    marked, labelled = table["cell"] < 6, table["cell"].between(100, 105)
    assert not learning_cells(table).isin(table["cell"][marked | labelled]).any()
    table.loc[marked, "gene"] += 20 * random.integers(2, size=marked.sum())
    cells = learning_cells(table.assign(kind=np.where(labelled, "rare", "usual")))
    assert cells.isin(range(6)).sum() >= 3
    assert cells.isin(range(100, 106)).sum() >= 3
    assert regrouping.LEARNING_CELLS < len(cells) <= 2 * regrouping.LEARNING_CELLS


@given(st.integers(0, 50), st.integers(0, 3000))
def test_tasks_cover_each_block_once(first, count):
    tasks = regrouping.split_tasks(range(first, first + count))
    assert [block for task in tasks for block in task] == list(range(first, first + count))


def test_a_map_visits_each_cell_once(slide):
    stored = CellStore(read_whole(fl.read_molecules(slide.molecules), Backend()), EVERYTHING)
    blocks = range(len(stored.plan))
    sums = list(map_blocks(lambda points: list(points.cells), stored, blocks, "Listing"))
    assert len(sums) < len(stored.plan)
    assert sorted(cell for cells in sums for cell in cells) == list(range(240))


def test_threads_keep_order_and_few_results_in_flight():
    asked, threads = [], set()

    def square(number):
        threads.add(threading.get_ident())
        return number**2

    with block_threads(2) as run:
        assert {library["num_threads"] for library in threadpool_info()} == {1}
        for number, result in enumerate(run(square, (asked.append(n) or n for n in range(50)))):
            assert result == number**2
            assert len(asked) <= number + 2 * TASKS_PER_THREAD
    assert len(asked) == 50
    assert len(threads) <= 2


def test_one_thread_does_all_the_work_itself(slide, tmp_path, monkeypatch):
    slide.molecules.to_parquet(tmp_path / "slide.parquet")
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    pools = []
    monkeypatch.setattr(pa, "set_cpu_count", pools.append)
    fl.FISHFactor(1, n_jobs=1).fit(tmp_path / "slide.parquet", test_genes=True)
    assert pools == [1, pa.cpu_count()]


@pytest.mark.parametrize("most_ahead", [0, 10**9])
def test_reading_ahead_changes_no_row(slide, tmp_path, monkeypatch, most_ahead):
    slide.molecules.to_parquet(tmp_path / "slide.parquet")
    expected = fl.read_molecules(tmp_path / "slide.parquet").to_pandas()
    for module in (tables, reader):
        monkeypatch.setattr(module, "BATCH_ROWS", 1000)
    monkeypatch.setattr(reader, "MOST_ROWS_AHEAD", most_ahead)
    molecules = fl.read_molecules(tmp_path / "slide.parquet")
    with molecules.reading_ahead(2):
        pass
    for _ in range(2):
        pd.testing.assert_frame_equal(molecules.to_pandas(), expected)


def test_a_fault_found_while_reading_ahead_is_raised(slide, tmp_path, monkeypatch):
    table = slide.molecules[:3000].assign(x=lambda rows: rows["x"].mask(rows.index == 1500))
    table.to_parquet(tmp_path / "slide.parquet")
    for module in (tables, reader):
        monkeypatch.setattr(module, "BATCH_ROWS", 1000)
    with (
        pytest.raises(fl.InputError, match="row 1501"),
        fl.read_molecules(tmp_path / "slide.parquet").reading_ahead(2),
    ):
        pass
