"""A folder's views: the report, figures and other files that are made from its record.

views.json has a digest of each. One that does not match may hold someone's work, so it is moved aside, never replaced.
"""

import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sgdstudy.runs.disk import as_json, replace_in_order, writing

REPORT, FIGURES, DIGESTS, ASIDE = "report.html", "figures", "views.json", "set-aside"
KEY = "sgdstudy_views"


def digest(content: bytes) -> str:
    """Git may change a file's line ends, which is no edit."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:32]


def digests(folder: Path) -> dict[str, str] | None:
    """None if there is no such file of ours."""
    try:
        return dict(json.loads((folder / DIGESTS).read_bytes())[KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_untouched(folder: Path, name: str, known: Mapping[str, str] | None = None) -> bool:
    known = digests(folder) if known is None else known
    try:
        return bool(known) and known.get(name) == digest((folder / name).read_bytes())  # type: ignore[union-attr]
    except OSError:
        return False


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in sorted(folder.glob(pattern))]


def set_aside(folder: Path, names: list[str]) -> None:
    if not names:
        return
    (folder / ASIDE).mkdir(exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder / ASIDE))
    place.chmod((folder / ASIDE).stat().st_mode)
    for name in names:
        (place / name).parent.mkdir(exist_ok=True)
        (folder / name).rename(place / name)
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    logging.getLogger("sgdstudy").warning(f"Moved {names[0]}{others} to {place}, in case of edits.")


def write_views(folder: Path, views: Mapping[str, bytes | str], stale: Iterable[str] = ()) -> None:
    """Write all of `views` or none, and take away the `stale` ones."""
    contents = {name: view.encode() if isinstance(view, str) else view for name, view in views.items()}
    stale = [name for name in stale if name not in contents and (folder / name).exists()]
    if not contents and not stale:
        return
    stored = digests(folder)
    known = stored or {}
    present = [name for name in (*contents, *stale) if (folder / name).exists()]
    edited = [name for name in present if not is_untouched(folder, name, known)]
    if stored is None and (folder / DIGESTS).exists():
        edited.append(DIGESTS)
    kept = {name: each for name, each in known.items() if name not in stale}
    index = as_json({KEY: kept | {name: digest(content) for name, content in contents.items()}})
    with writing(folder):
        set_aside(folder, edited)
        for name in contents:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_in_order([*((folder / name, content) for name, content in contents.items()), (folder / DIGESTS, index)])
        for name in stale:
            with suppress(FileNotFoundError):
                (folder / name).unlink()
