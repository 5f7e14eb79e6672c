"""Users' files: the same numbers however they were saved, or a message that settles it."""

import bz2
import csv
import gzip
import io
import lzma
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sgdstudy import MLP, Logistic
from sgdstudy.data import load, memory
from sgdstudy.errors import InputError

HEADER, BODY = "a,b,y\n", "1.5,-2.25,0\n3.5,4.75,1\n0.5,6.25,1\n"
CLEAN = HEADER + BODY
NUMBERED = "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split()))
VALUES = [[1.5, -2.25], [3.5, 4.75], [0.5, 6.25]]
LIBSVM = "4 1:0.5 7:2 \n2\n4 3:-1\n"
ARFF = (
    "% A comment.\n@RELATION trial\n\n@attribute a real\n@attribute 'b c' integer\n@attribute y {0, 1}\n@data\n" + BODY
)
RAW = {"standardize": False, "intercept": False}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.txt", classify=True, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("file", path=tmp_path / name, classify=classify, **RAW | options)

    return read


def european(text):
    return text.replace(",", ";").replace(".", ",")


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def advised(read, content, **options):
    """The refusal's message, and the options that its last line gives when pasted into a shell."""
    with pytest.raises(InputError) as refusal:
        read(content, **options)
    message = str(refusal.value)
    start = message.rindex("\n") if "\n" in message else message.rindex(" ", 0, message.rindex("data."))
    pasted = shlex.split(message[start:])
    overrides = OverridesParser.create().parse_overrides(pasted)
    return message, options | {each.key_or_group.removeprefix("data."): each.value() for each in overrides}


SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": european(CLEAN),
    "decimal commas, no header": european(BODY),
    "aligned": "  " + CLEAN.replace(",", "   "),
    "aligned under a title": "Trial results\n" + BODY.replace(",", "  "),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "title": "Results\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "windows": "\ufeff" + BODY.replace("\n", "\r\n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "delimiter after the rows only": HEADER + BODY.replace("\n", ",\n"),
    "delimiter after all rows but the first": BODY.replace("\n", ",\n").replace(",\n", "\n", 1),
    "title with a comma": "Results, final\n" + BODY,
    "title of two words": "Trial results\n" + BODY.replace(",", ", "),
    "title of two words above a header": "Trial results\n" + CLEAN.replace(",", " "),
    "R, with a padded title": "Results,,,\n,,,\n" + HEADER + NUMBERED,
    "R, under comments": "# Exported: 2019-04-21\n# Source: a survey\n" + HEADER + NUMBERED,
    "R, with trailing delimiters": (HEADER + NUMBERED).replace("\n", ",\n"),
    "R, above bare delimiters": HEADER + NUMBERED + ",,,\n,,,\n",
    "pandas index": "," + HEADER + NUMBERED,
    "spellings": HEADER + '+1.5,−2.25,0\n"3.5", 475e-2,1.0\n.5,6.250,1',
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    data = read(SAVED[way])
    assert (data.X.tolist(), data.y.tolist()) == (VALUES, [0, 1, 1])


