"""Hydra's errors as messages that give the value, the rule and the way out."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, NoReturn

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sgdstudy.cli.hydra_internals import option_config
from sgdstudy.errors import InputError, first_line

HELP = "--help lists the keys."
PATHS = ("data.path", "data.root")


def quoted(key: str, value: str) -> str:
    """One pair of quotes is for the shell, and one for Hydra."""
    return shlex.quote(f'{key}="{value}"')


def nearest(word: str, known: Iterable[str]) -> str:
    """A suggestion. `lr` finds `schedule.lr`, and `measure_every` finds `measure.every`."""
    known = list(known)
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(known)}
    leaf = word.rpartition(".")[2]
    matches = (
        get_close_matches(word, known, 1, 0.8)
        or [by_leaf[match] for match in get_close_matches(leaf, by_leaf, 1, 0.8)]
        or get_close_matches(word, [] if "." in word else known, 1, 0.6)
    )
    return f" Did you mean {matches[0]}?" if matches else ""


def bad_usage(message: str) -> NoReturn:
    raise InputError(f"{message[0].upper()}{message[1:]}. Settings are written key=value, and {HELP}")


def unknown_option(option: str) -> InputError:
    name, _, value = option.lstrip("-").partition("=")
    flags = ("--help", "--multirun", "--cfg", "--info", "--config-dir")
    hint = get_close_matches(option, flags, 1, 0.8)
    way_out = f"Did you mean {hint[0]}?" if hint else f"Write settings without dashes, as {name}={value or 'VALUE'}."
    return InputError(f"{option} is not an option. {way_out} {HELP}")


def bad_syntax(text: str, error: Exception) -> InputError:
    key, equals, value = text.partition("=")
    if not equals:
        return InputError(f"{text!r} is not a setting. Write key=value, with no spaces around the =. {HELP}")
    return InputError(
        f"{text} cannot be read ({first_line(error)}). Put a value that has special characters in two pairs "
        f"of quotes: {quoted(key, value)}."
    )


def bad_value(error: OmegaConfBaseException) -> InputError:
    if isinstance(error, MissingMandatoryValue):
        return InputError(f"{error.full_key} has no value, and needs one. Add {error.full_key}=VALUE.")
    return InputError(f"{error.full_key} cannot be resolved: {first_line(error)}. Give it another value.")


def groups(config: DictConfig) -> list[str]:
    """The groups that this command chooses from."""
    return sorted(name for name in config.hydra.runtime.choices if name.isidentifier())


def options(loader: ConfigLoader, group: str) -> list[str]:
    """A name that starts with an underscore holds keys that the options share."""
    return [name for name in sorted(loader.get_group_options(group)) if not name.startswith("_")]


def unknown_choice(loader: ConfigLoader, group: str, name: Any) -> InputError:
    known = options(loader, group)
    return InputError(f"{group}={name} is not known.{nearest(str(name), known)} Choose one of: {', '.join(known)}.")


def require_unsplit_path(override: Override) -> None:
    """Hydra reads a comma as a sweep, which is wrong for a folder's name or for a file that exists."""
    key, _, value = str(override.input_line).partition("=")
    is_folder = key in ("hydra.run.dir", "hydra.sweep.dir")
    if override.is_sweep_override() and (is_folder or (key in PATHS and os.path.exists(os.path.expanduser(value)))):
        raise InputError(
            f"The path {value} has a comma, which separates values. Put it in quotes: {quoted(key, value)}."
        )


def require_single_choices(loader: ConfigLoader, overrides: list[Override]) -> None:
    for override in overrides:
        if override.is_sweep_override():
            require_unsplit_path(override)
            whole = quoted(*str(override.input_line).split("=", 1))
            raise InputError(
                f"{override.input_line} gives several values, and a run takes one. Add -m to sweep over "
                f"them, put a list in brackets, as in problem.hidden=[32,32], or write text with a comma as {whole}."
            )
        key, value = override.key_or_group, override.value()
        is_name = isinstance(value, list) or (isinstance(value, str) and not value.startswith("_"))
        if not (is_name or override.is_delete()) and options(loader, key):
            raise unknown_choice(loader, key, "null" if value is None else value)


def dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items() if isinstance(node, dict) else ():
        yield f"{prefix}{key}"
        yield from dotted_keys(value, f"{prefix}{key}.")


def unknown_key(loader: ConfigLoader, config_name: str, overrides: list[Override], key: str) -> InputError:
    names = [name for name in loader.list_groups("") if name != key]
    chosen = [str(override.input_line) for override in overrides if override.key_or_group in names]
    config = loader.load_configuration(config_name, chosen, RunMode.RUN)
    known = [*groups(config), *dotted_keys(OmegaConf.to_container(config))]
    known = [each for each in known if each.startswith("hydra") == key.startswith("hydra")]

    group, _, leaf = key.partition(".")
    owners = []
    for name in options(loader, group) if group in names else ():
        node = option_config(loader, group, name)
        if {key, leaf} & set(dotted_keys(OmegaConf.to_container(node))):
            owners.append(f"{group}={name}")
    if owners:
        return InputError(f"{key} is not a key of this run. It needs {' or '.join(owners)}.")
    if key == "optimizer.lr":
        return InputError("optimizer.lr is not a key. The schedule sets every optimiser's step: use schedule.lr.")
    if key.startswith(("problem.module.", "problem.loss.")):
        return InputError(f"{key} is not a key yet. Add it with a plus, as +{key}=VALUE.")
    added = f" Add a new one as +{key}=VALUE." if group in ("trainer", "logger", "callbacks", "optimizer") else ""
    return InputError(f"{key} is not a key.{nearest(key, known)}{added} {HELP}")


def bad_override(loader: ConfigLoader, config_name: str, overrides: list[Override], error: Exception) -> InputError:
    text = str(error)
    if found := re.search(r"Could not find 'hydra/launcher/(joblib|submitit)", text):
        return InputError(
            f"This sweep needs Hydra's {found[1]} launcher, which is not installed. Install it with "
            f"`pip install hydra-{found[1]}-launcher`, or leave out cluster= to run in this process."
        )
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if f"Could not find '{key}/{value}'" in text:
            return unknown_choice(loader, key, value)
        if f"Could not override '{key}'" in text:
            return unknown_key(loader, config_name, overrides, key)
    cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
    return InputError(" ".join(text.split("\n\n")[0].split()).rstrip(".") + f"{cause}. {HELP}")
