import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorloom.errors import InputError
from factorloom.io.studies.files import LoadedTable
from factorloom.io.tables import open_table

CLEAN = "id,group,a,b\n007,NA,1.5,-2\nµ2,1-Mar,0.25,3000\n1e5,TRUE,NA,4\n"
LABELS = [["007", "NA"], ["µ2", "1-Mar"], ["1e5", "TRUE"]]
NUMBERS = [[1.5, -2], [0.25, 3000], [np.nan, 4]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read_table(path):
    return LoadedTable.read(open_table(path))


def read(folder, content, name="table.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / name)


def assert_is_clean(table):
    assert table.names == ["id", "group", "a", "b"]
    assert table.select([0, 1]).to_text().to_numpy().tolist() == LABELS
    np.testing.assert_array_equal(table.select([2, 3]).to_numbers(), NUMBERS)


SAVED = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("3000", "3.000"),
    "thousands commas": CLEAN.replace("3000", '"3,000"'),
    "thousands spaces": EUROPEAN.replace("3000", "3\u202f000"),
    "typographic minus": CLEAN.replace("-2", "\u22122"),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "separator line": "sep=;\n" + EUROPEAN,
    "title": "Results, second run\n\n" + CLEAN,
    "title like a short header": "Results, second run, 2024\n" + CLEAN,
    "title as wide as the table": "Results, run 2, lab 3, 2024\n\n" + CLEAN,
    "only the rows end in a comma": CLEAN.replace("\n", ",\n").replace("b,", "b", 1),
    "padded title": "Results,,,\nExported:,today,,\n,,,\n" + CLEAN,
    "comments": "# made by a, b, c\n" + CLEAN + "# end\n",
    "GEO's notes": "!Series_title,x\n!Sample_id,a,b,c\n" + CLEAN + "!series_matrix_table_end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "stray spaces": CLEAN.replace(",", " , "),
    "empty last column": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert_is_clean(read(tmp_path, SAVED[form]))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_text(tmp_path, suffix, module):
    assert_is_clean(read(tmp_path, module.compress(CLEAN.encode()), f"table.csv.{suffix}"))


def test_a_zipped_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN)
        archive.writestr("__MACOSX/._table.csv", "")
    assert_is_clean(read_table(tmp_path / "table.zip"))


@pytest.mark.parametrize("header", ['"a" "b"', '"" "a" "b"'])
def test_row_names_get_an_empty_name(tmp_path, header):
    table = read(tmp_path, f'{header}\n"r 1" 1 2\n"r 2" 3 4\n')
    assert table.names == ["", "a", "b"]
    assert table.labels(0).tolist() == ["r 1", "r 2"]


def test_a_first_row_without_numbers_is_no_header(tmp_path):
    table = read(tmp_path, "group,age\nr1,A,NA\nr2,B,3\nr3,B,4\n")
    assert table.names == ["", "group", "age"]


def test_a_semicolon_inside_labels_is_no_delimiter(tmp_path):
    table = read(tmp_path, "protein,a\nP1;P2,1\nP3;P4,2\n")
    assert table.labels(0).tolist() == ["P1;P2", "P3;P4"]


def test_a_workbook_with_a_title_and_several_sheets(tmp_path):
    saved = pd.DataFrame([a + b for a, b in zip(LABELS, NUMBERS, strict=True)])
    saved.columns = ["id", "group", "a", "b"]
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        saved.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["B1"] = "A title"
        pd.DataFrame({"n": [7.0, 8.0], "m": 1}).to_excel(book, sheet_name="other", index=False)
    with pytest.raises(InputError, match=r"sheets 'data', 'other'.*book\.xlsx#data"):
        read_table(tmp_path / "book.xlsx")
    table = read_table(tmp_path / "book.xlsx#data")
    assert_is_clean(table)
    assert table.rows.tolist() == [4, 5, 6]
    assert read_table(tmp_path / "book.xlsx#other").labels(0).tolist() == ["7", "8"]


def test_parquet_keeps_long_ids_and_puts_the_index_first(tmp_path):
    ids = pd.array([1997283000004200110, None], "Int64")
    pd.DataFrame({"n": ids}, index=["a", "b"]).to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert table.names == ["", "n"]
    assert table.labels(1).iloc[0] == "1997283000004200110"
    pq.write_table(pa.table({"gene": [b"ACTB"] * 99}), tmp_path / "t.parquet")
    assert set(read_table(tmp_path / "t.parquet").labels(0)) == {"ACTB"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nid,a\nx,1\n\n \ny,<LOD\n", r"table.csv, line 7, column 'a': '<LOD' is not a"),
        ("id\ta\nx\t1,234\ny\t5\n", "line 2.*decimal comma or a thousands mark"),
        ("id;a\nx;1,5\ny;2.5\n", "decimal comma, but other numbers have decimal points"),
        ("id,a,b\nx,1,2\ny,3,4\nz,5", "line 4: 2 fields where the table has 3"),
        ("id,a\n", "no rows"),
        ("", "is empty"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "is not a table"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_a_fault_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content).without(0).to_numbers()


def test_a_compressed_file_that_was_cut_short(tmp_path):
    rows = "".join(f"s{number},{number}\n" for number in range(200_000))
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path, gzip.compress(f"id,a\n{rows}".encode(), 1)[:-999], "table.csv.gz")


def test_lines_are_counted_across_blocks(tmp_path):
    rows = "".join(f"{'s' * 90},{number}\n \n" for number in range(60_000))
    with pytest.raises(InputError, match="line 120002, column 'a'"):
        read(tmp_path, f"id,a\n{rows}x,oops\n").without(0).to_numbers()


@pytest.mark.parametrize("label", ["IL-1β", "TNF-\u03b1", "Å", "€"])
def test_utf_8_is_not_taken_for_another_encoding(tmp_path, label):
    assert read(tmp_path, f"id,{label}\ns1,0.5\ns2,1\n").names == ["id", label]


def test_one_column_shows_what_the_marks_mean_in_the_others(tmp_path):
    table = read(tmp_path, "a\tb\tc\n0,5\t1.200\t1,234\n2,25\t950\t7\n")
    found = [table.select([at]).to_numbers()[0, 0] for at in range(3)]
    assert found == table.to_text().iloc[0].astype(float).tolist() == [0.5, 1200, 1.234]
    table = read(tmp_path, 'a,b\n0.5,"1,200"\n2.25,950\n')
    assert table.without(0).to_numbers()[0, 0] == float(table.to_text().iloc[0, 1]) == 1200
    answers = read(tmp_path, "ticked\ta\tb\n1,2\t7.123\t8.456\n3\t6.789\t5.012\n")
    assert answers.without(0).to_numbers()[0, 0] == 7.123


def test_share_of_numbers(tmp_path):
    table = read(tmp_path, "id;a;b;c\nx;1,5;1;NA\ny;NA;low;\n")
    np.testing.assert_array_equal(table.share_of_numbers(), [0, 1, 0.5, np.nan])


label = st.text('abNA07.-é ,;"\t', min_size=1, max_size=6).map(str.strip).filter(bool)
number = st.floats(allow_nan=False, allow_infinity=False)


@given(
    rows=st.lists(st.tuples(label, number, number), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_is_written_is_read_back(tmp_path_factory, rows, delimiter, line_end, encoding):
    text, mark = io.StringIO(), "," if delimiter == ";" else "."
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end)
    writer.writerow(["id", "a", "b"])
    writer.writerows([row[0], *(repr(v).replace(".", mark) for v in row[1:])] for row in rows)
    table = read(tmp_path_factory.mktemp("table"), text.getvalue().encode(encoding))
    assert table.labels(0).tolist() == [row[0] for row in rows]
    np.testing.assert_array_equal(table.without(0).to_numbers(), [row[1:] for row in rows])


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("Łódź", "cp1250"), ("Wrocław", "cp1250"), ("Tromsø", "cp1252"), ("µm³", "cp1252")],
)
@pytest.mark.parametrize("rows_before", [0, 50_000])
def test_windows_code_pages_wherever_they_first_show(tmp_path, label, encoding, rows_before):
    rows = f"{'s' * 90},1\n" * rows_before
    table = read(tmp_path, f"site,a\n{rows}{label},2\n".encode(encoding))
    assert (len(table), table.labels(0).iloc[-1]) == (rows_before + 1, label)


