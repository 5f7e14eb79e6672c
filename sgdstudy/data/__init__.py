"""Sources and files, to prepared arrays."""

from sgdstudy.data.arrays import checked_arrays
from sgdstudy.data.dataset import Dataset
from sgdstudy.data.loading import load

__all__ = ["Dataset", "checked_arrays", "load"]
