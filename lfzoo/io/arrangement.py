"""Determine from the views' content what their names leave open: the grid, and the order."""

import logging
import math
from collections.abc import Iterable

from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.io.filename_patterns import Layout
from lfzoo.io.lazy_views import StoredViews
from lfzoo.io.packed import detect_packing
from lfzoo.ops import lines
from lfzoo.ops.occlusion import STRONG_SCORE, WEAK_SCORE
from lfzoo.ops.orientation import Orientation, OrientationEvidence, fit_parallax

_GRID_HINT = "pass grid=(rows, columns) or --grid, which is 1x1 for separate photos"
_MIN_LONG_SEQUENCE_LENGTH = 24

_logger = logging.getLogger("lfzoo")


def _decode_sequence(stored_views: StoredViews, view_indices: Iterable[int]) -> Tensor:
    """Return the green channel of the views at some indices of the sequence."""
    positions = sorted(stored_views.view_indices)
    return stored_views.decode_probes([positions[index] for index in view_indices])


def _is_line(stored_views: StoredViews, is_monotonic: bool | None) -> bool:
    """Return whether a camera translates along one axis throughout a sequence.

    `is_monotonic` is the result of `lines.is_monotonic` for the central views.
    """
    view_count = len(stored_views.views)
    if lines.is_focal_stack(_decode_sequence(stored_views, [0, view_count - 1])):
        raise LFZooValueError(
            f"{stored_views.origin} looks like a focal stack: the focus changes between its "
            f"images, not the viewpoint; {_GRID_HINT}"
        )
    central_indices = lines.select_probe_indices(view_count)
    if view_count >= _MIN_LONG_SEQUENCE_LENGTH:
        distant_indices = [i * (view_count - 1) // 4 for i in range(5)]
        if is_monotonic is False:
            adjacent_indices = range(view_count // 2 - 2, view_count // 2 + 3)
            return lines.is_dense_line(
                _decode_sequence(stored_views, distant_indices),
                _decode_sequence(stored_views, adjacent_indices),
            )
        # The central views may all be in one row of a wide grid.
        indices = sorted({*central_indices, *distant_indices})
        views = _decode_sequence(stored_views, indices)
        if lines.is_monotonic(views, indices, view_count, max_ratio=2.5) is False:
            return False
    if is_monotonic is False:
        return False
    return lines.find_motion_axis(_decode_sequence(stored_views, central_indices)) is not None


def infer_grid(stored_views: StoredViews) -> None:
    """Arrange a sequence of views as a line or as a square grid. Other layouts are unchanged.

    Args:
        stored_views: Views that have only a sequence number. Their layout is set in place.

    Raises:
        ValueError: If they are neither.
    """
    origin, layout = stored_views.origin, stored_views.layout
    view_count = len(layout.positions)
    side_length = math.isqrt(view_count)
    is_square = side_length**2 == view_count
    is_named_line = layout.basis == "named line"
    is_long = view_count >= _MIN_LONG_SEQUENCE_LENGTH
    if layout.basis != "sequence" and not (is_named_line and (is_square or is_long)):
        return
    stored_views.get_size()
    probe_indices = lines.select_probe_indices(view_count)
    probes = _decode_sequence(stored_views, probe_indices)
    packing = detect_packing(probes[len(probes) // 2].permute(1, 2, 0).numpy())
    if packing and min(packing[1]) > 1:
        name, (row_count, column_count) = packing
        raise LFZooValueError(
            f"{origin}: each image looks like a {name} of {row_count}x{column_count} views; pass "
            "that to `lfzoo segment` as --grid, or pass the grid that the images form"
        )
    is_monotonic = lines.is_monotonic(probes, probe_indices, view_count)
    if is_named_line and is_monotonic is not False:
        return
    if is_square and not is_monotonic:
        positions = [divmod(sum(position), side_length) for position in layout.positions]
        stored_views.set_layout(Layout(positions, (side_length, side_length), "shape"))
        can_be_line = is_long and not fit_parallax(stored_views.measure_parallax()).is_significant
        if can_be_line and _is_line(stored_views, is_monotonic=False):
            stored_views.set_layout(layout)
    elif not _is_line(stored_views, is_monotonic):
        if layout.incomplete_square_message and not is_monotonic:
            raise LFZooValueError(
                f"{layout.incomplete_square_message}. For a grid that is not square, {_GRID_HINT}"
            )
        raise LFZooValueError(
            f"{origin}: cannot determine how its {view_count} views are arranged; {_GRID_HINT} "
            f"and 1x{view_count} for one row"
        )


def measure_orientation(
    scenes: Iterable[StoredViews], origin: object = None
) -> OrientationEvidence:
    """Measure the order of views. The stored order is changed only on strong evidence.

    Args:
        scenes: One or more scenes of one rig, whose evidence is pooled.
        origin: What an error names. By default, the first scene.

    Returns:
        The order, its evidence and any warning. Nothing is logged.

    Raises:
        ValueError: If the views are shuffled or show different scenes.
    """
    scenes = list(scenes)
    grid, layout = scenes[0].grid, scenes[0].layout
    if layout.basis == "directions":
        return OrientationEvidence(Orientation(), is_stated=True)
    ring_scores = [ring for scene in scenes for ring in scene.measure_parallax()]
    fit = fit_parallax(ring_scores)
    warning = None
    if not fit.is_consistent and len(layout.positions) > 2:
        is_shuffled = any(ring.is_parallax for ring in ring_scores)
        # The views of a wide baseline appear unrelated too, so a stated layout takes precedence.
        can_be_photos = layout.basis != "stated" and min(grid) > 1
        if is_shuffled or (can_be_photos and any(ring.is_unrelated for ring in ring_scores)):
            raise LFZooValueError(
                f"{origin or scenes[0].origin}: the parallax between its views fits no grid order. "
                "Check the numbering and the grid, or state the order with orientation='keep' "
                "(--orientation keep). For separate photos, use grid=(1, 1) or --grid 1x1"
            )
        warning = "the parallax fits no grid order, so the views may be misaligned or shuffled"
    elif fit.is_consistent and not fit.is_significant and fit.orientation != Orientation():
        warning = f"weak evidence suggests orientation='{fit.orientation}'"
    orientation = fit.orientation if fit.is_significant else Orientation()
    parallax_score = fit.score if fit.is_significant else fit.stored_order_score

    depth_orders = [scene.measure_depth_order(orientation) for scene in scenes]
    score = sum(order.score for order in depth_orders) / math.sqrt(len(scenes))
    verified_score = sum(order.verified_score for order in depth_orders) / math.sqrt(len(scenes))
    opposite = orientation.reverse_axes(grid)
    # If one axis must be reversed in any case, weaker evidence may select which.
    if verified_score < (-WEAK_SCORE if orientation.mirrored_columns else -STRONG_SCORE):
        return OrientationEvidence(opposite, parallax_score, -verified_score, warning)
    hint = f"depth may be inverted. If it is, pass orientation='{opposite}'"
    if score < -WEAK_SCORE:
        warning = warning or f"occlusion weakly suggests the opposite order, so {hint}"
    elif orientation.mirrored_columns and score <= WEAK_SCORE:
        warning = f"one axis of the grid is reversed and no occlusion shows which, so {hint}"
    return OrientationEvidence(orientation, parallax_score, score, warning)


def resolve_orientation(
    orientation: str | Orientation, scenes: Iterable[StoredViews], origin: object
) -> Orientation:
    """Return the order that the `orientation` option states or, for `auto`, measure and log it.

    Args:
        orientation: `auto`, or what `Orientation.parse` accepts.
        scenes: One or more scenes of one rig.
        origin: What an error or the log message names.
    """
    if orientation != "auto":
        return Orientation.parse(orientation)
    evidence = measure_orientation(scenes, origin)
    if evidence.warning:
        _logger.warning("%s: read as %s; %s", origin, evidence.orientation, evidence.warning)
    elif evidence.orientation != Orientation():
        message = "%s: the grid of views is stored as %s; corrected"
        _logger.warning(message, origin, evidence.orientation)
    return evidence.orientation
