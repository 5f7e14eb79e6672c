"""`SampleNorms` listens to one forward and backward pass, and works out each sample's share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.linalg import vector_norm
from torch.nn.modules.module import (
    _global_forward_hooks_with_kwargs,
    register_module_forward_hook,
    register_module_forward_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from sgdstudy.per_sample.attention import Projections
from sgdstudy.per_sample.calls import Call, Layout, NotExact, leaves, nodes_of
from sgdstudy.per_sample.generic import rerun, tensors_in
from sgdstudy.per_sample.gradients import HALF, Norms, Term
from sgdstudy.per_sample.layers import linear, mixes_samples, rule_for
from sgdstudy.per_sample.shared import broadcasts, users_of

OUTSIDE = "Use each weight only through a call of its layer."


class SampleNorms:
    """‖∇ℓ_i‖² for each sample i, from the backward pass of the summed loss Σ ℓ_i.

        meter = SampleNorms(module)
        with meter.recording(len(x)):
            loss_fn(module(x), y).sum().backward()
        meter.squared_norms()

    Nothing is read back from the device, and no hook outlives a recording. `NotExact` is raised for
    whatever the layers and the autograd graph show to be inexact. Only values can show that a module's
    own code mixes samples (`x - x.mean(0)`), so call `audit` once on a module that you did not write.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.layout = Layout()
        self.calls: list[Call] = []
        self._names = {
            layer: name
            for name, layer in module.named_modules()
            if not isinstance(layer, torch.jit.ScriptModule)  # These call no hooks.
            and (layer._parameters or isinstance(layer, nn.modules.batchnorm._BatchNorm))
        }
        self._attention = {each for each in self._names if type(each) is nn.MultiheadAttention and each.bias_k is None}
        self._handles: list[RemovableHandle] = []
        self._modes: list[Projections] = []
        self._shortcuts: dict[Node, list[Node]] = {}
        self._outputs: list[Node] = []
        self.mixing: NotExact | None = None

    @contextmanager
    def recording(self, batch_size: int) -> Iterator[None]:
        self.start(batch_size)
        if isinstance(self.module, torch.jit.ScriptModule):
            raise NotExact("a TorchScript module hides its layers")
        try:
            yield
        finally:
            self.stop()

    def start(self, batch_size: int) -> None:
        """Listen to forward passes until `stop`. The backward pass may come after that."""
        self.clear()
        self.layout.batch_size = batch_size
        # The hooks are global, so that a copy of the module carries none.
        self._handles.append(register_module_forward_hook(self._after, with_kwargs=True, always_call=True))
        if self._attention:
            self._handles.append(register_module_forward_pre_hook(self._enter_attention))

    def stop(self) -> None:
        while self._handles:
            handle = self._handles.pop()
            handle.remove()
            _global_forward_hooks_with_kwargs.pop(handle.id, None)  # PyTorch forgets this entry.
        while self._modes:
            self._leave_attention()

    def clear(self) -> None:
        """Stop, and let go of the recorded activations."""
        self.stop()
        self.calls, self._shortcuts, self._outputs, self.mixing = [], {}, [], None

    def before_backward(self, loss: Tensor) -> list[Tensor]:
        """Stop, forget any backward pass so far, and return the parameters with an unrecorded use.

        Those reach `loss` by a path outside every recorded call, as they do in a penalty.
        """
        self.stop()
        for call in self.calls:
            call.grads[:] = [None] * len(call.grads)
        return self._strays(nodes_of([loss]))

    def watch_shared(self, *results: Tensor) -> None:
        """Before the backward pass from `results`, find where each shared output is broadcast over the samples."""
        layout = self.layout
        if layout.learning:
            layout.shared.clear()
            layout.shared.update(call.name for call in self.calls if call.lacks_samples())
        if layout.shared:
            users = users_of(nodes_of(results))
            for call in self.calls:
                if call.name in layout.shared and call.nodes and (nodes := broadcasts(call.nodes[0], users)):
                    call.watch_broadcasts(nodes)

    def squared_norms(self) -> Tensor:
        """One value for each sample of the last recording, over all trainable parameters."""
        if strays := self._strays(self._outputs):
            raise NotExact(f"{self.names(strays)} is used outside a call of the layer that holds it", OUTSIDE)
        return self.norms().each()

    def norms(self, parameters: Iterable[Tensor] | None = None) -> Norms:
        with plain_arithmetic():
            return self._norms_of_linear_layers(parameters) or Norms.of(self.terms(parameters))

    def _norms_of_linear_layers(self, parameters: Iterable[Tensor] | None) -> Norms | None:
        """A short cut for the commonest network: Linear layers on vectors, each used once and trained whole."""
        unused, biases = set(map(id, parameters or ())), []
        parts: list[Tensor] = []
        for call in self.calls:
            if call.rule is not linear or call.spread or (delta := call.grads[0]) is None:
                return None
            x, own = call.inputs[0], call.layer._parameters
            ids = [id(p) for p in own.values() if p is not None]
            simple = x.ndim == 2 and x.shape[0] == self.layout.batch_size and x.dtype == delta.dtype not in HALF
            if not (simple and unused.issuperset(ids) and call.intact()):
                return None
            unused.difference_update(ids)
            parts += vector_norm(x, 2, 1), vector_norm(delta, 2, 1)
            biases.append(len(ids) == 2)
        return Norms(parts, tuple(biases)) if parts and not self.mixing else None

    def terms(self, parameters: Iterable[Tensor] | None = None) -> dict[Tensor, list[Term]]:
        """The per-sample gradients of each recorded use of `parameters`. Call it in `plain_arithmetic`."""
        self.stop()
        if self.mixing:
            raise self.mixing
        wanted = None if parameters is None else set(map(id, parameters))
        terms: dict[Tensor, list[Term]] = {}
        for call in self.calls:
            if any(grad is not None for grad in call.grads):
                for parameter, term in call.terms():
                    if parameter is None or not parameter.requires_grad:
                        continue
                    if wanted is None or id(parameter) in wanted:
                        terms.setdefault(parameter, []).append(term)
        if not terms:
            raise NotExact("no gradient reached a call of a layer with trainable parameters")
        return terms

    def names(self, parameters: Iterable[Tensor]) -> str:
        wanted = set(parameters)
        return ", ".join(name for name, p in self.module.named_parameters() if p in wanted)

    def _strays(self, roots: list[Node]) -> list[Tensor]:
        found = [node.variable for node in leaves(roots, self._shortcuts)]
        return [leaf for leaf in found if isinstance(leaf, nn.Parameter)]

    def _after(self, layer: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """Called after every module of the process. After one that raised, there is no `output`."""
        if layer in self._attention:
            self._leave_attention()
        elif output is not None and (name := self._names.get(layer)) is not None:
            self._after_layer(name, layer, args, kwargs, output)
        if layer is self.module:
            self._outputs += nodes_of(outputs := tensors_in(output))
            self.watch_shared(*outputs)

    def _after_layer(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        own = [p for p in layer._parameters.values() if p is not None and p.requires_grad]
        if mixes_samples(layer):
            self.mixing = self.mixing or NotExact(
                f"{name or 'the module'} ({type(layer).__name__}) normalises over the batch, "
                "so a sample has no gradient of its own",
                "Use GroupNorm or LayerNorm, or freeze its statistics with eval().",
            )
        elif not own or not torch.is_grad_enabled():
            return
        elif rule := rule_for(layer):
            self._record(Call(name, layer, rule, [*args, *kwargs.values()], self.layout), output)
        else:
            arguments = (args, kwargs)
            call = Call(name, layer, partial(rerun, arguments), tensors_in(arguments), self.layout)
            self._record_generic(call, tensors_in(output), set(own))

    def _record(self, call: Call, output: Tensor) -> None:
        call.watch(output)
        for node in call.nodes:
            self._shortcuts[node] = nodes_of(call.inputs)
        self.calls.append(call)

    def _record_generic(self, call: Call, outputs: list[Tensor], own: set[Tensor]) -> None:
        """The call accounts for the layer's own parameters, and for no other that it uses."""
        inputs = nodes_of(call.inputs)
        for output in outputs:
            call.watch(output)
        inside = leaves(call.nodes, self._shortcuts | {node: [] for node in inputs})
        beyond = inputs + [node for node in inside if node.variable not in own]
        self._shortcuts.update({node: beyond for node in call.nodes if node not in inputs})
        self.calls.append(call)

    def _enter_attention(self, layer: nn.Module, args: Any) -> None:
        if layer in self._attention:
            self._modes.append(Projections(self._names[layer], layer, self.layout, self._record).__enter__())

    def _leave_attention(self) -> None:
        if self._modes:
            self._modes.pop().__exit__(None, None, None)


class plain_arithmetic:
    """No graph, and no autocast."""

    def __enter__(self) -> None:
        self._grad, self._autocast = torch.is_grad_enabled(), torch._C._DisableAutocast()
        torch._C._set_grad_enabled(False)
        self._autocast.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._autocast.__exit__(*exception)
        torch._C._set_grad_enabled(self._grad)
