"""The only file that reaches into Hydra's private modules, which is why pyproject.toml pins its minor version."""

from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.utils import JobReturn, JobStatus

__all__ = ["BasicSweeper", "Callbacks", "Hydra", "create_config_search_path", "get_args_parser"]


def result_of(job: JobReturn) -> Any:
    """`return_value` would print a line of its own before it raises."""
    if job.status == JobStatus.FAILED:
        raise job._return_value
    return job.return_value


def option_config(loader: Any, group: str, name: str) -> Any:
    return loader.repository.load_config(f"{group}/{name}").config
