"""Tensors that are computed and downloaded on first use, within a budget of device memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DEVICE_BUDGET_BYTES = 512 * 2**20
"""The device memory that all unread `LazyTensor`s of the process may occupy together."""

# Maps each instance with inputs on a device to their size in bytes, oldest first.
_device_bytes: weakref.WeakKeyDictionary[LazyTensor, int] = weakref.WeakKeyDictionary()
_budget_lock = threading.Lock()


class LazyTensor:
    """The value of `function(*inputs)`, computed on first use and then cached on the CPU.

    Inputs stay on their device until unread instances exceed `DEVICE_BUDGET_BYTES`. The oldest then
    move to the host, and are uploaded again if the value is requested.

    Args:
        function: Must not capture large device tensors, which the budget would not count.
        *inputs: Its arguments. They must not be modified afterwards.
    """

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self._function = function
        self._devices = [tensor.device for tensor in inputs]
        self._inputs = [_detach_from_batch(tensor) for tensor in inputs]
        self._value: Tensor | None = None
        self._compute_lock = threading.Lock()
        if byte_count := sum(tensor.nbytes for tensor in inputs if not tensor.is_cpu):
            self._reserve_device_memory(byte_count)

    def compute(self) -> Tensor:
        """Return the value on the CPU. Only the first call computes it."""
        with self._compute_lock, torch.no_grad():
            if self._value is None:
                inputs = map(Tensor.to, self._inputs, self._devices)
                self._value = self._function(*inputs).cpu()
                with _budget_lock:
                    _device_bytes.pop(self, None)
                    self._inputs = []
            return self._value

    def _reserve_device_memory(self, byte_count: int) -> None:
        with _budget_lock:
            _device_bytes[self] = byte_count
            excess_bytes = sum(_device_bytes.values()) - DEVICE_BUDGET_BYTES
            for oldest in list(_device_bytes):
                if excess_bytes <= 0:
                    break
                oldest._inputs = [tensor.cpu() for tensor in oldest._inputs]
                excess_bytes -= _device_bytes.pop(oldest)

    def __reduce__(self) -> tuple[Any, ...]:
        # A closure cannot be pickled, so store the value.
        return as_lazy_tensor, (self.compute(),)


def as_lazy_tensor(tensor: Tensor | LazyTensor) -> LazyTensor:
    """Defer the download of a tensor.

    Args:
        tensor: A tensor on any device, or a `LazyTensor`, which is returned unchanged.
    """
    return tensor if isinstance(tensor, LazyTensor) else LazyTensor(Tensor.detach, tensor)


def _detach_from_batch(tensor: Tensor) -> Tensor:
    """Copy a slice of a larger device tensor, since it would retain the full storage."""
    is_slice = not tensor.is_cpu and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.detach().clone() if is_slice else tensor.detach()
