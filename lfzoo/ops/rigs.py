"""Select views of a rig: a full grid, or a sparse subset of one."""

from collections.abc import Collection, Iterable, Sequence

from lfzoo.ops.views import CENTRE, Offset, get_view_distance

Grid = tuple[int, int]
"""The row count and column count of a grid of views."""

Position = tuple[int, int]
"""The row and column of a view, from 0."""


def select_usable_offsets(
    available_offsets: Collection[Offset], requested_offsets: Sequence[Offset] | None
) -> list[Offset]:
    """Select the views of a rig that a model receives.

    Args:
        available_offsets: The offsets of the rig's views.
        requested_offsets: The offsets that the model reads, or None for all.

    Returns:
        The requested offsets that are available. If that is the centre alone, as with a centre and
        four distant corners, the rig's nearest views replace the others.
    """
    if not requested_offsets:
        return list(available_offsets)
    usable_offsets = [offset for offset in requested_offsets if offset in available_offsets]
    if usable_offsets == [CENTRE]:
        nearest = sorted(available_offsets, key=lambda offset: (get_view_distance(offset), offset))
        return nearest[: len(requested_offsets)]
    return usable_offsets


def sort_by_distance(positions: Iterable[Position], centre: Position) -> list[Position]:
    """Sort positions or offsets by Euclidean distance.

    Args:
        positions: Rows and columns.
        centre: The row and column from which the distance is measured.
    """
    return sorted(positions, key=lambda p: (p[0] - centre[0]) ** 2 + (p[1] - centre[1]) ** 2)


def select_spacings(offsets: Collection[Offset]) -> list[int]:
    """Select the distances from the centre view at which the order of views is measured.

    Args:
        offsets: The offsets of a rig's views.

    Returns:
        The rig's closest match to 4, 1, 16, 64 and 256 view steps, in that order, as far as it
        extends. A distance with views on both sides of the centre is preferred.
    """
    outer_offsets = set(offsets) - {CENTRE}
    symmetric_offsets = {(du, dv) for du, dv in outer_offsets if (-du, -dv) in outer_offsets}
    distances = {get_view_distance(offset) for offset in symmetric_offsets or outer_offsets}
    if not distances:
        return []
    limits = [limit for limit in (4, 1, 16, 64, 256) if limit <= max(4, *distances)]
    spacings = (
        max((distance for distance in distances if distance <= limit), default=min(distances))
        for limit in limits
    )
    return list(dict.fromkeys(spacings))