@pytest.mark.parametrize(
    ("content", "message", "options", "first_row"),
    [
        ('a,y\n"1,234",0\n5,1\n', "'1,234'.*data.decimal", {"decimal": "point"}, [1234]),
        ('a,y\n"1,234",0\n5,1\n', "'1,234'.*data.decimal", {"decimal": "comma"}, [1.234]),
        ("a;y\n1.234;0\n5;1\n", "1.234.*data.decimal", {"decimal": "comma"}, [1234]),
        ("a;b;y\n1.234;2,5;0\n5;1;1\n", "data.decimal", {"decimal": "comma"}, [1234, 2.5]),
        ("a,2020,y\n1,2,0\n3,4,1\n", "data.header", {"header": True}, [1, 2]),
        ("0,1,2\n5,6,0\n7,8,1\n", "data.header", {"header": True}, [5, 6]),
        ("a,y\n-,0\n5,1\n7,1\n", "(?s)'-'.*data.missing=", {"missing": "-"}, [6]),
        ("a,y\ninf,0\n5,1\n7,1\n", "(?s)finite.*data.missing=", {"missing": ["inf"]}, [6]),
        ("a,y\n5 kg,0\n7 kg,1\n", "data.categorical", {"categorical": ["a"]}, [1, 0]),
        ("day,a,y\n2024-01-01,3,0\n2024-01-02,4,1\n", r"data.drop=\[day\]", {"drop": "day"}, [3]),
        ("id,a,y\n" + "".join(f"u{i},3,{i % 2}\n" for i in range(8)), "identifier", {"drop": [0]}, [3]),
        ("A title, wider, than, this\n" + CLEAN, "line 1 has 4.*data.skip", {"skip": 1}, VALUES[0]),
        ("1,5 a\n2,5 b\n", "'5 a'", {"delimiter": "whitespace"}, [1.5]),
        ("7,8\n" + BODY, "line 1 has 2.*data.skip", {"skip": 1}, VALUES[0]),
        (CLEAN.replace(",", ":"), "data.delimiter", {"delimiter": ":"}, VALUES[0]),
        ("Annual data\n1990 2 0\n1995 3 1\n", "one cell fewer", {"header": False}, [1990, 2]),
        ("2020,y\nu,2,0\nv,3,1\n", "one cell fewer", {"header": True}, [2]),
        ("a y\n12 2 0\n7 3 1\n", "one cell fewer", {"header": True}, [2]),
        (CLEAN.encode("utf-16"), "data.encoding", {"encoding": "utf-16"}, VALUES[0]),
    ],
)
def test_an_ambiguous_table_names_the_option_that_settles_it(read, content, message, options, first_row):
    with pytest.raises(InputError, match=message):
        read(content)
    assert read(content, **options).X[0].tolist() == first_row


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (" \n", {}, "no rows"),
        (HEADER, {}, "0 rows"),
        (CLEAN + "1,2,0,9\n", {}, "line 5 has 4"),
        (BODY + "1,2,0,9\n", {}, "line 4 has 4"),
        (CLEAN + "1,2\n1,2,0\n", {}, "line 5 has 2"),
        (CLEAN + "#N/A!,2,0\n", {}, "data row 4"),
        (CLEAN + "Source: a survey\n", {}, "line 5 has 1"),
        (CLEAN + "1,2,O\n", {}, "'O'"),
        ("k,a,y\nu,1,2\nu,2,3\nTotal,3,5\n", {}, "sum of the others"),
        ("a,y\n1,no\n2,yes\n", {"classify": False}, "problem=logistic"),
        (CLEAN, {"target": "z"}, r"data.target=z.*\(a, b, y\)"),
        (CLEAN, {"target": 3}, "from 0 to 2"),
        (CLEAN, {"features": 3}, "does not apply"),
        (CLEAN, {"name": "data.parquet"}, "could not be read as parquet"),
        (CLEAN, {"name": "data.npz"}, "could not be read as npz"),
        (gzip.compress(CLEAN.encode())[:-9], {"name": "data.csv.gz"}, "could not be read"),
        (CLEAN, {"name": "data.xlsx"}, "could not be read as a workbook.*data.format=csv"),
        (workbook(), {"name": "data.xlsx"}, "no rows"),
        (
            workbook(s=[["a", "y"], [1, 0], ["#DIV/0!", 1], [2, 1]]),
            {"name": "data.xlsx"},
            "(?s)'#DIV/0!'.*data.missing=",
        ),
        (workbook(s=[[1, 0]]), {"name": "data.xlsx", "sheet": "t"}, "Choose from: 'Sheet', 's'"),
        (workbook(s=[[1, 0]]), {"name": "data.xlsx", "sheet": "Sheet"}, "no rows"),
        (ARFF + "1,2,0,9%\n", {}, "line 11.*one value for each attribute"),
        (ARFF + "1,2,7\n", {}, "line 11.*nominal value"),
        (ARFF.replace("real", "relational"), {}, "line 4.*not relational"),
        (LIBSVM, {"categorical": [3]}, "can only name the target"),
        (LIBSVM + "2 1:nan\n", {}, r"X\[3, 0\] is NaN"),
        (LIBSVM + "2 1:x\n", {}, "could not be read as libsvm"),
        (LIBSVM, {"features": 6}, "fewer than the file's 7"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


@pytest.mark.parametrize("target", ["a", 0, -3])
def test_the_target_is_a_name_or_a_position_and_is_never_rescaled(read, target):
    data = read(CLEAN, target=target, classify=False, standardize=True)
    assert data.y.tolist() == [1.5, 3.5, 0.5] and "the target is 'a'" in data.notes[0]


def test_categories_and_empty_cells(read):
    table = pd.DataFrame(
        {
            "size": [1, None, 2, 9, 100],
            "town": ["b c", "a", None, "b\u00a0c", "a"],
            "y": ["yes", "no", "no", "yes", None],
        },
        index=[5, 3, 8, 1, 2],
    )
    for data in (read(table.to_csv()), read(table.to_parquet(), "data.parquet")):
        assert data.X.tolist() == [[1, 0, 1, 0], [2, 1, 0, 0], [2, 0, 0, 1], [9, 0, 1, 0]]
        assert data.y.tolist() == [1, 0, 0, 1]
        for fact in ("4 rows × 2 features", "Dropped 1 rows", "Filled 1 empty cells", "a, b c, (empty)"):
            assert fact in " ".join(data.notes)


@pytest.mark.parametrize("labels", [["1", "2", "3"], ["0", "1", "2"], ["Fiat", "Volvo", "Honda"]])
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize(
    ("mark", "decimal"), [(" ", "."), ("\t", "."), (",", "."), (";", "."), ("|", "."), (" ", ","), (";", ",")]
)
def test_a_table_from_r_keeps_its_header_and_loses_its_row_names(read, labels, quote, mark, decimal):
    header = mark.join(quote + name + quote for name in "aby")
    rows = [
        mark.join([quote + label + quote, *(cell.replace(".", decimal) for cell in row.split(","))])
        for label, row in zip(labels, BODY.split(), strict=True)
    ]
    table = "\n".join([header, *rows])
    for data in (read(table), read("Results\n" + table), read("Results\n" + table, skip=1, target="y")):
        assert (data.X.tolist(), data.y.tolist()) == (VALUES, [0, 1, 1])
        assert "the target is 'y'" in data.notes[0]


@pytest.mark.parametrize("town", ["New York, NY", 'The \\"Hub\\"', "two\nlines"])
def test_quoted_cells_from_r_may_hold_anything(read, town):
    rows = [f'"Mazda RX{i}" "{town if i == 1 else "Boston"}" {i}.5 {i % 2}\n' for i in range(4)]
    data = read('"home town" "b" "y"\n' + "".join(rows))
    assert data.X.tolist() == [[1, 0, 0.5], [0, 1, 1.5], [1, 0, 2.5], [1, 0, 3.5]]


@pytest.mark.parametrize("times", [1, 2, 3])
@pytest.mark.parametrize("last", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("index", [[0, 1, 2], [7, 2, 5], ["u", "v", "w"]])
def test_row_labels_are_left_out_however_often_pandas_saved_them(read, times, last, index):
    frame = pd.read_csv(io.StringIO(CLEAN)).set_axis(index)
    for _ in range(times - 1):
        frame = pd.read_csv(io.StringIO(frame.to_csv()))
    {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}[last](stream := io.BytesIO())
    data = read(stream.getvalue(), f"data.{last}")
    assert (data.X.tolist(), data.y.tolist()) == (VALUES, [0, 1, 1])


@pytest.mark.parametrize(
    ("names", "labels", "kept"),
    [
        ("X", ["1", "2", "3"], 0),
        (",X.1,X", ["1,1,2", "2,2,5", "3,3,9"], 0),
        (",X", ["u,u", "v,v", "w,w"], 0),
        ("...1,...2", ["1,8", "2,4", "3,6"], 0),
        (",", ["u,1", "u,2", "v,1"], 0),
        (",index", ["0,2", "1,0", "2,1"], 0),
        ("X", ["10", "20", "30"], 1),
        (",X", ["1,0.5", "2,0.7", "3,0.9"], 1),
    ],
)
def test_renamed_row_labels_are_told_from_features(read, names, labels, kept):
    rows = [f"{label},{row}" for label, row in zip([names, *labels], CLEAN.split(), strict=True)]
    assert read("\n".join(rows)).X[:, kept:].tolist() == VALUES


def test_a_counter_named_x_is_kept_if_it_is_the_only_feature(read):
    assert read("X,Y\n1,0\n2,1\n3,1\n").X.tolist() == [[1], [2], [3]]


def test_row_labels_are_never_the_default_target(read):
    assert read("a,y,Unnamed: 0\n5,1,0\n6,0,1\n").y.tolist() == [1, 0]


SHEET = [["a", "b", "y"], *([*row, label] for row, label in zip(VALUES, [0, 1, 1], strict=True))]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (SHEET, {}),
        (SHEET[1:], {}),
        ([["Results"], [], *SHEET], {}),
        ([[], ["Results"], *([None, *row] for row in SHEET[1:])], {}),
        ([[], [None, "Results"], *([None, *row] for row in SHEET)], {}),
        ([[], ["Year", 2020], *SHEET], {"skip": 2}),
        ([SHEET[0], ["1,5", -2.25, 0], *SHEET[2:]], {"decimal": "comma"}),
        (list(csv.reader(CLEAN.split())), {}),
    ],
)
def test_a_sheet_reads_as_its_csv_does(read, rows, options):
    data = read(workbook(results=rows), "data.xlsx", **options)
    assert (data.X.tolist(), data.y.tolist()) == (VALUES, [0, 1, 1])


