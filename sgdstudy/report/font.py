"""A small cut of Matplotlib's own font. Embedding from the whole one takes most of the time of a PDF."""

from functools import cache
from io import BytesIO
from pathlib import Path

import matplotlib
from matplotlib import font_manager

from sgdstudy.runs.disk import replace_in_order

WHOLE, SMALL = "DejaVu Sans", "sgdstudy Sans 1"  # The number changes with the characters.
CHARACTERS = [*range(0x20, 0x100), *range(0x391, 0x3CA), *range(0x2070, 0x208A), *map(ord, "−‖∇√≤≥≈→…“”’")]


def cut() -> bytes:
    from fontTools import subset  # Only the first report needs it.

    options = subset.Options(layout_features=[], hinting=False, notdef_outline=True, name_IDs=["*"])
    options.drop_tables += ["GPOS", "GSUB", "GDEF", "MATH", "FFTM"]
    font, subsetter = subset.load_font(font_manager.findfont(WHOLE), options), subset.Subsetter(options)
    subsetter.populate(unicodes=CHARACTERS)
    subsetter.subset(font)
    for record in font["name"].names:
        record.string = SMALL if record.nameID in (1, 4, 16) else record.string
    font.save(content := BytesIO())
    return content.getvalue()


@cache
def families() -> list[str]:
    """The whole font serves any other character."""
    path = Path(matplotlib.get_cachedir(), f"{SMALL}.ttf")
    if not path.exists():
        replace_in_order([(path, cut())])
    font_manager.fontManager.addfont(path)
    return [SMALL, WHOLE]
