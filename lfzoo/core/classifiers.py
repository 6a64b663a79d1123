"""Find and resize the layers that have one row of weights for each class."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from lfzoo.layers.blocks import Classifier

_LINEAR_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_LIBRARY_PREFIXES = ("lfzoo.", "timm.", "torchvision.")


def has_class_rows(module: nn.Module, class_count: int) -> bool:
    """Return whether `module` computes `class_count` outputs, each from one row of weights."""
    return (
        isinstance(module, _LINEAR_LAYERS)
        and getattr(module, "groups", 1) == 1
        and len(module.weight) == class_count
    )


def find_default_classifiers(model: nn.Module, class_count: int) -> list[nn.Module]:
    """Return every `Classifier`, and the last layer of `model.classifier` if it has class rows."""
    layers: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, Classifier)]
    last_layer = getattr(model, "classifier", None)
    while isinstance(last_layer, nn.Sequential) and len(last_layer):
        last_layer = last_layer[-1]
    if (
        last_layer is not None
        and last_layer not in layers
        and has_class_rows(last_layer, class_count)
    ):
        layers.append(last_layer)
    return layers


def find_possible_classifiers(
    module: nn.Module, class_count: int, prefix: str = ""
) -> Iterator[str]:
    """Yield the paths, after `prefix`, of the user-defined layers with `class_count` outputs.

    Library modules are skipped: lfzoo marks its classifiers, and backbones have none.
    """
    if type(module).__module__.startswith(_LIBRARY_PREFIXES):
        return
    for name, child in module.named_children():
        if (
            has_class_rows(child, class_count)
            or getattr(child, "out_channels", None) == class_count
        ):
            yield prefix + name
        elif name != "backbone":
            yield from find_possible_classifiers(child, class_count, f"{prefix}{name}.")


@torch.no_grad()
def copy_class_rows(
    target: torch.Tensor, source: torch.Tensor, row_indices: Sequence[int | None]
) -> None:
    """Copy rows between two classifier tensors, in place.

    Args:
        target: `[len(row_indices), ...]`.
        source: `[C, ...]`.
        row_indices: For each row of `target`, the row of `source`, or None to leave it unchanged.
    """
    for target_index, source_index in enumerate(row_indices):
        if source_index is not None:
            target[target_index] = source[source_index]


def resize_classifier(module: nn.Module, row_indices: Sequence[int | None]) -> None:
    """Replace a classifier's parameters.

    Args:
        module: A convolution or linear layer.
        row_indices: For each new output, its current row, or None to initialise a new row.
    """
    assert isinstance(module, _LINEAR_LAYERS)
    old_parameters = dict(module.named_parameters(recurse=False))
    size_attribute = "out_features" if isinstance(module, nn.Linear) else "out_channels"
    setattr(module, size_attribute, len(row_indices))
    for name, parameter in old_parameters.items():
        values = parameter.new_empty(len(row_indices), *parameter.shape[1:])
        setattr(module, name, nn.Parameter(values, parameter.requires_grad))
    module.reset_parameters()
    for name, parameter in old_parameters.items():
        copy_class_rows(getattr(module, name), parameter, row_indices)
