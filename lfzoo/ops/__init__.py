"""Pure, batched, device-agnostic functions on light fields."""

from lfzoo.ops.alignment import align_views
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.label_propagation import carry_labels
from lfzoo.ops.rendering import extract_epi, refocus
from lfzoo.ops.views import Offset, Views, circle_groups, ray_epi_stacks
from lfzoo.ops.warp import warp

__all__ = [
    "Offset",
    "Views",
    "align_views",
    "carry_labels",
    "circle_groups",
    "estimate_disparity",
    "extract_epi",
    "ray_epi_stacks",
    "refocus",
    "warp",
]
