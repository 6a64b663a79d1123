"""The base class of every model: `forward`, the loss and `predict`."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from lfzoo.core import transfer, validation
from lfzoo.core.network import LightFieldNetwork
from lfzoo.core.outputs import Outputs, Request
from lfzoo.core.predict import PredictOptions, predict
from lfzoo.core.prepared_cache import PreparedModelCache, create_prepared_copy
from lfzoo.errors import LFZooValueError
from lfzoo.io.reader import LightFieldSource
from lfzoo.ops.image import resize
from lfzoo.ops.views import Views

__all__ = ["CommonOptions", "LightFieldModel", "Outputs", "Request"]

Criterion = Callable[[Tensor, Tensor], Tensor]


class CommonOptions(TypedDict, total=False):
    """The options that every family accepts."""

    num_classes: int
    backbone: str
    freeze_backbone: bool
    width: int


class LightFieldModel(LightFieldNetwork):
    """The base class of every model. A family sets `views` and implements `compute`.

    Args:
        num_classes: The number of classes, from 1 to 255.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes)
        self._prepared_cache = PreparedModelCache()

    def forward(
        self,
        lf: Tensor | Views,
        disparity: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        return_aux: bool = False,
        choices: Sequence[int] | None = None,
        criterion: Criterion | None = None,
    ) -> Any:
        """Map light fields to logits, or with `labels` to the training loss.

        Args:
            lf: `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.
            disparity: Floats `[B, H, W]`. By default estimated, if the model needs it.
            labels: `[B, H, W]`, from 0, with 255 for unknown.
            return_aux: Also return the auxiliary heads' logits.
            choices: For each sample, the index of the set of `training_views` to use.
            criterion: Replaces the model's criterion in every term of the loss.

        Returns:
            Logits `[B, C, H, W]`; with `return_aux`, those and a dict of auxiliary logits of the
            same size; with `labels`, the loss.
        """
        if labels is not None:
            return sum(self.loss_terms(lf, disparity, labels, choices, criterion).values())
        views = self.select_views(lf)
        value_checks = validation.check_pixel_range(views)
        # DistributedDataParallel waits for a gradient of every parameter, whatever the loss.
        is_distributed = self.training and dist.is_available() and dist.is_initialized()
        request = Request(aux=return_aux or is_distributed, choices=choices)
        outputs = self._run_passes(views, disparity, request, single_pass=self.training)
        passes = [resize(logits.float(), views.size) for logits in outputs.logits]
        logits = passes[0]
        if len(passes) > 1:  # the logarithm of the passes' mean probabilities
            logits = torch.stack(passes).log_softmax(2).logsumexp(0) - math.log(len(passes))
        if is_distributed:
            logits = logits + 0 * sum(aux.float().mean() for aux in outputs.aux.values())
        logits = validation.raise_input_errors(self, value_checks, logits)
        if return_aux:
            return logits, {name: resize(x.float(), views.size) for name, x in outputs.aux.items()}
        return logits

    def loss_terms(
        self,
        lf: Tensor | Views,
        disparity: Tensor | None,
        labels: Tensor,
        choices: Sequence[int] | None = None,
        criterion: Criterion | None = None,
    ) -> dict[str, Tensor]:
        """Compute the weighted terms of the loss that `forward` returns.

        Args:
            lf: `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.
            disparity: Floats `[B, H, W]`, or None to estimate it if the model needs it.
            labels: `[B, H, W]`, from 0, with 255 for unknown.
            choices: For each sample, the index of the set of `training_views` to use.
            criterion: Replaces the model's criterion in every term.

        Returns:
            A scalar named `main`, and one for each auxiliary head.
        """
        views = self.select_views(lf)
        validation.validate_map_shape("labels", labels, views)
        value_checks = validation.check_pixel_range(views)
        request = Request(aux=True, choices=choices)
        outputs = self._run_passes(views, disparity, request, single_pass=True)
        terms = self.compute_loss_terms(outputs, labels, criterion)
        return {**terms, "main": validation.raise_input_errors(self, value_checks, terms["main"])}

    def compute_loss_terms(
        self, outputs: Outputs, labels: Tensor, criterion: Criterion | None = None
    ) -> dict[str, Tensor]:
        """Compute `loss_terms` from outputs that already exist."""
        labels, value_checks = validation.check_label_range(labels, self.num_classes)

        def compute_loss(logits: Tensor) -> Tensor:
            return (criterion or self.criterion)(resize(logits.float(), labels.shape[1:]), labels)

        aux = {name: self.aux_weight(name) * compute_loss(x) for name, x in outputs.aux.items()}
        main = validation.raise_input_errors(self, value_checks, compute_loss(outputs.logits[0]))
        return {"main": main, **aux}

    def forward_features(self, lf: Tensor | Views, disparity: Tensor | None = None) -> Tensor:
        """Compute the classifier's input.

        Args:
            lf: `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.
            disparity: Floats `[B, H, W]`. By default estimated, if the model needs it.

        Returns:
            `[B, F, h, w]`; over several passes, their mean.
        """
        views = self.select_views(lf)
        value_checks = validation.check_pixel_range(views)
        outputs = self._run_passes(views, disparity, Request(features=True), self.training)
        if outputs.features is None:
            raise LFZooValueError(
                f"{type(self).__name__}.compute returns no features; return them in Outputs"
            )
        return validation.raise_input_errors(self, value_checks, outputs.features)

    def predict(
        self, lf: LightFieldSource | Iterable[LightFieldSource], **options: Unpack[PredictOptions]
    ) -> Any:
        """Segment one or many light fields. The model's mode and weights are not changed.

        Args:
            lf: A path, an array or a tensor, as for `read_light_field`; or an iterable of them,
                or a batch `[B, U, V, 3, H, W]`.
            **options: See `PredictOptions`.

        Returns:
            A `Segmentation`; for many light fields a list, or with `stream=True` an iterator.
        """
        return predict(self, self._prepared_cache, lf, options)

    def prepared(self) -> Self:
        """Create a copy that is optimised for inference, for example with batch norms folded.

        `predict` creates and caches one itself, and checks on each call that it is up to date.
        This copy skips that check. It shares tensors with the model, so create it again after
        you train, move or edit the model.

        Returns:
            A model in eval mode, which cannot be trained or saved.
        """
        return create_prepared_copy(self)

    def compile(self, *args: Any, **options: Any) -> None:
        """Run the network through `torch.compile`, in `predict` as well as in `forward`.

        Args:
            *args: As for `torch.compile`.
            **options: As for `torch.compile`. `mode="reduce-overhead"` uses CUDA graphs.
        """
        self._compiled_compute = torch.compile(type(self).compute, *args, **options)

    def init_from(
        self, source: str | os.PathLike[str], *, adopt_classes: bool = False
    ) -> transfer.InitReport:
        """Load each tensor whose name and shape match, and leave the others unchanged.

        Args:
            source: A tag, a saved model, a training run's directory or a checkpoint file. Rows of
                classifiers are matched by class name, if the source stores its names.
            adopt_classes: First take the class names of `source`, so that every row loads.

        Returns:
            Which tensors were loaded, which are new and which were unused. It is also logged.
        """
        return transfer.init_from(self, source, adopt_classes=adopt_classes)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._prepared_cache.clear()  # `.cpu()` must release the copy's device memory too
        return super()._apply(*args, **kwargs)

    def _run_passes(
        self, views: Views, disparity: Tensor | None, request: Request, single_pass: bool
    ) -> Outputs:
        """Run the sets of `training_views` that `views` contains, or one of them."""
        if disparity is not None:
            validation.validate_disparity(disparity, views)
            disparity = disparity.float()
        elif self.needs_disparity:
            disparity = self.estimate_disparity(views)
        view_sets = enumerate(self.training_views)
        passes = [index for index, offsets in view_sets if views.holds(offsets)] or [0]
        if single_pass and len(passes) > 1:
            index = int(torch.randint(len(passes), (), device="cpu")) if self.training else 0
            passes = [passes[index]]
        return self.run_network(views, disparity, replace(request, passes=passes))