def test_a_sheet_has_categories_empty_cells_and_exact_numbers(read):
    rows = [["a", "town", "y"], [1.234, "u", True], ["#N/A", "v", False], [1.234, None, True], [1e-300, "u", None]]
    data = read(workbook(results=rows), "data.xlsx", decimal="comma")
    assert (data.X.tolist(), data.y.tolist()) == ([[1.234, 1, 0, 0], [1.234, 0, 1, 0], [1.234, 0, 0, 1]], [1, 0, 1])


def test_one_of_several_sheets_must_be_named(read):
    content = workbook(**{"Notes": [["Read me"]], "2024": SHEET})
    message, options = advised(read, content, name="data.xlsx")
    assert "'Notes'" in message and read(content, **options).X.tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (ARFF, "data.arff"),
        (ARFF.replace("\n", "\r\n"), "data.txt"),
        (gzip.compress(ARFF.encode(), mtime=0), "data.arff.gz"),
        (ARFF.replace("1.5,-2.25,0", "{0 1.5, 1 -2.25}"), "sparse.arff"),
    ],
    ids=["plain", "by its text", "compressed", "sparse"],
)
def test_arff(read, content, name):
    data = read(content, name, target="y")
    assert (data.X.tolist(), data.y.tolist()) == (VALUES, [0, 1, 1])


