"""Determine in which order a grid of views is stored.

Parallax shows the order up to a reversal of both axes, and occlusion shows that reversal.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.ops import parallax
from lfzoo.ops.exposure import is_blank_among, is_blank_view
from lfzoo.ops.rigs import Grid, Position, select_spacings, sort_by_distance
from lfzoo.ops.views import get_view_distance


@dataclass(frozen=True)
class Orientation:
    """The corrections that bring a stored grid into lfzoo's order, applied in field order.

    Attributes:
        snake_rows: Every second stored row is reversed.
        snake_columns: Every second stored column is reversed.
        transposed: The column index is stored first.
        mirrored_columns: The columns are stored from right to left.
        mirrored_rows: The rows are stored from bottom to top.
    """

    snake_rows: bool = False
    snake_columns: bool = False
    transposed: bool = False
    mirrored_columns: bool = False
    mirrored_rows: bool = False

    @classmethod
    def parse(cls, text: str | Orientation) -> Orientation:
        """Parse the `orientation` option.

        Args:
            text: `keep`, or field names such as `transposed,mirrored-columns`.
        """
        if isinstance(text, Orientation):
            return text
        if text == "keep":
            return cls()
        valid_names = [field.name for field in fields(cls)]
        names = [name.strip().replace("-", "_") for name in str(text).split(",")]
        if not set(names) <= set(valid_names):
            raise LFZooValueError(
                "orientation must be auto, keep, or a comma-separated subset of "
                f"{', '.join(valid_names).replace('_', '-')}; got orientation={text!r}"
            )
        return cls(**dict.fromkeys(names, True))

    def __str__(self) -> str:
        names = [field.name for field in fields(self) if getattr(self, field.name)]
        return ",".join(names).replace("_", "-") or "keep"

    def reverse_axes(self, grid: Grid) -> Orientation:
        """Return the order with the same parallax and the opposite sign of disparity.

        Args:
            grid: The stored grid. An axis of length 1 is not mirrored.
        """
        row_count, column_count = grid[::-1] if self.transposed else grid
        return replace(
            self,
            mirrored_rows=row_count > 1 and not self.mirrored_rows,
            mirrored_columns=column_count > 1 and not self.mirrored_columns,
        )

    def compute_positions(self, grid: Grid) -> NDArray[np.int64]:
        """Return `[U, V, 2]`: the stored position of each view of the corrected grid.

        Args:
            grid: The stored grid.
        """
        positions = np.indices(grid).transpose(1, 2, 0).copy()
        if self.snake_rows:
            positions[1::2] = positions[1::2, ::-1].copy()
        if self.snake_columns:
            positions[:, 1::2] = positions[::-1, 1::2].copy()
        if self.transposed:
            positions = positions.transpose(1, 0, 2)
        if self.mirrored_rows:
            positions = positions[::-1]
        return positions[:, ::-1] if self.mirrored_columns else positions


@dataclass(frozen=True)
class OrientationEvidence:
    """The order in which views are read, and the measurements that selected it.

    Attributes:
        orientation: The corrections to apply.
        parallax_score: The fraction of the motion between views that this order explains, or None
            if none was measured.
        depth_order_score: The evidence from occlusion that this order gives nearer surfaces the
            larger disparity, in standard deviations. Above 2.5 it confirms the order.
        warning: Why the order may be wrong, if the evidence suggests that it is.
        is_stated: Whether file names such as `left.png` state the order, so nothing was measured.
    """

    orientation: Orientation
    parallax_score: float | None = None
    depth_order_score: float = 0.0
    warning: str | None = None
    is_stated: bool = False

    def describe(self) -> str:
        """Return the order and its evidence as one line."""
        if self.is_stated:
            return f"{self.orientation} (stated by the file names)"
        fit = "no measurable parallax"
        if self.parallax_score is not None:
            fit = f"explains {self.parallax_score:.0%} of the parallax"
        line = f"{self.orientation} ({fit}, occlusion score {self.depth_order_score:+.1f})"
        return f"{line}; {self.warning}" if self.warning else line


class RingScores(NamedTuple):
    """The parallax between the centre view and the ring of views at one spacing."""

    scores: Tensor
    """The fraction of the motion that each candidate order explains."""
    view_count: int
    is_parallax: bool = False
    """Whether the motion cannot be a calibration error: it varies with depth, or is regular."""
    is_unrelated: bool = False
    """Whether the views appear to show different scenes."""


class ParallaxFit(NamedTuple):
    """The candidate order that explains the parallax best."""

    orientation: Orientation
    score: float | None
    stored_order_score: float | None
    is_consistent: bool
    """False if there is motion that no order explains."""
    is_significant: bool
    """Whether calibration errors are unlikely to reach `score` by chance."""


# From the simplest. Reversing both axes only negates disparity, so it is no separate candidate.
_CANDIDATES = [
    Orientation(*snake, transposed, mirrored)
    for snake in ((False, False), (True, False), (False, True))
    for transposed, mirrored in itertools.product((False, True), repeat=2)
]
_TIE_RATIO = 0.85


@functools.lru_cache(maxsize=16)
def _compute_candidate_offsets(positions: tuple[Position, ...], grid: Grid) -> NDArray[np.float32]:
    """Return `[K, N - 1, 2]`: each candidate's offsets from the first position to the others."""
    offsets = []
    for candidate in _CANDIDATES:
        stored = candidate.compute_positions(grid)
        corrected = np.concatenate([np.argwhere((stored == p).all(-1)) for p in positions])
        offsets.append(corrected[1:] - corrected[0])
    return np.array(offsets, np.float32)


