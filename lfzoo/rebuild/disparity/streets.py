"""A cache of windows of ray-traced streets, with procedural textures only."""

from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lfzoo.io.atomic import write_atomically
from lfzoo.ops.disparity.matching import rank_offsets
from lfzoo.ops.views import CENTRE, list_star_offsets

STREET_OFFSETS = (CENTRE, *rank_offsets(list_star_offsets([1, 2, 3, 4]))[:16])
WINDOW_SIZE = (144, 192)
_VIEW_SIZE = (480, 640)
_WINDOWS_PER_STREET = 2
_FIRST_SEED = 2000


def render_streets(cache_directory: Path, street_count: int) -> None:
    """Render the streets that `cache_directory` does not contain yet.

    Args:
        cache_directory: Receives one file of views and disparity per street.
        street_count: The number of streets.
    """
    # Mitsuba is an optional dependency.
    from lfzoo.synthetic.raytraced.street import Street

    for seed in range(_FIRST_SEED, _FIRST_SEED + street_count):
        street_path = cache_directory / f"{seed}.safetensors"
        if street_path.exists():
            continue
        street, rng, windows = Street("train", seed), Random(seed), []
        for _ in range(_WINDOWS_PER_STREET):
            # The bottom of a view is mostly road, which has few edges.
            top = rng.randint(0, _VIEW_SIZE[0] * 5 // 6 - WINDOW_SIZE[0])
            left = rng.randint(0, _VIEW_SIZE[1] - WINDOW_SIZE[1])
            windows.append(street.render(STREET_OFFSETS, _VIEW_SIZE, (top, left, *WINDOW_SIZE)))
        tensors = {
            "pixels": torch.stack([window.pixels for window in windows]),
            "disparity": torch.stack([window.disparity[0] for window in windows]),
        }
        with write_atomically(street_path) as path:
            save_file(tensors, path)


def load_streets(cache_directory: Path) -> tuple[Tensor, Tensor]:
    """Return uint8 views `[S, 17, 3, H, W]` at `STREET_OFFSETS`, and disparity `[S, H, W]`."""
    streets = [load_file(path) for path in sorted(cache_directory.glob("*.safetensors"))]
    pixels, disparity = (torch.cat([s[key] for s in streets]) for key in ("pixels", "disparity"))
    return pixels, disparity
