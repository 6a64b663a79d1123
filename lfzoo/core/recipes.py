"""Training recipes. Each family registers its own in `models/<family>/recipes.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
import torch
from timm.scheduler import PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lfzoo.arguments import validate_integer, validate_number
from lfzoo.core.base import LightFieldModel
from lfzoo.core.precision import parse_precision
from lfzoo.errors import LFZooTypeError, LFZooValueError, format_close_matches
from lfzoo.layers.backbone import VitBackbone

Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps logits `[B, C, H, W]` and labels `[B, H, W]`, with 255 for unknown, to a scalar."""
ClassWeights = str | Sequence[float] | Mapping[str, float] | Tensor
"""One weight per class, weights by class name, or "balanced": 1 / sqrt(class frequency)."""

_CALLABLE_SIGNATURES = {
    "optimiser": "an Optimiser, such as Optimiser(torch.optim.SGD), or a function of "
    "(model, learning_rate)",
    "schedule": "a Poly, or a function of (optimiser, step_count) that returns a scheduler",
    "loss": "a function or module instance of (logits, labels)",
    "adapt": "a function of (recipe, model, size)",
}


@dataclass(frozen=True)
class Epochs:
    """A number of steps, specified as passes over the training scenes."""

    count: int
    drop_last: bool = True
    """Whether the steps of an epoch are rounded down, rather than up."""
    at_least: int = 1
    """The minimum number of steps."""

    def __post_init__(self) -> None:
        for name in ("count", "at_least"):
            vars(self)[name] = validate_integer(name, getattr(self, name), 1)

    def steps(self, scenes: int, batch_size: int) -> int:
        """Return the step count.

        Args:
            scenes: The number of training scenes.
            batch_size: The number of samples in one step.
        """
        round_steps = math.floor if self.drop_last else math.ceil
        return max(self.at_least, self.count * max(1, round_steps(scenes / batch_size)))


@dataclass(frozen=True)
class Optimiser:
    """A factory for one of torch's or timm's optimisers, with parameter groups."""

    kind: Callable[..., Optimizer] = torch.optim.AdamW
    """The optimiser class."""
    weight_decay: float = 0.02
    decay_vectors: bool = False
    """Whether weight decay applies to biases and norms too."""
    pretrained_share: float | None = None
    """The learning rate multiplier of pretrained modules; by default 0.1, and 0.01 for a ViT."""
    classifier_share: float = 1.0
    """The learning rate multiplier of the classifiers."""
    fixed: tuple[str, ...] = ()
    """Wildcard patterns of the parameters that are not updated."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further keywords for `kind`, such as `momentum`."""

    def _get_multipliers(self, model: LightFieldModel) -> dict[nn.Parameter, float]:
        multipliers = {component.module: 0.1 for component in model.pretrained_parts()}
        multipliers |= {
            module: 0.01 for module in model.modules() if isinstance(module, VitBackbone)
        }
        if self.pretrained_share is not None:
            multipliers = dict.fromkeys(multipliers, self.pretrained_share)
        multipliers |= dict.fromkeys(model.classifiers(), self.classifier_share)
        return {
            parameter: multiplier
            for module, multiplier in multipliers.items()
            for parameter in module.parameters()
        }

    def __call__(self, model: LightFieldModel, learning_rate: float) -> Optimizer:
        multipliers = self._get_multipliers(model)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            is_fixed = any(fnmatchcase(name, pattern) for pattern in self.fixed)
            if parameter.requires_grad and not is_fixed:
                decay = self.weight_decay if self.decay_vectors or parameter.ndim > 1 else 0.0
                groups.setdefault((multipliers.get(parameter, 1.0), decay), []).append(parameter)
        if not groups:
            raise LFZooValueError(
                "model has no trainable parameter; call requires_grad_() on the layers to train, "
                f"and check fixed={self.fixed}"
            )
        parameter_groups = [
            {"params": parameters, "lr": learning_rate * multiplier, "weight_decay": decay}
            for (multiplier, decay), parameters in groups.items()
        ]
        return self.kind(parameter_groups, lr=learning_rate, **self.options)


PAPERS_SGD = Optimiser(
    torch.optim.SGD, 5e-4, decay_vectors=True, pretrained_share=1.0, options={"momentum": 0.9}
)
"""The optimiser that most segmentation papers use for a convolutional network."""


