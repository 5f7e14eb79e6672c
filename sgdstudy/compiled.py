"""How every Numba function in the package is compiled."""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning.
OPTIONS: Any = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
INLINE: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


class Announcer(event.Listener):
    """Numba calls this only when a kernel is not in its cache."""

    said = False

    def on_start(self, compiling: Any) -> None:
        if not self.said and compiling.data["dispatcher"].py_func.__module__.startswith("sgdstudy"):
            self.said = True
            print("Compiling CPU kernels, which takes some seconds. Later runs will reuse them.", file=sys.stderr)

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", Announcer())


def ingredients(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """The file of each function of ours that a kernel reaches, and each constant that it freezes."""
    seen.add(function)
    if (path := Path(function.__code__.co_filename)) not in seen and path.is_file():
        seen.add(path)
        yield path.read_bytes()
    for name in function.__code__.co_names:
        value = inspect.unwrap(function.__globals__.get(name))
        if isinstance(value, int | float | tuple):
            yield repr(value).encode()
        elif inspect.isfunction(value) and value.__module__.startswith("sgdstudy") and value not in seen:
            yield from ingredients(value, seen)


def digest(function: Callable[..., Any]) -> str:
    """Numba's cache sees only the kernel's own file. And two kinds of CPU that share a home race for its names."""
    cpu = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    shared = [path.read_bytes() for path in (Path(__file__), Path(__file__).parent / "steppers/cpu/vector.py")]
    return f"{zlib.crc32(b''.join([cpu, *shared, *ingredients(function, set())])):08x}"


class OptionalCache(FunctionCache):
    """A full disk or quota costs only the time to compile again."""

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def compiled(function: Callable[..., Any]) -> Any:
    """An entry point: it releases the GIL, and is cached on disk wherever a folder is writable."""
    function.__qualname__ += f"_{digest(function)}"
    kernel: Any = numba.njit(function, **OPTIONS)
    with suppress(RuntimeError):  # Numba found no such folder.
        kernel._cache = OptionalCache(function)
    return kernel


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It allocates nothing, so it skips Numba's reference counting."""
    return numba.njit(function, **INLINE, **OPTIONS)


def called(function: Callable[..., Any]) -> Any:
    """A part that is too large to compile again at each use."""
    return numba.njit(function, **INLINE | {"forceinline": False}, **OPTIONS)


def inlined_in_order(function: Callable[..., Any]) -> Any:
    """The same, with sums left in order: a vectorised gather is slower than a plain loop."""
    return numba.njit(function, **INLINE, **OPTIONS | {"fastmath": {"contract"}})
