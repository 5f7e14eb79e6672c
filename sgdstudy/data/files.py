"""A user's file: which format it has, and the readers for LIBSVM and NPZ."""

from pathlib import Path

from scipy import sparse

from sgdstudy.data.dataset import Source
from sgdstudy.data.options import FileOptions
from sgdstudy.errors import InputError


def read(options: FileOptions, classify: bool) -> Source:
    from sklearn.datasets import load_svmlight_file

    path = Path(options.path)
    if not path.is_file():
        raise InputError(f"data.path={path} is not a file. Give the path of a file.")
    X, y = load_svmlight_file(str(path), n_features=options.features)
    return Source(
        sparse.csr_array(X), y, (f"{path.name}: {X.shape[0]} rows × {X.shape[1]} features.",), as_stored=True
    )
