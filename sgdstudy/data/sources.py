"""The sources that need no file of the user's: scikit-learn's, synthetic data and torchvision's."""

from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sgdstudy.data.dataset import Source
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import SyntheticOptions
from sgdstudy.errors import InputError, first_line

BUNDLED = ("breast_cancer", "diabetes", "digits")
IDX_FILES = "train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte, t10k-labels-idx1-ubyte"
# torchvision's class, its folder under the root, and the files in that folder.
IMAGES = {
    "mnist": ("MNIST", "MNIST/raw", IDX_FILES),
    "fashion_mnist": ("FashionMNIST", "FashionMNIST/raw", IDX_FILES),
    "cifar10": ("CIFAR10", "cifar-10-batches-py", "data_batch_1 to data_batch_5, test_batch, batches.meta"),
}
SIGNAL = 2.0  # The root mean square of the planted model's output.


def bundled(name: str) -> Source:
    from sklearn import datasets

    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    note = f"{name}, from scikit-learn: {len(X)} rows × {X.shape[1]} features."
    return Source(X.reshape(-1, 1, 8, 8) if name == "digits" else X, y, (note,))


def synthetic(options: SyntheticOptions, classify: bool) -> Source:
    """The non-zero eigenvalues of XᵀX/n fall geometrically from 1 to exactly 1/condition.

    y = Xθ + noise·ε with normal ε. Classes are the sign of the same with logistic ε,
    which is the logistic model P(y = 1) = sigmoid(x·θ / noise).
    """
    n, d = options.n, options.d
    require_memory(f"Synthetic data of {n} × {d}", 8 * n * d, "Lower data.n or data.d.")
    rng = np.random.default_rng([options.seed, 1])  # Apart from the stream that picks held-out rows.
    U, _, Vt = np.linalg.svd(rng.standard_normal((n, d)), full_matrices=False)
    U *= np.sqrt(n * np.geomspace(1, 1 / options.condition, min(n, d)))
    X = U @ Vt
    signal = X @ rng.standard_normal(d)
    signal *= SIGNAL / np.sqrt(np.mean(signal**2))
    y = signal + options.noise * (rng.logistic(size=n) if classify else rng.standard_normal(n))
    note = f"synthetic: {n} rows × {d} features, condition {options.condition:g}, noise {options.noise:g}."
    return Source(X, (y > 0).astype(np.int64) if classify else y, (note,), as_stored=True)


def images(name: str, root: str) -> Source:
    """Pixels stay bytes here, so that only the rows in use are ever converted."""
    if not find_spec("torchvision"):
        raise InputError(
            f"data={name} needs torchvision, which is not installed. "
            "Install the torchvision that matches your torch, or the extra `images` of sgdstudy."
        )
    from torchvision import datasets

    class_name, folder, files = IMAGES[name]
    reader = getattr(datasets, class_name)
    try:
        splits = [reader(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(
            f"{name} could not be read from data.root={root} or downloaded ({first_line(error)}). "
            f"Put its unpacked files ({files}) in {Path(root, folder).absolute()}, "
            f"or set data.root to the folder that holds {folder}."
        ) from None
    (X, y), test = ((_channels_first(np.asarray(split.data)), np.asarray(split.targets)) for split in splits)
    note = f"{name}, from torchvision: {len(X)} images of {' × '.join(map(str, X.shape[1:]))}."
    return Source(X, y, (note,), test=test)


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
