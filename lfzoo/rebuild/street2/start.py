"""The weights that each model starts from, so that little training is left to do."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.core.precision import select_device
from lfzoo.factory import create_model
from lfzoo.models.lf_prism.guide import LAYER_COUNT
from lfzoo.models.lf_prism.model import LFPrism
from lfzoo.rebuild.features import CHANNEL_DROPOUT, CachedScenes

_ALIGNED_SCENES = 120
"""Of each kind."""


def seeded[Family: LightFieldModel](family: type[Family], name: str, **options: Any) -> Family:
    """`create_model` on the default device, with the same random layers every time."""
    torch.manual_seed(0)
    model = create_model(name, **options).to(select_device())
    assert isinstance(model, family)
    return model


@torch.no_grad()
def start_from_coarse(model: LFPrism, coarse: LFPrism) -> None:
    """Let a full-size model answer at first as the cells of one with a sharpener do."""
    for part in ("backbone", "semantics", "cell_classifier"):
        model.get_submodule(part).load_state_dict(coarse.get_submodule(part).state_dict())
    count = model.num_classes
    for name, tensor in model.painter.layers.named_parameters():
        tensor.unflatten(0, (LAYER_COUNT, -1))[:, :count] = coarse.cell_classifier.get_parameter(
            name
        )
    model.classifier.weight[:, :count, 0, 0] += torch.eye(count, device=model.device)
    model.painter.mix.get_parameter("1.weight").mul_(0.1)


def _patches(cache: CachedScenes, model: LFPrism, index: int) -> Tensor:
    """A quarter of a scene's cached features, `[N, C]`."""
    return cache.load_features(model.backbone, index)[::2, ::2].flatten(0, 1).float()


@torch.no_grad()
def start_from_smaller(
    model: LFPrism, smaller: LFPrism, scene_caches: Iterable[CachedScenes]
) -> None:
    """Take the layers of a model on another backbone; least squares fits the one that reads it."""
    first = "semantics.layers.0"
    taken = {k: t for k, t in smaller.state_dict().items() if not k.startswith(("backbone", first))}
    model.load_state_dict({**model.state_dict(), **taken})
    gram = moments = torch.zeros((), device=model.device)
    for cache in scene_caches:
        for index in range(min(cache.count, _ALIGNED_SCENES)):
            inputs = F.pad(_patches(cache, model, index), (0, 1), value=1)
            target = smaller.get_submodule(first)(_patches(cache, smaller, index))
            gram, moments = gram + inputs.T @ inputs, moments + inputs.T @ target
    # This ridge is what dropping channels amounts to.
    gram.diagonal()[:-1].div_(1 - CHANNEL_DROPOUT).add_(1e-3)
    solution = torch.linalg.solve(gram, moments)
    model.get_submodule(first).load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
