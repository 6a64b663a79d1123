"""What LF-Prism's guide and painter learn from windows of rendered streets and of photos."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo import classes as c
from lfzoo.models.lf_prism.guide import CELL_SIZE, LAYER_COUNT
from lfzoo.models.lf_prism.matching import PLANES, SEARCH_RADIUS
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.ops.image import resize
from lfzoo.rebuild.losses import compute_partial_label_loss
from lfzoo.rebuild.photos import CLASS_COUNT, create_likelihood_table, to_class_indices

_THIN = [c.BIKE, c.FENCE, c.POLE]
_FILLED_IN_PHOTOS = [c.BIKE, c.FENCE]
_LIKELIHOODS = create_likelihood_table()
_FILLED_SHARE = 0.25
"""How much of its gradient the guide gets where a photo's label may paint over gaps."""


@dataclass
class Batch:
    """Whole scenes for the semantics, and one window of each for the fine layers."""

    features: Tensor
    labels: Tensor
    """`[B, h, w]`: of the whole scene, on the guide's cells."""
    teacher: Tensor
    """`[B, C, h, w]`: the teacher's opinion of a photo; in a street, each class's share."""
    corners: list[tuple[int, int]]
    """Of each window, in cells."""
    image: Tensor
    costs: Tensor
    window_labels: Tensor
    relief: Tensor
    """`[B, H, W]`: the true place among the sweep's planes; NaN where it is not known."""
    is_photo: Tensor


def _windows(maps: Tensor, corners: list[tuple[int, int]], side: int) -> Tensor:
    cut = [m[:, y : y + side, x : x + side] for m, (y, x) in zip(maps, corners, strict=True)]
    return torch.stack([window.permute(1, 2, 0) for window in cut]).permute(0, 3, 1, 2)


def _among(labels: Tensor, selected: list[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(selected))


def _damped(values: Tensor, share: Tensor) -> Tensor:
    """The same values, through which only `share` of the gradient passes."""
    if not values.requires_grad:
        return values
    passed = values.view_as(values)
    passed.register_hook(lambda gradient: gradient * share.to(gradient.dtype))
    return passed


def _layer_loss(model: LFPrism, layers: Tensor, batch: Batch) -> Tensor:
    """The first layer names a cell's thin thing, if it has one, and the second what is behind."""
    likely = F.embedding(batch.labels.long(), _LIKELIHOODS.to(layers.device)).permute(0, 3, 1, 2)
    shares = batch.teacher + 1e-4
    shares = torch.where(batch.is_photo[:, None, None, None], shares * likely, shares)
    shares = shares / shares.sum(1, keepdim=True)
    thin = _among(torch.arange(CLASS_COUNT, device=layers.device), _THIN)[:, None, None]
    solid = shares * ~thin
    behind = F.avg_pool2d(solid, 3, 1, 1) + 0.1 * F.avg_pool2d(solid, 11, 1, 5)
    behind = behind / (behind.sum(1, keepdim=True) + 0.002) * (shares * thin).sum(1, True).sqrt()
    front = shares * (1 + 4 * thin)
    target = torch.cat([front / front.sum(1, keepdim=True), behind], dim=1)
    logits = [
        model.classifier(layer).float().log_softmax(1) for layer in layers.chunk(LAYER_COUNT, 1)
    ]
    target = _windows(target, batch.corners, layers.shape[-1])
    return -(torch.cat(logits, dim=1) * target).sum(1).mean()


def _plane_loss(scores: Tensor, relief: Tensor) -> Tensor:
    """Cross-entropy against the two planes around the truth, or against "none of them"."""
    planes, known = relief.new_tensor(PLANES), relief.isfinite()
    relief = relief.nan_to_num().contiguous()
    above = torch.bucketize(relief, planes).clamp(1, len(PLANES) - 1)
    share = ((relief - planes[above - 1]) / (planes[above] - planes[above - 1])).clamp(0, 1)
    logs = scores.contiguous().float().log_softmax(1)
    inside = logs.gather(1, above[:, None] - 1).lerp(logs.gather(1, above[:, None]), share[:, None])
    return -(inside[:, 0].where(relief.abs() < SEARCH_RADIUS + 0.5, logs[:, -1]) * known).mean()


def loss(model: LFPrism, batch: Batch) -> Tensor:
    """Labels at three levels, and where the guide learns, true disparity."""
    maps = model.guide(batch.image, batch.costs)
    side = maps["context"].shape[-1]
    cells = resize(model.semantics(batch.features), batch.labels.shape[1:])
    layers = model.painter.compute_layers(_windows(cells, batch.corners, side), maps["context"])

    # A photo's outline of a bike or a railing takes in the gaps. That must neither teach the guide
    # to fill them, nor put the bike into the layer behind it.
    plain, photo = (
        to_class_indices(batch.window_labels)[:, None],
        batch.is_photo[:, None, None, None],
    )
    share = 1 - (1 - _FILLED_SHARE) * (_among(plain, [*_FILLED_IN_PHOTOS, c.VEGETATION]) & photo)
    filled = F.max_pool2d((_among(plain, _FILLED_IN_PHOTOS) & photo).float(), CELL_SIZE)
    front, behind = layers.chunk(LAYER_COUNT, dim=1)
    features = model.painter(
        torch.cat([front, _damped(behind, 1 - F.max_pool2d(filled, 3, 1, 1))], dim=1),
        _damped(maps["weights"], F.avg_pool2d(share, CELL_SIZE)),
        _damped(maps["detail"], share),
    )
    teacher = _windows(batch.teacher, batch.corners, side)
    total = compute_partial_label_loss(
        model.classifier(features), batch.window_labels, teacher, emphasise_edges=True
    )
    total = total + 0.5 * compute_partial_label_loss(
        model.cell_classifier(cells), batch.labels, batch.teacher
    )
    total = total + 0.15 * _layer_loss(model, layers, batch)
    if model.guide.planes.weight.requires_grad:
        rendered = int((~batch.is_photo).sum())  # they come first
        scores = model.guide.planes(maps["detail"][:rendered])
        total = total + 0.4 * _plane_loss(scores, batch.relief[:rendered])
    return total
