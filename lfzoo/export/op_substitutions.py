"""ONNX translations for operators whose default ones ONNX Runtime runs slowly, or rejects."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18

op: Any = opset18  # its annotations do not describe traced values


def translate_softmax(x: Any, dim: int, dtype: int = -1) -> Any:
    """Expand a softmax over an inner axis, for which the runtime would transpose twice."""
    if dtype not in (None, -1):
        x = op.Cast(x, to=dtype)
    rank = len(x.shape)
    if dim % rank == rank - 1:
        return op.Softmax(x, axis=-1)
    axes = op.Constant(value_ints=[dim])
    powers = op.Exp(op.Sub(x, op.ReduceMax(x, axes)))
    return op.Div(powers, op.ReduceSum(powers, axes))


def translate_layer_norm(
    x: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Cast the parameters to the dtype of `x`: autocast mixes dtypes, which ONNX forbids."""
    if weight is None:
        weight = op.Expand(op.Constant(value_float=1.0), op.Constant(value_ints=normalized_shape))
    parameters = [op.CastLike(tensor, x) for tensor in (weight, bias) if tensor is not None]
    return op.LayerNormalization(x, *parameters, axis=-len(normalized_shape), epsilon=eps)[0]


TRANSLATION_TABLE: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.softmax.int: translate_softmax,
    torch.ops.aten.layer_norm.default: translate_layer_norm,
}
