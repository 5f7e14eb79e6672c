"""Data as a source gives it, and as a problem takes it."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

Matrix: TypeAlias = np.ndarray | csr_array


@dataclass(frozen=True)
class Dataset:
    """Training rows, held-out rows, and sentences that say how they were prepared."""

    name: str
    X: Matrix
    y: np.ndarray
    heldout: tuple[Matrix, np.ndarray] | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """Rows as they were read. Images are [n, C, H, W]."""

    X: Matrix
    y: np.ndarray
    notes: tuple[str, ...]
    test: tuple[np.ndarray, np.ndarray] | None = None  # An official test split.
    as_stored: bool = False  # By default, neither standardised nor given an intercept.
    has_gaps: bool = False  # NaN marks an empty cell, to be filled.
    has_classes: bool = False  # The user or the file says that the target's values are classes.
    declare_classes: str = ""  # The override with which the user can say so.
