"""How every Numba function in the package is compiled."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning.
OPTIONS: Any = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
PARTS = ("compiled.py", "sampling.py", "steppers/cpu_rows.py", "steppers/links.py", "steppers/simd.py")
INLINE: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


@cache
def sources_digest() -> str:
    """Numba's cache notices a change to a kernel's own file, but not to the files of its parts."""
    package = Path(__file__).parent
    return f"{zlib.crc32(b''.join((package / name).read_bytes() for name in PARTS)):08x}"


def compiled(function: Callable[..., Any]) -> Any:
    """An entry point: it releases the GIL, and is cached on disk wherever a folder is writable."""
    function.__qualname__ += f"_{sources_digest()}"
    try:
        return numba.njit(function, cache=True, **OPTIONS)
    except RuntimeError:
        return numba.njit(function, **OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It allocates nothing, so it skips Numba's reference counting."""
    return numba.njit(function, **INLINE, **OPTIONS)


def inlined_in_order(function: Callable[..., Any]) -> Any:
    """The same, with sums left in order: a vectorised gather is slower than a plain loop."""
    return numba.njit(function, **INLINE, **OPTIONS | {"fastmath": {"contract"}})