def test_arff_attributes_keep_their_declared_kinds(read):
    content = (
        "@relation r\n@attribute day date 'yyyy-MM-dd'\n@attribute sex {'1. Male', 2}\n@attribute town string\n"
        "@attribute a numeric\n@attribute y {no, yes}\n@data\n"
        "2024-01-01,'1. Male',Zürich,4,yes\n2024-01-02,2,'New York',?,no\n2024-01-03,2,Zürich,6,?\n"
    )
    _, options = advised(read, content)
    data = read(content, **options)
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 0, 0, 1, 4], [0, 1, 1, 0, 4]], [1, 0])


def test_every_refused_column_is_named_with_one_override_that_settles_them(read):
    header = "id,sex,job class,null,it's,zip,note,price,day,doors,y\n"
    rows = [
        f"u{i},{i % 2}. Male,{i % 3}. Clerk,{i % 2} kg,{i % 2} m,{i % 2},x,{i or '-'},2024-01-{i + 1:02},"
        f"{('2', '4', 'more')[i % 3]},{i % 2} Yes\n"
        for i in range(24)
    ]
    content = header + "".join(rows)
    message, options = advised(read, content, categorical=["zip"], drop=[6], missing=["?"])
    assert "9 columns" in message
    assert options == {
        "categorical": ["zip", "sex", "job class", "null", 4, "doors", "y"],
        "drop": [6, "id", "day"],
        "missing": ["?", "-"],
    }
    assert read(content, **options).X.shape == (24, 15)


