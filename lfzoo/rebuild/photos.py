"""A directory of labelled photos, and the known gaps in each source's labels."""

import codecs
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from lfzoo import classes as c
from lfzoo.errors import LFZooValueError, format_truncated_list

CLASS_COUNT = len(c.URBANLF_CLASSES)

# Partial labels: values beyond the classes allow a set of classes where a source is ambiguous.
NO_OBJECT = CLASS_COUNT
"""Background of a source that outlines every person, bike and vehicle, and nothing else."""
MAYBE_OCCLUDED = CLASS_COUNT + 1
"""Added to a class that may hide an unlabelled person, pole, sign, bike or fence."""

OBJECT_ONLY_SOURCES = ("coco_things", "coco_boxmask", "voc_people")
SOURCES_WITHOUT_OCCLUDERS = ("labelmefacade", "stanford_background", "umich_campus")
WELL_LABELLED_SOURCES = ("camvid", "kitti", "coco_stuff", "coco_things", "voc_people")


def create_likelihood_table() -> Tensor:
    """Return `[256, classes]`: the likelihood of each partial label given each class."""
    table = torch.ones(256, CLASS_COUNT)
    table[:CLASS_COUNT] = torch.eye(CLASS_COUNT)
    table[NO_OBJECT, [c.BIKE, c.PERSON, c.RIDER, c.VEHICLE]] = 0.1
    occluded = torch.eye(CLASS_COUNT)
    for behind in (c.BUILDING, c.SIDEWALK):
        occluded[behind, [c.PERSON, c.POLE, c.SIGN, c.BIKE, c.FENCE, c.OTHERS]] = 0.35
    table[MAYBE_OCCLUDED : MAYBE_OCCLUDED + CLASS_COUNT] = occluded
    return table


def to_class_indices(labels: Tensor) -> Tensor:
    """Convert partial labels back to class indices, with 255 for unknown."""
    occluded = (labels >= MAYBE_OCCLUDED) & (labels != c.IGNORE)
    return torch.where(occluded, labels - MAYBE_OCCLUDED, labels).masked_fill(
        labels == NO_OBJECT, c.IGNORE
    )


@contextmanager
def _open_image(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except OSError as error:
        raise LFZooValueError(
            f"cannot read {file} ({error}); restore it, or remove the photo from its list"
        ) from error


def read_label_image(file: Path) -> Tensor:
    """Read an image of class indices as uint8 `[H, W]`."""
    with _open_image(file) as image:
        labels = np.array(image)
    if labels.ndim != 2 or ((labels >= CLASS_COUNT) & (labels != c.IGNORE)).any():
        actual = (
            "colours"
            if labels.ndim != 2
            else f"the values {format_truncated_list(np.unique(labels), 20)}"
        )
        raise LFZooValueError(
            f"{file} contains {actual}; save labels as a grey or palette PNG of "
            f"classes from 0 to {CLASS_COUNT - 1}, and {c.IGNORE} for unknown"
        )
    return torch.from_numpy(labels.astype(np.uint8))


@dataclass(frozen=True)
class Photo:
    """`<root>/<source>/images/<name>.jpg` with `<root>/<source>/labels/<name>.png`."""

    root: Path
    source: str
    name: str

    def load_image(self) -> Tensor:
        """Return uint8 `[3, H, W]`."""
        with _open_image(self._image_path) as image:
            return TF.pil_to_tensor(image.convert("RGB"))

    def load_labels(self) -> Tensor:
        """Return uint8 `[H, W]`."""
        return read_label_image(self._label_path)

    def validate_files(self) -> None:
        """Raise if the files are missing or differ in size. Only their headers are read."""
        with _open_image(self._image_path) as image, _open_image(self._label_path) as labels:
            sizes = image.size, labels.size
        if sizes[0] != sizes[1]:
            raise LFZooValueError(
                f"{self._image_path} has {sizes[0]} pixels but its labels have {sizes[1]}; "
                "save both at one size"
            )

    @property
    def _image_path(self) -> Path:
        return self.root / self.source / "images" / f"{self.name}.jpg"

    @property
    def _label_path(self) -> Path:
        return self.root / self.source / "labels" / f"{self.name}.png"

    def load_partial_labels(self) -> Tensor:
        """Return the labels for training, with this source's known gaps flagged."""
        labels = read_label_image(self._label_path)
        unknown = labels == c.IGNORE
        if self.source in OBJECT_ONLY_SOURCES:
            near_object = F.max_pool2d((~unknown)[None].float(), 5, 1, 2)[0] > 0
            return labels.masked_fill(~near_object, NO_OBJECT)
        if self.source in SOURCES_WITHOUT_OCCLUDERS:
            return torch.where(unknown, labels, labels + MAYBE_OCCLUDED)
        return labels

    @property
    def sequence(self) -> str:
        """An identifier that photos of the same location share."""
        if self.source == "camvid" and (frame := re.fullmatch(r"([^_]+)_f?(\d+)", self.name)):
            # Its videos are few and long, so runs of 1,500 frames count as sequences.
            return f"{frame[1]}/{int(frame[2]) // 1500}"
        if self.source == "kitti" and (frame := re.match(r"(\d+)(_|$)", self.name)):
            return str(int(frame[1]) // 20)
        return self.name.split("__")[0]


def _read_list(list_path: Path) -> list[Photo]:
    """Parse a list of photos, as an editor or a shell of any system saves it."""
    hint = "it should list one <source>/<id> a line, in UTF-8"
    try:
        content = list_path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise LFZooValueError(f"cannot read {list_path} ({error}); {hint}") from error
    photos = []
    for line_number, line in enumerate(lines, 1):
        # Lists that were joined keep each one's byte order mark.
        if entry := line.replace("\ufeff", "").strip().replace("\\", "/").removeprefix("./"):
            source, _, name = entry.partition("/")
            if not name or "\0" in entry or {"", ".", ".."} & set(entry.split("/")):
                raise LFZooValueError(f"line {line_number} of {list_path} is {line!r}; {hint}")
            photos.append(Photo(list_path.parent, source, name))
    if not photos:
        raise LFZooValueError(f"{list_path} is empty; {hint}")
    return photos


def list_photos(root: Path, split: str) -> list[Photo]:
    """Return the photos of a split. `val` is a subset of train.txt, separated by sequence."""
    photos = _read_list(root.expanduser() / ("test.txt" if split == "test" else "train.txt"))
    if split == "test":
        return photos
    eligible = [photo for photo in photos if photo.source in WELL_LABELLED_SOURCES] or photos
    held_out: set[tuple[str, str]] = set()
    for source in {photo.source for photo in eligible}:
        sequences = {photo.sequence for photo in eligible if photo.source == source}
        shuffled = sorted(sequences, key=lambda sequence: zlib.crc32(sequence.encode()))
        held_out |= {(source, sequence) for sequence in shuffled[: math.ceil(len(shuffled) / 9)]}
    return [p for p in photos if ((p.source, p.sequence) in held_out) == (split == "val")]


def list_training_photos(root: Path) -> list[Photo]:
    """Return the validated photos of `train`, so that no run fails hours later."""
    photos = list_photos(root, "train")
    if not photos:
        raise LFZooValueError(
            f"{root / 'train.txt'} lists one sequence a source, which validation uses; "
            "list photos of at least two"
        )
    for photo in photos:
        photo.validate_files()
    return photos
