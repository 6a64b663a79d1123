"""The categories of photo crops in the training data."""

from dataclasses import dataclass

from lfzoo.rebuild.photos import Photo
from lfzoo.rebuild.sampling import PhotoSampler

CROP_SIZE = 336
"""24x24 patches of DINOv2."""

_CLASS_WEIGHTS = (1.2, 0.3, 2.0, 1.2, 0.6, 1.5, 0.6, 1.0, 1.0, 0.3, 0.6, 0.35, 1.0, 0.1)
_CLOSEUP_CLASS_WEIGHTS = (0.3, 0.1, 3.0, 2.0, 0.1, 2.4, 0.3, 0.6, 0.8, 0.2, 0.1, 0.9, 0.2, 0.0)


@dataclass(frozen=True)
class CropCategory:
    """A pool of photos, and how to crop them."""

    name: str
    sampler: PhotoSampler
    class_weights: tuple[float, ...] = _CLASS_WEIGHTS
    """The relative frequency with which a crop is centred on each class."""
    zoom_multiplier: float = 1.0


def create_crop_categories(
    sampler: PhotoSampler, annotated_photos: list[Photo]
) -> list[CropCategory]:
    """Return the categories of all, fully labelled and annotated photos.

    Args:
        sampler: All training photos. A category whose pool would be empty uses these.
        annotated_photos: Those with additional model-labelled annotations.
    """
    closeups = PhotoSampler.from_photos(annotated_photos) if annotated_photos else sampler
    return [
        CropCategory("photos", sampler),
        CropCategory("complete", sampler.select_fully_labelled() or sampler, zoom_multiplier=1.1),
        CropCategory("closeups", closeups, _CLOSEUP_CLASS_WEIGHTS, zoom_multiplier=1.15),
    ]
