"""A small cut of Matplotlib's own font. Embedding from the whole one takes most of the time of a PDF."""

from functools import cache
from io import BytesIO
from pathlib import Path

import matplotlib
from matplotlib import font_manager

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import replace_in_order

WHOLE, SMALL = "DejaVu Sans", "sgdstudy Sans 2"  # The number changes with the cut.
CHARACTERS = [*range(0x20, 0x100), *range(0x391, 0x3CA), *range(0x2070, 0x208A), *map(ord, "−‖∇√≤≥≈→…“”’")]


def cut() -> bytes:
    from fontTools import subset  # Only the first report needs it.

    options = subset.Options(layout_features=[], hinting=False, notdef_outline=True, name_IDs=["*"])
    options.drop_tables += ["GPOS", "GSUB", "GDEF", "MATH", "FFTM"]
    regular = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")  # `findfont` would follow the rcParams.
    font, subsetter = subset.load_font(regular, options), subset.Subsetter(options)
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
    try:
        if not path.exists():
            replace_in_order([(path, cut())])
    except InputError:  # The cache folder is full.
        return [WHOLE]
    font_manager.fontManager.addfont(path)
    return [SMALL, WHOLE]
