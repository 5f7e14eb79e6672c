"""The checks that every X and y pass, whether they come from a file or from Python."""

from typing import Any

import numpy as np
from scipy import sparse

from sgdstudy.data.dataset import Matrix
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

FEW_CLASSES = 20  # Up to this many, rare classes are no sign of a wrong target.
MOST_NUMBERED_CLASSES = 1000


def checked_arrays(X: Any, y: Any, *, classify: bool) -> tuple[Matrix, np.ndarray]:
    """Return X with its shape, type and values, and y as classes 0 … K−1 or as float64.

    Takes arrays, tensors, DataFrames, lists and scipy sparse matrices, and changes none of them.
    """
    X, y = checked_features(X), checked_target(y, classify=classify)
    require_same_rows(X, y)
    if not classify:
        return X, y
    classes = classes_of(y, declared=_is_encoded(y), way_to_declare="give them as text: y.astype(str)")
    return X, np.searchsorted(classes, y).astype(np.int64)


def _is_encoded(y: np.ndarray) -> bool:
    """Whether y is the integers 0 … K−1, as `load` returns labels of any kind."""
    return y.dtype.kind in "iu" and y.min() == 0 and len(np.unique(y)) - 1 == y.max()


def require_same_rows(X: Matrix, y: np.ndarray) -> None:
    if X.ndim == 0 or y.shape[:1] != X.shape[:1]:
        raise InputError(f"X has shape {X.shape} and y has shape {y.shape}. Give one target for each row of X.")


def checked_features(X: Any) -> Matrix:
    if not sparse.issparse(X):
        X = _as_numbers("X", _as_array("X", X), "Encode categories as numbers, or read the table with data=file.")
    if X.ndim < 2 or 0 in X.shape:
        raise InputError(
            f"X has shape {X.shape}, and needs at least one row and one column. "
            "Give it as [rows, features]; for a single feature, use X.reshape(-1, 1)."
        )
    if sparse.issparse(X):
        X = sparse.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    _require_finite("X", X)
    return X


def checked_target(y: Any, *, classify: bool) -> np.ndarray:
    """One value a row: float64 for regression, labels as given for classification."""
    y = _as_array("y", y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise InputError(
            f"y has shape {y.shape}, and must hold one value a row. "
            "Pick one column, or turn one-hot labels into classes with y.argmax(1)."
        )
    if classify and y.dtype.kind in "OUST":
        labels = y.tolist()
        is_text = [isinstance(label, str | bytes) for label in labels]
        if all(is_text):
            return np.array(labels, dtype=str)
        if any(is_text):
            row = is_text.index(False)
            raise InputError(f"y[{row}] is {labels[row]!r} among text labels. Label that row, or remove it.")
    y = _as_numbers("The target", y, "For classes use problem=logistic, or pick another data.target.")
    _require_finite("y", y)
    return y if classify else np.ascontiguousarray(y, dtype=np.float64)


def classes_of(y: np.ndarray, *, declared: bool = False, way_to_declare: str = "") -> np.ndarray:
    """The sorted labels of a target that a classifier can learn. Numbers `declared` as classes count as text."""
    classes = np.unique(y)
    count, n = len(classes), len(y)
    if count < 2:
        raise InputError(
            f"The target is {listed(classes)} in all {n} training rows, and a classifier needs two classes. "
            "Pick another target, or keep more rows if data.rows is set."
        )
    found = f"The target takes {count} values in {n} rows ({listed(classes, 4)})"
    is_text = classes.dtype.kind == "U"
    if not (is_text or declared) and _looks_continuous(classes, n):
        can_declare = way_to_declare and could_be_classes(y)
        raise InputError(
            f"{found}, so it looks continuous, and classification needs classes. Use problem=ridge (Ridge in Python)."
            + (f" If these are classes, {way_to_declare}" if can_declare else "")
        )
    if not could_be_classes(y):
        raise InputError(
            f"{found}, so it looks like an identifier: past {FEW_CLASSES} classes, there must be two rows for each. "
            "Pick another target, or train on more rows."
        )
    return classes


def could_be_classes(y: np.ndarray) -> bool:
    return 2 <= len(np.unique(y)) <= max(FEW_CLASSES, len(y) / 2)


def _looks_continuous(values: np.ndarray, rows: int) -> bool:
    fractional = values.dtype.kind == "f" and len(values) > 2 and bool(np.any(values % 1))
    return fractional or len(values) > max(FEW_CLASSES, min(rows / 10, MOST_NUMBERED_CLASSES))


def _as_array(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor, recognised without importing torch.
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16.
            values = values.float()
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give every row the same shape.") from None


def _as_numbers(name: str, values: np.ndarray, way_out: str) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind not in "OUST":
        raise InputError(f"{name} has type {values.dtype}, and must hold real numbers. {way_out}")
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, and holds text or gaps ({error}). {way_out}") from None


def _require_finite(name: str, array: Matrix) -> None:
    values = array if isinstance(array, np.ndarray) else array.data
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    bad = ~np.isfinite(values)
    first = bad.argmax()
    place = (
        np.unravel_index(first, array.shape)
        if isinstance(array, np.ndarray)
        else (np.searchsorted(array.indptr, first, side="right") - 1, array.indices[first])
    )
    value = "NaN" if np.isnan(values.flat[first]) else values.flat[first]
    raise InputError(
        f"{name}[{listed(place)}] is {value} (counting from 0; {bad.sum()} such in all), "
        "and every value must be finite. Remove those rows, or fill in the values."
    )
