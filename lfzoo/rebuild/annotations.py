"""Labels for what most sources leave out: poles, railings, bins, cones, bridges and pavements.

`annotations.csv` holds model-labelled boxes and polygons, in thousandths of a photo's sides.
SAM turns a `box` into an outline. An `area` lies behind the objects that the source labels, and a
`front` before them.
"""

import csv
import functools
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo import classes as c
from lfzoo.core.precision import create_bfloat16_context, select_device
from lfzoo.errors import require_extra
from lfzoo.io.atomic import write_atomically
from lfzoo.ops.image import resize
from lfzoo.rebuild.photos import OBJECT_ONLY_SOURCES, Photo, list_photos, read_label_image

ANNOTATIONS_PATH = Path(__file__).with_name("annotations.csv")
SAM = "facebook/sam2.1-hiera-tiny"
SAM_REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
_PRESERVED_CLASSES = {
    "box": (c.BIKE, c.PERSON, c.RIDER, c.SIGN),
    "area": (c.BIKE, c.OTHERS, c.PERSON, c.POLE, c.RIDER, c.SIGN, c.VEHICLE),
    "front": (),
}
"""The source's classes that each shape does not paint over."""
_BOX_MARGIN = 2


@dataclass(frozen=True)
class Annotation:
    label: int
    shape: str
    points: np.ndarray
    """`[N, 2]`: x and y as fractions of the photo's size."""


@dataclass(frozen=True)
class AnnotatedPhoto(Photo):
    """A photo whose labels are overridden by those in the image `overlay_path`."""

    overlay_path: Path

    def _apply_overlay(self, labels: Tensor) -> Tensor:
        annotations = read_label_image(self.overlay_path)
        return labels.where(annotations == c.IGNORE, annotations)

    def load_labels(self) -> Tensor:
        return self._apply_overlay(super().load_labels())

    def load_partial_labels(self) -> Tensor:
        return self._apply_overlay(super().load_partial_labels())


def read_annotations() -> dict[str, list[Annotation]]:
    """Return the annotations of each `<source>/<id>`, from back to front."""
    annotations: dict[str, list[Annotation]] = {}
    with ANNOTATIONS_PATH.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            points = np.array(row["points"].split(), dtype=float).reshape(-1, 2) / 1000
            annotation = Annotation(c.URBANLF_CLASSES.index(row["class"]), row["shape"], points)
            annotations.setdefault(row["photo"], []).append(annotation)
    return annotations


@functools.cache
def _load_sam() -> tuple[Any, Any]:
    with require_extra("rebuild"):
        from transformers import Sam2Model, Sam2Processor
    model: Any = Sam2Model.from_pretrained(SAM, revision=SAM_REVISION)
    return model.to(select_device()), Sam2Processor.from_pretrained(SAM, revision=SAM_REVISION)


@torch.no_grad()
def segment_boxes(image: Tensor, bounding_boxes: list[list[float]]) -> Tensor:
    """Return the masks `[N, H, W]` of the objects in boxes (left, top, right, bottom)."""
    model, processor = _load_sam()
    inputs = processor(images=image, input_boxes=[bounding_boxes], return_tensors="pt").to(
        model.device
    )
    with create_bfloat16_context(model.device):
        logits = model(**inputs, multimask_output=False).pred_masks[0]
    masks = resize(logits.float().cpu(), image.shape[1:])[:, 0] > 0
    left, top, right, bottom = torch.tensor(bounding_boxes).T[..., None, None]
    ys, xs = torch.arange(image.shape[1])[:, None], torch.arange(image.shape[2])
    inside = (xs >= left - _BOX_MARGIN) & (xs <= right + _BOX_MARGIN)
    return masks & inside & (ys >= top - _BOX_MARGIN) & (ys <= bottom + _BOX_MARGIN)


def draw_annotations(photo: Photo, annotations: list[Annotation]) -> Tensor:
    """Rasterise the annotations as uint8 `[H, W]`, with 255 elsewhere."""
    source_labels = photo.load_labels()
    size = (source_labels.shape[1], source_labels.shape[0])
    bounding_boxes = [
        (annotation.points * size).flatten().tolist()
        for annotation in annotations
        if annotation.shape == "box"
    ]
    masks = list(segment_boxes(photo.load_image(), bounding_boxes)) if bounding_boxes else []
    overlay_labels = torch.full_like(source_labels, c.IGNORE)
    for annotation in annotations:
        if annotation.shape == "box":
            mask = masks.pop(0)
        else:
            image = Image.new("1", size)
            ImageDraw.Draw(image).polygon((annotation.points * size).flatten().tolist(), fill=1)
            mask = torch.from_numpy(np.array(image))
        overlay_labels[
            mask
            & ~torch.isin(
                source_labels, source_labels.new_tensor(_PRESERVED_CLASSES[annotation.shape])
            )
        ] = annotation.label
    return overlay_labels


def load_annotated_photos(root: Path, cache_directory: Path, split: str) -> list[Photo]:
    """Return the annotated photos of `train` or `val`, rasterised once into the cache.

    `val` also has the annotations of every fourth independent still, to score close-ups.
    """
    annotations = read_annotations()
    annotated = []
    for list_split in ("train", "val"):
        for photo in list_photos(root, list_split):
            name = f"{photo.source}/{photo.name}"
            is_held_out = photo.source in OBJECT_ONLY_SOURCES and zlib.crc32(name.encode()) % 4 == 0
            if name in annotations and ("val" if is_held_out else list_split) == split:
                annotated.append(
                    (photo, annotations[name], cache_directory / "annotations" / f"{name}.png")
                )
    for photo, photo_annotations, overlay in tqdm(annotated, desc="annotations", mininterval=5):
        if not overlay.exists():
            with write_atomically(overlay) as temporary_path:
                Image.fromarray(draw_annotations(photo, photo_annotations).numpy()).save(
                    temporary_path
                )
    return [
        AnnotatedPhoto(photo.root, photo.source, photo.name, overlay)
        for photo, _, overlay in annotated
    ]
