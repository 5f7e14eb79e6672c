"""A private copy of a user's objects, on which their code can run without reaching the originals.

Pickling in memory copies everything that an object holds. Its code can also reach variables outside it: globals,
closures and class attributes. Those are copied too, and the copies stand in for them while the sandbox is entered.
"""

import copy
import copyreg
import enum
import io
import pickle
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from sgdstudy.per_sample import NotExact

COPIED_BYTES = 2**28  # Beyond this, arrays that are not trained are shared.
ATOMS = {type(None), bool, int, float, str, bytes, tuple, list, dict}
CODE = (type, types.FunctionType, types.ModuleType)
STATELESS = (type(threading.Lock()), type(threading.RLock()), enum.Enum, torch.dtype, torch.device)
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__")
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
NEVER_CALLED = {*dir(LightningModule)} - {*dir(nn.Module), "training_step", *BATCH_HOOKS} | {"__init__"}


class Variable(NamedTuple):
    """An attribute of `owner`, or an entry if that is a dict of globals."""

    owner: Any
    name: str

    def get(self) -> Any:
        return self.owner[self.name] if isinstance(self.owner, dict) else getattr(self.owner, self.name)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


class Kept(NamedTuple):
    """Passes through the pickle as it is."""

    value: Any


class Unreachable:
    """Stands for what cannot be copied, such as an open file or a running generator."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise NotExact(f"the code uses a {self._kind}, which cannot be copied", "Move that use to another hook.")

    __call__ = __iter__ = __next__ = __getitem__ = __setitem__ = __len__ = __getattr__ = refuse


@cache
def in_library(module: str) -> bool:
    if module.partition(".")[0] == "sgdstudy":
        return True
    path = getattr(sys.modules.get(module), "__file__", None)
    return path.startswith(LIBRARIES) if path else module != "__main__" and module in sys.modules


def is_ours(kind: type) -> bool:
    return not issubclass(kind, nn.Module) and any(each.__module__.startswith("sgdstudy.") for each in kind.__mro__)


def names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def set_state(target: Any, state: dict[str, Any]) -> None:
    vars(target).update(state)


def unwrap(value: Any) -> Any:
    return value


class Packer(pickle.Pickler):
    """Tensors and code go past the pickle, in `kept`. It notes the `variables` that the user's code can reach."""

    def __init__(self, file: io.BytesIO, stand_ins: dict[int, Any], package: str) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kept, self.package, self.copied = dict(stand_ins), package, 0
        self.variables: list[Variable] = []
        self.alive: list[Any] = []  # So that no id is used twice.

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in ATOMS:
            return None
        if id(value) not in self.kept:
            if (kept := self.past_the_pickle(value)) is None:
                return None
            self.kept[id(value)] = kept.value
            self.alive.append(value)
            if isinstance(value, CODE):
                found = list(self.variables_of(value))
                self.variables.extend(found)
        return id(value)

    def past_the_pickle(self, value: Any) -> Kept | None:
        if isinstance(value, Kept):
            return value
        if isinstance(value, Tensor):
            return Kept(self.tensor_copy(value))
        if isinstance(value, np.ndarray) and not self.may_copy(value.nbytes):
            return Kept(np.lib.stride_tricks.as_strided(value, subok=True, writeable=False))
        if isinstance(value, torch.jit.ScriptModule):
            twin = copy.deepcopy(value)
            self.kept |= dict(zip(map(id, value.parameters()), twin.parameters(), strict=True))
            return Kept(twin)
        unbound = isinstance(value, types.BuiltinFunctionType) and isinstance(value.__self__, types.ModuleType | None)
        return Kept(value) if unbound or isinstance(value, (*CODE, *STATELESS)) or is_ours(type(value)) else None

    def may_copy(self, size: int) -> bool:
        fits = size < 2**16 or self.copied + size <= COPIED_BYTES
        self.copied += size * fits
        return fits

    def tensor_copy(self, tensor: Tensor) -> Tensor:
        trained = tensor.requires_grad and tensor.is_leaf
        if not trained and not self.may_copy(tensor.numel() * tensor.element_size()):
            return tensor
        twin = copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        vars(twin).update(vars(tensor))
        return twin.requires_grad_(trained)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType, (value.__func__, value.__self__)
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):  # It refuses to pickle.
            return object.__new__, (type(value),), vars(value), None, None, set_state
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # Each class refuses in its own way.
            return Unreachable, (type(value).__name__,)
        return (unwrap, (Kept(value),)) if isinstance(recipe, str) else recipe

    def is_users(self, module: str | None) -> bool:
        return bool(module and (module.partition(".")[0] == self.package or not in_library(module)))

    def variables_of(self, code: Any) -> Iterator[Variable]:
        if isinstance(code, type) and self.is_users(code.__module__) and not issubclass(code, enum.Enum):
            for base in code.__bases__:
                self.persistent_id(base)
            for name, value in vars(code).items():
                function = getattr(value, "fget", None) or getattr(value, "__func__", value)
                if isinstance(function, types.FunctionType):
                    self.persistent_id(None if name in NEVER_CALLED else function)
                elif not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
                    yield Variable(code, name)
        if isinstance(code, types.FunctionType):
            yield from self.variables_of_function(code)

    def variables_of_function(self, function: types.FunctionType) -> Iterator[Variable]:
        users = self.is_users(function.__globals__.get("__name__"))
        for cell in function.__closure__ or ():
            # A library's decorator is followed only to the code or module that it wraps.
            wanted = object if users else (types.FunctionType, types.MethodType, nn.Module)
            if cell != types.CellType() and isinstance(cell.cell_contents, wanted):
                yield Variable(cell, "cell_contents")
        if not users:
            return
        yield from (Variable(function, name) for name in FUNCTION_STATE)
        names = sorted(names_in(function.__code__))
        reached = [function.__globals__.get(name) for name in names]
        modules = [each for each in reached if isinstance(each, types.ModuleType) and self.is_users(each.__name__)]
        for scope in (function.__globals__, *map(vars, modules)):
            yield from (Variable(scope, name) for name in names if name in scope)


class Sandbox:
    def __init__(self, original: Any, stand_ins: dict[int, Any] | None = None, package: str = "") -> None:
        """`stand_ins` replaces objects, by their id. `package` is the user's even if it is installed."""
        file = io.BytesIO()
        packer = Packer(file, stand_ins or {}, package)
        packer.dump(original)
        for variable in packer.variables:  # Packing one may add more.
            packer.dump(variable.get())
        file.seek(0)

        class Unpacker(pickle.Unpickler):
            persistent_load = packer.kept.__getitem__  # type: ignore[assignment]

        unpacker = Unpacker(file)
        self.copy = unpacker.load()
        self.swaps = [(variable, unpacker.load()) for variable in packer.variables]

    @contextmanager
    def entered(self, device: torch.device) -> Iterator[Any]:
        """Gives the copy. The global random streams are put back afterwards."""
        with ExitStack() as undo:
            undo.enter_context(held_random_streams(device))
            for variable, stand_in in self.swaps:
                undo.callback(variable.set, variable.get())
                variable.set(stand_in)
            yield self.copy


@contextmanager
def held_random_streams(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