@dataclass(frozen=True)
class Poly:
    """timm's polynomial schedule. Lengths are fractions of the run, so they follow `steps`."""

    power: float = 0.9
    final_rate: float = 0.0
    """The learning rate at the end of the decay."""
    warm_up: float = 0.0
    """The length of the linear warm-up."""
    warm_up_from: float | None = None
    """The first step's learning rate multiplier; by default one warm-up increment."""
    decay: float | None = None
    """The length of the decay after the warm-up; by default the decay spans the full run."""

    def __call__(self, optimiser: Optimizer, step_count: int) -> Scheduler:
        warm_up_step_count = round(self.warm_up * step_count)
        first_multiplier = self.warm_up_from
        if first_multiplier is None:
            first_multiplier = 1 / max(1, warm_up_step_count)
            warm_up_step_count = max(0, warm_up_step_count - 1)
        return PolyLRScheduler(
            optimiser,
            t_initial=step_count if self.decay is None else max(1, round(self.decay * step_count)),
            power=self.power,
            lr_min=self.final_rate,
            warmup_t=warm_up_step_count,
            warmup_lr_init=first_multiplier * optimiser.defaults["lr"],
            warmup_prefix=self.decay is not None,
            t_in_epochs=False,
        )


@dataclass(frozen=True)
class Keep:
    """Feature caching: run the frozen `encode` once per frame, and train on crops of its maps."""

    frames: int = 64
    """The maximum number of augmented frames in memory."""
    gigabytes: float = 2.0
    """The maximum total size of those frames."""
    reuse: int = 32
    """The number of crops from a frame before a new frame replaces it."""
    dropout: Mapping[str, float] = field(default_factory=dict)
    """By map name, the probability of dropping each channel of a crop."""


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters. The defaults fine-tune any model.

    `train` accepts each field as a keyword.
    """

    steps: int | Epochs = 500
    """With 0, the run only initialises the classes."""
    batch_size: int = 4
    """The total over all processes and accumulated micro-batches."""
    learning_rate: float = 2e-3
    optimiser: Callable[[Any, float], Optimizer] = field(default_factory=Optimiser)
    """Creates the optimiser from the model and the learning rate."""
    schedule: Callable[[Optimizer, int], Scheduler | LRScheduler] = Poly(warm_up=0.05)
    """Creates one of torch's or timm's schedulers from an optimiser and the step count."""
    loss: Loss | None = None
    """Replaces `model.criterion`, for the auxiliary heads too."""
    class_weights: ClassWeights | None = None
    """Without a `loss`, train with cross-entropy with these weights."""
    clip: float | None = 1.0
    """The maximum gradient norm."""
    crop: int | tuple[int, int] = 448
    """The length of a square crop, or `(height, width)`."""
    fit_crop: bool = True
    """Whether to limit the crop to the smallest scene, instead of padding."""
    augmentation: Mapping[str, Any] = field(default_factory=lambda: {"scales": (0.8, 1.25)})
    """The keywords of `lfzoo.data.Augmentation`, except `size`."""
    choose_views: Literal["per_step", "per_scene"] = "per_step"
    """Whether one of `model.training_views` is sampled for each step, or once for each scene."""
    keep: Keep | None = None
    """Feature caching, for a model with `encode` and `decode`."""
    sync_batch_norm: bool = True
    """Whether several GPUs compute batch norm statistics together."""
    checkpoint_activations: bool | None = None
    """Whether to recompute activations in the backward pass; by default above 5 GB per batch."""
    precision: str = "auto"
    """With "auto", mixed precision on CUDA and float32 elsewhere."""
    protocol: str = "default"
    """The validation protocol. A model that lacks it uses its default protocol."""
    validate_every: int | Epochs | None = None
    """The validation interval; by default a fifth of the run."""
    validate_from: float = 0.0
    """The fraction of the run before the first periodic validation."""
    patience: int | None = None
    """Stop after this many consecutive validations without a better score."""
    adapt: Callable[[Recipe, Any, tuple[int, int]], Recipe] | None = None
    """Adapts the recipe to a model and to the minimum `(height, width)` of the scenes."""
    initialise_classes: bool = True
    """Whether a pretrained model's new classes start from the classes that it already knows."""

    def __post_init__(self) -> None:
        values = vars(self)  # the dataclass is frozen, and NumPy scalars become Python numbers
        for name in ("validate_every", "patience", "clip", "loss", "adapt"):
            if values[name] is not None:
                values[name] = _validate_field(name, values[name])
        for name in ("steps", "batch_size", "learning_rate", "crop", "optimiser", "schedule"):
            values[name] = _validate_field(name, values[name])
        values["validate_from"] = validate_number("validate_from", self.validate_from, 0, 1)
        for name, expected_type in (("augmentation", Mapping), ("keep", Keep | None)):
            if not isinstance(values[name], expected_type):
                expected = "a Keep or None" if name == "keep" else "a dict"
                raise LFZooTypeError(f"{name} must be {expected}, got {name}={values[name]!r}")
        if self.precision != "auto":
            parse_precision(self.precision)
        if self.choose_views not in ("per_step", "per_scene"):
            raise LFZooValueError(
                f"choose_views must be 'per_step' or 'per_scene', got {self.choose_views!r}"
            )

    def changed(self, **changes: Any) -> Recipe:
        """Return a copy with some fields replaced.

        Args:
            **changes: The new values, by field name.
        """
        field_names = [entry.name for entry in fields(self)]
        for name in changes.keys() - set(field_names):
            matches = format_close_matches(name, field_names)
            raise LFZooTypeError(f"unknown option {name!r}; the closest are {matches}")
        return replace(self, **changes)

    def in_steps(self, length: int | Epochs, scenes: int) -> int:
        """Convert a length to a step count.

        Args:
            length: A step count, or `Epochs`.
            scenes: The number of training scenes.
        """
        return length.steps(scenes, self.batch_size) if isinstance(length, Epochs) else length

    def crop_size(self, smallest: tuple[int, int]) -> tuple[int, int]:
        """Return the `(height, width)` of a crop.

        Args:
            smallest: The minimum `(height, width)` of the scenes.
        """
        height, width = np.broadcast_to(self.crop, 2).tolist()
        if self.fit_crop:
            return min(height, smallest[0]), min(width, smallest[1])
        return height, width

    def rates(self, steps: int) -> list[float]:
        """Return the learning rate at each step. Unlike a scheduler, a table has no state.

        Args:
            steps: The run's step count.
        """
        if steps == 0:
            return []
        optimiser = torch.optim.SGD([torch.zeros(())], self.learning_rate)
        scheduler = self.schedule(optimiser, steps)
        optimiser.step()  # otherwise torch warns that the scheduler stepped first
        learning_rates = []
        for step in range(steps):
            if isinstance(scheduler, Scheduler):
                scheduler.step_update(step)
            elif step:
                scheduler.step()
            learning_rates.append(float(optimiser.param_groups[0]["lr"]))
        return learning_rates


