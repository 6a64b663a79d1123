"""Reject input to `forward` that would give a wrong result, without synchronising a GPU."""

from collections import deque
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lfzoo.classes import IGNORE
from lfzoo.errors import LFZooTypeError, LFZooValueError
from lfzoo.ops.views import Views

ValueChecks = dict[str, Tensor]
"""Error messages, each with a boolean scalar that is true if the check failed."""

# Bicubic resizing and added noise overshoot slightly; normalised pixels reach -2.
_RANGE_MARGIN = 0.25

_pending_checks: WeakKeyDictionary[nn.Module, deque[tuple[Tensor, list[str]]]] = WeakKeyDictionary()
"""For each model, the latest failure flags that are being copied from a GPU, and their messages."""


def validate_map_shape(name: str, values: Tensor, views: Views) -> None:
    """Check that the argument `name` is one `[H, W]` map for each light field of `views`."""
    expected_shape = [views.pixels.shape[0], *views.size]
    if isinstance(values, Tensor) and list(values.shape) == expected_shape:
        return
    expected = f"expected {name} as a tensor of shape {expected_shape}, [B, H, W]"
    if isinstance(values, Tensor):
        raise LFZooValueError(f"{expected}, but got {list(values.shape)}")
    raise LFZooTypeError(f"{expected}, but got {type(values).__name__}")


def validate_disparity(disparity: Tensor, views: Views) -> None:
    """Reject a disparity of the wrong shape, or labels that were passed as the disparity."""
    validate_map_shape("disparity", disparity, views)
    if not disparity.is_floating_point():
        raise LFZooTypeError(
            f"the second argument is the disparity, in floats, but got {disparity.dtype}; "
            "pass labels by name: model(lf, labels=labels)"
        )


def check_pixel_range(views: Views) -> ValueChecks:
    """Check that float pixels lie in 0..1."""
    if not views.pixels.is_floating_point():
        return {}
    minimum, maximum = views.pixels.detach().aminmax()
    message = (
        "float views must lie in 0..1, but these do not; divide by 255 or pass uint8, "
        "clamp after adding noise, and do not normalise: the model does that itself"
    )
    return {message: ~((minimum >= -_RANGE_MARGIN) & (maximum <= 1 + _RANGE_MARGIN))}


def check_label_range(labels: Tensor, class_count: int) -> tuple[Tensor, ValueChecks]:
    """Return `labels` as int64 with invalid values ignored, and the check that there are none."""
    indices = labels.long()
    is_in_range = ((indices >= 0) & (indices < class_count)) | (indices == IGNORE)
    is_valid = is_in_range & (indices == labels)
    message = (
        f"labels must be integers from 0 to {class_count - 1}, or {IGNORE} for unknown, but "
        "contain other values; count classes from 0, or pass class_names to the model"
    )
    return indices.where(is_valid, IGNORE), {message: ~is_valid.all()}


def raise_input_errors(model: nn.Module, value_checks: ValueChecks, result: Tensor) -> Tensor:
    """Raise for the first of `value_checks` that failed; otherwise return `result`.

    Reading a flag from a GPU would stall it. There `result` becomes NaN at once, and the error is
    raised when the flag has arrived: in this call, or in a later one.
    """
    if not value_checks or result.is_meta or torch.compiler.is_exporting():
        return result
    failure_flags = torch.stack(list(value_checks.values()))
    if result.is_cuda or torch.compiler.is_compiling():
        result = result + torch.where(failure_flags.any(), torch.nan, 0.0)
    if torch.compiler.is_compiling():
        return result
    if not result.is_cuda:
        _raise_first_failure(failure_flags, list(value_checks))
    elif not torch.cuda.is_current_stream_capturing():
        host_flags = torch.zeros(len(value_checks), dtype=torch.bool, device="cpu").pin_memory()
        pending = _pending_checks.setdefault(model, deque(maxlen=16))
        pending.append((host_flags.copy_(failure_flags, non_blocking=True), list(value_checks)))
        for flags, messages in list(pending):
            if flags.any():
                pending.clear()
                _raise_first_failure(flags, messages)
    return result


def _raise_first_failure(failure_flags: Tensor, error_messages: list[str]) -> None:
    for has_failed, message in zip(failure_flags.tolist(), error_messages, strict=True):
        if has_failed:
            raise LFZooValueError(message)
