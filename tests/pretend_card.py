"""A pretend CUDA card: real arithmetic on the CPU, under CUDA's rules for devices and for captured graphs.

    with PretendCard() as card:
        sgdstudy.train(problem, device="cuda")

Each storage is marked as on the card or on the host. `Disguise` makes marked tensors look like CUDA ones to Python,
and `Rules` checks and records every operation under it. Streams, cuDNN, Triton, autocast and DDP are not modelled.
"""

from contextlib import ExitStack, contextmanager, nullcontext, suppress
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from sgdstudy import gpu

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
CARD, HOST = "card", "host"
UNKNOWN = "unknown"  # Made in C++ with another tensor's options, which name the CPU here.

MAY_CROSS = {aten.copy_, aten._to_copy, aten.set_, aten._has_same_storage_numel, aten.is_same_size}
TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_NO_HOST_SCALAR = {aten.cat, aten.stack, aten.dot, aten.index_select}
READ_BACK = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.allclose}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextmanager
def unseen():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def storage_of(x):
    """None for a tensor that has no memory, such as autograd's zeros."""
    with suppress(RuntimeError, NotImplementedError), torch._C.DisableTorchFunction():
        if x.layout != torch.strided:
            with _disable_current_modes():
                x = x.detach()._values() if x.is_sparse else x.detach().values()
        return None if x._is_zerotensor() else x.untyped_storage()
    return None


def side_of(x):
    storage = storage_of(x)
    return UNKNOWN if storage is None else getattr(storage, "side", HOST)


def mark(x, side):
    if (storage := storage_of(x)) is not None:
        storage.side = side


def side_named(device):
    """None for no device, or for one such as "meta"."""
    if device is None:
        return None
    return CARD if isinstance(device, int) else {"cuda": CARD, "cpu": HOST}.get(torch.device(device).type)


def written_by(operation, args, kwargs):
    arguments = operation._schema.arguments
    given = {each.name: value for each, value in zip(arguments, args, strict=False)} | kwargs
    return tensors_in([given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write])


class Graph:
    """It holds its operations with their Python numbers, and replays them on the same memory."""

    def __init__(self, card):
        self.card, self.calls, self.overwritten = card, [], []

    def note_inputs(self, written, args, kwargs):
        """Values on the host are fixed at the capture."""
        self.overwritten += [(x.detach(), x.clone()) for x in written]
        return tree_map_only(Tensor, lambda x: x.clone() if side_of(x) == HOST else x.detach(), (args, kwargs))

    def undo(self):
        """A capture runs nothing: it changes no tensor, and its results hold no values yet."""
        with unseen(), torch.no_grad():
            for x, before in reversed(self.overwritten):
                x.data.copy_(before)
            for *_, results in self.calls:
                for x in results:
                    x.data.fill_(torch.nan if x.is_floating_point() else 0)

    def replay(self):
        self.card.replays += 1
        with unseen(), torch.no_grad():
            for operation, args, kwargs, results in self.calls:
                for kept, new in zip(results, tensors_in(operation(*args, **kwargs)), strict=False):
                    kept.data.copy_(new)


