"""A stored light field whose views are decoded on demand."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfzoo.errors import LFZooValueError, format_truncated_list
from lfzoo.io.filename_patterns import Layout
from lfzoo.io.files import File
from lfzoo.io.limits import check_grid, check_size
from lfzoo.io.pixels import convert_to_rgb8, infer_bit_depth, is_wide_integer
from lfzoo.ops.exposure import is_blank_among, is_blank_view
from lfzoo.ops.occlusion import DepthOrder, measure_depth_order
from lfzoo.ops.orientation import Orientation, RingScores, measure_parallax
from lfzoo.ops.rigs import Grid, Position, select_usable_offsets, sort_by_distance
from lfzoo.ops.views import CENTRE, Offset, Views

_BIT_DEPTH_VIEW_COUNT = 81


@dataclass(frozen=True)
class LazyView:
    """One stored view."""

    origin: object
    """Its file, or a description."""
    load_pixels: Callable[[], NDArray[Any]]
    """Returns `[H, W, C]` in the stored dtype."""
    read_size: Callable[[], tuple[int, int]]
    """Returns the height and width without decoding."""
    index: int | None = None
    """Its index in a file or array of several views."""

    @property
    def name(self) -> str:
        return str(self.origin) if self.index is None else f"{self.origin}, view {self.index}"


def validate_centre(centre: Any, grid: Grid, origin: object) -> Position:
    """Return the position of the view that is labelled.

    Args:
        centre: The `centre` option: a row and a column, or None for the middle of the grid.
        grid: The corrected grid.
        origin: The file or description that an error names.
    """
    if centre is None:
        return grid[0] // 2, grid[1] // 2
    match centre.tolist() if isinstance(centre, np.ndarray | Tensor) else centre:
        case [row, column] if row in range(grid[0]) and column in range(grid[1]):
            return int(row), int(column)
    raise LFZooValueError(
        f"{origin}: centre must be a row and a column of its {grid[0]}x{grid[1]} grid, "
        f"from (0, 0) to {(grid[0] - 1, grid[1] - 1)}, got centre={centre!r}"
    )


def check_centre_view(view: Tensor, load_neighbours: Callable[[], Tensor], name: str) -> None:
    """Reject a blank centre view, unless its neighbours are blank too.

    Args:
        view: `[3, H, W]`.
        load_neighbours: Returns `[N, 3, H, W]`. It is called only if `view` is blank.
        name: The view's name, for the error.
    """
    if is_blank_view(view) and is_blank_among(view, load_neighbours()):
        raise LFZooValueError(
            f"{name} is blank, although its neighbours are not, and it is the view that is "
            "labelled; replace it, or select another with centre=(row, column) or --centre"
        )


class StoredViews:
    """A full or sparse grid of views, in the order in which they are stored.

    Args:
        origin: The file, directory or description that errors name.
        views: The views, in the order of `layout.positions`.
        layout: Their positions.
        layout_name: The storage layout, such as "mosaic", or a function that determines it.
        directory: The directory, on disk or in a zip archive, whose files are the views.

    Attributes:
        grid: The stored row count and column count.
        view_indices: For each position that has a view, its index in `views`.
    """

    def __init__(
        self,
        origin: object,
        views: Sequence[LazyView],
        layout: Layout,
        layout_name: str | Callable[[], str],
        directory: File | None = None,
    ) -> None:
        self.origin = origin
        self.views = views
        self.directory = directory
        self._layout_name = layout_name
        self._cached_pixels: dict[int, NDArray[np.uint8]] = {}
        self._size: tuple[int, int] | None = None
        self._integer_bit_depth: int | None = None
        self._lock = threading.Lock()
        self.set_layout(layout)

    def set_layout(self, layout: Layout) -> None:
        """Assign other positions to the views.

        Args:
            layout: One position for each view.
        """
        check_grid(layout.grid, self.origin)
        self.layout = layout
        self.grid = layout.grid
        self.view_indices = {position: index for index, position in enumerate(layout.positions)}
        self._ring_scores: list[RingScores] | None = None

    @property
    def layout_name(self) -> str:
        """The storage layout, such as "directory of views", "lenslet image" or "array"."""
        return self._layout_name() if callable(self._layout_name) else self._layout_name

    @property
    def is_sparse(self) -> bool:
        """Whether some positions of the grid have no view."""
        return len(self.view_indices) < self.grid[0] * self.grid[1]

    @property
    def files(self) -> dict[Position, File]:
        """The file that contains each view. Empty for views in memory."""
        origins = {position: self.views[i].origin for position, i in self.view_indices.items()}
        return {position: file for position, file in origins.items() if isinstance(file, File)}

    def get_size(self) -> tuple[int, int]:
        """Return the height and width of a view, after checking every view's header."""
        if self._size is None:
            sizes = [view.read_size() for view in self.views]
            expected = Counter(sizes).most_common(1)[0][0]
            check_size(self.grid, expected, self.origin, decoded_count=1)
            for view, size in zip(self.views, sizes, strict=True):
                if size != expected:
                    raise LFZooValueError(
                        f"{view.name} is {size[1]}x{size[0]} pixels, but the other views are "
                        f"{expected[1]}x{expected[0]}; replace it, or use --grid 1x1 for separate "
                        "photos"
                    )
            self._size = expected
        return self._size

    def _list_central_views(self) -> list[LazyView]:
        positions = sort_by_distance(self.view_indices, (self.grid[0] // 2, self.grid[1] // 2))
        return [self.views[self.view_indices[p]] for p in positions[:_BIT_DEPTH_VIEW_COUNT]]

    def _get_integer_bit_depth(self) -> int:
        """Return one bit depth for all views, which is independent of the views that are read."""
        with self._lock:
            if self._integer_bit_depth is None:
                pixels = (view.load_pixels() for view in self._list_central_views())
                self._integer_bit_depth = infer_bit_depth(pixels)
            return self._integer_bit_depth

    def get_bit_depth(self) -> int:
        """Return the significant bits of integer pixels, 8 to 16, or the width of float pixels."""
        pixels = self._list_central_views()[0].load_pixels()
        return self._get_integer_bit_depth() if is_wide_integer(pixels) else 8 * pixels.itemsize

    def _load_rgb(self, index: int, use_cache: bool) -> NDArray[np.uint8]:
        """Return one view as uint8 `[3, H, W]`."""
        if index in self._cached_pixels:
            return self._cached_pixels[index]
        view = self.views[index]
        stored = view.load_pixels()
        bit_depth = self._get_integer_bit_depth() if is_wide_integer(stored) else 8
        pixels = convert_to_rgb8(stored, view.name, bit_depth).transpose(2, 0, 1)
        if use_cache:
            self._cached_pixels[index] = pixels
        return pixels

    def _decode_channels(
        self, view_positions: Sequence[Position], channels: slice, use_cache: bool
    ) -> Tensor:
        indices = [self.view_indices[position] for position in view_positions]
        size = self._size or self.views[indices[0]].read_size()
        check_size(self.grid, size, self.origin, len(indices))
        # The first view is decoded alone, since that may decode a file that contains all views.
        first_view = self._load_rgb(indices[0], use_cache)[channels]
        output = np.empty((len(indices), *first_view.shape), np.uint8)
        output[0] = first_view

        def copy_view(output_index: int) -> None:
            pixels = self._load_rgb(indices[output_index], use_cache)[channels]
            if pixels.shape != first_view.shape:
                raise LFZooValueError(
                    f"{self.views[indices[output_index]].name} differs from the other views in "
                    "size or EXIF orientation; replace it"
                )
            output[output_index] = pixels

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(copy_view, range(1, len(indices))))
        return torch.from_numpy(output)

    def decode_views(self, view_positions: Sequence[Position]) -> Tensor:
        """Decode views in parallel, and return uint8 `[N, 3, H, W]`.

        Args:
            view_positions: Their stored positions.
        """
        return self._decode_channels(view_positions, slice(None), use_cache=False)

    def decode_probes(self, view_positions: Sequence[Position]) -> Tensor:
        """Decode and cache views for a measurement, and return their green, uint8 `[N, 1, H, W]`.

        Args:
            view_positions: Their stored positions.
        """
        return self._decode_channels(view_positions, slice(1, 2), use_cache=True)

    def measure_parallax(self) -> list[RingScores]:
        """Return the parallax scores of the candidate orders."""
        if self._ring_scores is None:
            self._ring_scores = measure_parallax(self.decode_probes, self.view_indices, self.grid)
        return self._ring_scores

    def measure_depth_order(self, orientation: Orientation) -> DepthOrder:
        """Return the evidence from occlusion for an order.

        Args:
            orientation: The corrections to apply before measuring.
        """
        positions = self._map_offsets(orientation, None)
        return measure_depth_order(
            lambda offsets: self.decode_probes([positions[offset] for offset in offsets]), positions
        )

    def _map_offsets(
        self, orientation: Orientation, centre: Position | None
    ) -> dict[Offset, Position]:
        positions = orientation.compute_positions(self.grid)
        row, column = validate_centre(centre, (len(positions), positions.shape[1]), self.origin)
        return {
            (u - row, v - column): (stored_row, stored_column)
            for u, row_positions in enumerate(positions.tolist())
            for v, (stored_row, stored_column) in enumerate(row_positions)
            if (stored_row, stored_column) in self.view_indices
        }

    def get_stored_positions(
        self, orientation: Orientation, centre: Position | None = None
    ) -> dict[Offset, Position]:
        """Return the stored position of the view at each offset of the corrected grid.

        Args:
            orientation: The corrections to apply.
            centre: The row and column of the corrected grid from which offsets count.
        """
        positions = self._map_offsets(orientation, centre)
        if CENTRE not in positions:
            valid_centres = format_truncated_list(self._map_offsets(orientation, (0, 0)))
            raise LFZooValueError(
                f"{self.origin} has no view at {'its centre' if centre is None else centre}; "
                f"pass one of {valid_centres} as centre= or --centre"
            )
        return positions

    def get_offsets(
        self, orientation: Orientation, centre: Position | None = None
    ) -> tuple[Offset, ...]:
        """Return the offsets of all views in the corrected grid, row by row.

        Args:
            orientation: The corrections to apply.
            centre: The row and column of the corrected grid from which offsets count.
        """
        return tuple(self.get_stored_positions(orientation, centre))

    def read(
        self,
        offsets: Sequence[Offset] | None,
        orientation: Orientation,
        centre: Position | None = None,
    ) -> Views:
        """Decode some views.

        Args:
            offsets: The requested views, which `select_usable_offsets` filters, or None for all.
            orientation: The corrections to apply.
            centre: The row and column of the corrected grid from which offsets count.

        Returns:
            A batch of one, uint8 `[1, N, 3, H, W]`.
        """
        positions = self.get_stored_positions(orientation, centre)
        selected = select_usable_offsets(positions, offsets)
        if not selected:
            raise LFZooValueError(
                f"{self.origin} has none of the views at {format_truncated_list(offsets or ())}"
            )
        pixels = self.decode_views([positions[offset] for offset in selected])
        if CENTRE in selected and len(positions) > 1:
            neighbours = [positions[offset] for offset in sort_by_distance(positions, CENTRE)[1:5]]
            name = self.views[self.view_indices[positions[CENTRE]]].name
            centre_view = pixels[selected.index(CENTRE)]
            check_centre_view(centre_view, lambda: self.decode_views(neighbours), name)
        return Views(pixels[None], tuple(selected))
