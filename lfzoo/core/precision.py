"""Select the device and the floating-point format in which a model runs."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lfzoo.core.network import LightFieldNetwork
from lfzoo.errors import LFZooValueError
from lfzoo.layers.blocks import has_native_bfloat16

_DTYPES = {
    "float32": torch.float32, "fp32": torch.float32,
    "float16": torch.float16, "fp16": torch.float16,
    "bfloat16": torch.bfloat16, "bf16": torch.bfloat16,
}  # fmt: skip
_tf32_lock = threading.RLock()


def parse_precision(precision: str | torch.dtype) -> torch.dtype:
    """Return the dtype of a precision other than `auto`."""
    name = str(precision).removeprefix("torch.")
    if name not in _DTYPES:
        raise LFZooValueError(
            f"precision must be auto, float32, float16 or bfloat16, got precision={precision!r}"
        )
    return _DTYPES[name]


def select_auto_dtype(model: LightFieldNetwork) -> torch.dtype:
    """Return a 16-bit dtype if `model` allows one and its device is faster in it, else float32."""
    if model.lower_precision and model.device.type == "cuda":
        return torch.float16  # every GPU has it, and it has three more mantissa bits than bfloat16
    if model.lower_precision is True and has_native_bfloat16(model.device):
        return torch.bfloat16
    return torch.float32


def create_autocast_context(
    dtype: torch.dtype, device: torch.device, *, repeats: bool = False
) -> AbstractContextManager[object]:
    """Return a context that runs a float32 model in `dtype`.

    Args:
        dtype: With float32, the context does nothing.
        device: The model's device.
        repeats: Whether layers run more than once, so that caching their cast weights pays off.
    """
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=repeats)


def create_bfloat16_context(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled if `device` would emulate it."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop CUDA from rounding float32 products to TF32, and restore the settings afterwards."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    # The settings are global, so two threads must not restore each other's.
    with _tf32_lock:
        tf32_backends = [backend for backend in backends if backend.fp32_precision == "tf32"]
        try:
            for backend in tf32_backends:
                backend.fp32_precision = "ieee"
            yield
        finally:
            for backend in tf32_backends:
                backend.fp32_precision = "tf32"


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`; by default CUDA if it is available, else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise LFZooValueError(
            f"cannot use the device {name!r} ({error}); try --device cpu"
        ) from error
    return device
