"""A study: a problem and every setting of a run, checked, with each "auto" resolved."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sgdstudy.errors import InputError, require_choice, require_integer
from sgdstudy.plan import Plan
from sgdstudy.problems import Problem
from sgdstudy.runs.journal import Journal
from sgdstudy.sampling import Sampler
from sgdstudy.schedules import AUTO, BEST, Constant, Custom, Scales, Schedule
from sgdstudy.steppers.groups import uses_numba
from sgdstudy.steppers.optimizers import as_optimizer
from sgdstudy.training import sizing
from sgdstudy.training.devices import resolve_device, resolve_dtype
from sgdstudy.training.progress import trial_counter
from sgdstudy.training.search import MOST_SEEDS, StepSearch


class Study:
    """See docs/reference.md for the arguments."""

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule | Callable[[int], float] | None = None,
        *,
        batch: int | str = 64,
        sampling: str = "iid",
        optimizer: Any = "sgd",
        steps: int | str = AUTO,
        seeds: int | str = AUTO,
        seed: int = 0,
        measure_every: int | str = AUTO,
        device: Any = AUTO,
        dtype: Any = AUTO,
        loop: str = "blocks",
        search: bool = True,
    ) -> None:
        """Without `search`, "best" stands for the automatic step until `at_step` or `find_step` gives another."""

        def whole(name: str, value: Any, default: Any) -> Any:
            return default if value == AUTO else require_integer(name, value, alternative=AUTO)

        if not isinstance(problem, Problem):
            raise InputError(
                f"problem={problem!r:.60} is no problem. Give a Ridge, Logistic, Network or other Problem."
            )
        self.problem, self.loop = problem, require_choice("loop", loop, ("blocks", "plain"))
        self.device, self.dtype = resolve_device(device, problem.sparse), resolve_dtype(dtype, problem.dtype)
        self.full = batch == "full"
        self.batch = problem.n if self.full else require_integer("batch", batch, alternative="full")
        self.seed = require_integer("seed", seed, least=0)
        self.sampling, self.sampler = sampling, Sampler(problem.n, sampling, self.seed)
        if self.full:
            self.sampler = replace(self.sampler, scheme="distinct")
        if self.sampler.scheme != "iid" and self.batch > problem.n:
            raise InputError(
                f"batch={batch} is more than the {problem.n} rows, and sampling={sampling} repeats none. "
                "Use a smaller batch, batch=full or sampling=iid."
            )
        self.steps: int = whole("steps", steps, sizing.default_steps(problem))
        self.every: int | None = whole("measure.every", measure_every, None)
        self.optimizer = as_optimizer(optimizer)
        self.kernel = loop == "blocks" and uses_numba(problem, self.optimizer, self.device, self.dtype)
        self.seeds: int = whole("seeds", seeds, 1 if loop == "plain" else sizing.default_seeds(problem))
        if loop == "plain" and self.seeds > 1:
            raise InputError(f"seeds={seeds} is not possible with loop=plain, which runs one. Use loop=blocks.")
        self.replicas = 1 if self.full else self.seeds  # Gradient descent is the same for every seed.
        sizing.require_fit(self, self.batch)

        self.notes: list[str] = []
        self.asked = as_schedule(schedule)
        scales = self.scales(self.asked.lr == AUTO)
        self.optimizer, scales = self.optimizer.resolve(problem, self.batch, scales)
        self.own_scales = replace(scales, doublings=((problem.n - 1) // self.batch).bit_length())
        self.scale_notes = self.notes if self.asked.lr != BEST else []
        self.search: list[dict[str, Any]] | None = None  # The trials behind "best".
        self.journal: Journal | None = None  # Where a search keeps its trials.
        self.settle(None)
        if search and self.asked.lr == BEST:
            self.find_step()

    def settle(self, lr: float | None) -> None:
        self.schedule, notes = self.asked.resolve(self.own_scales, lr)
        self.notes, self.plan = [*self.scale_notes, *notes], self.make_plan()

    def at_step(self, lr: float, **options: Any) -> Self:
        """The same study, with `lr` for "best". The schedule's automatic values follow it, unless they are given."""
        _ = self.placed  # So that no trial places it again.
        other = copy.copy(self)
        other.asked = replace(self.asked, **options) if options else self.asked
        other.settle(lr)
        return other

    def find_step(self, progress: bool = False) -> None:
        with trial_counter(progress) as show:
            search = StepSearch(self, min(self.search_seeds, MOST_SEEDS), on_trial=lambda: show("the best step"))
            self.settle(search.run().lr)
        self.search = search.rows()

    @property
    def search_seeds(self) -> int:
        """Few seeds would miss a step at which some run off, so a search takes no fewer than are cheap."""
        return max(self.seeds, min(sizing.default_seeds(self.problem), MOST_SEEDS))

    @property
    def batch_setting(self) -> int | str:
        """As a command gives it."""
        return "full" if self.full else self.batch

    @property
    def smallest_gap(self) -> float:
        dtype, problem = str(self.dtype).removeprefix("torch."), self.problem
        return problem.constants.smallest_gap(dtype, problem.convex, problem.is_quadratic) or 1e-300

    @cached_property
    def placed(self) -> Problem:
        """The problem on the study's device. It stays there for as long as this study or a copy of it lives."""
        return self.problem.to(self.device, self.dtype)

    def scales(self, automatic: bool) -> Scales:
        """Plain SGD's: η = 1/(2L_b), which keeps E‖θ − θ*‖² bounded on a convex problem."""
        constants, factor = self.problem.constants, self.sampler.factor(self.batch)
        if not constants.L > 0:
            if automatic:
                raise InputError(f"The curvature at θ_0 is {constants.L}, which suggests no step. Give schedule.lr.")
            return Scales(1.0, self.steps)
        lr = 1 / (2 * constants.expected_smoothness(factor))
        if not self.problem.convex:
            # Curvature grows in training, and a small batch's noise adds to it.
            return Scales(lr * min(1.0, 1 / math.sqrt(64 * factor or 1)), self.steps, headroom=2)
        if factor * (constants.L_max or 0) > 10 * constants.L:
            self.notes.append("A few long rows make L_b far above L, so automatic steps are very cautious.")
        noise = factor * (constants.variance_at_optimum or 0)
        return Scales(lr, self.steps, mu=constants.mu or 0, noise=noise, distance_sq=constants.initial_distance_sq or 0)

    def make_plan(self) -> Plan:
        steps = np.arange(self.steps)
        lr = np.ascontiguousarray(self.schedule(steps), dtype=float)
        if len(bad := np.flatnonzero(~(np.isfinite(lr) & (lr >= 0)))):
            raise InputError(
                f"The schedule gives η = {lr[bad[0]]} at step {bad[0]}. A step size must be finite and at least 0."
            )
        batch = self.schedule.batches(steps, self.batch, self.problem.n)
        sizing.require_fit(self, int(batch.max()))
        return Plan(self.sampler, lr, batch, sizing.rows_to_keep(self.problem, batch, self.replicas, self.every))

    @property
    def samples(self) -> np.ndarray:
        """The per-sample gradients that are evaluated before each row."""
        return np.concatenate([[0], np.cumsum(self.optimizer.samples(self.plan.batch, self.problem.n))])

    @cached_property
    def work(self) -> np.ndarray:
        return sizing.work(self.problem, self.plan, self.replicas)

    @cached_property
    def cost(self) -> np.ndarray:
        return sizing.planned_time(self)

    @cached_property
    def curvature_steps(self) -> list[int]:
        return sizing.curvature_steps(self.problem, self.work)

    @cached_property
    def block_ends(self) -> list[int]:
        """The rows before which a run reports and may stop. They do not depend on where it began."""
        readings = self.seeds * np.where(self.plan.keep, 8, 4)  # About how many numbers each row yields.
        return sorted({*sizing.block_ends(self.cost, readings, self.device), *self.curvature_steps[:-1]})


def as_schedule(schedule: Any) -> Schedule:
    if schedule is None or isinstance(schedule, Schedule):
        return schedule or Constant()
    if not callable(schedule) or isinstance(schedule, type):
        raise InputError(
            f"schedule={schedule!r} is no schedule. Give one such as schedules.Sqrt(0.1), or a function of the step."
        )
    return Custom(function=schedule)
