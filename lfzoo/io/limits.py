"""Limits on what is decoded. Sizes are checked from file headers, before any decoding."""

from lfzoo.errors import LFZooValueError

MAX_VIEW_COUNT = 128 * 128
MAX_VIEW_PIXELS = 50_000_000
MAX_PIXELS = 1_000_000_000


def check_grid(grid: tuple[int, int], origin: object) -> None:
    """Reject a grid of more than `MAX_VIEW_COUNT` positions.

    Args:
        grid: The row count and column count.
        origin: The file or description that the error names.
    """
    if grid[0] * grid[1] > MAX_VIEW_COUNT:
        raise LFZooValueError(
            f"{origin}: found a grid of {grid[0]}x{grid[1]} views, but the limit is "
            f"{MAX_VIEW_COUNT:,} views; check the numbering and the order of the axes"
        )


def check_size(
    grid: tuple[int, int], size: tuple[int, int], origin: object, decoded_count: int | None = None
) -> None:
    """Reject a light field that is empty or exceeds a limit.

    Args:
        grid: The row count and column count.
        size: The height and width of a view.
        origin: The file or description that the error names.
        decoded_count: The number of views that are decoded. By default, all.
    """
    row_count, column_count = grid
    height, width = size
    prefix = f"{origin}: found {row_count}x{column_count} views of {width}x{height} pixels"
    if min(*grid, *size) < 1:
        raise LFZooValueError(f"{prefix}, which is empty")
    check_grid(grid, origin)
    if height * width > MAX_VIEW_PIXELS:
        raise LFZooValueError(
            f"{prefix}, but the limit is {MAX_VIEW_PIXELS:,} pixels per view; downsample or crop "
            "the views, or pass grid= if this image contains several"
        )
    if decoded_count is None:
        decoded_count = row_count * column_count
    if decoded_count * height * width > MAX_PIXELS:
        raise LFZooValueError(
            f"{prefix}, but decoding {decoded_count} of them exceeds the limit of {MAX_PIXELS:,} "
            "pixels; downsample the views, or pass their directory or .npy file to `predict`, "
            "which decodes only the views that the model reads"
        )
