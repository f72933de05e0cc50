import csv
import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorloom.errors import InputError
from factorloom.io.output import results_folder
from factorloom.io.writers import write_csv

NAMES = ["model.h5", "table.csv", "report.html"]


def run(folder, text, written=NAMES, error=None, **options):
    with results_folder(folder, NAMES, **options) as place:
        for name in written:
            (place / name).write_text(text)
        if error:
            raise error


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def test_results_are_replaced_together_and_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / ".factorloom-partial-killed").mkdir()
    run(tmp_path, "old")
    with pytest.raises(InputError, match="--overwrite"):
        run(tmp_path, "new")
    assert contents(tmp_path) == {"notes.txt": "mine", **dict.fromkeys(NAMES, "old")}
    run(tmp_path, "new", written=["model.h5"], overwrite=True)
    assert contents(tmp_path) == {"notes.txt": "mine", "model.h5": "new"}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_keeps_the_model_and_the_earlier_results(tmp_path, error):
    run(tmp_path, "old", ["model.h5"])
    with pytest.raises(error, match=r"kept in .*unfinished-"):
        run(tmp_path, "new", ["model.h5"], error, overwrite=True)
    assert (tmp_path / "model.h5").read_text() == "old"
    assert [path.read_text() for path in tmp_path.glob("unfinished-*/*")] == ["new"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_what_ctrl_c_or_a_full_disk_keeps_bars_no_later_run(tmp_path, error):
    with pytest.raises(error, match="kept in"):
        run(tmp_path, "first", ["model.h5"], error)
    run(tmp_path, "second")
    assert (tmp_path / "model.h5").read_text() == "second"


def test_a_folder_without_locks_is_still_usable(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    run(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys(NAMES, "new")


def test_a_file_that_cannot_be_replaced_undoes_the_rest(tmp_path, monkeypatch):
    run(tmp_path, "old")
    move = Path.replace

    def refuse_the_open_table(source, target):
        if source == tmp_path / "table.csv":
            raise PermissionError("open in a spreadsheet")
        return move(source, target)

    monkeypatch.setattr(Path, "replace", refuse_the_open_table)
    with pytest.raises(PermissionError):
        run(tmp_path, "new", overwrite=True)
    assert [(tmp_path / name).read_text() for name in NAMES] == ["old"] * 3


def test_a_failure_before_any_result_leaves_no_folder(tmp_path):
    with pytest.raises(InputError):
        run(tmp_path / "out", "", [], InputError("a mistake"))
    assert contents(tmp_path) == {}


def test_unusable_folders_and_inputs_in_the_way_are_refused_first(tmp_path):
    (tmp_path / "table.csv").write_text("data")
    work = AssertionError("the work began")
    with pytest.raises(InputError, match="Cannot write to"):
        run(tmp_path / "table.csv" / "out", "", [], work)
    with pytest.raises(InputError, match="is a file"):
        run(tmp_path / "table.csv", "", [], work)
    with pytest.raises(InputError, match="is an input"):
        run(tmp_path, "", [], work, overwrite=True, inputs=[tmp_path / "table.csv", None])


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_formulas_are_disarmed_and_all_else_is_kept(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", " =A1", "\t=A1", '=HYPERLINK("a","b")']
    ordinary = ["-1.5", "+2", "-1e-3", "-", "-/-", "TP53", "a=b", "007", "NA", "é,\n"]
    labels = formulas + ordinary
    table = pd.DataFrame(
        {"=x": labels, "kind": pd.Categorical(labels), "value": -1.5}, pd.Index(labels, name="@id")
    )
    write_csv(table, tmp_path / "table.csv")
    wanted = [f"'{label}" for label in formulas] + ordinary
    assert read_rows(tmp_path / "table.csv") == [
        ["'@id", "'=x", "kind", "value"],
        *([label, label, label, "-1.5"] for label in wanted),
    ]


def test_plain_table_is_written_plainly(tmp_path):
    table = pd.DataFrame({"gene": ["a", None], "n": pd.array([None, 2**60 + 1]), 3: [0.5, np.nan]})
    write_csv(table, tmp_path / "table.csv", index=False)
    assert (tmp_path / "table.csv").read_text() == f"gene,n,3\na,,0.5\n,{2**60 + 1},\n"


@given(st.lists(st.tuples(st.text().map("a{}".format), st.floats(allow_nan=False)), max_size=6))
def test_text_and_numbers_read_back_exactly(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "exact.csv"
    write_csv(pd.DataFrame(rows, columns=["label", "value"]), path, index=False)
    assert [(label, float(value)) for label, value in read_rows(path)[1:]] == rows
