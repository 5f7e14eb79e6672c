"""A table means the same in every format: its empty cells, header, totals, amounts and merged ranges."""

import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from sgdstudy.data import load
from sgdstudy.errors import InputError

FORMATS = ["csv", "parquet", "arff", "xlsx"]
ARFF = "@relation r\n@attribute a real\n@attribute k {u,'v w'}\n@attribute y {0,1}\n@data\n1.5,u,0\n2,'v w',1\n"
SALES = "shop,a,b,y\n" + "u,1.5,10,3\nv,2.25,20,5\nu,3.5,40,4\nv,1.25,30,9\n"


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="csv", classify=False, **options):
        path = tmp_path / f"data.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("file", path=path, classify=classify, standardize=False, intercept=False, **options)

    return read


def workbook(*sheets, merged=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{number}")
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def repacked(content, changes):
    """The archive, with each named part changed by its function. A new part starts empty."""
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        parts = {name: old.read(name).decode() for name in old.namelist()}
    parts |= {name: change(parts.get(name, "")) for name, change in changes.items()}
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name, text in parts.items():
            new.writestr(name, text)
    return stream.getvalue()


def saved(suffix, dtype="float64", **columns):
    frame = pd.DataFrame(columns, dtype=dtype)
    if suffix == "parquet":
        parquet.write_table(pa.table({name: frame[name].to_numpy() for name in frame}), stream := io.BytesIO())
        return stream.getvalue()
    if suffix == "xlsx":
        return workbook([list(frame), *frame.to_numpy().tolist()])
    attributes = "".join(f"@attribute {name} real\n" for name in frame)
    head = f"@relation r\n{attributes}@data\n" if suffix == "arff" else ",".join(frame) + "\n"
    return head + frame.to_csv(index=False, header=False, na_rep="NaN")


@pytest.mark.parametrize("code", [-999, -999.0, "-999", "-9.99e2"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_missing_code_is_matched_by_value(read, suffix, code):
    data = read(saved(suffix, a=[1, -999, 3, 9], y=[4, 5, 6, -999]), suffix, missing=[code])
    assert np.c_[data.X, data.y].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize(("dtype", "code"), [("float32", -999.9), ("int16", -999)])
def test_a_missing_code_is_found_in_a_narrow_type(read, dtype, code):
    content = saved("parquet", dtype, a=[1, code, 3], y=[4, 5, 6])
    assert read(content, "parquet", missing=[code]).X.tolist() == [[1], [2], [3]]


def test_a_missing_code_is_found_among_decimal_commas(read):
    assert read("a;y\n1,5;4\n-999,0;5\n2,5;6\n", missing=[-999]).X.tolist() == [[1.5], [2], [2.5]]


@pytest.mark.parametrize("suffix", FORMATS[:3])
def test_nan_is_an_empty_cell(read, suffix):
    data = read(saved(suffix, a=[1, np.nan, 3, 9], y=[4, 5, 6, np.nan]), suffix)
    assert np.c_[data.X, data.y].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({}, [0, 2, 1]),
        ({"missing": ["NA"]}, [0, 1]),
        ({"missing": ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "?", "SA"]}, [0, 1]),
    ],
)
@pytest.mark.parametrize("suffix", ["arff", "parquet"])
def test_a_declared_na_is_a_value_unless_the_user_lists_it(read, suffix, options, y):
    content = "@relation r\n@attribute a real\n@attribute y {EU,NA,SA}\n@data\n1,EU\n2,SA\n3,NA\n"
    if suffix == "parquet":
        content = pd.DataFrame({"a": [1, 2, 3], "y": pd.Categorical(["EU", "SA", "NA"])}).to_parquet()
    assert read(content, suffix, classify=True, **options).y.tolist() == y


def test_a_declared_identifier_is_refused_unless_it_is_asked_for(read):
    names = [f"u{i}" for i in range(12)]
    content = f"@relation r\n@attribute id {{{','.join(names)}}}\n@attribute y real\n@data\n" + ",1\n".join(
        [*names, ""]
    )
    with pytest.raises(InputError, match=r"(?s)identifier.*data.drop=\[id\]"):
        read(content, "arff")
    assert read(content, "arff", categorical=["id"]).X.shape == (12, 12)


