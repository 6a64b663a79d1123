"""Validation during training, and whether its scores may select a checkpoint."""

from dataclasses import dataclass
from typing import Any

from lfzoo.classes import IGNORE
from lfzoo.data import Scenes
from lfzoo.evaluation.class_mapping import Scorer
from lfzoo.evaluation.evaluate import predict_scenes
from lfzoo.training.batches import SampleStream
from lfzoo.training.distributed import ProcessGroup
from lfzoo.training.logs import RunLog

Scores = dict[str, Any]

MIN_DENSE_COVERAGE = 0.1
"""Labels on a smaller fraction of the pixels are strokes. They avoid the class boundaries, where
checkpoints differ, so most checkpoints score nearly 100 on them."""
MEAN_SCORE_NAMES = ("miou", "edge_miou", "macc", "acc")

_LOGGED_IMAGE_COUNT = 3


@dataclass
class Validator:
    """Scores the model of `samples` on `scenes`, which are sharded over the processes."""

    scenes: Scenes | None
    samples: SampleStream
    protocol_name: str
    process_group: ProcessGroup

    def __post_init__(self) -> None:
        if self.protocol_name not in self.samples.model.protocols:
            self.protocol_name = "default"
        self.label_coverage = 0.0
        if self.scenes is not None:
            self.label_coverage = compute_label_coverage(self.scenes)
        self.selects_checkpoint = self.label_coverage >= MIN_DENSE_COVERAGE

    def describe_scenes(self) -> str:
        """Return the validation scenes' summary, and why they select no checkpoint if so."""
        if self.scenes is None:
            return (
                "Validation: none, because no labelled scene can be spared. Every labelled scene "
                "is used for training, best/ is the last step, and there is no score."
            )
        summary = f"Validation: {self.scenes.summary()}"
        if self.selects_checkpoint:
            return summary
        return (
            f"{summary}\nOnly {self.label_coverage:.1%} of the validation pixels are labelled, so "
            "the scores are optimistic and select no checkpoint: best/ is the last step."
        )

    def compute_scores(self, step: int, log: RunLog) -> Scores:
        """Return the scores of the current weights. Without scenes, each score is None."""
        stream = self.samples
        common = {"step": step, "split_selected_checkpoint": self.selects_checkpoint}
        if self.scenes is None:
            class_scores = dict.fromkeys(stream.model.class_names)
            empty_scores = dict.fromkeys(MEAN_SCORE_NAMES)
            return {**empty_scores, "iou": class_scores, "pixel_coverage": 0.0, **common}
        scorer = Scorer(stream.model, self.scenes, None, self.protocol_name)
        scene_indices = self.process_group.get_local_indices(len(self.scenes))
        for scene_index, result, labels in predict_scenes(
            stream.model,
            scorer.scenes,
            scene_indices,
            stream.disparity_source,
            cache=stream.needs_estimate,
            protocol=self.protocol_name,
            disparity_range=stream.disparity_range,
        ):
            scorer.add_result(result, labels)
            if scene_index in scene_indices[:_LOGGED_IMAGE_COUNT]:
                log.add_image(self.scenes.get_scene_name(scene_index), result, labels, step)
        confusion = scorer.confusion
        confusion.counts = self.process_group.reduce_sum(confusion.counts)
        confusion.pixel_count = self.process_group.reduce_sum(confusion.pixel_count)
        return {**confusion.scores(), **common}


def compute_label_coverage(scenes: Scenes) -> float:
    """Return the mean fraction of a scene's pixels that are labelled."""
    fractions = (scenes.labels(index).ne(IGNORE).float().mean() for index in range(len(scenes)))
    return float(sum(fractions)) / len(scenes)


def is_dense(scenes: Scenes | None) -> bool:
    """Return whether there are scenes, and their labels are more than strokes."""
    return scenes is not None and compute_label_coverage(scenes) >= MIN_DENSE_COVERAGE
