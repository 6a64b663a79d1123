"""The basic layers of CMNeXt and OAFuser. All operate on feature maps `[B, C, h, w]`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import skip_init

from lfzoo.ops.image import split_into_chunks


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, **options: Any
) -> nn.Conv2d:
    """Create a convolution with He's fan-out initialisation. An odd kernel is padded by half.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The kernel's height and width.
        stride: The stride along both axes.
        **options: Passed to `nn.Conv2d`.
    """
    std = math.sqrt(2 / out_channels) / kernel_size
    padding = kernel_size // 2 if kernel_size % 2 else 0
    return _create_layer(std, in_channels, out_channels, kernel_size, stride, padding, **options)


def create_depthwise_conv(channels: int, kernel_size: int) -> nn.Conv2d:
    """Create a convolution with one group for each channel."""
    return create_conv(channels, channels, kernel_size, groups=channels)


def create_linear(in_channels: int, out_channels: int, bias: bool = True) -> nn.Conv2d:
    """Create a 1x1 convolution, initialised like a transformer's linear layer."""
    return _create_layer(0.02, in_channels, out_channels, 1, bias=bias)


def _create_layer(std: float, *args: int, **options: Any) -> nn.Conv2d:
    conv = skip_init(nn.Conv2d, *args, device=torch.get_default_device(), **options)
    nn.init.normal_(conv.weight, std=std)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def contains_only(module: nn.Module, *layer_types: type) -> bool:
    """Return whether every submodule has one of `layer_types`, so that a user replaced none."""
    return all(type(child) in layer_types for child in module.modules() if child is not module)


class MixFeedForward(nn.Module):
    """SegFormer's feed-forward layer, whose depthwise convolution replaces a position encoding."""

    def __init__(
        self,
        channels: int,
        hidden_channels: int,
        create_layer: Callable[[int, int], nn.Conv2d] = create_linear,
    ) -> None:
        super().__init__()
        self.expand = create_layer(channels, hidden_channels)
        self.mix = create_depthwise_conv(hidden_channels, 3)
        self.activation = nn.GELU()
        self.contract = create_layer(hidden_channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.activation(self.mix(self.expand(x))))

    def for_inference(self) -> nn.Module:
        return ChunkedFeedForward(self) if contains_only(self, nn.Conv2d, nn.GELU) else self


class ChunkedFeedForward(nn.Module):
    """A `MixFeedForward` that processes a chunk of rows at a time.

    On a CPU, allocating the full hidden feature map takes longer than the arithmetic.
    """

    def __init__(self, module: MixFeedForward) -> None:
        super().__init__()
        self.hidden_channels = module.expand.out_channels
        self.layers = nn.Sequential(module.expand, module.mix, module.activation, module.contract)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        outputs = []
        for rows in split_into_chunks(height, batch_size * width * self.hidden_channels, x):
            top = max(rows.start - 1, 0)  # the depthwise convolution needs one row of overlap
            output = self.layers(x[:, :, top : rows.stop + 1])
            outputs.append(output[:, :, rows.start - top : rows.stop - top])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


class Scramble(nn.Module):
    """Reinterprets a sample's values in CHW order as values in HWC order.

    The authors' programs reshape where they should transpose, and their checkpoints were trained
    that way. The resulting permutation depends on the size of the feature map.
    """

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        return x.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)


def split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape `[B, C, h, w]` to tokens `[B, head_count, h * w, C / head_count]`."""
    return x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (head_count, -1)).transpose(1, 2)


def merge_heads(x: Tensor, size: torch.Size) -> Tensor:
    """Invert `split_heads` for a feature map of `size` (h, w)."""
    return x.transpose(1, 2).flatten(2).unflatten(1, size).permute(0, 3, 1, 2)
