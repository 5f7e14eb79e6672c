"""Users' files: the same numbers however they were saved, or a message that settles it."""

import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sgdstudy.data import load, memory
from sgdstudy.errors import InputError

HEADER, BODY = "a,b,y\n", "1.5,-2.25,0\n3.5,4.75,1\n0.5,6.25,1\n"
CLEAN = HEADER + BODY
VALUES = [[1.5, -2.25], [3.5, 4.75], [0.5, 6.25]]
LIBSVM = "4 1:0.5 7:2 \n2\n4 3:-1\n"
RAW = {"standardize": False, "intercept": False}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.txt", classify=True, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("file", path=tmp_path / name, classify=classify, **RAW | options)

    return read


def european(text):
    return text.replace(",", ";").replace(".", ",")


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
    "pandas index": ",a,b,y\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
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
        ("a,y\n-,0\n5,1\n7,1\n", "'-'.*data.missing", {"missing": "-"}, [6]),
        ("a,y\nnan,0\n5,1\n7,1\n", "NaN.*data.missing", {"missing": ["nan"]}, [6]),
        ("a,y\n$5,0\n$7,1\n", "data.categorical", {"categorical": ["a"]}, [1, 0]),
        ("day,a,y\n2024-01-01,3,0\n2024-01-02,4,1\n", r"data.drop=\[day\]", {"drop": "day"}, [3]),
        ("id,a,y\n" + "".join(f"u{i},3,{i % 2}\n" for i in range(8)), "identifier", {"drop": [0]}, [3]),
        ("A title, wider, than, this\n" + CLEAN, "line 1 has 4.*data.skip", {"skip": 1}, VALUES[0]),
        ("1,5 a\n2,5 b\n", "'5 a'", {"delimiter": "whitespace"}, [1.5]),
        ("7,8\n" + BODY, "line 1 has 2.*data.skip", {"skip": 1}, VALUES[0]),
        (CLEAN.replace(",", ":"), "data.delimiter", {"delimiter": ":"}, VALUES[0]),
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
        (LIBSVM + "2 1:nan\n", {}, r"X\[3, 0\] is NaN"),
        (LIBSVM + "2 1:x\n", {}, "could not be read as libsvm"),
        (LIBSVM, {"features": 6}, "fewer than the file's 7"),
    ],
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
