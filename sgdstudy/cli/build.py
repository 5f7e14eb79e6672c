"""From a composed config to the arguments of `train`."""

import inspect
import json
from functools import lru_cache, partial, update_wrapper
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from sgdstudy import data
from sgdstudy.errors import InputError, require_integer
from sgdstudy.problems import Network, Problem
from sgdstudy.problems.architectures import seeded
from sgdstudy.schedules import AUTO
from sgdstudy.steppers.optimizers import Optimizer

Node = dict[str, Any]
PASSED_ON = (
    "batch",
    "sampling",
    "steps",
    "seeds",
    "seed",
    "device",
    "dtype",
    "loop",
    "trainer",
    "checkpoint_every",
    "report",
)


def target(group: str, node: Node) -> Any:
    try:
        return get_object(node["_target_"])
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{group}._target_={node.get('_target_')} cannot be imported. Give a dotted name such as "
            "my_package.MyClass, which is installed or on PYTHONPATH."
        ) from error


def make(group: str, node: Node, **options: Any) -> Any:
    """Hydra's `instantiate`, with its errors as messages."""
    try:
        return instantiate(node, _convert_="all", **options)
    except InstantiationException as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise InputError(f"{group}={node} cannot be built: {error.__cause__ or error}") from error


@lru_cache(maxsize=2)
def cached_problem(key: str) -> Problem:
    """A sweep in one process reads its data, and solves for θ*, once."""
    node, source = json.loads(key)
    kind = target("problem", node)
    classify = node.pop("classify", getattr(kind, "classify", True))
    network = isinstance(kind, type) and issubclass(kind, Network)
    options = {name: value for name, value in source.items() if name != "name"}
    dataset = data.load(source["name"], classify=classify, network=network, **options)
    seed = node.get("init_seed", 0) if "module" not in node else node.pop("init_seed", 0)
    with seeded(require_integer("problem.init_seed", seed, least=0)):
        problem = make("problem", node, _partial_=True)(X=dataset.X, y=dataset.y, heldout=dataset.heldout)
    problem.data_settings = {name: value for name, value in source.items() if value not in (None, [])}
    problem.data_notes = dataset.notes
    return problem


def build_problem(problem: Node, source: Node) -> Problem:
    return cached_problem(json.dumps([problem, source], sort_keys=True))


def build_schedule(node: Node) -> Any:
    """`_target_` is a class or factory of schedules, or else a function of the step."""
    given = {name: value for name, value in node.items() if value != AUTO}
    kind, arguments = target("schedule", node), {name: v for name, v in given.items() if not name.startswith("_")}
    if inspect.isfunction(kind):
        try:
            inspect.signature(kind).bind(**arguments)
        except TypeError:  # It still lacks the step.
            return update_wrapper(partial(kind, **arguments), kind)
    return make("schedule", given)


def build_optimizer(node: Node) -> Any:
    kind = target("optimizer", node)
    return make("optimizer", node, _partial_=not (isinstance(kind, type) and issubclass(kind, Optimizer)))


def train_arguments(config: Node) -> dict[str, Any]:
    def each(group: str) -> list[Any]:
        nodes = (config.get(group) or {}).items()
        return [make(f"{group}.{name}", node) if isinstance(node, dict) else node for name, node in nodes if node]

    return {
        **{key: config[key] for key in PASSED_ON},
        "schedule": build_schedule(config["schedule"]),
        "optimizer": build_optimizer(config["optimizer"]),
        "problem": build_problem(config["problem"], config["data"]),
        "measure_every": config["measure"]["every"],
        "exact_curve": config["measure"]["exact_curve"],
        "logger": each("logger"),
        "bounds": [target("bounds", {"_target_": name}) for name in config.get("bounds") or ()],
        "meters": [],  # The config lists them among the callbacks.
        "callbacks": each("callbacks"),
    }