def test_a_target_of_many_numbered_classes_is_named_with_the_other_columns(read):
    content = "id,a,y\n" + "".join(f"u{i},{i % 7},{i % 30}\n" for i in range(200))
    _, options = advised(read, content)
    assert read(content, **options).y.max() == 29


def test_lists_in_cells_are_named_together(read):
    content = pd.DataFrame({"u": [[1], [2]], "v": [[3], [4]], "a": [5, 6], "y": [0, 1]}).to_parquet()
    _, options = advised(read, content, name="data.parquet")
    assert read(content, **options).X.tolist() == [[5], [6]]


@pytest.mark.parametrize("holdout", [0, 0.2])
@pytest.mark.parametrize("problem", [Logistic, MLP])
def test_many_text_classes_reach_the_problem(read, problem, holdout):
    content = "a,y\n" + "".join(f"{i % 7},kind {i % 30}\n" for i in range(200))
    data = read(content, holdout=holdout, network=problem is MLP)
    assert len(set(problem(data.X, data.y, heldout=data.heldout).y.tolist())) == 30


@pytest.mark.parametrize("step", [1, 0.5])
@pytest.mark.parametrize("name", ["data.csv", "data.libsvm", "data.npz"])
def test_the_advice_for_many_numbered_classes_works(read, name, step):
    def saved(y):
        np.savez(stream := io.BytesIO(), X=np.ones((len(y), 1)), y=y)
        row = "1,{}\n" if name == "data.csv" else "{} 1:1\n"
        return stream.getvalue() if name == "data.npz" else "".join(map(row.format, y))

    classes = saved(np.arange(200) % 30 * step)
    _, options = advised(read, classes, name=name)
    data = read(classes, **options)
    assert Logistic(data.X, data.y).outputs == 30
    continuous = saved(np.arange(200) * step)
    with pytest.raises(InputError, match=r"continuous.*problem=ridge \(Ridge in Python\)\.$"):
        read(continuous, name)
    with pytest.raises(InputError, match="200 values in 200 rows"):
        read(continuous, **options)


def test_empty_cells_are_filled_from_the_training_rows(read):
    data = read("a,y\n" + "".join(f"{2**i},1\n,0\n" for i in range(20)), holdout=0.5)
    for X, y in ((data.X, data.y), data.heldout):
        assert set(X[y == 0, 0]) == {np.median(data.X[data.y == 1])}


def test_text_with_no_header_keeps_its_first_row(read):
    assert read("u,p\nv,e\nu,e\nv,p\n").y.tolist() == [1, 0, 0, 1]


def test_a_name_is_never_a_pattern(read):
    read(CLEAN + BODY, "a1.csv")
    assert read(CLEAN, "a[1].csv").X.tolist() == VALUES


def test_standardising_survives_constants_and_offsets(read):
    rows = "".join(f"0.1,{1e12 + i},{i % 2}\n" for i in range(3))
    for network in (False, True):
        X = read(rows, standardize=True, network=network, holdout=0).X
        assert_allclose(X, np.outer([-1, 0, 1], [0, 1.5**0.5]), rtol=1e-6)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_text(read, suffix, module):
    assert read(module.compress(CLEAN.encode()), "t.csv" + suffix).X.tolist() == VALUES
    assert read(module.compress(LIBSVM.encode()), "t" + suffix).X.data.tolist() == [0.5, 2, -1]


def test_libsvm_is_taken_as_stored(read):
    data = read("\ufeff" + LIBSVM, features=8, standardize=None, intercept=None)
    assert isinstance(data.X, sparse.csr_array) and data.y.tolist() == [1, 0, 1]
    assert data.X.toarray().tolist() == [[0.5, 0, 0, 0, 0, 0, 2, 0], [0] * 8, [0, 0, -1, 0, 0, 0, 0, 0]]
    assert read("1 0:3 1:4\n2 0:5 1:6\n").X.tolist() == [[3, 4], [5, 6]]


