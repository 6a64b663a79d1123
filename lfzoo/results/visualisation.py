"""Images of labels and disparity."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from lfzoo.classes import Colour, create_palette
from lfzoo.ops.image import resize_nearest, split_into_chunks
from lfzoo.results.fonts import select_font

DEFAULT_OPACITY = 0.55

_COLOUR_STOPS = np.array(
    [(20, 15, 60), (90, 30, 130), (190, 60, 110), (245, 140, 50), (252, 245, 170)]
)
DISPARITY_COLOURS = np.stack(
    [np.interp(range(256), np.linspace(0, 255, 5), channel) for channel in _COLOUR_STOPS.T], 1
).astype(np.uint8)
"""`[256, 3]`, from far to near."""

# A black tint resembles a shadow, so such a class is drawn as stripes of two greys.
_BLACK_THRESHOLD = 40
_DARK_STRIPE = 70
_LIGHT_STRIPE = 190

_MAX_NAME_LENGTH = 40
_MAX_LEGEND_ROWS = 20


def draw_labels(
    labels: Tensor, class_names: Sequence[str], colours: Sequence[Colour] | None = None
) -> Image.Image:
    """Return a palette image whose pixel values are the class indices. Unknown pixels are white.

    Args:
        labels: `[H, W]`, from 0.
        class_names: The classes, which determine the default colours.
        colours: Red, green and blue in 0..255 for each class.
    """
    return create_palette_image(
        labels.byte().numpy(), colours or create_palette(tuple(class_names))
    )


def create_palette_image(
    palette_indices: NDArray[np.uint8], colours: Sequence[Colour] | NDArray
) -> Image.Image:
    """Return an image of mode "P".

    Args:
        palette_indices: `[H, W]`. An index without a colour is white.
        colours: Up to 256 triples of red, green and blue.
    """
    image = Image.fromarray(palette_indices)
    image.putpalette(np.array(colours, np.uint8).tobytes().ljust(768, b"\xff"))
    return image


def _draw_tint(
    labels: NDArray[np.uint8], colours: Sequence[Colour], stripe_width: int, first_row: int = 0
) -> Image.Image:
    """Return the overlay colours of `labels`, a strip that starts at `first_row` of the image."""
    table = np.array(colours)
    is_black = table.max(1, keepdims=True) < _BLACK_THRESHOLD
    tint = create_palette_image(labels, table + _DARK_STRIPE * is_black).convert("RGB")
    if any((labels == index).any() for index in np.flatnonzero(is_black).tolist()):
        height, width = labels.shape
        diagonals = np.arange(first_row, first_row + height + width - 1) // stripe_width % 2 == 1
        stripes = Image.fromarray(np.lib.stride_tricks.sliding_window_view(diagonals, width))
        light_tint = create_palette_image(labels, table + _LIGHT_STRIPE * is_black).convert("RGB")
        tint.paste(light_tint, mask=stripes)
    return tint


def draw_overlay(
    view: Tensor,
    labels: Tensor,
    colours: Sequence[Colour],
    opacity: float = DEFAULT_OPACITY,
    legend_image: Image.Image | None = None,
) -> Image.Image:
    """Return a view tinted by its labels.

    Args:
        view: uint8 `[3, H, W]`.
        labels: `[H, W]`.
        colours: One for each class.
        opacity: The tint's opacity, from 0 to 1.
        legend_image: An image to append on the right.
    """
    height, width = labels.shape
    legend_width, legend_height = legend_image.size if legend_image else (0, 0)
    canvas = Image.new("RGB", (width + legend_width, max(height, legend_height)), "white")
    for rows in split_into_chunks(height, width, labels):
        strip = Image.merge("RGB", [Image.fromarray(plane.numpy()) for plane in view[:, rows]])
        tint = _draw_tint(labels[rows].byte().numpy(), colours, max(3, height // 120), rows.start)
        canvas.paste(Image.blend(strip, tint, opacity), (0, rows.start))
    if legend_image:
        canvas.paste(legend_image, (width, 0))
    return canvas


def draw_legend(class_entries: Sequence[tuple[str, float, Colour]], height: int) -> Image.Image:
    """Return a legend of at most 20 rows. The last row sums the classes that do not fit.

    Args:
        class_entries: Each class's name, fraction of the pixels and colour, largest first.
        height: The height of the image that the legend describes.
    """
    rows: list[tuple[str, float, Colour | None]] = list(class_entries)
    if len(class_entries) > _MAX_LEGEND_ROWS:
        omitted = [fraction for _, fraction, _ in class_entries[_MAX_LEGEND_ROWS - 1 :]]
        rows[_MAX_LEGEND_ROWS - 1 :] = [(f"{len(omitted)} more classes", sum(omitted), None)]
    row_height = max(18, height // (_MAX_LEGEND_ROWS + 2))
    margin = row_height // 2

    # Names and single digits recur in every result, so their cached renderings are reused.
    lines = [
        [_draw_legend_name(name, colour and tuple(colour), row_height)]
        + [_draw_text(character, row_height) for character in f"{fraction:.1%}"]
        for name, fraction, colour in rows
    ]
    width = max((sum(image.width for image in line) for line in lines), default=0)
    canvas = Image.new("RGB", (width + 2 * margin, row_height * (len(rows) + 1)), "white")
    for row, line in enumerate(lines):
        left = margin
        for image in line:
            canvas.paste(image, (left, margin + row * row_height))
            left += image.width
    return canvas


@lru_cache(maxsize=512)
def _draw_legend_name(name: str, swatch_colour: Colour | None, row_height: int) -> Image.Image:
    """Return a colour swatch, the class name and a trailing space."""
    if len(name) > _MAX_NAME_LENGTH:
        name = name[: _MAX_NAME_LENGTH - 1] + "…"
    text = _draw_text(name, row_height)
    canvas = Image.new("RGB", (row_height + text.width + row_height // 4, row_height), "white")
    canvas.paste(text, (row_height, 0))
    if swatch_colour is not None:
        size = round(row_height * 0.7)
        top = (row_height - size) // 2
        canvas.paste(
            _draw_tint(np.zeros((size, size), np.uint8), [swatch_colour], size // 4), (0, top)
        )
        ImageDraw.Draw(canvas).rectangle((0, top, size, top + size), outline="grey")
    return canvas


@lru_cache(maxsize=64)
def _draw_text(text: str, row_height: int) -> Image.Image:
    text, font = select_font(text, round(row_height * 0.7))
    canvas = Image.new("RGB", (round(font.getlength(text)), row_height), "white")
    ImageDraw.Draw(canvas).text((0, row_height / 2), text, "black", font, anchor="lm")
    return canvas


def compute_disparity_bounds(disparity: Tensor) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of a subsample of `disparity`.

    Args:
        disparity: `[H, W]`.
    """
    step = max(2, max(disparity.shape) // 1000)
    low, high = np.percentile(disparity.numpy()[::step, ::step], (1, 99))
    return float(low), float(high)


def draw_disparity(disparity: Tensor, size: Sequence[int]) -> Image.Image:
    """Return a palette image of disparity, from far (dark) to near (bright).

    Args:
        disparity: `[h, w]`.
        size: The image's `(H, W)`.
    """
    low, high = compute_disparity_bounds(disparity)
    levels = (disparity - low).div_(max(high - low, 0.02)).mul_(255).clamp_(0, 255).byte()
    indices = resize_nearest(levels, size).numpy()
    return create_palette_image(indices, DISPARITY_COLOURS)
