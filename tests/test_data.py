"""Built-in sources, preparation, and users' own arrays."""

import gzip
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_dir
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from sgdstudy.data import checked_arrays, features, load
from sgdstudy.data.loading import OPTIONS
from sgdstudy.errors import InputError


@pytest.mark.parametrize("name", OPTIONS)
def test_the_config_has_the_options_and_defaults_of_python(name):
    with initialize_config_dir(str(Path(__file__).parents[1] / "conf"), version_base=None):
        config = dict(compose(overrides=[f"+data={name}"]).data)
    assert config.pop("name") == name
    path = {"path": "some.csv"} if name == "file" else {}
    expected = OPTIONS[name](**path)
    assert config.keys() == asdict(expected).keys()
    assert OPTIONS[name].parse(name, config | path) == expected


def test_importing_is_light():
    heavy = {"arff", "duckdb", "pandas", "python_calamine", "sklearn", "torchvision"}
    code = f"import sys, sgdstudy.data; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("name", ["breast_cancer", "diabetes", "digits"])
def test_bundled_sets_are_standardised_with_an_intercept_last(name, monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 1000)
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    data = load(name, classify=name != "diabetes")
    assert_allclose(data.X, np.c_[StandardScaler().fit_transform(X), np.ones(len(X))], atol=1e-11)
    assert_array_equal(data.y, y)
    assert data.X.flags.c_contiguous and data.X.dtype == np.float64 and data.heldout is None
    assert data.y.dtype == (np.float64 if name == "diabetes" else np.int64)


def test_held_out_rows_are_disjoint_and_scaled_by_the_training_rows():
    options = {"classify": True, "rows": 200, "holdout": 0.25, "intercept": False}
    raw, data = load("breast_cancer", standardize=False, **options), load("breast_cancer", **options)
    X, y = datasets.load_breast_cancer(return_X_y=True)
    both = np.r_[np.c_[raw.X, raw.y], np.c_[raw.heldout]]
    assert len(raw.y) == 150 and sorted(both.tolist()) == sorted(np.c_[X, y][:200].tolist())
    assert_allclose(data.heldout[0], StandardScaler().fit(raw.X).transform(raw.heldout[0]), atol=1e-11)
    assert not np.array_equal(load("breast_cancer", seed=1, **options).y, data.y)


def test_a_class_that_training_lacks_is_not_held_out():
    data = load("digits", classify=True, rows=10, holdout=0.3)  # One row of each digit.
    assert sorted(data.y) == list(range(7)) and data.heldout is None


def test_digits_for_a_network_are_scaled_per_channel():
    data = load("digits", classify=True, network=True)
    raw = load("digits", classify=True, network=True, standardize=False).X.astype(np.float64)
    assert (data.X.shape, data.X.dtype, len(data.heldout[1])) == ((1438, 1, 8, 8), np.float32, 359)
    assert_allclose(data.X, (raw - raw.mean()) / raw.std(), atol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(200, 8), (8, 20)])
def test_synthetic_features_have_the_condition_number(n, d):
    X = load("synthetic", classify=False, n=n, d=d, condition=1e4).X
    eigenvalues = np.linalg.eigvalsh(X.T @ X / n)[-min(n, d) :]
    assert_allclose(eigenvalues[[0, -1]], [1e-4, 1])


def test_synthetic_targets_follow_the_planted_model():
    exact = load("synthetic", classify=False, d=4, noise=0)
    theta = np.linalg.lstsq(exact.X, exact.y)[0]
    assert_allclose(exact.X @ theta, exact.y, atol=1e-12)
    noisy = load("synthetic", classify=False, d=4, noise=0.5)
    assert np.std(noisy.y - exact.y) == pytest.approx(0.5, rel=0.05)
    labels = load("synthetic", classify=True, d=4).y
    fit = LogisticRegression(C=1e6, fit_intercept=False).fit(exact.y[:, None], labels)
    assert fit.coef_.item() == pytest.approx(1, abs=0.15)


