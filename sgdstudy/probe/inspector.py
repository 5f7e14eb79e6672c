"""Decide what can be measured in a model's backward passes, and listen to each accordingly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sgdstudy.errors import NotExact, first_line
from sgdstudy.per_sample.anatomy import Anatomy
from sgdstudy.per_sample.batches import FIRST_AXIS, possible_sizes, shapes_in
from sgdstudy.per_sample.gradients import length
from sgdstudy.per_sample.graph import Graph
from sgdstudy.per_sample.norms import survey
from sgdstudy.per_sample.shares import PassLengths, Shares
from sgdstudy.per_sample.survey import Survey, Use
from sgdstudy.probe.methods import CONSECUTIVE, NONE, SAMPLES, SIGNS, Method
from sgdstudy.probe.signs import has_signs, signed_lengths

Lengths = Sequence[tuple[Tensor, Tensor]]  # Parameters, each with the length of a vector of its shape.
EXACT = Method(SAMPLES)
SINGLE = Method(CONSECUTIVE, "a batch has one sample", approximate=True)
UNCOUNTED = Method(NONE, "the batch's tensors share no axis to count its samples by. Give watch their number")


@dataclass
class Pass:
    """One backward pass: a batch, or a micro-batch. It adds g_k = Σ c_i + r to `.grad`, where r is any penalty's."""

    size: int  # 0 where the samples cannot be counted.
    loss: Tensor
    weight: Tensor  # The gradient that the loss gets, which is whatever scales it later.
    method: Method = EXACT  # The best for a step that has no other pass.
    samples: Sequence[tuple[Tensor, Tensor, Tensor | None]] = ()  # The factors of each ‖c_i‖.
    signed: Lengths = ()  # Σ s_i c_i
    total: Lengths = ()  # Σ c_i, if it may differ from g_k.
    own: Lengths = ()  # g_k, if `.grad` may not be enough.
    listeners: list[Any] = field(default_factory=list)

    def close(self) -> None:
        """Keep the numbers, and let go of the graph."""
        for listener in self.listeners:
            listener.close()
            if isinstance(listener, PassLengths):
                self.own = listener.found
            elif listener.fault:
                self.method = Method(NONE, listener.fault)
            else:
                self.samples = listener.factors
                self.total = [(parameter, length(total)) for parameter, total in listener.totals.items()]
        self.listeners = []


# Called as a backward pass begins, with its weight, and with whether `.grad` will hold only watched passes.
Begin = Callable[[Tensor, bool], Pass]


