"""Means over seeds on a CPU."""

import numpy as np

from sgdstudy.compiled import compiled


@compiled
def row_moments(values: np.ndarray) -> np.ndarray:
    """Each row's mean and Σ(x − mean)², about its first entry so that equal seeds give exactly 0."""
    out = np.empty((2, len(values)))
    for i in range(len(values)):
        total = squares = 0.0
        for j in range(values.shape[1]):
            offset = values[i, j] - values[i, 0]
            total += offset
            squares += offset * offset
        out[0, i] = values[i, 0] + total / values.shape[1]
        out[1, i] = squares - total * total / values.shape[1]
    return out
