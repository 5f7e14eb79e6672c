"""From a source's name and options to a prepared Dataset."""

from typing import Any

import numpy as np

from sgdstudy.data import features, files, sources
from sgdstudy.data.arrays import checked_features, checked_target, classes_of
from sgdstudy.data.dataset import Dataset, Matrix, Source
from sgdstudy.data.options import FileOptions, ImageOptions, Options, SyntheticOptions
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError, require_choice

OPTIONS: dict[str, type[Options]] = {
    **dict.fromkeys(sources.BUNDLED, Options),
    "synthetic": SyntheticOptions,
    **dict.fromkeys(sources.IMAGES, ImageOptions),
    "file": FileOptions,
}
NETWORK_HOLDOUT = 0.2

Rows = tuple[Matrix, np.ndarray]


def load(name: str, *, classify: bool, network: bool = False, **options: Any) -> Dataset:
    """Read and prepare the data that `data=name` gives, with the options of conf/data/<name>.yaml.

    X is float64 [n, d], dense or CSR; for a network it is dense float32, and images are [n, C, H, W].
    y is int64 0 … K−1 in the labels' sorted order if `classify`, else float64.
    """
    chosen = OPTIONS[require_choice("data", name, OPTIONS)].parse(name, options)
    if network and (chosen.intercept or getattr(chosen, "sparse", None)):
        raise InputError(
            "data.intercept=true and data.sparse=true are for convex problems: "
            "a network has biases, and takes dense data. Leave them out."
        )
    source = _read(name, chosen, classify)
    notes = list(source.notes)
    splits = _split(source, chosen, network, notes)
    if source.has_gaps:
        features.fill_gaps([X for X, _ in splits])
    splits = [(checked_features(X), checked_target(y, classify=classify)) for X, y in splits]
    if classify:
        splits = _encode_labels(splits, source, notes)
    parts = _prepare([X for X, _ in splits], source, chosen, network, notes)
    heldout = (parts[1], splits[1][1]) if len(splits) > 1 else None
    return Dataset(name, parts[0], splits[0][1], heldout, tuple(notes))


def _read(name: str, options: Options, classify: bool) -> Source:
    match options:
        case FileOptions():
            return files.read(options, classify)
        case SyntheticOptions():
            return sources.synthetic(options, classify)
        case ImageOptions():
            return sources.images(name, options.root)
    return sources.bundled(name)


def _split(source: Source, options: Options, network: bool, notes: list[str]) -> list[Rows]:
    """The training rows, in the source's order, then the held-out rows if there are any."""
    X, y = source.X, source.y
    if options.rows is not None and options.rows < len(y):
        X, y = X[: options.rows], y[: options.rows]
        notes.append(f"Kept the first {options.rows} rows.")
    if options.holdout is None and network and source.test is not None:
        notes.append(f"Held out the official test split of {len(source.test[1])} rows.")
        return [(X, y), source.test]
    fraction = (NETWORK_HOLDOUT if network else 0) if options.holdout is None else options.holdout
    if fraction == 0:
        return [(X, y)]
    count = max(1, round(fraction * len(y)))
    if count >= len(y):
        raise InputError(f"data.holdout={fraction} leaves none of the {len(y)} rows to train on. Lower it.")
    held = np.random.default_rng(options.seed).permutation(len(y)) < count
    notes.append(f"Held out {count} random rows; {len(y) - count} train.")
    return [(X[~held], y[~held]), (X[held], y[held])]


def _encode_labels(splits: list[Rows], source: Source, notes: list[str]) -> list[Rows]:
    way_to_declare = source.declare_classes and f"add {source.declare_classes}"
    classes = classes_of(splits[0][1], declared=source.has_classes, way_to_declare=way_to_declare)
    notes.append(f"Classes 0 to {len(classes) - 1} are the labels {listed(classes)}.")
    encoded = []
    for X, y in splits:
        known = np.isin(y, classes)
        if not known.all():
            notes.append(f"Dropped {np.sum(~known)} held-out rows whose class no training row has.")
            X, y = X[known], y[known]
        if len(y):
            encoded.append((X, np.searchsorted(classes, y).astype(np.int64)))
    return encoded


def _prepare(parts: list[Matrix], source: Source, options: Options, network: bool, notes: list[str]) -> list[Matrix]:
    standardize = not source.as_stored if options.standardize is None else options.standardize
    intercept = not (source.as_stored or network) if options.intercept is None else options.intercept
    if not network and features.stays_sparse(parts[0], getattr(options, "sparse", None), standardize):
        parts = [features.as_sparse(X) for X in parts]
        parts = features.scaled(parts) if standardize else parts
        notes.append("Stored sparse" + (", with columns scaled but not centred." if standardize else "."))
    elif standardize:
        parts = features.standardized(parts, network)
        notes.append(f"Centred and scaled each {'channel' if parts[0].ndim == 4 else 'column'}.")
    else:
        parts = [features.as_dense(X, network) for X in parts]
    if intercept:
        parts = [features.with_intercept(X) for X in parts]
        notes.append("Appended a column of ones.")
    return parts