@pytest.mark.parametrize("title", ["", "Trial\n"])
@pytest.mark.parametrize("mark", ",;\t ")
@pytest.mark.parametrize("header", ['day,"dose\n(mg)",c,d,y', '"the\nday",dose,c,"d\n\ne",y'])
def test_a_name_may_hold_a_line_break(read, header, mark, title):
    content = title + f"{header}\n1,5,6,7,0\n2,8,9,4,1\n3,2,2,2,1\n".replace(",", mark)
    assert read(content).X.tolist() == [[1, 5, 6, 7], [2, 8, 9, 4], [3, 2, 2, 2]]


@pytest.mark.parametrize(
    "content",
    [
        "5,a|b,1\n6,c|d,2\n",
        "5 a;b 1\n6 c;d 2\n",
        "5;a, b;1\n6;c, d;2\n",
        "Three word title\n5\ta\t1\n6\tb\t2\n",
        "Three word title\n5, a, 1\n6, b, 2\n",
    ],
)
def test_a_mark_inside_every_row_is_no_delimiter(read, content):
    assert read(content).X.tolist() == [[5, 1, 0], [6, 0, 1]]


@pytest.mark.parametrize(
    "header", ["2019,2020,2021", "2021,2018,2010", "1,2,3", "400,410,420", "0.1,0.2,0.3", "shop,2019,2020"]
)
def test_numbers_that_may_be_names_are_never_trained_on_unasked(read, header):
    first = "uvu" if header.startswith("shop") else "596"
    content = header + "\n{},3,7\n{},2500,1\n{},8,2\n".format(*first)
    with pytest.raises(InputError, match=r"could be names or data.*data\.header=true"):
        read(content)
    assert read(content, header=True).y.tolist() == [7, 1, 2]


def test_a_year_as_the_target_names_the_header(read):
    assert read("2019,2020,2021\n5,3,7\n9,4,1\n", target=2020).y.tolist() == [3, 4]


@pytest.mark.parametrize("content", ["1,2,3\n4,5,6\n7,8,9\n", "1990,2001\n1985,2003\n1970,1999\n"])
def test_a_first_row_like_the_others_is_data(read, content):
    assert len(read(content).y) == 3


@pytest.mark.parametrize(
    ("rows", "merged", "X"),
    [
        ([[1, 5, 0], [None, 6, 1], [9, 7, 1]], ["A2:A3"], [[1, 5], [1, 6], [9, 7]]),
        ([[1, None, 0], [2, 6, 1], [9, 7, 1]], ["A2:B2"], [[1, 1], [2, 6], [9, 7]]),
        ([[1, 5, 0], [2, 6, None], [9, 7, 1]], ["C2:C3"], [[1, 5], [2, 6], [9, 7]]),
        ([[1, 5, 0], [], [9, 7, 1]], ["A2:A3", "B2:B3", "C2:C3"], [[1, 5], [9, 7]]),
        ([[1, 5, 0], [9, 7, 1], ["A footnote"]], ["A4:C4", "C2:D2"], [[1, 5], [9, 7]]),
    ],
    ids=["down", "across", "target", "a tall row", "a wide footnote and a wide cell"],
)
def test_a_merged_range_gives_its_value_to_its_cells(read, rows, merged, X):
    assert read(workbook([["a", "b", "y"], *rows], merged=merged), "xlsx").X.tolist() == X


def test_a_merged_title_is_no_header(read):
    content = workbook([["Results"], ["a", "b", "y"], [1, 5, 0], [9, 7, 1]], merged=["A1:C1"])
    assert read(content, "xlsx").X.tolist() == [[1, 5], [9, 7]]


def test_a_merged_range_in_ods(read):
    def cell(value, span=""):
        return f'<table:table-cell office:value-type="float" office:value="{value}" {span}/>'

    rows = [
        cell(7) + cell(1, 'table:number-rows-spanned="2"') + cell(0),
        cell(8) + "<table:covered-table-cell/>" + cell(1),
        cell(6) + cell(9) + cell(1),
    ]
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table"))
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows).replace("/>", "></table:table-cell>")
    body = body.replace("<table:covered-table-cell></table:table-cell>", "<table:covered-table-cell/>")
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="s">{body}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {spaces}>{table}</office:document-content>")
    assert read(stream.getvalue(), "ods").X.tolist() == [[7, 1], [8, 1], [6, 9]]


