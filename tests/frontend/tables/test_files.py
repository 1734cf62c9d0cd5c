"""CSV and JSONL files as people and spreadsheets save them."""

import numpy as np
import pytest

from support.tables import Echo

CLEAN = "x,y,kind\n1.5,-2,cat\n1000,0.25,dog\n"


@pytest.fixture
def echo(tmp_path):
    arrays = {
        "x": {"type": "numbers", "columns": ["x", "y"]},
        "kind": {"type": "classes", "column": "kind", "names": ["dog", "cat"]},
    }
    return Echo(tmp_path, {"x": "float[N, 2]", "kind": "int64[N]"}, arrays=arrays)


def write(echo, name, content):
    (echo.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAME = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old_mac.csv": CLEAN.replace("\n", "\r"),
    "no_last_line_end.csv": CLEAN.strip(),
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "titled.csv": 'Survey, 5" nails\n\nsep=,\n' + CLEAN,
    "empty_rows.csv": "x,y,kind,,\n\n1.5,-2,cat,,\n,,,,\n  \n1000,0.25,dog,,\n,,\n",
    "spaces.csv": " X , Y\u00a0, Kind \n 1.5 , \u22122 , cat \n+1E3,.25,dog\n",
    "quoted.csv": '"kind","note","y","x"\n"cat","a ""b"",\nc","-2","1.5"\n"dog","","0.25","1000"\n',
    "joined.csv": "x,y,kind\n1.5,-2,cat\nx,y,kind\n1000,0.25,dog\n",
    "lines.jsonl": '{"x": 1.5, "y": "-2", "kind": "cat", "more": [1]}\r\n\n{"Kind": "dog", "y": 0.25, "x": 1e3}',
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_table_in_another_form(echo, name):
    arrays = echo.arrays(write(echo, name, SAME[name]))
    assert arrays["x"].tolist() == [[1.5, -2], [1000, 0.25]] and arrays["kind"].tolist() == [1, 0]


def test_decimal_commas_and_other_delimiters_take_a_key(echo):
    table = write(echo, "t.csv", "x|y|kind\n1,5|-2|cat\n")
    assert "set data.delimiter" in echo.error(table)
    assert "t.csv:2: column 'x': '1,5' has a ','; if that is the decimal" in echo.error(table, "data.delimiter=|")
    assert echo.arrays(table, "data.delimiter=|", "data.decimal=,")["x"].tolist() == [[1.5, -2]]
    assert "'1.5' has a '.'" in echo.error(write(echo, "t.csv", CLEAN), "data.decimal=,")


BAD = {
    "unit.csv": (CLEAN + "\n3 kg,1,cat\n", ":5: column 'x': '3 kg' is not a finite number"),
    "nan.csv": (CLEAN + "1,NaN,cat\n", ":4: column 'y': 'NaN' is not a finite number"),
    "huge.csv": (CLEAN + "1e39,1,cat\n", ":4: column 'x': '1e39' is too large"),
    "empty_cell.csv": (CLEAN + "1,,cat\n", ":4: column 'y': the cell is empty"),
    "short_row.csv": (CLEAN + "1,2\n", ":4: column 'kind': the cell is empty"),
    "long_row.csv": (CLEAN + "1,000,2,cat\n", ":4: the row has 4 cells, and the header 3"),
    "class.csv": ('x,y,kind,note\n1,2,cat,"a\nb"\n1,2,cot,\n', ":4: column 'kind': the class 'cot' is unknown"),
    "column.csv": ("x,why,kind\n1,2,cat\n", ":1: there is no column 'y'"),
    "twice.csv": ("x,y,Y,kind\n1,2,3,cat\n", ":1: the header has 2 columns named 'y'"),
    "open_quote.csv": (CLEAN + '1,2,"cat\n3,4,dog\n', ":4: a quote is not closed"),
    "latin.csv": ((CLEAN + "1,2,caf\xe9\n").encode("latin-1"), ":4: column 'kind': 'caf\ufffd' is not UTF-8"),
    "wide.csv": (CLEAN.encode("utf-16"), ": its encoding is UTF-16"),
    "workbook.csv": (b"PK\x03\x04....", ": it is a workbook"),
    "nothing.csv": ("", ": the file is empty"),
    "header.csv": ("x,y,kind\n", " has no rows"),
    "key.jsonl": ('{"x": 1, "y": 2, "kind": "cat"}\n{"x": 1, "kind": "cat"}\n', ":2: there is no column 'y'"),
    "list.jsonl": ('{"x": [1], "y": 2, "kind": "cat"}\n', ":1: column 'x' holds a list"),
    "cut.jsonl": ('\n{"x": 1, "y"', ":2: not valid JSON"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_fault_is_named_with_its_place(echo, name):
    content, message = BAD[name]
    assert name + message in echo.error(write(echo, name, content))


@pytest.mark.unsanitized("it scans 16 MiB")
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_line_past_the_limit_is_refused(echo, name):
    assert "longer than the limit of 16 MiB" in echo.error(write(echo, name, b"1" * (17 << 20)))


def test_windows_stay_within_a_shard(tmp_path):
    arrays = {
        "x": {"type": "numbers", "columns": ["a"], "window": 3},
        "y": {"type": "numbers", "column": "a", "offset": 3},
    }
    echo = Echo(tmp_path, {"x": "float[N, 3, 1]", "y": "int64[N]"}, arrays=arrays)
    write(echo, "1.csv", "a\n0\n1\n2\n3\n4\n")
    write(echo, "2.jsonl", "".join(f'{{"a": {i}}}\n' for i in range(10, 14)))
    found = echo.arrays("1.csv", "-i", "2.jsonl")
    assert np.squeeze(found["x"]).tolist() == [[0, 1, 2], [1, 2, 3], [10, 11, 12]] and found["y"].tolist() == [3, 4, 13]
    assert "a sample reaches over 4 rows" in echo.error(write(echo, "3.csv", "a\n1\n2\n"))
    assert "'1.5' is not a whole number" in echo.error(write(echo, "3.csv", "a\n1.5\n"))
