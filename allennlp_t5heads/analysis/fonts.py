"""Installed fonts that cover a picture's text."""

import logging
import unicodedata
from pathlib import Path
from typing import List, Set, Tuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from allennlp_t5heads.compat import shapes_text

logger = logging.getLogger(__name__)

_DEFAULT_FAMILY = "DejaVu Sans"  # ships with matplotlib
_LISTED = 10


def covering_families(text: str) -> List[str]:
    """Font families that together draw `text`. Warns of whatever will not come out right."""
    families = [_DEFAULT_FAMILY]
    missing = {char for char in text if unicodedata.category(char) not in ("Cc", "Cf")}
    missing -= _covered(FT2Font(font_manager.findfont(_DEFAULT_FAMILY)), missing)
    # The system is asked afresh, because matplotlib's cache overlooks newly installed fonts.
    for path in sorted(font_manager.findSystemFonts(), key=_plainest_first) if missing else []:
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):  # bitmap fonts, such as colour emoji
            continue
        covered = _covered(font, missing)
        if covered and font.scalable and "LastResort" not in font.family_name.replace(" ", ""):
            font_manager.fontManager.addfont(path)
            families.append(font.family_name)
            missing -= covered
        if not missing:
            break
    if missing:
        logger.warning(
            "No installed font has %s, so the picture shows boxes there. Install one (on Debian "
            "or Ubuntu: fonts-noto-core and fonts-noto-cjk), or write an .html file.",
            " ".join(sorted(missing)[:_LISTED]) + (" …" if len(missing) > _LISTED else ""),
        )
    if not shapes_text() and any(map(_needs_shaping, text)):
        logger.warning(
            "This matplotlib neither joins nor reorders letters, so scripts such as Arabic and "
            "Devanagari come out wrong. Write an .html file, or use matplotlib 3.11 or later."
        )
    return families


def _covered(font: FT2Font, chars: Set[str]) -> Set[str]:
    return {char for char in chars if font.get_char_index(ord(char))}


def _plainest_first(path: str) -> Tuple[bool, bool, str]:
    name = Path(path).name.lower()
    return "sans" not in name, "regular" not in name, name


def _needs_shaping(char: str) -> bool:
    return unicodedata.bidirectional(char) in ("R", "AL") or unicodedata.category(char) == "Mc"
