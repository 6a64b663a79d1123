"""An animation of labelled views, along the centre view's row and column of the grid."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor

from lfzoo.classes import Colour
from lfzoo.errors import LFZooValueError
from lfzoo.ops.image import resize_nearest, resize_pixels
from lfzoo.ops.views import CENTRE, Offset, Views, to_uint8
from lfzoo.results.visualisation import draw_overlay

_MAX_FRAME_LENGTH = 1280
_SUFFIXES = (".gif", ".png", ".webp")


def _order_frames(offsets: Sequence[Offset]) -> list[Offset]:
    """Return a loop from the centre along its row and then its column, or else around it."""
    frame_offsets: list[Offset] = []
    for axis in (1, 0):
        line = sorted(offset for offset in offsets if offset[1 - axis] == 0)
        round_trip = line[:-1] + line[:0:-1]
        start = line.index(CENTRE)
        frame_offsets += round_trip[start:] + round_trip[:start]
    by_angle = sorted(set(offsets) - {CENTRE}, key=lambda offset: math.atan2(*offset))
    return frame_offsets or [CENTRE, *by_angle]


class ViewAnimation:
    """The views that an animation shows, as uint8 on the CPU, and their order.

    Args:
        views: All decoded views, as a batch of one.
    """

    def __init__(self, views: Views) -> None:
        self.frame_offsets = _order_frames(views.offsets)
        self.views = views.among(dict.fromkeys(self.frame_offsets)).map(to_uint8).to("cpu")

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and width of a frame, without its legend."""
        height, width = self.views.size
        scale = min(1, _MAX_FRAME_LENGTH / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def write(
        self,
        path: Path,
        labels: Tensor,
        centre: tuple[int, int],
        colours: Sequence[Colour],
        legend_image: Image.Image | None,
    ) -> None:
        """Write the views, tinted by their labels.

        Args:
            path: A `.gif`, `.png` or `.webp` file.
            labels: `[U, V, H, W]`.
            centre: The centre view's index in `labels`.
            colours: One for each class.
            legend_image: An image to append to each frame.
        """
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise LFZooValueError(f"file must end in .gif, .png or .webp, got {path.name!r}")
        frames = {}
        for (du, dv), view in zip(self.views.offsets, self.views.pixels[0], strict=True):
            frame_labels = resize_nearest(labels[centre[0] + du, centre[1] + dv], self.frame_size)
            pixels = to_uint8(resize_pixels(view, self.frame_size))
            frames[du, dv] = draw_overlay(pixels, frame_labels, colours, legend_image=legend_image)
        if suffix == ".gif":  # separate palettes would make the colours flicker
            shared_palette = frames[CENTRE].quantize(255, Image.Quantize.MAXCOVERAGE)
            frames = {
                offset: frame.quantize(palette=shared_palette, dither=Image.Dither.NONE)
                for offset, frame in frames.items()
            }
        first_frame, *other_frames = (frames[offset] for offset in self.frame_offsets)
        first_frame.save(
            path,
            save_all=True,
            append_images=other_frames,
            duration=max(80, 800 // len(self.frame_offsets)),
            loop=0,
            optimize=False,
        )
