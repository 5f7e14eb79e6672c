"""What summary.json says of a run before it starts."""

import platform
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from sgdstudy.callbacks.recorder import thinning
from sgdstudy.problems import Linear
from sgdstudy.runs.disk import plain
from sgdstudy.runs.run import FORMAT_VERSION
from sgdstudy.training import devices, trainers
from sgdstudy.training.study import Study

LISTED_WEIGHTS = 1000  # θ* goes into the summary up to this size.


@cache
def versions() -> dict[str, str]:
    packages = ("sgdstudy", "torch", "lightning", "numpy", "numba")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def describe(study: Study, options: dict[str, Any], command: str | None, probes: Any) -> dict[str, Any]:
    """The summary of a run that has not ended."""
    problem = study.problem
    constants = asdict(problem.constants)
    notes = [*constants.pop("notes"), *study.notes]
    constants["L_b"] = problem.constants.expected_smoothness(study.plan.factor[0])
    if isinstance(problem, Linear) and problem.size <= LISTED_WEIGHTS:
        constants["optimum"] = problem.optimum
    arithmetic = {key: value for key, value in options.items() if key not in trainers.HARMLESS}
    return plain(
        {
            "format_version": FORMAT_VERSION,
            "status": "interrupted",
            "command": command,
            "config": study.config() | ({"trainer": arithmetic} if arithmetic else {}),
            "formula": study.schedule.formula(),
            "data": {
                "n": problem.n,
                "d": int(np.prod(problem.X.shape[1:])),
                "fingerprint": problem.fingerprint,
                "notes": problem.data_notes,
            },
            "problem": {
                "parameters": problem.size,
                "convex": problem.convex,
                "smooth": problem.smooth,
                "probes": probes,
            },
            "constants": constants,
            "curvature": {},
            "lr_taken": {},
            "notes": notes,
            "claims": [],
            "tensorboard_every": thinning(study.plan),
            "versions": versions(),
            "device": devices.describe(study.device),
        }
    )