def test_mnist_loads_from_unpacked_files(real_data, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for packed in (real_data / "MNIST" / "raw").iterdir():
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    data = load("mnist", classify=True, network=True, root=tmp_path)
    assert (data.X.shape, data.heldout[0].shape) == ((60000, 1, 28, 28), (10000, 1, 28, 28))
    assert data.X.min() == pytest.approx(-0.1307 / 0.3081, abs=1e-3)  # The published mean and deviation.
    assert data.heldout[1][:4].tolist() == [7, 2, 1, 0]


def test_colour_images_put_channels_first(monkeypatch):
    class Cifar:
        data = np.random.default_rng(0).integers(0, [10, 100, 250], (6, 4, 5, 3)).astype(np.uint8)
        targets = (0, 1, 0, 1, 0, 1)

    monkeypatch.setattr("torchvision.datasets.CIFAR10", lambda *args, **kwargs: Cifar)
    blue = Cifar.data[..., 2]
    X = load("cifar10", classify=True, network=True).X
    assert_allclose(X[:, 2], (blue - blue.mean()) / blue.std(), atol=1e-6)


def test_images_without_torchvision(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(InputError, match="data=mnist needs torchvision"):
        load("mnist", classify=True, network=True)


def test_a_failed_download_says_where_the_files_go(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    with pytest.raises(InputError, match="train-images-idx3-ubyte") as error:
        load("fashion_mnist", classify=True, network=True, root=tmp_path)
    assert str(tmp_path / "FashionMNIST" / "raw") in str(error.value)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("iris", {}, "data='iris' is not known"),
        ("digits", {"n": 3}, "data.n is not an option of data=digits"),
        ("digits", {"rows": 0}, "data.rows=0"),
        ("digits", {"rows": 1}, "two classes"),
        ("digits", {"holdout": 1}, "data.holdout=1"),
        ("digits", {"rows": 2, "holdout": 0.9}, "leaves none"),
        ("digits", {"standardize": "no"}, "true or false"),
        ("digits", {"network": True, "intercept": True}, "a network has biases"),
        ("diabetes", {}, "continuous.*problem=ridge"),
        ("synthetic", {"condition": 0.5}, "data.condition=0.5"),
        ("synthetic", {"n": 1e12}, "GB.*Lower data.n"),
        ("file", {}, "data.path"),
        ("file", {"path": "absent.csv"}, "absent.csv does not exist"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        load(name, classify=True, **options)


@pytest.mark.parametrize(
    ("X", "dtype"),
    [
        ([[1.0, 2.0], [3.0, 4.0]], np.float64),
        (pd.DataFrame({"a": [1, 3], "b": pd.array([2, 4], "Int64")}), np.float64),
        (torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True), np.float32),
        (torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16), np.float32),
        (torch.tensor([[1, 2], [3, 4]]), np.int64),
    ],
)
def test_own_arrays_keep_their_values_and_type(X, dtype):
    X, y = checked_arrays(X, pd.Series(["yes", "no"]), classify=True)
    assert (X.tolist(), X.dtype, y.tolist(), y.dtype) == ([[1, 2], [3, 4]], dtype, [1, 0], np.int64)


def test_many_classes_pass_as_codes_or_as_text():
    X, codes = np.ones((200, 1)), np.arange(200) % 30
    assert_array_equal(checked_arrays(X, codes, classify=True)[1], codes)
    with pytest.raises(InputError, match=r"continuous.*y\.astype\(str\)"):
        checked_arrays(X, 3 * codes, classify=True)
    assert checked_arrays(X, (3 * codes).astype(str), classify=True)[1].max() == 29
    with pytest.raises(InputError, match="200 values in 200 rows"):
        checked_arrays(X, np.arange(200), classify=True)


def test_sparse_arrays_are_made_canonical_in_a_copy():
    given = sparse.csr_matrix(([1.0, 2.0, 3.0], [1, 0, 1], [0, 3, 3]))
    X, _ = checked_arrays(given, [1, 2], classify=False)
    assert isinstance(X, sparse.csr_array) and (X.indices.tolist(), X.data.tolist()) == ([0, 1], [2, 4])
    assert given.indices.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("X", "y", "classify", "message"),
    [
        ([[1, 2], [np.nan, 3]], [0, 1], True, r"X\[1, 0\] is NaN"),
        (sparse.csr_array([[0, 0], [0, np.inf]]), [0, 1], True, r"X\[1, 1\] is inf"),
        ([[1], [2]], [0, np.nan], True, r"y\[1\] is NaN"),
        ([[1], [2]], ["a", None], True, r"y\[1\] is None"),
        ([[1], [2]], ["a", "b"], False, "problem=logistic"),
        ([[1], [2], [3]], [0.1, 0.2, 0.3], True, "continuous"),
        ([[1], [2]], [0, 1, 0], True, "one target for each row"),
        ([[1], [2]], np.eye(2), True, "one-hot"),
        ([1, 2], [0, 1], True, "reshape"),
        ([[1], [2, 3]], [0, 1], True, "differ in length"),
        ([["a"], ["b"]], [0, 1], True, "must hold numbers"),
        ([[1j], [2]], [0, 1], True, "real numbers"),
    ],
)
def test_bad_arrays_are_refused(X, y, classify, message):
    with pytest.raises(InputError, match=message):
        checked_arrays(X, y, classify=classify)
