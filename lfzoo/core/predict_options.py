"""The options of `model.predict`, and their validation."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from lfzoo.arguments import validate_integer, validate_number
from lfzoo.core.inference import InferenceSettings
from lfzoo.core.network import LightFieldNetwork
from lfzoo.core.precision import parse_precision, select_auto_dtype
from lfzoo.errors import LFZooTypeError, LFZooValueError, format_close_matches
from lfzoo.io.disparity_maps import read_disparity

_MIN_TILE_SIZE = 32
_BOOLEAN_OPTIONS = ("flip", "multi_scale", "all_views", "stream", "return_exceptions")


class PredictOptions(TypedDict, total=False):
    """The options of `model.predict`.

    Attributes:
        disparity: `[H, W]` in pixels per view step, or a `.npy`, `.pfm` or `.tif` file of it. By
            default estimated.
        disparity_range: `(minimum, maximum)` for that estimate.
        scales: Factors from 0.1 to 4, over which the probabilities are averaged.
        flip: Also average over the mirrored scene.
        multi_scale: Use the protocol's scales, each with and without mirroring.
        precision: `auto`, `float32`, `float16` or `bfloat16`.
        tile: The tile size, in pixels.
        tile_stride: The step between tiles.
        stacks: For a model with several sets of views, how many to run, or their indices.
        protocol: The name of one of `model.protocols`.
        all_views: Also label every other view, in `view_labels`.
        grid: As for `read_light_field`.
        centre: The row and column, from 0, of the view to label.
        orientation: As for `read_light_field`.
        progress: Called with each completed fraction of the work. The fractions sum to 1, or in a
            stream to 1 for each light field.
        stream: Treat the input as an iterable of light fields, and yield the results in order.
        return_exceptions: In a stream, yield a light field's `LFZooError` instead of raising it.
    """

    disparity: Any
    disparity_range: tuple[float, float] | None
    scales: Sequence[float]
    flip: bool
    multi_scale: bool
    precision: str | torch.dtype
    tile: int | None
    tile_stride: int | None
    stacks: int | Sequence[int] | None
    protocol: str
    all_views: bool
    grid: tuple[int, int] | None
    centre: tuple[int, int] | None
    orientation: str
    progress: Callable[[float], object] | None
    stream: bool
    return_exceptions: bool


def parse_predict_options(model: LightFieldNetwork, options: PredictOptions) -> InferenceSettings:
    """Validate `options` for `model`. The reader validates `grid`, `centre` and `orientation`.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If its value is invalid.
    """
    _validate_option_types(dict(options))
    protocol_name = options.get("protocol", "default")
    protocol = model.protocol(protocol_name)
    is_multi_scale = options.get("multi_scale", False)
    default_scales = protocol.scales if is_multi_scale else (1.0,)
    scales = [
        validate_number("scales", scale, 0.1, 4)
        for scale in _to_list("scales", options.get("scales", default_scales))
    ]
    scales.sort(key=lambda scale: abs(scale - 1))  # the first pass sets the output's resolution
    flips = (False, True) if is_multi_scale or options.get("flip") else (False,)
    tile, tile_stride = _parse_tile(options.get("tile"), options.get("tile_stride"))
    precision = options.get("precision", "auto")
    return InferenceSettings(
        protocol=protocol_name,
        augmentations=tuple((scale, flip) for scale in scales for flip in flips),
        stacks=_parse_stacks(model, options.get("stacks")),
        tile=tile,
        tile_stride=tile_stride,
        disparity_range=_parse_disparity_range(options.get("disparity_range")),
        dtype=select_auto_dtype(model) if precision == "auto" else parse_precision(precision),
    )


def load_input_disparity(disparity: Any, size: tuple[int, int]) -> Tensor:
    """Return a copy of the option `disparity` as float32 `[1, *size]`."""
    if isinstance(disparity, str | os.PathLike):
        disparity = read_disparity(disparity)
    elif not isinstance(disparity, Tensor):
        try:
            disparity = torch.from_numpy(np.array(disparity, dtype=np.float32))
        except (ValueError, TypeError) as error:
            raise LFZooTypeError(
                f"disparity must be an array [H, W] or a path, got {type(disparity).__name__}"
            ) from error
    if tuple(disparity.shape) not in (size, (1, *size)):
        raise LFZooValueError(
            f"disparity must have the views' size, {list(size)}, but got {list(disparity.shape)}"
        )
    if not disparity.isfinite().all():
        raise LFZooValueError("disparity contains NaN or infinity; fill those pixels, or omit it")
    return disparity.detach().to(torch.float32, copy=True).reshape(1, *size)


def _validate_option_types(options: dict[str, Any]) -> None:
    valid_names = PredictOptions.__optional_keys__
    for name, value in options.items():
        if name not in valid_names:
            close_matches = format_close_matches(name, valid_names)
            raise LFZooTypeError(f"predict has no option {name!r}; the nearest are {close_matches}")
        if name in _BOOLEAN_OPTIONS and (np.ndim(value) or value not in (True, False, None)):
            raise LFZooTypeError(f"{name} must be True or False, got {name}={value!r}")
    progress = options.get("progress")
    if progress is not None and not callable(progress):
        raise LFZooTypeError(
            f"progress must be a function of the completed fraction, got progress={progress!r}"
        )
    if options.get("return_exceptions") and not options.get("stream"):
        raise LFZooValueError("return_exceptions=True requires stream=True")


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0


def _to_list(name: str, values: Any) -> list[Any]:
    if _is_scalar(values) or isinstance(values, str):
        raise LFZooTypeError(f"{name} must be a sequence of numbers, got {name}={values!r}")
    if items := list(values):
        return items
    raise LFZooValueError(f"{name} must not be empty, got {name}={values!r}")


def _parse_tile(tile_size: Any, tile_stride: Any) -> tuple[int | None, int | None]:
    if tile_size is not None:
        tile_size = validate_integer("tile", tile_size, _MIN_TILE_SIZE)
    if tile_stride is not None:
        tile_stride = validate_integer("tile_stride", tile_stride, 1)
        if tile_size is not None and tile_stride > tile_size:
            raise LFZooValueError(
                f"tile_stride must be between 1 and tile={tile_size}, got tile_stride={tile_stride}"
            )
    return tile_size, tile_stride


def _parse_stacks(model: LightFieldNetwork, stack_selection: Any) -> tuple[int, ...] | None:
    if stack_selection is None:
        return None
    if _is_scalar(stack_selection):
        indices: Sequence[int] = range(validate_integer("stacks", stack_selection, 1))
    else:
        indices = [validate_integer("stacks", i, 0) for i in _to_list("stacks", stack_selection)]
    stack_count = len(model.training_views)
    if any(index >= stack_count for index in indices):
        raise LFZooValueError(
            f"{model.display_name} has {stack_count} stacks, but got stacks={stack_selection!r}; "
            "pass how many to run, or a list of their indices from 0"
        )
    return tuple(indices)


def _parse_disparity_range(disparity_range: Any) -> tuple[float, float] | None:
    if disparity_range is None:
        return None
    values = _to_list("disparity_range", disparity_range)
    limits = [validate_number("disparity_range", value) for value in values]
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise LFZooValueError(
            f"disparity_range must be (minimum, maximum), got disparity_range={disparity_range!r}"
        )
    return limits[0], limits[1]
