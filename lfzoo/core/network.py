"""The contract between a model family and the shared code."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.core.outputs import Outputs, Request
from lfzoo.core.protocols import Protocol
from lfzoo.core.zoo_model import ZooModel
from lfzoo.errors import LFZooValueError
from lfzoo.ops.disparity import estimate_disparity, select_disparity_offsets
from lfzoo.ops.rigs import select_usable_offsets
from lfzoo.ops.views import CENTRE, Offset, Views, list_grid_offsets, mirror_offsets


class LightFieldNetwork(ZooModel):
    """The members that a family overrides. `LightFieldModel` adds `forward` and `predict`."""

    views: tuple[Offset, ...] = (CENTRE,)
    """The offsets `(du, dv)` of the views that the model reads."""
    any_grid = False
    """Whether any subset of `views` that contains the centre is valid input."""
    needs_disparity = False
    """Whether `compute` requires a disparity map."""
    lower_precision: bool | Literal["float16"] = False
    """Whether `predict` may select 16-bit floats; `"float16"` if bfloat16 changes the labels."""
    protocols: Mapping[str, Protocol] = {"default": Protocol()}
    """The test procedures, by name. `predict` uses `default` unless another is named."""
    default_recipe = "default"
    """The name of the registered recipe that trains the model unless another is named."""

    _compiled_compute: Callable[..., Outputs | Tensor] | None = None

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs | Tensor:
        """Run the network on validated input.

        Args:
            views: Those of `self.views` that are available, uint8 or float32 in 0..1.
            disparity: float32 `[B, H, W]`. Never None if `needs_disparity` is set.
            request: What is needed besides the logits.

        Returns:
            Logits `[B, C, h, w]` of any resolution, alone or in `Outputs`.
        """
        raise NotImplementedError

    @property
    def training_views(self) -> tuple[tuple[Offset, ...], ...]:
        """The sets of views, one of which forms a training sample. Prediction averages them."""
        return (tuple(self.views),)

    @property
    def takes_disparity(self) -> bool:
        """Whether `compute` reads a disparity map if one is passed."""
        return self.needs_disparity or (self.any_grid and len(self.views) > 1)

    def estimate_disparity(
        self, views: Views, disparity_range: tuple[float, float] | None = None
    ) -> Tensor:
        """Estimate the disparity that this model expects as its input.

        Args:
            views: The centre view and at least one other, already aligned.
            disparity_range: The minimum and maximum disparity. By default unrestricted.

        Returns:
            float32 `[B, H, W]`, in pixels per view step.
        """
        return estimate_disparity(views, disparity_range, align=False)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of one head: by default, cross-entropy.

        Args:
            logits: float32 `[B, C, H, W]`.
            labels: int64 `[B, H, W]`, with 255 for unknown.

        Returns:
            A scalar.
        """
        # Averaged over all pixels, so that a crop without labels gives 0, not NaN.
        return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none").mean()

    def aux_weight(self, name: str) -> float:
        """Return the weight of an auxiliary head in the loss.

        Args:
            name: Its key in `Outputs.aux`.
        """
        return 0.4

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    @property
    def display_name(self) -> str:
        """The registered architecture name, or else the class name."""
        return self.architecture or type(self).__name__

    def protocol(self, name: str = "default") -> Protocol:
        """Return one of `protocols`.

        Args:
            name: Its key. Every model has `default`.
        """
        protocols = {"default": Protocol(), **self.protocols}
        if not isinstance(name, str) or name not in protocols:
            raise LFZooValueError(
                f"{self.display_name} has no protocol {name!r}; it has {', '.join(protocols)}"
            )
        return protocols[name]

    def views_to_read(
        self, protocol: str = "default", all_views: bool = False
    ) -> tuple[Offset, ...] | None:
        """List the views that `predict` may use.

        Args:
            protocol: As for `predict`.
            all_views: As for `predict`.

        Returns:
            Their offsets, or None for the full grid.
        """
        if self.protocol(protocol).reads_whole_grid:
            return None
        offsets = [*self.views, CENTRE, *mirror_offsets(self.views, -1)]
        if all_views:
            offsets += select_disparity_offsets(list_grid_offsets((9, 9)))
        return tuple(dict.fromkeys(offsets))

    def select_views(self, lf: Tensor | Views) -> Views:
        """Select the views that this model reads.

        Args:
            lf: `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.

        Returns:
            uint8 or float32 views.

        Raises:
            ValueError: If the layout is wrong or a required view is missing.
        """
        views = Views.from_grid(lf)
        pixels = views.pixels
        if pixels.shape[2] != 3 or not (pixels.dtype == torch.uint8 or pixels.is_floating_point()):
            shape = list(lf.shape if isinstance(lf, Tensor) else pixels.shape)
            raise LFZooValueError(
                f"expected RGB views [B, U, V, 3, H, W], uint8 or float in 0..1, but got {shape} "
                f"of {pixels.dtype}; lfzoo.read_light_field converts other layouts"
            )
        if self.any_grid:
            views.require([CENTRE], self.display_name)
        elif not (isinstance(lf, Views) and any(map(views.holds, self.training_views))):
            views.require(self.views, self.display_name)
        model_offsets = list(dict.fromkeys([*self.views, CENTRE]))
        views = views.among(select_usable_offsets(views.offsets, model_offsets))
        return Views(views.pixels.float(), views.offsets) if pixels.is_floating_point() else views

    def run_network(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        """Call `compute`, compiled if `compile` was called, and in the dtype of the weights."""
        weight = next(self.parameters())
        is_16_bit = weight.dtype in (torch.float16, torch.bfloat16)
        with torch.autocast(weight.device.type, weight.dtype) if is_16_bit else nullcontext():
            if self._compiled_compute is None or torch.compiler.is_compiling():
                outputs = self.compute(views, disparity, request)
            else:
                outputs = self._compiled_compute(self, views, disparity, request)
        if isinstance(outputs, Tensor):
            outputs = Outputs([outputs])
        elif isinstance(outputs.logits, Tensor):
            outputs = replace(outputs, logits=[outputs.logits])
        logit_count = outputs.logits[0].shape[1]
        if logit_count != self.num_classes:
            raise LFZooValueError(
                f"{type(self).__name__} returns {logit_count} logits for its {self.num_classes} "
                "classes; change the classes with set_classes, not by replacing a layer"
            )
        return outputs
