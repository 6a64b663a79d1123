"""Font selection for text in any script, without missing-glyph boxes."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from PIL import ImageFont

BUNDLED_FONT = Path(__file__).with_name("font") / "DejaVuSans-subset.ttf"
"""The Latin, Greek and Cyrillic glyphs of DejaVu Sans. Its licence is in the same directory."""

# Pillow searches the system's font directories for these.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "wqy-microhei.ttc"),
    *("wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "ipag.ttf", "NanumGothic.ttf"),
    *("NotoSansDevanagari-Regular.ttf", "NotoSansThai-Regular.ttf", "FreeSerif.ttf"),
    *("Arial Unicode.ttf", "PingFang.ttc", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
_UNASSIGNED_CHARACTER = "\U0010fffe"


def select_font(text: str, size: float) -> tuple[str, ImageFont.FreeTypeFont]:
    """Select the font that has the most glyphs of `text`.

    Args:
        text: Any text.
        size: The font size in pixels.

    Returns:
        `text` on one line, with each missing glyph escaped as in `<U+9053>`, and the font.
    """
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    font_path, missing_characters = _find_font(
        frozenset(character for character in text if not " " <= character <= "~")
    )
    escapes = {ord(character): f"<U+{ord(character):04X}>" for character in missing_characters}
    return text.translate(escapes), _load_font(font_path, size)


@lru_cache(maxsize=32)
def _load_font(path: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@lru_cache(maxsize=1024)
def _find_font(required_characters: frozenset[str]) -> tuple[str, set[str]]:
    """Return the path of the font with the most `required_characters`, and those that it lacks."""
    candidates = []
    for font in _iterate_fonts():
        missing_glyph = bytes(font.getmask(_UNASSIGNED_CHARACTER))
        missing = {
            item for item in required_characters if bytes(font.getmask(item)) == missing_glyph
        }
        candidates.append((str(font.path), missing))
        if not missing:
            break
    return min(candidates, key=lambda candidate: len(candidate[1]))


def _iterate_fonts() -> Iterator[ImageFont.FreeTypeFont]:
    for name in (str(BUNDLED_FONT), *_SYSTEM_FONTS):
        # The basic layout does no shaping, so a missing glyph always gives the same mask.
        with suppress(OSError):
            yield ImageFont.truetype(name, 24, layout_engine=ImageFont.Layout.BASIC)
