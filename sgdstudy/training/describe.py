"""What a run's summary says before it starts."""

from dataclasses import fields
from typing import Any

import numpy as np

from sgdstudy.metrics import GAP, NORM, VARIANCE
from sgdstudy.plan import MEASURED, Plan
from sgdstudy.runs.summary import INTERRUPTED, Config, DataInfo, ProblemInfo, RunConstants, Summary, versions
from sgdstudy.schedules import Custom, Schedule
from sgdstudy.training import devices, objective, trainers
from sgdstudy.training.study import Study

LISTED_WEIGHTS = 1000  # θ* goes into the summary up to this size.


def schedule_settings(schedule: Schedule, plan: Plan) -> dict[str, Any]:
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(schedule).__name__).lstrip("_")
    if isinstance(schedule, Custom):
        return {"name": name, "lr": plan.lr[0], "function": schedule.formula()}
    return {"name": name} | {field.name: getattr(schedule, field.name) for field in fields(schedule)}


def search_settings(study: Study) -> dict[str, Any]:
    """What fixes the result of a trial, besides its own schedule and batch."""
    problem = study.problem
    return {
        "problem": problem.settings(),
        "data": problem.data_settings,
        "fingerprint": problem.fingerprint,
        "probes": None if problem.built_in else objective.probes(problem, study.dtype),
        "sampling": study.sampling,
        "optimizer": study.optimizer.settings(),
        "seeds": study.seeds,
        "seed": study.seed,
        "dtype": str(study.dtype).removeprefix("torch."),
    }


def measure_settings(study: Study) -> dict[str, Any]:
    measured = study.plan.kept(MEASURED)
    every = study.every or (1 if len(measured) > study.steps else None)
    return {"every": every} if every else {"every": "checkpoints", "steps": measured}


def describe(study: Study, options: dict[str, Any], callbacks: list[Any], command: str | None, stored: bool) -> Summary:
    """`stored` says whether the run has a folder, in which its objective must be known again."""
    problem, plan, constants = study.problem, study.plan, study.problem.constants
    without = sorted({GAP, NORM, VARIANCE} - {getattr(callback, "kind", None) for callback in callbacks})
    config = Config(
        problem=problem.settings(),
        data=problem.data_settings,
        schedule=schedule_settings(study.schedule, plan),
        batch=study.batch_setting,
        sampling=plan.sampler.scheme,
        optimizer=study.optimizer.settings(),
        steps=study.steps,
        seeds=study.seeds,
        seed=study.seed,
        measure=measure_settings(study) | ({"without": without} if without else {}),
        device=study.device.type,
        dtype=str(study.dtype).removeprefix("torch."),
        loop=study.loop,
        trainer={key: value for key, value in options.items() if key not in trainers.HARMLESS},
    )
    probes = objective.probes(problem, study.dtype) if stored and not problem.built_in else None
    optimum = problem.optimum if problem.size <= LISTED_WEIGHTS else None
    return Summary(
        status=INTERRUPTED,
        command=command,
        config=config,
        formula=study.schedule.formula(),
        data=DataInfo(problem.n, int(np.prod(problem.X.shape[1:])), problem.fingerprint, list(problem.data_notes)),
        problem=ProblemInfo(problem.size, problem.convex, problem.smooth, problem.is_quadratic, probes),
        constants=RunConstants(**vars(constants), L_b=constants.expected_smoothness(plan.factor[0]), optimum=optimum),
        versions=versions(),
        device=devices.describe(study.device),
        notes=[*constants.notes, *study.notes],
        search=study.search,
        tensorboard_every=plan.thinning,
    )
