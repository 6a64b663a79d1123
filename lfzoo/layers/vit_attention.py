"""Multi-head attention for CPUs on which torch's fused bfloat16 kernel is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import Tensor, nn

from lfzoo.layers.blocks import has_native_bfloat16, is_eager_inference

_QUERIES_PER_BLOCK = 512  # their scores fit in the CPU cache


def attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute scaled dot-product attention, one head and one block of queries at a time.

    Args:
        queries: `[B, heads, M, C]`.
        keys: `[B, heads, N, C]`.
        values: `[B, heads, N, C]`.

    Returns:
        `[B, heads, M, C]`.
    """
    # Centring the keys leaves the softmax unchanged, and smaller scores have less rounding error.
    keys = (keys - keys.mean(2, keepdim=True)) * keys.shape[3] ** -0.5
    heads = zip(*(x.flatten(0, 1).contiguous() for x in (queries, keys, values)), strict=True)
    outputs = []
    for q, k, v in heads:
        outputs += [(block @ k.T).softmax(1) @ v for block in q.split(_QUERIES_PER_BLOCK)]
    return torch.cat(outputs).unflatten(0, queries.shape[:3])


def dispatch_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Call `attend_in_blocks` or torch's fused kernel, whichever is faster for these inputs.

    Args:
        queries: `[B, heads, M, C]`.
        keys: `[B, heads, N, C]`.
        values: `[B, heads, N, C]`.

    Returns:
        `[B, heads, M, C]`.
    """
    # Without AMX, the fused kernel does not use a CPU's bfloat16 instructions.
    if (
        queries.device.type == "cpu"
        and queries.dtype == torch.bfloat16
        and is_eager_inference()
        and has_native_bfloat16(queries.device)
        and not torch.cpu.get_capabilities().get("amx_tile")
    ):
        return attend_in_blocks(queries, keys, values)
    return F.scaled_dot_product_attention(queries, keys, values)


class BlockwiseAttention(nn.Module):
    """Runs a timm attention layer with `dispatch_attention`, in a model prepared for inference."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    @staticmethod
    def supports_layer(layer: nn.Module) -> bool:
        """Return whether `layer` is timm's `Attention` without optional submodules."""
        return type(layer) is Attention and all(
            isinstance(child, nn.Identity | nn.Dropout)
            for name, child in layer.named_children()
            if name not in ("qkv", "proj")
        )

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        layer = self.layer
        if attn_mask is not None or any(options.values()):
            return layer(x, attn_mask=attn_mask, **options)
        qkv = layer.qkv(x).unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return layer.proj(dispatch_attention(*qkv.unbind()).transpose(1, 2).flatten(2))
