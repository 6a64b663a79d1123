"""Describe a capture: how it was read, its disparity range and its misalignment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from lfzoo.io.reader import LightFieldSource, measure_orientation, open_views
from lfzoo.ops.alignment import apply_alignment, estimate_alignment, is_camera_array
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.image import resize_pixels
from lfzoo.ops.orientation import Orientation
from lfzoo.ops.rendering import extract_epi, refocus
from lfzoo.ops.views import CENTRE, Offset, Views, get_view_distance, to_uint8
from lfzoo.results.fonts import select_font
from lfzoo.results.visualisation import draw_disparity

_MAX_VIEW_STEPS = 4  # a plenoptic camera's outer views are dark and distorted
_PANEL_SIZE = 480
_TITLE_HEIGHT = 28
_MARGIN = 8


@dataclass(frozen=True)
class Inspection:
    """What was read from a capture, and what was measured on it."""

    report: dict[str, Any]
    """JSON values. The measurements are None for a single view."""
    views: Views
    """A batch of one, with the views that were measured."""
    disparity: Tensor | None = None
    """`[H, W]`."""
    confidence: Tensor | None = None
    """`[H, W]`."""


def inspect_light_field(
    source: LightFieldSource,
    *,
    grid: tuple[int, int] | None = None,
    orientation: str = "auto",
    centre: tuple[int, int] | None = None,
    device: torch.device | str = "cpu",
) -> Inspection:
    """Read a capture as `predict` would, and measure its geometry.

    Args:
        source: Anything that `read_light_field` accepts.
        grid: As in `read_light_field`.
        orientation: As in `read_light_field`.
        centre: As in `read_light_field`.
        device: The device on which to measure.

    Returns:
        The report, and the data for `draw_inspection`.
    """
    stored = open_views(source, grid)
    height, width = stored.get_size()
    if orientation == "auto":
        evidence = measure_orientation([stored])
        view_order = evidence.orientation
        evidence_text = evidence.describe()
    else:
        view_order = Orientation.parse(orientation)
        evidence_text = f"{view_order} (specified by the caller)"
    offsets = stored.get_offsets(view_order, centre)
    views = stored.read(_select_central_offsets(offsets), view_order, centre).to(device)
    report: dict[str, Any] = {
        "layout": stored.layout_name,
        "grid": [max(axis) - min(axis) + 1 for axis in zip(*offsets, strict=True)],
        "view_count": len(offsets),
        "width": width,
        "height": height,
        "bit_depth": stored.get_bit_depth(),
        "orientation": str(view_order),
        "orientation_evidence": evidence_text,
        "disparity_range": None,
        "misalignment": None,
        "alignment": None,
    }
    if len(offsets) == 1:
        return Inspection(report, views)

    alignment = estimate_alignment(views)
    if alignment.needs_rectification.any():
        report["alignment"] = "needs rectification"
    elif not alignment.is_displaced:
        report["alignment"] = "aligned"
    else:
        report["alignment"] = "corrected" if is_camera_array(offsets) else "misaligned"
    if is_camera_array(offsets) and not alignment.needs_rectification.any():
        views = apply_alignment(views, alignment)
    disparity, confidence = estimate_disparity(views, return_confidence=True, align=False)
    percentiles = np.percentile(disparity.cpu().numpy(), [1, 99])
    report["disparity_range"] = [round(float(value), 3) for value in percentiles]
    report["misalignment"] = round(float(alignment.misalignment.max()), 3)
    return Inspection(report, views, disparity[0], confidence[0])


def draw_inspection(inspection: Inspection) -> Image.Image:
    """Return a figure of the views, two EPIs, two refocused images, disparity and confidence."""
    views = inspection.views
    height, width = views.size
    scale = _PANEL_SIZE / max(height, width)
    size = (max(1, round(height * scale)), max(1, round(width * scale)))
    panels = {
        f"Views ({len(views.offsets)})": _draw_view_grid(views, size),
        "Centre view": _convert_to_image(views.centre[0], size),
    }
    if inspection.disparity is not None and inspection.confidence is not None:
        far, near = inspection.report["disparity_range"]
        row, column = height // 2, width // 2
        epi_size = (size[0] // 2 + 1, size[1])
        panels |= {
            f"Disparity: {far:.2f} (dark) to {near:.2f}": draw_disparity(
                inspection.disparity.cpu(), size
            ),
            "Confidence": _convert_to_image(inspection.confidence.expand(3, -1, -1), size),
            f"Horizontal EPI, row {row}": _draw_epi(extract_epi(views, row=row), epi_size),
            f"Vertical EPI, column {column}": _draw_epi(
                extract_epi(views, column=column), epi_size
            ),
            f"Focused near ({near:.2f})": _convert_to_image(refocus(views, near)[0], size),
            f"Focused far ({far:.2f})": _convert_to_image(refocus(views, far)[0], size),
        }
    return _arrange_panels(panels, size[0])


def _select_central_offsets(offsets: tuple[Offset, ...]) -> list[Offset]:
    step = min((get_view_distance(offset) for offset in offsets if offset != CENTRE), default=1)
    return [offset for offset in offsets if get_view_distance(offset) <= _MAX_VIEW_STEPS * step]


def _convert_to_image(pixels: Tensor, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(to_uint8(resize_pixels(pixels, size)).permute(1, 2, 0).cpu().numpy())


def _draw_epi(epi: Tensor, size: tuple[int, int]) -> Image.Image:
    image = _convert_to_image(epi[0], (epi.shape[-2], size[1]))
    return image.resize(size[::-1], Image.Resampling.NEAREST)


def _draw_view_grid(views: Views, size: tuple[int, int]) -> Image.Image:
    rows, columns = (sorted(set(axis)) for axis in zip(*views.offsets, strict=True))
    cell_height, cell_width = (max(2, length // max(len(rows), len(columns))) for length in size)
    canvas = Image.new("RGB", (cell_width * len(columns), cell_height * len(rows)), "white")
    for view, (du, dv) in zip(views.pixels[0], views.offsets, strict=True):
        thumbnail = _convert_to_image(view, (cell_height - 1, cell_width - 1))
        canvas.paste(thumbnail, (columns.index(dv) * cell_width, rows.index(du) * cell_height))
    return canvas


def _arrange_panels(panels: dict[str, Image.Image], panel_height: int) -> Image.Image:
    """Return the titled panels in rows of four."""
    cell_width, cell_height = _PANEL_SIZE + _MARGIN, _TITLE_HEIGHT + panel_height + _MARGIN
    column_count = min(4, len(panels))
    size = (cell_width * column_count, cell_height * (len(panels) // column_count))
    canvas = Image.new("RGB", size, "white")
    for index, (title, panel) in enumerate(panels.items()):
        row, column = divmod(index, column_count)
        left, top = column * cell_width + _MARGIN // 2, row * cell_height
        text, font = select_font(title, _TITLE_HEIGHT * 0.6)
        ImageDraw.Draw(canvas).text((left, top + _TITLE_HEIGHT / 2), text, "black", font, "lm")
        canvas.paste(panel, (left, top + _TITLE_HEIGHT))
    return canvas
