"""The inference function: from views to class probabilities, on one device.

`predict` and export both call it. It reads no tensor values on the host, so it can be compiled,
exported and captured in a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lfzoo.core.network import LightFieldNetwork
from lfzoo.core.outputs import Outputs, Request
from lfzoo.core.precision import create_autocast_context
from lfzoo.core.protocols import Protocol, Runner
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.exposure import correct_dark_views
from lfzoo.ops.image import resize, resize_disparity
from lfzoo.ops.rigs import select_usable_offsets
from lfzoo.ops.views import Views


@dataclass(frozen=True)
class InferenceSettings:
    """The validated options of `run_inference`.

    Attributes:
        protocol: The name of one of the model's protocols.
        augmentations: The scale of each pass, and whether the scene is mirrored in it.
        stacks: The indices of the sets of `training_views` to average. By default all.
        tile: The tile size in pixels. By default the protocol's.
        tile_stride: The step between tiles. By default the protocol's.
        disparity_range: The range of the disparity estimate. By default the protocol's.
        dtype: The autocast dtype of the network.
    """

    protocol: str = "default"
    augmentations: tuple[tuple[float, bool], ...] = ((1.0, False),)
    stacks: tuple[int, ...] | None = None
    tile: int | None = None
    tile_stride: int | None = None
    disparity_range: tuple[float, float] | None = None
    dtype: torch.dtype = torch.float32


def run_inference(
    model: LightFieldNetwork,
    views: Views,
    disparity: Tensor | None,
    settings: InferenceSettings,
    report_progress: Callable[[float], object] = lambda fraction: None,
) -> tuple[Tensor, Tensor | None]:
    """Compute class probabilities by one of the model's protocols.

    Args:
        model: In eval mode.
        views: `[B, N, 3, H, W]`, on the model's device. Unused views are ignored.
        disparity: `[B, H, W]`, or None to estimate it if the model needs it.
        settings: The protocol and its options.
        report_progress: Called with each completed fraction of the work.

    Returns:
        float32 probabilities `[B, C, h, w]`, and the disparity `[B, H, W]` that the model read or
        estimated itself, if any.
    """
    protocol = model.protocol(settings.protocol)
    input_size = views.size
    offsets = select_usable_offsets(views.offsets, model.views_to_read(settings.protocol))
    views = protocol.resize(views.among(offsets))

    disparity_range = settings.disparity_range or protocol.disparity_range
    # A model that can estimate disparity itself receives a map only to restrict its range.
    needs_range = disparity_range is not None and model.takes_disparity and len(offsets) > 1
    if disparity is not None:
        disparity = resize_disparity(disparity, views.size)
    elif model.needs_disparity or needs_range:
        disparity = estimate_input_disparity(model, views, protocol, disparity_range)

    if protocol.reads_whole_grid:
        views = views.among(model.views_to_read() or model.views)
    if protocol.corrects_exposure and not model.any_grid:
        views = correct_dark_views(views)

    runner = _create_runner(model, settings, report_progress)
    has_repeats = len(model.training_views) > 1
    with create_autocast_context(settings.dtype, views.device, repeats=has_repeats):
        probabilities = _average_augmentations(model, runner, views, disparity, settings)

    disparity = disparity if model.needs_disparity else runner.disparity
    return probabilities, None if disparity is None else resize_disparity(disparity, input_size)


def estimate_input_disparity(
    model: LightFieldNetwork,
    views: Views,
    protocol: Protocol,
    disparity_range: tuple[float, float] | None = None,
) -> Tensor:
    """Estimate the disparity that `model` receives under `protocol`.

    Args:
        model: Its `estimate_disparity` is used unless the protocol names another method.
        views: `[B, N, 3, H, W]`.
        protocol: One of the model's protocols.
        disparity_range: By default the protocol's.

    Returns:
        `[B, H, W]`.
    """
    disparity_range = disparity_range or protocol.disparity_range
    if protocol.disparity_method == "learned":
        return model.estimate_disparity(views, disparity_range)
    return estimate_disparity(views, disparity_range, method=protocol.disparity_method)


def _create_runner(
    model: LightFieldNetwork,
    settings: InferenceSettings,
    report_progress: Callable[[float], object],
) -> Runner:
    request = Request(passes=settings.stacks or tuple(range(len(model.training_views))))

    def run_network(views: Views, disparity: Tensor | None) -> Outputs:
        return model.run_network(model.select_views(views), disparity, request)

    def report_pass_progress(pass_fraction: float) -> None:
        report_progress(pass_fraction / len(settings.augmentations))

    return Runner(run_network, settings.tile, settings.tile_stride, report_pass_progress)


def _average_augmentations(
    model: LightFieldNetwork,
    runner: Runner,
    views: Views,
    disparity: Tensor | None,
    settings: InferenceSettings,
) -> Tensor:
    """Return the mean probabilities over the scaled and mirrored passes."""
    protocol = model.protocol(settings.protocol)
    total = None
    for scale, is_mirrored in settings.augmentations:
        pass_views, pass_disparity = protocol.rescale(views, disparity, scale)
        if is_mirrored:
            pass_views = protocol.mirror(pass_views)
            pass_disparity = None if pass_disparity is None else pass_disparity.flip(-1)
            if not model.any_grid:
                pass_views.require(model.views, f"{model.display_name}, once mirrored,")
        probabilities = protocol.probabilities(runner, pass_views, pass_disparity, views.size)
        if is_mirrored:
            probabilities = probabilities.flip(-1)
        if total is None:
            total = probabilities
        else:
            total.add_(resize(probabilities, total.shape[2:]))
    assert total is not None
    pass_count = len(settings.augmentations)
    return total.div_(pass_count) if pass_count > 1 else total
