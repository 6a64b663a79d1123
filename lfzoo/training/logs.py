"""A run's text log, and its curves and images for TensorBoard."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo.classes import Colour
from lfzoo.errors import require_extra
from lfzoo.io.atomic import translate_write_errors
from lfzoo.ops.image import resize_nearest
from lfzoo.results.segmentation import Segmentation
from lfzoo.training.run_directory import LOG_FILE

_MAX_IMAGE_LENGTH = 640


def format_scores(scores: Mapping[str, Any]) -> str:
    """Return the mIoU, the accuracy and each class's IoU on one line."""
    class_scores = (f"{name} {iou:.1f}" for name, iou in scores["iou"].items() if iou is not None)
    return f"mIoU {scores['miou']:.1f}, accuracy {scores['acc']:.1f} ({', '.join(class_scores)})"


def import_summary_writer() -> Any:
    """Return TensorBoard's writer class, or raise an error that names the extra to install."""
    with require_extra("train"):
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


class RunLog:
    """A log that writes nothing, for every process except the main one."""

    def write_message(self, text: str) -> None:
        """Print `text`, and append it to the text log."""

    def add_scalars(self, values: Mapping[str, float | None], step: int) -> None:
        """Add one point to each named curve."""

    def add_image(self, name: str, result: Segmentation, labels: Tensor, step: int) -> None:
        """Add the centre view, the ground truth and the prediction as one image."""

    def flush(self) -> None:
        """Write the pending events."""

    def close(self) -> None:
        """Close the event file."""


class FileLog(RunLog):
    """Writes `log.txt` and `log/`. Existing events from `first_step` on are discarded."""

    def __init__(self, directory: Path, first_step: int, colours: Sequence[Colour]) -> None:
        self._directory = directory
        self._palette = np.full((256, 3), 255, np.uint8)
        self._palette[: len(colours)] = colours
        with translate_write_errors(directory):
            self._writer = import_summary_writer()(directory / "log", purge_step=first_step)

    def write_message(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)
        path = self._directory / LOG_FILE
        with (
            translate_write_errors(path),
            path.open("a", encoding="utf-8", errors="replace") as stream,
        ):
            stream.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def add_scalars(self, values: Mapping[str, float | None], step: int) -> None:
        with translate_write_errors(self._directory):
            for name, value in values.items():
                if value is not None:
                    self._writer.add_scalar(name, value, step)

    def add_image(self, name: str, result: Segmentation, labels: Tensor, step: int) -> None:
        scale = min(1, _MAX_IMAGE_LENGTH / max(labels.shape))
        size = [max(1, round(length * scale)) for length in labels.shape]
        panels = [resize_nearest(result.centre_view, size).permute(1, 2, 0).numpy()]
        for label_map in (labels, result.labels):
            panels.append(self._palette[resize_nearest(label_map, size).numpy()])
        with translate_write_errors(self._directory):
            self._writer.add_image(f"val/{name}", np.hstack(panels), step, dataformats="HWC")

    def flush(self) -> None:
        with translate_write_errors(self._directory):
            self._writer.flush()

    def close(self) -> None:
        with suppress(OSError):  # it would mask the error that ended the run
            self._writer.close()
