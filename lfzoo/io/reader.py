"""Read a light field in any supported layout, with its views in lfzoo's order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.io.arrangement import measure_orientation, resolve_orientation
from lfzoo.io.lazy_views import check_centre_view, validate_centre
from lfzoo.io.limits import check_size
from lfzoo.io.pixels import check_unit_range
from lfzoo.io.sources import has_multiple_scenes, open_views
from lfzoo.ops.orientation import Orientation
from lfzoo.ops.rigs import Position, select_usable_offsets, sort_by_distance
from lfzoo.ops.views import CENTRE, Offset, Views

__all__ = [
    "LightFieldSource",
    "LoadedViews",
    "find_orientation",
    "has_multiple_scenes",
    "load_views",
    "measure_orientation",
    "open_views",
    "read_light_field",
    "read_views",
    "resolve_orientation",
]


@dataclass(frozen=True)
class LoadedViews:
    """The decoded views of a light field, and the offsets of all its views."""

    views: Views
    offsets: tuple[Offset, ...]


LightFieldSource = (
    str
    | os.PathLike[str]
    | Tensor
    | NDArray[Any]
    | Image.Image
    | Views
    | LoadedViews
    | Sequence[Any]
)


def find_orientation(
    source: LightFieldSource, *, grid: tuple[int, int] | None = None
) -> Orientation:
    """Measure in which order the views of a light field are stored.

    Args:
        source: Anything that `read_light_field` accepts.
        grid: As in `read_light_field`.

    Returns:
        The corrections that `read_light_field` applies. Its `str` is a valid `orientation`.
    """
    stored_views = open_views(source, grid)
    stored_views.get_size()
    return measure_orientation([stored_views]).orientation


def _wrap_reader_output(source: object, grid: object, orientation: object) -> Views | None:
    """Return `source` as `Views`, without a copy, if it has the form that the reader returns."""
    if isinstance(source, Views):
        return source
    if not isinstance(source, Tensor) or source.ndim != 5 or source.shape[2] != 3:
        return None
    row_count, column_count, _, height, width = source.shape
    check_size((row_count, column_count), (height, width), "the tensor", decoded_count=1)
    has_pixel_dtype = source.dtype == torch.uint8 or source.is_floating_point()
    if has_pixel_dtype and grid is None and orientation in ("auto", "keep"):
        return Views.from_grid(source.detach()[None])
    return None


def _move_centre(views: Views, centre: Position) -> Views:
    """Return `views` with offsets that count from the position `centre`."""
    rows, columns = zip(*views.offsets, strict=True)
    grid = (max(rows) - min(rows) + 1, max(columns) - min(columns) + 1)
    row, column = validate_centre(centre, grid, "the tensor")
    row += min(rows)
    column += min(columns)
    return Views(views.pixels, tuple((du - row, dv - column) for du, dv in views.offsets))


def _select_views(views: Views, offsets: Sequence[Offset] | None) -> Views:
    """Return the usable views at `offsets`, after validating their values."""
    if len(views.pixels) != 1:
        raise LFZooValueError(f"expected one light field, but got a batch of {len(views.pixels)}")
    views.require([CENTRE])
    selected = views.among(select_usable_offsets(views.offsets, offsets))
    if selected.pixels.is_floating_point():
        min_value, max_value = torch.stack(selected.pixels.aminmax()).tolist()
        check_unit_range(min_value, max_value, "the tensor")
        selected = selected.map(Tensor.float)
    if neighbours := sort_by_distance(views.offsets, CENTRE)[1:5]:
        centre_view = views.pixels[0, views.offsets.index(CENTRE)]
        check_centre_view(centre_view, lambda: views.take(neighbours)[0], "the centre view")
    return selected


def load_views(
    source: LightFieldSource,
    offsets: Sequence[Offset] | None,
    *,
    grid: tuple[int, int] | None = None,
    orientation: str | Orientation = "auto",
    centre: tuple[int, int] | None = None,
) -> LoadedViews:
    """Decode the requested views, and list the offsets of all views.

    Args:
        source: Anything that `read_light_field` accepts. `LoadedViews` is returned unchanged.
        offsets: The requested offsets from the centre, or None for all views.
        grid: As in `read_light_field`.
        orientation: As in `read_light_field`.
        centre: As in `read_views`.
    """
    if isinstance(source, LoadedViews):
        return source
    views = _wrap_reader_output(source, grid, orientation)
    if views is not None:
        if centre is not None:
            views = _move_centre(views, centre)
        return LoadedViews(_select_views(views, offsets), views.offsets)
    stored_views = open_views(source, grid)
    stored_views.get_size()
    reads_only_middle = list(offsets or ()) == [CENTRE] and centre is None
    if orientation == "auto" and reads_only_middle and all(n % 2 for n in stored_views.grid):
        orientation = "keep"  # no order moves the middle of an odd grid
    orientation = resolve_orientation(orientation, [stored_views], stored_views.origin)
    views = stored_views.read(offsets, orientation, centre)
    return LoadedViews(views, stored_views.get_offsets(orientation, centre))


def read_views(
    source: LightFieldSource,
    wanted: Sequence[Offset] | None,
    *,
    grid: tuple[int, int] | None = None,
    orientation: str | Orientation = "auto",
    centre: tuple[int, int] | None = None,
) -> Views:
    """Decode only the requested views of a full grid or a sparse rig.

    The order of a tensor `[U, V, 3, H, W]`, which `read_light_field` returns, is not measured.

    Args:
        source: Anything that `read_light_field` accepts.
        wanted: The requested offsets from the centre, such as `model.views`, or None for all views.
        grid: As in `read_light_field`.
        orientation: As in `read_light_field`.
        centre: The row and column, from 0 in the corrected grid, from which offsets count.

    Returns:
        A batch of one, `[1, N, 3, H, W]`, with the requested views that `source` contains. If that
        is the centre alone, the rig's nearest views replace the others.
    """
    return load_views(source, wanted, grid=grid, orientation=orientation, centre=centre).views


def _get_centred_offsets(index: int, length: int) -> range:
    """Return the longest range of offsets along an axis that has `index` at `len(range) // 2`."""
    before, after = index, length - 1 - index
    return range(-min(before, after + 1), min(before, after) + 1)


def read_light_field(
    path: LightFieldSource,
    *,
    grid: tuple[int, int] | None = None,
    orientation: str | Orientation = "auto",
    centre: tuple[int, int] | None = None,
) -> Tensor:
    """Read all views of a light field.

    Args:
        path: A directory of views, a file, a list of views, an array or a PIL image.
        grid: The stored rows and columns. Required for a lenslet image, a mosaic, and numbered
            views that form neither a square nor a line.
        orientation: `auto` (measure and correct), `keep`, or a result of `find_orientation`.
        centre: The row and column, from 0 in the corrected grid, of the view to label. The grid
            is cropped so that this view is at `[U // 2, V // 2]`.

    Returns:
        uint8 `[U, V, 3, H, W]`.
    """
    stored_views = open_views(path, grid)
    origin = stored_views.origin
    size = stored_views.get_size()
    if stored_views.is_sparse:
        raise LFZooValueError(
            f"{origin} is a sparse rig, {len(stored_views.views)} views of a "
            f"{stored_views.grid[0]}x{stored_views.grid[1]} grid, which a tensor cannot represent; "
            "pass its path to `predict`, or read it with lfzoo.io.reader.read_views"
        )
    if centre is None:
        check_size(stored_views.grid, size, origin)
    orientation = resolve_orientation(orientation, [stored_views], origin)
    row_count, column_count, _ = orientation.compute_positions(stored_views.grid).shape
    centre = validate_centre(centre, (row_count, column_count), origin)
    rows = _get_centred_offsets(centre[0], row_count)
    columns = _get_centred_offsets(centre[1], column_count)
    if len(rows) == len(columns) == 1 < row_count * column_count:
        raise LFZooValueError(
            f"{origin}: a tensor's centre is its middle view, and no grid around centre={centre} "
            "contains another view; pass the path and centre to `predict` instead"
        )
    views = stored_views.read([(du, dv) for du in rows for dv in columns], orientation, centre)
    return views.pixels[0].unflatten(0, (len(rows), len(columns)))