def _list_rings(positions: Collection[Position], grid: Grid) -> list[list[Position]]:
    """Return the centre and up to eight views around it for each spacing, the innermost first."""
    centre, *others = sort_by_distance(positions, (grid[0] // 2, grid[1] // 2))
    offsets = [(row - centre[0], column - centre[1]) for row, column in others]
    rings = []
    for spacing in sorted(select_spacings(offsets)):
        ring = [offset for offset in offsets if get_view_distance(offset) == spacing]
        if len(ring) > 8:
            ring = [(du, dv) for du, dv in ring if du % spacing == dv % spacing == 0] or ring[:8]
        rings.append([centre, *((centre[0] + du, centre[1] + dv) for du, dv in ring)])
    return rings


def _select_candidate(scores: Tensor) -> int:
    """Return the index of the simplest candidate that ties with the best, as stripes can cause."""
    return int((scores >= _TIE_RATIO * scores.max()).nonzero()[0])


def measure_parallax(
    load_views: Callable[[list[Position]], Tensor], positions: Collection[Position], grid: Grid
) -> list[RingScores]:
    """Score the candidate orders of one light field at several spacings.

    Measuring ends at the first spacing if that confirms the stored order.

    Args:
        load_views: Returns the green channel of the views at some positions, uint8 `[N, 1, H, W]`.
        positions: The stored positions of all views.
        grid: The stored grid.

    Returns:
        The scores of each spacing that has measurable motion.
    """
    results: list[RingScores] = []
    for index, ring in enumerate(_list_rings(positions, grid)):
        views = load_views(ring)
        if is_blank_view(views[0]) and is_blank_among(views[0], views[1:]):
            return []
        offsets = torch.from_numpy(_compute_candidate_offsets(tuple(ring), grid))
        scores = parallax.score_parallax(views, offsets)
        has_fit = scores is not None and scores.max() >= parallax.MIN_FIT_SCORE
        # In small views, parallax alone can decorrelate the thumbnails.
        can_be_unrelated = not has_fit and index == 0 and min(views.shape[-2:]) >= 192
        if can_be_unrelated and parallax.are_unrelated(views):
            return [RingScores(offsets.new_zeros(len(offsets)), len(ring), is_unrelated=True)]
        if scores is None:
            continue
        if has_fit and not results and _select_candidate(scores) == 0:
            return [RingScores(scores, len(ring))]
        if scores.max() > 0.9:
            results.append(RingScores(scores, len(ring)))
            continue
        # Calibration errors may mask the parallax.
        relative_scores, translations = parallax.score_relative_parallax(views, offsets)
        has_depth = relative_scores is not None
        if relative_scores is not None and relative_scores.max() > scores.max():
            scores = relative_scores
        is_parallax = has_depth or parallax.is_on_lattice(translations, max(grid))
        results.append(RingScores(scores, len(ring), is_parallax))
    return results


def fit_parallax(ring_scores: Sequence[RingScores]) -> ParallaxFit:
    """Select the order that explains the parallax best.

    Args:
        ring_scores: The results of `measure_parallax` for one or more scenes of one rig.
    """
    if not ring_scores:
        return ParallaxFit(Orientation(), None, None, is_consistent=True, is_significant=False)
    scores = torch.stack([ring.scores for ring in ring_scores])
    mean_scores = scores.mean(0)
    index = _select_candidate(mean_scores)
    # Calibration errors can mask the parallax at small spacings, so the best spacing counts too.
    best_score = float(scores[:, index].max())
    is_consistent = bool(mean_scores.max() >= parallax.MIN_FIT_SCORE) or best_score > 0.75
    # The fewer the views, the more of their calibration errors some order explains by chance.
    min_score = 0.55
    if not any(ring.is_parallax for ring in ring_scores):
        min_score = max(min_score, 1 - 0.07 * sum(ring.view_count - 1 for ring in ring_scores))
    return ParallaxFit(
        _CANDIDATES[index],
        float(mean_scores[index]),
        float(mean_scores[0]),
        is_consistent,
        is_significant=is_consistent and best_score >= min_score,
    )