class Inspector:
    """`method` is the best estimate for a step of one pass. It comes from a survey of the graph.

    The survey is repeated at steps 64, 512 and so on, and whenever the graph has a new kind of operation.
    """

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self.model = model
        self.method, self.way = EXACT, ""
        self._survey: Survey | None = None
        self._unequal: str | None = None
        self._due = True
        self.follow(trained)

    def follow(self, trained: Sequence[Tensor]) -> None:
        """Start afresh, with these parameters."""
        named = {id(parameter): name for name, parameter in self.model.named_parameters()}
        self.trained, self._due = trained, True
        self.names = {id(p): named.get(id(p), "a tensor outside the model") for p in trained}

    def expire(self) -> None:
        self._due = True

    def sizes(self, batch: Any, expected: int | None) -> dict[str, int]:
        """The ways to count the samples that are still open. `expected` is the size that a loader was asked for."""
        if self.way == FIRST_AXIS and (shape := next(shapes_in(batch), None)) and expected in (None, shape[0]):
            return {FIRST_AXIS: shape[0]}
        sizes = possible_sizes(batch)
        if expected and (expected in sizes.values() or not sizes):
            self.way = next((way for way in (self.way, *sizes) if sizes.get(way) == expected), "")
            return {self.way: expected}
        return {self.way: sizes[self.way]} if self.way in sizes else sizes

    @property
    def may_share_noise(self) -> bool:
        """Whether the weights are combined with constants, which may be noise that a whole batch shares."""
        return bool(self._survey and self._survey.perturbed)

    def inspect(self, loss: Tensor, sizes: dict[str, int], checked: bool) -> tuple[int, list[Use], bool]:
        """The batch's size, the uses of the weights, and whether there is a penalty.

        If `checked`, it also looks at what the loss is divided by, which reads from the device.
        """
        size = next(iter(sizes.values()), 0)
        if size <= 1 or not (self._due or self.method.name == SAMPLES):
            return size, [], False
        graph = Graph(loss.grad_fn, loss.device)
        if not self._due and self._survey:
            try:
                uses, penalised = self._survey.uses(graph)
                if checked and self.method == EXACT:
                    self._choose(Anatomy(graph), size)
                return size, uses, penalised
            except KeyError:
                pass
        if not loss.isfinite():  # The survey needs NaN for its own marks.
            return size, [], False
        return self._survey_anew(graph, sizes)

    def _survey_anew(self, graph: Graph, sizes: dict[str, int]) -> tuple[int, list[Use], bool]:
        earlier, self._due = self._survey, False
        try:
            anatomy = Anatomy(graph)
            self._survey, size = survey(self.model, anatomy, [each for each in sizes.values() if each > 1], self.names)
            if earlier:  # So that graphs which take turns are surveyed once each.
                self._survey.learn_from(earlier)
            self._choose(anatomy, size)
        except Exception as error:  # No graph, however strange, may stop the training.
            why = str(error) if isinstance(error, NotExact) else f"the graph cannot be read: {first_line(error)}"
            self._survey, self.method = None, Method(CONSECUTIVE, why, approximate=True)
            return next(iter(sizes.values())), [], False
        self.way = next(way for way, each in sizes.items() if each == size)
        return (size, *self._survey.uses(graph)) if self.method.name == SAMPLES else (size, [], False)

    def _choose(self, anatomy: Anatomy, size: int) -> None:
        assert self._survey
        self._unequal = self._unequal or anatomy.why_unequal(size)  # One batch may hold no padding.
        doubt = self._unequal or ("two axes could hold the samples" if self._survey.ambiguous else "")
        unreadable = (
            "some weights are complex" if any(p.is_complex() for p in self.trained) else self._survey.unreadable
        )
        if not unreadable:
            self.method = Method(SAMPLES, doubt, approximate=bool(doubt))
        elif has_signs(anatomy, self._survey):
            self.method = Method(SIGNS, unreadable, approximate=bool(doubt))
        else:
            self.method = Method(CONSECUTIVE, unreadable, approximate=True)

    def listen(
        self, loss: Tensor, sizes: dict[str, int], *, checked: bool, alone: bool, sign_seed: int | None
    ) -> Begin:
        """Unless it may be `alone` in its step, an inexact pass is measured as a whole. Signs need a `sign_seed`."""
        size, uses, penalised = self.inspect(loss, sizes, checked)
        method, value = self.method if size > 1 else SINGLE if size else UNCOUNTED, value_of(loss)
        by_samples = bool(uses) and (method == EXACT or alone)

        def begin(weight: Tensor, clean: bool) -> Pass:
            found = Pass(size, value, weight, method)
            edited = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self.trained)
            totals = penalised or edited or not clean
            if by_samples:
                found.listeners.append(Shares(uses, size, totals))
            if totals or method != EXACT or not by_samples:
                found.listeners.append(PassLengths(self.trained))
            if method.name == SIGNS and alone and sign_seed is not None and self._survey:
                try:
                    anatomy = Anatomy(Graph(torch._C._current_autograd_node(), weight.device))
                    found.signed = signed_lengths(anatomy, self._survey, size, weight, self.names, sign_seed)
                except (NotExact, RuntimeError):
                    self.expire()
            return found

        return begin


def value_of(loss: Tensor) -> Tensor:
    """A copy, since the loop may go on to scale the loss in place."""
    return loss.detach().sum() if loss.ndim else loss.detach().clone()


def unmeasured(loss: Tensor, sizes: dict[str, int]) -> Begin:
    """For passes whose variance is not wanted."""
    size, value = next(iter(sizes.values()), 0), value_of(loss)
    return lambda weight, clean: Pass(size, value, weight)