@pytest.mark.parametrize("options", [{}, {"drop": "shop"}])
@pytest.mark.parametrize(
    "foot",
    [
        "Gesamt,8.5,100,21\n",
        ",8.5,100,21\n",
        "Gesamt,8.5,100,21\nSource: a survey,,,\n",
        "Gesamt,8.5,100,21\nMittel,2.125,25,5.25\n",
        "Gesamt,8.49,100,21\n",
        "Gesamt,2.125,25,21\n",
        "Gesamt,,,21\n",
    ],
)
def test_a_row_of_sums_is_known_by_its_arithmetic(read, foot, options):
    with pytest.raises(InputError, match="Data row 5 is the sum of the others"):
        read(SALES + foot, **options)


@pytest.mark.parametrize("last", ["u,8.5,15,7\n", "u,0,0,0\n", "u,2.125,25,5.25\n", "u,90,900,99\n"])
def test_a_last_row_that_is_no_sum_is_kept(read, last):
    assert len(read(SALES + last).y) == 5


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("a,y\n5,20\n4,31\n3,4\n12,55\n4,18.3\n3,4\n5,31\n", 4),  # Sum, mean, least and largest.
        ("a,y\n5,20\n4,31\n9,51\n7,4\n8,9\n15,13\n24,64\n", 7),  # Two subtotals.
        ("a,p,q,y\n10,2,.1,20\n100,1,.3,100\n12,5,.2,60\n122,1.48,.26,180\n", 4),  # Weighted means.
    ],
)
def test_sums_among_other_statistics(read, content, row):
    with pytest.raises(InputError, match=f"Data row {row} is the sum of the others"):
        read(content)


@pytest.mark.parametrize("series", [2 ** np.arange(12), 1.5 ** np.arange(20), [0, 1, 2, 5, 8]])
def test_a_growing_series_is_no_sum(read, series):
    assert len(read("n,t\n" + "".join(f"{n},{0.31 * n + 0.001:.3f}\n" for n in series)).y) == len(series)


def test_dollars_beside_decimal_commas_are_not_guessed(read):
    with pytest.raises(InputError, match="thousands in the amount"):
        read("p;y\n$1,200;2,5\n$980;1,25\n")


def test_years_in_any_order_are_no_data(read):
    with pytest.raises(InputError, match="names or data"):
        read("2019,2021,2020\n5,3,7\n9,4,1\n")


def test_sums_of_mixed_signs_are_known_too(read):
    with pytest.raises(InputError, match="Data row 4 is the sum of the others"):
        read("a,y\n5.5,-20\n-4.25,31\n1.5,4\n2.75,15\n")


def test_a_footnote_is_no_category(read):
    assert read(SALES + "Source: a survey,,,\n").X.tolist() == read(SALES).X.tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["45%", "7 %", "-0.5%"], [0.45, 0.07, -0.005]),
        (["4,5%", "7%"], [0.045, 0.07]),
        (["$1,618.50", "$3", "-$2.25", "($4.00)", "12"], [1618.5, 3, -2.25, -4, 12]),
        (["£1,618", "£950"], [1618, 950]),
        (["1.618,50 €", "3 €"], [1618.5, 3]),
        (["1,618.50", "2,000"], [1618.5, 2000]),
        (["1 618,50", "2,5"], [1618.5, 2.5]),
    ],
)
def test_amounts_are_numbers(read, cells, values):
    data = read("a,y\n" + "".join(f'"{cell}","{cell}"\n' for cell in cells))
    assert data.X[:, 0].tolist() == values
    assert data.y.tolist() == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["45%", "0.3"], "mixes units"), (["$5.50", "€5.50"], "mixes units"), (["€1.618", "€950"], "data.decimal")],
)
def test_amounts_that_can_be_read_in_two_ways_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read("a,y\n" + "".join(f"{cell},1\n" for cell in cells))


