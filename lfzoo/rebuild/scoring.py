"""Score a model on labelled photos."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo.core import LightFieldModel
from lfzoo.evaluation.metrics import Confusion
from lfzoo.ops.views import CENTRE, Views
from lfzoo.rebuild.photos import Photo
from lfzoo.results.segmentation import Segmentation


def predict_photo(model: LightFieldModel, image: Tensor) -> Segmentation:
    """Segment an image `[3, H, W]`, repeated as every view for a model that needs several."""
    offsets = (CENTRE,) if model.any_grid else model.views
    views = Views(image.expand(1, len(offsets), -1, -1, -1), offsets)
    # Without parallax, disparity is zero and all stacks give the same result.
    return model.predict(views, disparity=torch.zeros(image.shape[1:]), stacks=1)


def score_photos(model: LightFieldModel, photos: list[Photo]) -> dict[str, Any]:
    """Return the scores over `photos`, each at its own size."""
    model = model.prepared()
    confusion = Confusion(model.class_names)
    for photo in tqdm(photos, desc=f"scoring {model.architecture}", mininterval=5):
        confusion.add(predict_photo(model, photo.load_image()).labels, photo.load_labels())
    return confusion.scores()
