"""Count the device operators and host synchronisations of `predict`, with or without a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lfzoo.core import LightFieldModel

_aten = torch.ops.aten
_OPERATORS_WITHOUT_KERNEL = {_aten._unsafe_view, _aten.empty, _aten.empty_like, _aten.new_empty}
_SYNCHRONISING_OPERATORS = {_aten._local_scalar_dense, _aten.nonzero, _aten.equal}


class OperatorCounter(TorchDispatchMode):
    """Counts what a block dispatches to a device other than the CPU.

    Attributes:
        operator_count: Operators that launch a kernel or a copy. Views of tensors do not.
        synchronisation_count: Operators for which the host waits until the device is idle.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operator_count = 0
        self.synchronisation_count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator, target_device = func.overloadpacket, kwargs.get("device")
        is_download = operator is _aten._to_copy and target_device == torch.device("cpu")
        if is_download and args[0].is_meta:  # it has no values to download
            result = torch.zeros_like(args[0], device="cpu")
        else:
            result = func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        if all(tensor.is_cpu for tensor in tensors):
            return result
        self.operator_count += not func.is_view and operator not in _OPERATORS_WITHOUT_KERNEL
        is_blocking_download = is_download and not kwargs.get("non_blocking")
        self.synchronisation_count += is_blocking_download or operator in _SYNCHRONISING_OPERATORS
        return result


def count_operators(
    model: LightFieldModel, size: tuple[int, int], precision: str = "auto"
) -> OperatorCounter:
    """Count one warm `predict` of a 9x9 light field.

    Args:
        model: On a CUDA device, or on the meta device, which needs no GPU. That has no autocast
            and no fused attention, so its count is an estimate.
        size: The height and width of a view.
        precision: As for `predict`.
    """
    generator = torch.Generator().manual_seed(0)
    lf = torch.randint(256, (3, *size), generator=generator, dtype=torch.uint8).repeat(
        9, 9, 1, 1, 1
    )
    for _ in range(2):  # the first call prepares the model and uploads constants
        with OperatorCounter() as counter:
            model.predict(lf, precision="float32" if model.device.type == "meta" else precision)
    return counter
