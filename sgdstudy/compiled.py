"""How every Numba function in the package is compiled."""

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning.
OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
PART = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Callable[..., Any]) -> Any:
    """An entry point: it releases the GIL, and is cached on disk wherever a folder is writable."""
    try:
        return numba.njit(function, cache=True, **OPTIONS)
    except RuntimeError:
        return numba.njit(function, **OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It allocates nothing, so it skips Numba's reference counting."""
    return numba.njit(function, **PART, **OPTIONS)


def inlined_in_order(function: Callable[..., Any]) -> Any:
    """The same, with sums left in order: a vectorised gather is slower than a plain loop."""
    return numba.njit(function, **PART, **OPTIONS | {"fastmath": {"contract"}})
