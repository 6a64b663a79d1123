"""The zip file for UrbanLF's benchmark: `<scene>/label.npy`, uint8, with classes from 1."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.data.base import Scenes
from lfzoo.errors import LFZooValueError
from lfzoo.evaluation.class_mapping import Scorer
from lfzoo.io.atomic import write_file


@contextmanager
def open_submission(
    path: str | Path, scenes: Scenes, model_scorer: Scorer, class_count: int, overwrite: bool
) -> Iterator[Callable[[str, Tensor], None]]:
    """Yield a function that adds a scene, given its name and the model's labels `[H, W]`.

    Args:
        path: The destination, which is replaced if the block succeeds.
        scenes: The dataset, whose class order the file uses.
        model_scorer: Maps the model's classes to the dataset's.
        class_count: The model's number of classes.
        overwrite: Whether to replace a file that lfzoo did not write, or that was edited.
    """
    if scenes.unlabelled:
        raise LFZooValueError(
            f"a submission must contain every scene, but {scenes} excludes those without labels; "
            "use a split with labels for all of its scenes, or for none"
        )
    scored_names = model_scorer.scenes.class_names
    indices = model_scorer.map_labels(torch.arange(class_count)).tolist()
    if IGNORE in indices or not set(scored_names) <= set(scenes.class_names):
        raise LFZooValueError(
            "a submission can contain only the data's classes, but the model predicts others; "
            "map each of those to one of the data's, with class_map= or --map"
        )
    class_ids = np.array([scenes.class_names.index(scored_names[i]) + 1 for i in indices], np.uint8)

    with (
        write_file(path, "submission", overwrite=overwrite) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):

        def add_scene(name: str, labels: Tensor) -> None:
            with archive.open(f"{name}/label.npy", "w") as entry:
                np.save(entry, class_ids[labels.numpy()])

        yield add_scene
