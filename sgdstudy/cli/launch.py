"""A command line as Hydra reads it. `hydra.main` would print its own errors and drop the jobs' results."""

import io
import os
import re
import secrets
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError  # type: ignore[import-untyped]

from sgdstudy.cli import launch_errors as explain
from sgdstudy.cli.hydra_internals import Callbacks, Hydra, create_config_search_path, get_args_parser
from sgdstudy.errors import InputError

CONFIGS = "pkg://sgdstudy.conf"


def folder_name(*parts: Any) -> str:
    """Says what ran and when. The random end keeps two runs of one second apart."""
    words = re.sub(r"[^\w.-]+", "_", "-".join(str(part) for part in parts if part != ""))[:100]
    return f"{words}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


OmegaConf.register_new_resolver("folder_name", folder_name, use_cache=True, replace=True)


def path_override(key: str, path: Path) -> str:
    """In quotes only where Hydra would otherwise read something else, such as a number or a sweep."""
    with suppress(HydraException):
        if OverridesParser.create().parse_override(f"{key}={path}").value() == str(path):
            return f"{key}={path}"
    return f"{key}={QuotedString(str(path), Quote.double).with_quotes()}"


def make_folder(folder: Path) -> list[Path]:
    """Returns the folders that are new, the innermost first."""
    try:
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        return made
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another with hydra.run.dir=DIR, "
            "or for a sweep hydra.sweep.dir=DIR."
        ) from error


def remove_unused(made: list[Path]) -> None:
    """After bad input, take back the new folders, unless they hold a result or another process is there."""
    if made and any(made[0].iterdir()):
        from sgdstudy.runs import disk, ownership

        with suppress(InputError, OSError), disk.claim(made[0]):
            ownership.remove_unused(made[0])
    for each in made:
        with suppress(OSError):
            each.rmdir()


def write_utf8() -> None:
    """Redirected output on Windows has a code page with no η."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def run_command(dispatch: Callable[[list[str]], int]) -> None:
    """Exit with the status of `dispatch`. Bad input ends in its message, with no traceback."""
    write_utf8()
    try:
        sys.exit(dispatch(sys.argv[1:]))
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def key_of(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def program() -> list[str]:
    """As it was typed: `python scripts/train.py`, or `sgdstudy-train`."""
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]


class Command:
    def __init__(self, arguments: list[str], config_name: str = "train") -> None:
        self.arguments, self.parser = arguments, get_args_parser()
        self.parser.error = explain.bad_usage  # type: ignore[assignment]
        self.args, unknown = self.parser.parse_known_intermixed_args(arguments)
        if unknown:
            raise explain.unknown_option(unknown[0])
        self.overrides: list[str] = self.args.overrides
        self.config_name = self.args.config_name or config_name

        for folder in (self.args.config_path, self.args.config_dir):
            if folder and not os.path.isdir(folder):
                raise InputError(f"{folder} is not a folder. Give the folder that holds your YAML files.")
        search = create_config_search_path(os.path.abspath(self.args.config_path) if self.args.config_path else CONFIGS)
        if self.args.config_dir:
            extra = f"file://{os.path.abspath(self.args.config_dir)}"
            search.prepend("command-line", extra, SearchPathQuery(provider="schema"))
        version.setbase("1.3")
        self.hydra = Hydra.create_main_hydra2("sgdstudy", search)
        self.loader = self.hydra.config_loader

    def parse(self, overrides: list[str]) -> list[Override]:
        parser, parsed = OverridesParser.create(config_loader=self.loader), []
        for text in overrides:
            try:
                parsed += parser.parse_overrides([text])
            except HydraException as error:
                raise explain.bad_syntax(text, error) from None
        return parsed

    def compose(self, overrides: list[str]) -> DictConfig:
        """The config of one run."""
        parsed = self.parse(overrides)
        explain.require_single_choices(self.loader, parsed)
        try:
            return self.loader.load_configuration(self.config_name, overrides, RunMode.RUN)
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise explain.bad_override(self.loader, self.config_name, parsed, error) from None

    def context(self, config: DictConfig) -> HydraContext:
        return HydraContext(config_loader=self.loader, callbacks=Callbacks(config))

    def show_help(self) -> None:
        """Hydra's own would list the files of shared keys, and spend half a second on its own groups."""
        config = self.compose(self.overrides)
        template = Template(config.hydra.help.template)
        groups = [f"{name}: {', '.join(explain.options(self.loader, name))}\n" for name in explain.groups(config)]
        settings = OmegaConf.to_yaml(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
        print(template.safe_substitute(APP_CONFIG_GROUPS="".join(groups), CONFIG=settings).rstrip())

    def prefix(self) -> list[str]:
        """The program and whatever tells it where the configs are."""
        flags = [(f"--config-{name}", getattr(self.args, f"config_{name}")) for name in ("path", "dir", "name")]
        search = [text for text in self.overrides if text.startswith("hydra.searchpath")]
        return [*program(), *(word for flag in flags if flag[1] for word in flag), *search]

    def resuming(self, key: str, folder: Path) -> str:
        """The command as it was typed, and aimed at the folder that it made."""
        kept = [text for text in self.arguments if text.lstrip("+").partition("=")[0] != key]
        return shlex.join([*program(), *kept, path_override(key, folder)])


def select(config: DictConfig, key: str) -> Any:
    """A value in plain types, with its interpolations resolved. The empty key gives the whole config."""
    try:
        value = OmegaConf.select(config, key, throw_on_missing=True)
        nested = OmegaConf.is_config(value)
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if nested else value
    except OmegaConfBaseException as error:
        raise explain.bad_value(error) from None
