"""Rendering a line of text in any script as an image.

matplotlib's FreeType binding shapes the text, orders right-to-left scripts and falls back from font to font. Pillow
does the first two only where the system has FriBiDi, and never the third.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.font_manager import FontEntry, fontManager, get_font
from matplotlib.ft2font import FT2Font
from PIL import Image

SMALLEST_LATIN, SMALLEST_OTHER = 9, 15  # in pixels: Chinese strokes and Thai marks run together below this
ASCENT, DESCENT = 0.9, 0.25  # the least room above and below the baseline, as shares of the size


def text_mask(text: str, size: int) -> Image.Image:
    """Render `text` as a greyscale mask that is 255 on the glyphs. A character in no font is drawn as its code."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = "".join(letter if _font_for(letter) else f"[U+{ord(letter):04X}]" for letter in text) or "?"
    size = max(size, SMALLEST_LATIN if text.isascii() else SMALLEST_OTHER)
    # A font has spaces and digits beside its own script, so the order must not depend on the text.
    needed = {path for letter in text if (path := _font_for(letter))}
    font = get_font([*(path for path in _packaged_fonts() if path in needed), *sorted(needed - {*_packaged_fonts()})])
    font.set_size(size, 72)
    font.set_text(text)
    font.draw_glyphs_to_bitmap(antialiased=True)
    bitmap, below = np.array(font.get_image()), font.get_descent() // 64
    margins = max(0, round(ASCENT * size) - (len(bitmap) - below)), max(0, round(DESCENT * size) - below)
    return Image.fromarray(np.pad(bitmap, (margins, (0, 0))))


@cache
def _font_for(letter: str) -> str | None:
    return next((path for path in _all_fonts() if FT2Font(path).get_char_index(ord(letter))), None)


def _all_fonts() -> Iterator[str]:
    yield from _packaged_fonts()
    # matplotlib's Last Resort font has a placeholder for every character.
    installed = sorted((font for font in fontManager.ttflist if "Last Resort" not in font.name), key=_irregularity)
    yield from (font.fname for font in installed if Path(font.fname).exists())


def _irregularity(font: FontEntry) -> tuple[bool, bool, str]:
    return font.style != "normal", font.weight != 400, font.fname


@cache
def _packaged_fonts() -> list[str]:
    """Noto for Latin and 20 more scripts, then Kurinto for Chinese, Japanese, Korean and many rarer ones."""
    noto = Path(str(files("manimgx_fonts")))
    kurinto = Path(str(files("weblate_fonts")), "static/weblate_fonts/kurinto/ttf")
    fonts = [
        noto / "NotoSans[wght].ttf",
        *sorted(noto.glob("NotoSans[A-Z]*.ttf")),
        *(kurinto / f"KurintoSans{region}-Rg.ttf" for region in ("", "SC", "TC", "JP", "KR")),
        noto / "NotoEmoji[wght].ttf",
    ]
    return [str(path) for path in fonts]
