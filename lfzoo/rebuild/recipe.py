"""Rebuild a segmentation tag. Every stage is cached, so an interrupted run resumes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from lfzoo.errors import LFZooValueError
from lfzoo.factory import list_pretrained
from lfzoo.io.atomic import check_replaceable, write_directory
from lfzoo.rebuild.annotations import ANNOTATIONS_PATH, load_annotated_photos
from lfzoo.rebuild.photos import list_photos, list_training_photos
from lfzoo.rebuild.sampling import PhotoSampler
from lfzoo.rebuild.scoring import score_photos
from lfzoo.weights.state_dict import write_safetensors

CLOSEUP_CLASSES = ("fence", "others", "pole", "traffic sign", "bridge")
"""The classes that the annotations cover well enough to score."""

_TAG_SUFFIX = ".street2"


def rebuild_tag(
    name: str,
    photo_directory: Path,
    work_directory: Path,
    scale: float = 1.0,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a tag on train.txt, score it on test.txt, and write it to `work_directory/weights`.

    Args:
        name: A `.street2` tag, or its architecture.
        photo_directory: The labelled photos.
        work_directory: For caches and the result. Tags can share it, and then run in turn.
        scale: Multiplies the number of scenes and of steps.
        overwrite: Whether to replace output files that lfzoo did not write.

    Returns:
        The scores, and the SHA-256 of the weights.
    """
    architecture = name.removesuffix(_TAG_SUFFIX)
    tag = architecture + _TAG_SUFFIX
    valid_tags = list_pretrained(f"*{_TAG_SUFFIX}")
    if tag not in valid_tags:
        raise LFZooValueError(
            f"there is no recipe for {name!r}; expected disparity or one of {', '.join(valid_tags)}"
        )
    training_photos = list_training_photos(photo_directory)
    test_photos = list_photos(photo_directory, "test")
    for photo in test_photos:
        photo.validate_files()
    work_directory = work_directory.expanduser()
    output_directory = work_directory / "weights"
    weights_name, report_name = f"{tag}.safetensors", f"{tag}.json"
    check_replaceable(output_directory, tag, [weights_name, report_name], overwrite=overwrite)

    # Importing the ray tracer needs the `rebuild` extra, so arguments are validated first.
    from lfzoo.rebuild.street2.recipe import train
    from lfzoo.rebuild.street2.score import score_streets

    # Other inputs select another cache, so a stale entry is never read.
    sampler = PhotoSampler.from_photos(training_photos)
    photo_names = [f"{photo.source}/{photo.name}" for photo in training_photos]
    inputs = repr((photo_names, sampler.checksum, scale)).encode() + ANNOTATIONS_PATH.read_bytes()
    cache_key = hashlib.sha256(inputs).hexdigest()[:12]
    cache_directory = work_directory / f"cache-{cache_key}"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / ".lock"):
        annotated_photos = load_annotated_photos(photo_directory, cache_directory, "train")
        model = train(architecture, sampler, annotated_photos, cache_directory, scale)
        trained_state = {
            key: tensor.half() if tensor.is_floating_point() else tensor
            for key, tensor in model.state_dict().items()
            if not key.startswith("backbone.")
        }
        model.load_state_dict(model.state_dict() | trained_state)  # score what is shipped
        model.save_pretrained(output_directory / architecture, overwrite=overwrite)
        report = score_photos(model, test_photos)
        if closeups := load_annotated_photos(photo_directory, cache_directory, "val"):
            class_ious = score_photos(model, closeups)["iou"]
            report["closeups"] = {name: class_ious[name] for name in CLOSEUP_CLASSES}
        report["streets"] = score_streets(model, sampler, "test", scale)
        with write_directory(output_directory, tag, overwrite=overwrite) as staging_directory:
            weights_path = staging_directory / weights_name
            write_safetensors(trained_state, weights_path)
            report["sha256"] = hashlib.sha256(weights_path.read_bytes()).hexdigest()
            (staging_directory / report_name).write_text(json.dumps(report, indent=2) + "\n")
    return report
