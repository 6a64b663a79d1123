"""What training records for evaluation: the scenes that selected a checkpoint, and seed groups."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.data.base import Scenes
from lfzoo.errors import LFZooValueError
from lfzoo.ops.views import CENTRE, to_uint8

SEEDS_FILE = "seeds.json"
"""Its key `runs` lists the subdirectories that are seeds of one experiment."""


def compute_view_digest(centre_view: Tensor) -> str:
    """Return a hash that identifies a scene under any file name.

    Args:
        centre_view: uint8 `[3, H, W]`.
    """
    return hashlib.sha256(centre_view.cpu().numpy().tobytes()).hexdigest()[:16]


def compute_scene_digests(scenes: Scenes) -> tuple[str, ...]:
    """Return the value of `model.selection_scenes` for a checkpoint that `scenes` selected.

    Args:
        scenes: The validation scenes.
    """
    views = (scenes.views(index, [CENTRE]) for index in range(len(scenes)))
    return tuple(compute_view_digest(to_uint8(view.centre[0])) for view in views)


def detect_selection_overlap(
    scored_models: Sequence[LightFieldModel], scenes: Scenes
) -> list[bool | None]:
    """Return for each model whether any of `scenes` selected its checkpoint.

    Args:
        scored_models: The models that were scored. One without `selection_scenes` gives None.
        scenes: The scenes that were scored.
    """
    selections = [model.selection_scenes for model in scored_models]
    digests = set(compute_scene_digests(scenes) if any(selections) else ())
    return [None if item is None else not digests.isdisjoint(item) for item in selections]


def list_seed_runs(source: str | os.PathLike[str]) -> list[str]:
    """Return the runs of a `train --seeds` directory, or an empty list for any other model.

    Args:
        source: A model name or a directory, as for `create_model`.
    """
    directory = Path(os.fspath(source).removeprefix("local-dir:")).expanduser()
    path = directory / SEEDS_FILE
    if not os.path.isfile(path):
        return []
    try:
        return [f"local-dir:{directory / name}" for name in json.loads(path.read_bytes())["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise LFZooValueError(
            f'{path} must contain {{"runs": [directory names]}}, but reading it raised {error!r}'
        ) from error
