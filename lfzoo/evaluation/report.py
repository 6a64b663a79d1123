"""An evaluation's report: error maps, a ranking of the scenes, and a confusion plot."""

import csv
import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.evaluation.class_mapping import Scorer
from lfzoo.evaluation.plots import plot_confusion, require_matplotlib
from lfzoo.evaluation.tables import escape_formula
from lfzoo.io.atomic import write_directory
from lfzoo.results.result_files import DISPARITY_FILE, LABELS_FILE, OVERLAY_FILE
from lfzoo.results.segmentation import Segmentation, write_png
from lfzoo.results.visualisation import create_palette_image, draw_labels

_PLOT_FILE = "confusion.png"
_RANKING_FILE = "scenes.csv"
_TRUTH_FILE = "truth.png"

# An error map has 64 brightness levels for each of correct, incorrect and unlabelled pixels.
_RAMPS = [((70,) * 3, (255,) * 3), ((190, 0, 0), (255, 60, 40)), ((0, 0, 30), (70, 90, 150))]
_ERROR_COLOURS = np.concatenate([np.linspace(dark, light, 64) for dark, light in _RAMPS])


def draw_error_map(view: Tensor, predicted_labels: Tensor, labels: Tensor) -> Image.Image:
    """Return the view in grey where it is correct, red where incorrect and blue where unlabelled.

    Args:
        view: uint8 `[3, H, W]`.
        predicted_labels: `[H, W]`.
        labels: The ground truth `[H, W]`, with 255 for unknown.
    """
    ramps = (predicted_labels != labels).byte().masked_fill_(labels == IGNORE, 2)
    return create_palette_image((64 * ramps + view[1] // 4).numpy(), _ERROR_COLOURS)


class Report:
    """Collects a report in a staging directory. Only the worst results stay in memory.

    Args:
        directory: The staging directory.
        model_scorer: The evaluation's scorer.
        worst_count: How many scenes to save in full.
    """

    def __init__(self, directory: Path, model_scorer: Scorer, worst_count: int) -> None:
        self._directory = directory
        self._scorer = model_scorer
        self._worst_count = worst_count
        self._scene_scores: list[tuple[float, str]] = []
        self._worst_scenes: list[tuple[float, str, Segmentation, Tensor]] = []

    def add_scene(
        self, name: str, result: Segmentation, labels: Tensor, scene_miou: float | None
    ) -> None:
        """Write a scene's error map, and rank the scene.

        Args:
            name: The scene's unique name.
            result: The prediction.
            labels: The ground truth `[H, W]`.
            scene_miou: The scene's mIoU, or None if it has no scored pixel.
        """
        path = self._directory / "errors" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        predicted_labels = self._scorer.map_labels(result.labels)
        write_png(path, draw_error_map(result.centre_view, predicted_labels, labels))
        if scene_miou is not None:
            self._scene_scores.append((scene_miou, name))
            candidates = [*self._worst_scenes, (scene_miou, name, result, labels)]
            self._worst_scenes = heapq.nsmallest(self._worst_count, candidates)

    def write_summary(self) -> dict[str, float]:
        """Write the plot, the ranking and the worst scenes, and return those scenes' mIoU."""
        plot_confusion(self._scorer.confusion, self._directory / _PLOT_FILE)
        with (self._directory / _RANKING_FILE).open(
            "w", encoding="utf-8", errors="replace", newline=""
        ) as stream:
            rows = [(escape_formula(name), miou) for miou, name in sorted(self._scene_scores)]
            csv.writer(stream).writerows([("Scene", "mIoU"), *rows])
        scenes = self._scorer.scenes
        for _, name, result, labels in self._worst_scenes:
            directory = result.save(self._directory / "worst" / name, view_labels=False)
            # Use the prediction's colours, so that the two images can be compared.
            model_colours = dict(zip(result.class_names, result.class_colours, strict=True))
            colours = list(map(model_colours.get, scenes.class_names, scenes.colours))
            write_png(directory / _TRUTH_FILE, draw_labels(labels, scenes.class_names, colours))
        return {name: miou for miou, name, _, _ in self._worst_scenes}


@contextmanager
def open_report(
    directory: str | Path, model_scorer: Scorer, worst_count: int, overwrite: bool
) -> Iterator[Report]:
    """Yield a report that replaces the one in `directory` if the block succeeds.

    Args:
        directory: The destination. A conflict is detected before the block runs.
        model_scorer: The evaluation's scorer.
        worst_count: How many scenes to save in full.
        overwrite: Whether to replace files that lfzoo did not write, or that were edited.
    """
    require_matplotlib()
    names = [_PLOT_FILE, _RANKING_FILE]
    for scene_name in map(model_scorer.scenes.get_scene_name, range(len(model_scorer.scenes))):
        names.append(f"errors/{scene_name}.png")
        for name in (LABELS_FILE, OVERLAY_FILE, DISPARITY_FILE, _TRUTH_FILE):
            names.append(f"worst/{scene_name}/{name}")
    with write_directory(directory, "report", names=names, overwrite=overwrite) as staging:
        yield Report(staging, model_scorer, worst_count)
