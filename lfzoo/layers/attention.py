"""Single-head attention from a feature map to a sequence of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.blocks import is_eager_inference
from lfzoo.ops.image import disable_autocast, split_into_chunks


def to_tokens(features: Tensor) -> Tensor:
    """Reshape `[B, C, h, w]` to `[B, h * w, C]`."""
    return features.flatten(2).mT


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None
) -> Tensor:
    """Compute unscaled dot-product attention with a fused kernel.

    The fused kernels never allocate the full score matrix. They accumulate in float32, so the
    unscaled scores cannot overflow float16.

    Args:
        queries: `[B, Ck, h, w]`.
        keys: `[B, N, Ck]`.
        values: `[B, N, Cv]`.
        key_mask: bool `[B, N]`, True for the tokens to attend to. By default all.

    Returns:
        `[B, Cv, h, w]`.
    """
    # The flash kernels need keys and values of one width, at most 256 on CUDA. Wider values are
    # therefore split into heads that all have the same queries and keys.
    key_width, value_width = keys.shape[2], values.shape[2]
    if padding := -value_width % key_width:
        values = F.pad(values, [0, padding])
    v = values.unflatten(2, (-1, key_width)).transpose(1, 2).contiguous()
    q = torch.stack([to_tokens(queries)] * v.shape[1], dim=1).contiguous()
    k = torch.stack([keys] * v.shape[1], dim=1).contiguous()
    mask = None if key_mask is None else key_mask[:, None, None]
    output = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=1.0)
    output = output.transpose(1, 2).flatten(2)[..., :value_width]
    return output.unflatten(1, queries.shape[2:]).permute(0, 3, 1, 2)


class Attention(nn.Module):
    """`compute_attention` as a layer, for large feature maps."""

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        return compute_attention(queries, keys, values, key_mask)

    def for_inference(self) -> nn.Module:
        return _ChunkedAttention() if type(self) is Attention else self


class _ChunkedAttention(nn.Module):
    """On a CPU, processes the keys in chunks with oneDNN, which is faster than the fused kernel."""

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        if queries.device.type != "cpu" or not is_eager_inference() or keys.dtype == torch.float16:
            return compute_attention(queries, keys, values, key_mask)
        outputs = []
        for index, query_tokens in enumerate(to_tokens(queries).contiguous()):
            selected = index if key_mask is None else (index, key_mask[index])
            outputs.append(_attend_in_chunks(query_tokens, keys[selected], values[selected]))
        output = torch.stack(outputs).to(values.dtype)
        return output.unflatten(1, queries.shape[2:]).permute(0, 3, 1, 2)


def _attend_in_chunks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute one sample's attention with an online softmax. Not differentiable."""
    # Unscaled scores are large, so they stay in float32; only the softmax weights are rounded.
    queries = queries.float()
    output = queries.new_zeros(len(queries), values.shape[1])
    max_score = queries.new_full((len(queries), 1), -torch.inf)
    weight_sum = queries.new_zeros(len(queries), 1)
    for chunk in split_into_chunks(len(keys), len(queries), queries, 2**22):
        with disable_autocast(queries):
            scores = _multiply_transposed(queries, keys[chunk].float())
        new_max_score = torch.maximum(max_score, scores.amax(1, keepdim=True))
        correction = (max_score - new_max_score).exp()
        max_score = new_max_score
        # Clamped, because arithmetic on denormal numbers is very slow.
        weights = scores.sub_(max_score).clamp_(min=-60).exp_()
        weight_sum = weight_sum * correction + weights.sum(1, keepdim=True)
        update = _multiply_transposed(weights.to(values.dtype), values[chunk].T.contiguous())
        output.mul_(correction).add_(update)
    return output.div_(weight_sum)


def _multiply_transposed(x: Tensor, y: Tensor) -> Tensor:
    """Compute `x @ y.T` as a convolution: on AMD CPUs, oneDNN is twice as fast as the BLAS."""
    return F.conv2d(x[None, None].permute(0, 3, 1, 2), y[..., None, None])[0, :, 0].T