class Rules(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(operation, args, kwargs or {})

    def run(self, operation, args, kwargs):
        inputs, graph = tensors_in((args, kwargs)), self.card.capturing
        sides = [side_of(x) for x in inputs]
        written = written_by(operation, args, kwargs) if operation._schema.is_mutable else []
        if CARD in sides:
            self.check(operation.overloadpacket, args, inputs, sides, written)
        recorded = graph and graph.note_inputs(written if CARD in sides else [], args, kwargs)
        output = operation(*args, **kwargs)

        side, known = self.side_of_result(operation, inputs, sides), [storage_of(x) for x in inputs]
        fresh = [x for x in tensors_in(output) if not any(storage_of(x) is each for each in known)]
        for x in (*fresh, *(x for x in written if side_of(x) == UNKNOWN)):
            mark(x, side)
        if graph and side != HOST and (fresh or written) and torch.Tag.inplace_view not in operation.tags:
            graph.calls.append((operation, *recorded, [] if written else [x.detach() for x in tensors_in(output)]))
        return output

    def side_of_result(self, operation, inputs, sides):
        if self.card.target and (not inputs or operation.overloadpacket is aten._to_copy):
            return self.card.target
        if CARD in sides:
            return CARD
        on_host = [x for x, side in zip(inputs, sides, strict=True) if side == HOST]
        return HOST if any(x.ndim for x in on_host) or 0 < len(on_host) == len(inputs) else UNKNOWN

    def check(self, kind, args, inputs, sides, written):
        """Of an operation on some tensor on the card."""
        indices = tensors_in(args[1]) if kind in TAKE_HOST_INDICES and sides[0] != HOST else []
        if kind in READ_BACK or (kind is aten.index and any(index.dtype == torch.bool for index in indices)):
            self.card.wait()
        for x in (x for x, side in zip(inputs, sides, strict=True) if side == HOST):
            is_number = x.ndim == 0 and kind not in TAKE_NO_HOST_SCALAR and not any(x is each for each in written)
            if any(x is index for index in indices) or (kind is aten.copy_ and not is_number):
                self.card.wait()
            elif not is_number and kind not in MAY_CROSS:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {kind}: {sides}")


class Disguise(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            pretended = {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(
                getattr(function.__self__, "__name__", "")
            )
            return pretended if pretended is not None and side_of(args[0]) == CARD else function(*args)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.cuda):
            return self.moved(args[0], HOST if function is Tensor.cpu else CARD)
        if function is Tensor.to:
            return self.converted(*args, **kwargs)
        if name in ("numpy", "__array__", "tolist", "__deepcopy__"):
            return self.read(function, name, *args, **kwargs)
        return self.made(function, args, kwargs)

    def read(self, function, name, x, *args, **kwargs):
        on_card = side_of(x) == CARD
        if name == "__deepcopy__":
            with _disable_current_modes():
                copy = function(x, *args)
            mark(copy, side_of(x))
            return copy
        if on_card and name != "tolist" and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if on_card:
            self.card.wait()
        return function(x, *args, **kwargs)

    def converted(self, x, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        side = side_of(args[0]) if args and isinstance(args[0], Tensor) else side_named(device)
        return self.moved(x, side, dtype, copy, non_blocking) if side else x.to(*args, **kwargs, copy=copy)

    def moved(self, x, side, dtype=None, copy=False, non_blocking=False):
        crosses = (side_of(x) == CARD) != (side == CARD)
        if crosses and (self.card.capturing or not non_blocking):
            self.card.wait()
        if crosses and side == CARD and x.layout == torch.strided:
            self.card.uploads.append(x.numel())
        with self.card.making_on(side):
            return x.to(dtype or x.dtype, copy=copy or crosses)

    def made(self, function, args, kwargs):
        side = side_named(kwargs.get("device"))
        if function in (torch.tensor, torch.as_tensor, torch.asarray):
            if side:
                del kwargs["device"]
            found = function(*args, **kwargs)
            return self.moved(found, side) if side else found
        if not side and tensors_in((args, kwargs)):
            return function(*args, **kwargs)
        with self.card.making_on(side or HOST):
            found = function(*args, **kwargs | ({"device": CPU} if side else {}))
        if side and isinstance(found, Tensor):
            mark(found, side)
        return found


class Idle(nullcontext):
    """Stands for a stream, and for the contexts that choose one."""

    def __init__(self, *_, **__):
        super().__init__()

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False


class PretendCard(ExitStack):
    """It counts the host's `waits`, the graphs' `replays`, `reseeds` of its generator, and the sizes of `uploads`."""

    def __init__(self, memory=80e9):
        super().__init__()
        self.memory, self.uploads = memory, []
        self.waits = self.replays = self.reseeds = 0
        self.generator = torch.zeros(16, dtype=torch.uint8)
        self.capturing = self.target = None

    def wait(self):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.waits += 1

    def reseed(self, state, *_):
        self.generator, self.reseeds = state, self.reseeds + 1

    @contextmanager
    def making_on(self, side):
        before, self.target = self.target, side
        try:
            yield
        finally:
            self.target = before

    @contextmanager
    def capture(self, graph, **_):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
            graph.undo()

    def __enter__(self):
        constants = {
            "is_available": True,
            "is_initialized": False,
            "is_bf16_supported": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_name": "Pretend H100",
            "get_device_capability": (9, 0),
            "get_rng_state_all": [],
            **dict.fromkeys(["memory_reserved", "memory_allocated"], 0),
            **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
            **dict.fromkeys(["manual_seed_all", "set_rng_state_all"]),
        }
        fakes = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
        fakes |= dict.fromkeys(["device", "Stream", "stream", "current_stream"], Idle)
        fakes |= {
            "mem_get_info": lambda *_: (self.memory - 8 * sum(self.uploads), self.memory),
            "get_rng_state": lambda *_: self.generator.clone(),
            "set_rng_state": self.reseed,
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "CUDAGraph": lambda: Graph(self),
            "graph": self.capture,
        }
        self.enter_context(mock.patch.multiple(torch.cuda, **fakes))
        self.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", return_value=False))
        self.enter_context(mock.patch.object(torch.accelerator, "current_stream", Idle))
        self.enter_context(mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", Idle, create=True))
        self.enter_context(mock.patch.multiple(gpu, fault=lambda _: None, triton_fault=lambda: "the card is pretend"))
        self.enter_context(mock.patch.object(gpu, "avoid_broken_triton"))
        self.enter_context(Disguise(self))
        self.enter_context(Rules(self))
        return self