def test_percentages_above_plain_numbers_are_names(read):
    assert read("5%,50%,95%\n1,4,9\n2,3,7\n").y.tolist() == [9, 7]


def test_percentages_as_classes_are_labels(read):
    assert read("a,y\n1,5%\n2,10%\n4,2.5%\n", classify=True).y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "content",
    [
        ARFF.replace(",", "\t"),
        ARFF.replace(" real", "\treal").replace("@attribute ", "\t@attribute\t").replace("relation ", "relation\t"),
        ARFF.replace(",0\n", ",0,\n").replace(",1\n", ",1, \n"),
        ARFF.replace("\n", " % It's 5%, a note.\n"),
        ARFF.replace(",0\n", ",0%note\n"),
        ARFF.replace("real", "REAL [0,9]"),
        ARFF.replace("y {", "y{"),
        ARFF.replace("1.5,u,0", "{0 1.5,} % Sparse."),
    ],
)
def test_arff_in_any_valid_spelling(read, content):
    data = read(content, "arff")
    assert np.c_[data.X, data.y].tolist() == [[1.5, 1, 0, 0], [2, 0, 1, 1]]


@pytest.mark.parametrize("label_shape", [(-1,), (-1, 1)])
def test_an_npz_with_a_test_split_holds_it_out(read, label_shape):
    X, y = np.arange(20.0).reshape(5, 2, 2), np.array([0, 1, 0, 1, 1]).reshape(label_shape)
    np.savez(stream := io.BytesIO(), x_test=X[3:], y_test=y[3:], x_train=X[:3], y_train=y[:3])
    data = read(stream.getvalue(), "npz", classify=True, network=True)
    assert data.X.tolist() == X[:3, None].tolist()
    assert data.heldout[0].tolist() == X[3:, None].tolist()


def test_an_index_of_training_rows_is_no_split(read):
    np.savez(stream := io.BytesIO(), inputs=[[5], [6], [8]], y=[0, 1, 1], train_rows=[0, 1])
    assert read(stream.getvalue(), "npz").X.tolist() == [[5], [6], [8]]


@pytest.mark.parametrize("content", ["1,3 1:0.5 4:1\n2,3 2:1\n", "1 1:0.5\n1,3 2:1\n"])
def test_multi_label_libsvm_is_named(read, content):
    with pytest.raises(InputError, match=r"multi-label.*labels 1,3"):
        read(content, "txt")


def far_cells(row=1_000_000, column=40):
    """Ten sheets, of which the last is a table and the others have a cell far from the first."""
    content = workbook(*[[["a", "y"], [1, 0], [2, 1]]] * 10)
    cell = f'<row r="{row}"><c r="{openpyxl.utils.get_column_letter(column)}{row}"><v>1</v></c></row></sheetData>'
    sheets = [f"xl/worksheets/sheet{number}.xml" for number in range(1, 10)]
    return repacked(content, dict.fromkeys(sheets, lambda text: text.replace("</sheetData>", cell)))


def long_shared_string(length=10_000_000, rows=5000):
    cells = "".join(f'<row r="{row}"><c r="A{row}" t="s"><v>0</v></c></row>' for row in range(2, rows))
    changes = {
        "xl/sharedStrings.xml": lambda _: f"<sst><si><t>{'x' * length}</t></si></sst>",
        "xl/worksheets/sheet1.xml": lambda text: text.replace("</sheetData>", cells + "</sheetData>"),
    }
    return repacked(workbook([[1, 2]]), changes)


@pytest.mark.parametrize(
    "content",
    [
        far_cells,
        lambda: far_cells(column=16_000),
        lambda: far_cells(column=8),
        long_shared_string,
        lambda: long_shared_string(20_000),
    ],
    ids=["far", "farthest", "far down", "long string", "long text"],
)
def test_a_small_workbook_that_needs_much_memory_is_refused(read, content):
    with pytest.raises(InputError, match=r"needs over 0\.4 GB.*far from the table"):
        read(content(), "xlsx")


def test_only_the_named_sheet_is_loaded(read):
    assert read(far_cells(column=16_000), "xlsx", sheet="s9").X.tolist() == [[1], [2]]