def test_sparse_data_is_scaled_without_centring_on_request(read):
    dense = read(LIBSVM, sparse=False).X
    X = read(LIBSVM, sparse=True, standardize=True, intercept=True).X
    assert X.has_canonical_format
    assert_allclose(X.toarray(), np.c_[np.sign(dense) * 3**0.5, np.ones(3)])
    assert_allclose(read(LIBSVM, standardize=True).X.mean(axis=0), 0, atol=1e-15)


def test_large_data_is_refused_before_it_is_built(read, monkeypatch):
    with pytest.raises(InputError, match=r"data\.sparse=true"):
        read(LIBSVM, features=5e7, standardize=True)
    monkeypatch.setattr(memory, "total_memory", lambda: 40_000)
    with pytest.raises(InputError, match=r"Dense data.*quarter of memory"):
        read(LIBSVM, features=1000, sparse=False)
    with pytest.raises(InputError, match=r"The text of.*quarter of memory"):
        read(gzip.compress(BODY.encode() * 1000), "data.gz")
    with pytest.raises(InputError, match=r"The cells of.*quarter of memory"):
        read(ARFF + "{}\n" * 100)
    with pytest.raises(InputError, match="quarter of memory"):
        read(workbook(results=SHEET), "data.xlsx")


def test_npz(tmp_path):
    def read(network=False, target=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        path = tmp_path / "data.npz"
        return load("file", path=path, target=target, classify=True, network=network, holdout=0, **RAW)

    assert read(labels=[3, 5, 5], inputs=VALUES).X.tolist() == VALUES
    assert read(target="z", X=VALUES, y=[0, 1, 1], z=["b", "a", "a"]).y.tolist() == [1, 0, 0]
    pixels = np.arange(120).reshape(2, 4, 5, 3)
    assert_array_equal(read(network=True, X=pixels, y=[0, 1]).X[:, 1], pixels[..., 1])
    with pytest.raises(InputError, match="no clear y"):
        read(X=VALUES, a=[0, 1, 1], b=[0, 1, 1])
    with pytest.raises(InputError, match="one target for each row"):
        read(X=VALUES, y=[0, 1])
    with pytest.raises(InputError, match="allow_pickle"):
        read(X=np.array(VALUES, dtype=object), y=[0, 1, 1])


@pytest.mark.parametrize(
    ("path", "target", "n", "d", "classes"),
    [
        ("libsvm/a9a", None, 32561, 123, 2),
        ("libsvm/mushrooms", None, 8124, 112, 2),
        ("libsvm/w8a", None, 49749, 300, 2),
        ("libsvm/phishing", None, 11055, 68, 2),
        ("libsvm/heart_scale", None, 270, 13, 2),
        ("libsvm/australian", None, 690, 14, 2),
        ("libsvm/housing_scale", None, 506, 13, 0),
        ("libsvm/satimage.scale", None, 4435, 36, 6),
        ("libsvm/news20.bz2", None, 15935, 62061, 20),
        ("csv/winequality-red.csv", "quality", 1599, 11, 6),
        ("csv/pima-indians-diabetes.csv", None, 768, 8, 2),
        ("csv/iris.data", None, 150, 4, 3),
        ("csv/boston_housing.data", None, 506, 13, 0),
        ("csv/penguins.csv", "species", 344, 6, 3),
        ("csv/california_housing.csv", "median_house_value", 20640, 9, 0),
        ("nist/longley.csv", "y", 16, 6, 0),
        ("nist/norris.csv", "y", 36, 1, 0),
    ],
)
def test_real_files_need_only_a_path_and_a_target(real_data, path, target, n, d, classes):
    data = load("file", path=real_data / path, target=target, classify=classes > 0)
    assert data.X.shape[0] == n and f"{n} rows × {d} features" in data.notes[0]
    assert not classes or set(data.y) == set(range(classes))


def test_norris_gives_the_certified_fit(real_data):
    data = load("file", path=real_data / "nist/norris.csv", target="y", classify=False, standardize=False)
    assert_allclose(np.linalg.lstsq(data.X, data.y)[0], [1.00211681802045, -0.262323073774029], rtol=1e-10)