def _validate_field(name: str, value: Any) -> Any:
    """Return the value of a numeric or callable field of `Recipe`, in plain Python types."""
    if name in _CALLABLE_SIGNATURES:
        # A scheduler class has the expected signature; an optimiser or a loss class does not.
        if not callable(value) or (isinstance(value, type) and name != "schedule"):
            raise LFZooTypeError(f"{name} must be {_CALLABLE_SIGNATURES[name]}, got {value!r}")
        return value
    if name in ("learning_rate", "clip"):
        if validate_number(name, value) <= 0:
            raise LFZooValueError(f"{name} must be above 0, got {name}={value!r}")
        return float(value)
    if name in ("steps", "validate_every") and isinstance(value, Epochs):
        return value
    if name == "crop" and np.shape(value) == (2,):
        return tuple(validate_integer(name, length, 1) for length in value)
    return validate_integer(name, value, 0 if name == "steps" else 1)


def _match_prediction_scale(recipe: Recipe, model: Any, size: tuple[int, int]) -> Recipe:
    """A ViT backbone resizes its input, so a crop must have the size that `predict` passes."""
    if not any(isinstance(module, VitBackbone) for module in model.modules()):
        return recipe
    tile = model.protocol().default_tile
    if tile and math.prod(size) > 1.5 * tile**2:
        return recipe.changed(crop=tile)
    return recipe.changed(crop=size, augmentation={**recipe.augmentation, "short_side": min(size)})


RECIPES: dict[str, Recipe] = {"default": Recipe(adapt=_match_prediction_scale)}


def register_recipe(name: str, recipe: Recipe) -> Recipe:
    """Register a recipe for `train` and `lfzoo train --recipe`.

    A model's `default_recipe` names the recipe that it uses unless another is requested.

    Args:
        name: The recipe's name. Registering it again replaces it, as when a notebook cell reruns.
        recipe: The recipe.

    Returns:
        `recipe`.
    """
    RECIPES[name] = recipe
    return recipe


def find_recipe(recipe: str | Recipe) -> Recipe:
    """Return the registered recipe of that name, or `recipe` itself."""
    if isinstance(recipe, Recipe):
        return recipe
    if recipe not in RECIPES:
        raise LFZooValueError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}")
    return RECIPES[recipe]
