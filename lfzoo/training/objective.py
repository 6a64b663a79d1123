"""The training loss of a segmentation model."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.classes import IGNORE
from lfzoo.core import LightFieldModel, Request
from lfzoo.core.recipes import ClassWeights, Loss
from lfzoo.errors import LFZooValueError, format_close_matches
from lfzoo.ops.views import Views

_TORCH_IGNORE_INDEX = -100


class WeightedCrossEntropy(nn.Module):
    """Averages over all pixels, labelled or not, so that micro-batches sum to the full batch."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, labels, self.weight, ignore_index=IGNORE, reduction="none")
        return losses.mean()


def resolve_class_weights(
    class_weights: ClassWeights, class_names: Sequence[str], pixel_counts: Tensor
) -> Tensor:
    """Return one weight per class, `[C]`.

    Args:
        class_weights: The recipe's field.
        class_names: The data's classes.
        pixel_counts: The number of training pixels of each class, `[C]`.
    """
    if isinstance(class_weights, str) and class_weights == "balanced":
        frequencies = pixel_counts / pixel_counts.sum()
        weights = torch.where(frequencies > 0, frequencies.rsqrt(), 0)
        return weights / (weights * frequencies).sum()
    if isinstance(class_weights, Mapping):
        for name in class_weights.keys() - set(class_names):
            raise LFZooValueError(
                f"class_weights has the key {name!r}, which is not a class of the data; "
                f"the closest are {format_close_matches(str(name), class_names)}"
            )
        class_weights = [class_weights.get(name, 1.0) for name in class_names]
    try:
        weights = torch.as_tensor(class_weights, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError):
        weights = torch.empty(0)
    has_valid_shape = weights.shape == (len(class_names),)
    if not (has_valid_shape and weights.min() >= 0 and 0 < weights.sum() < torch.inf):
        raise LFZooValueError(
            f"class_weights must be 'balanced', weights by class name, or {len(class_names)} "
            f"non-negative numbers that are not all 0, got {class_weights!r}"
        )
    return weights


def _set_ignore_index(loss: Loss) -> Loss:
    """Return a copy of `loss` that ignores the label 255, if it has torch's default instead."""
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss)  # it is moved to the training device too
        if getattr(loss, "ignore_index", None) == _TORCH_IGNORE_INDEX:
            vars(loss)["ignore_index"] = IGNORE
    elif inspect.isfunction(loss) or isinstance(loss, partial):
        parameter = inspect.signature(loss).parameters.get("ignore_index")
        if parameter and parameter.default == _TORCH_IGNORE_INDEX:
            loss = partial(loss, ignore_index=IGNORE)
    return loss


class Objective(nn.Module):
    """Maps a batch to its loss. DistributedDataParallel wraps this, since `decode` has no hook."""

    def __init__(
        self,
        model: LightFieldModel,
        loss: Loss | None = None,
        disparity_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = None if loss is None else _set_ignore_index(loss)
        self.disparity_range = disparity_range

    def forward(
        self,
        labels: Tensor,
        lf: Views | None = None,
        disparity: Tensor | None = None,
        choices: Sequence[int] | None = None,
        maps: Mapping[str, Tensor] | None = None,
        has_labels: bool = True,
    ) -> Tensor:
        """Return the loss for `labels` `[B, H, W]`, from `lf` or from the encoded `maps`."""
        model: Any = self.model
        # Most losses divide by the number of labelled pixels; the model's own does not.
        criterion = self._compute_loss if self.loss is not None and has_labels else None
        if lf is None:
            outputs = model.decode(maps, Request(aux=True))
            return torch.stack(
                [*model.compute_loss_terms(outputs, labels, criterion).values()]
            ).sum()
        if disparity is None and self.disparity_range and model.takes_disparity:
            disparity = model.estimate_disparity(lf, self.disparity_range)
        return model(lf, disparity, labels=labels, choices=choices, criterion=criterion)

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        assert self.loss is not None
        value = self.loss(logits, labels)
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise LFZooValueError(f"loss must return a scalar tensor, got {actual}")
        return value.reshape(())