def test_an_encoding_can_be_named(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("site,a\n東京,1\n".encode("cp932"))
    assert LoadedTable.read(open_table(path, "cp932")).labels(0).tolist() == ["東京"]
    for wrong, message in (("utf-8", "--encoding"), ("klingon", "no encoding 'klingon'")):
        with pytest.raises(InputError, match=message):
            LoadedTable.read(open_table(path, wrong))


@pytest.mark.parametrize("name", ["t.parquet", "t.parquet.gz"])
def test_a_range_index_is_a_column_unless_it_only_counts_rows(tmp_path, name):
    def saved(index):
        content = pd.DataFrame({"a": [1.5, 2, 3]}, index).to_parquet()
        return read(tmp_path, gzip.compress(content) if name.endswith("gz") else content, name)

    assert saved(pd.RangeIndex(3)).names == ["a"]
    assert saved(pd.RangeIndex(3, name="cell")).names == ["cell", "a"]
    table = saved(pd.RangeIndex(101, 107, 2))
    assert table.to_numbers().tolist() == [[101, 1.5], [103, 2], [105, 3]]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_no_header_and_several_headers(tmp_path, name):
    def opened(*rows):
        save = pd.DataFrame.to_csv if name == "t.csv" else pd.DataFrame.to_excel
        save(pd.DataFrame(rows), tmp_path / name, header=False, index=False)
        return open_table(tmp_path / name)

    body = [[35, 1.5, "ACTB"], [12, 2.5, "VIM"], [7, 3.5, "VIM"]]
    bare = opened(*body)
    assert (bare.lacks_header, bare.further_headers) == (True, 0)
    table = LoadedTable.read(bare.without_header(["x"]))
    assert (table.names, table.labels(0).tolist()) == (["x", "2", "3"], ["35", "12", "7"])
    headed = opened(["X", "Y", "GENE"], ["x", "y", "Gene"], ["(µm)", "(µm)", ""], *body)
    assert (headed.lacks_header, headed.further_headers) == (False, 2)
    assert LoadedTable.read(headed.skipping(2)).rows.tolist() == [4, 5, 6]
