"""Convolution, normalisation and classifier blocks."""

import copy
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from lfzoo.layers.winograd import WinogradConv2d


def is_eager_inference() -> bool:
    """Return whether neither autograd nor a compiler is recording the operators."""
    return not torch.is_grad_enabled() and not torch.compiler.is_compiling()


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes faster in bfloat16 than in float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return False
    # Intel's AVX-512 bfloat16 is no faster than float32. Only AMD's CPUs have SSE4a.
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or (features.get("avx512_bf16") and features.get("sse4a")))


class BatchNorm2d(nn.BatchNorm2d):
    """A batch norm that also trains on one value per channel, such as one pooled image."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == x.shape[1] and not _is_distributed():
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(x)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class ConvNormAct(nn.Sequential):
    """A convolution without bias, a batch norm and a ReLU. An odd kernel is padded by half."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
    ) -> None:
        padding = kernel_size // 2 if kernel_size % 2 else 0
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        layers = OrderedDict(conv=conv, bn=BatchNorm2d(out_channels), act=nn.ReLU(inplace=True))
        super().__init__(layers)

    def for_inference(self) -> nn.Module:
        layers: list[Any] = list(self)
        if (
            len(layers) > 1
            and can_fold_norm(*layers[:2])
            and WinogradConv2d.supports_layer(layers[0])
        ):
            self[0] = WinogradConv2d(fold_norm(*layers[:2]))
            self[1] = nn.Identity()
        return self


def can_fold_norm(conv: Any, norm: Any) -> bool:
    """Return whether `conv` is a standard convolution and `norm` a standard batch norm."""
    return (
        type(conv) in (nn.Conv2d, nn.Conv3d)
        and type(norm) in (BatchNorm2d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        and norm.running_var is not None
    )


def fold_norm(conv: Any, norm: Any) -> nn.Conv2d:
    """Fold a batch norm into the preceding convolution.

    Args:
        conv: The convolution. It is not modified.
        norm: The batch norm, whose running statistics are used.

    Returns:
        A new convolution that computes `norm(conv(x))`.
    """
    folded = copy.copy(conv)
    folded._parameters = {}
    folded.weight, folded.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    return folded


class Classifier(nn.Conv2d):
    """Channel dropout and a 1x1 convolution. `set_classes` resizes every layer of this type."""

    def __init__(self, in_channels: int, num_classes: int, dropout: float = 0.1) -> None:
        super().__init__(in_channels, num_classes, 1)
        self.dropout = dropout

    def reset_parameters(self) -> None:
        assert self.bias is not None
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.dropout2d(x, self.dropout, self.training))


def create_projection(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    """Create a 1x1 `ConvNormAct` followed by a 3x3 one.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of both layers' outputs.
        stride: The stride of the 3x3 convolution.

    Returns:
        A module from `[B, in_channels, h, w]` to `[B, out_channels, h / stride, w / stride]`.
    """
    return nn.Sequential(
        ConvNormAct(in_channels, out_channels, 1),
        ConvNormAct(out_channels, out_channels, 3, stride),
    )


def create_auxiliary_head(in_channels: int, width: int, num_classes: int) -> nn.Sequential:
    """Create a head that supervises an intermediate feature map.

    Args:
        in_channels: The channels of that feature map.
        width: The channels of the head's 3x3 convolution.
        num_classes: The number of classes.

    Returns:
        A module from `[B, in_channels, h, w]` to logits `[B, num_classes, h, w]`.
    """
    return nn.Sequential(ConvNormAct(in_channels, width, 3), Classifier(width, num_classes))


def create_channel_gate(channels: int, hidden_channels: int) -> nn.Sequential:
    """Create the two layers of a squeeze-and-excitation gate.

    Args:
        channels: The channels of the gated features.
        hidden_channels: The channels between the two layers.

    Returns:
        A module from pooled features `[B, channels, 1, 1]` to weights in 0..1 of that shape.
    """
    return nn.Sequential(
        nn.Conv2d(channels, hidden_channels, 1),
        nn.ReLU(),
        nn.Conv2d(hidden_channels, channels, 1),
        nn.Sigmoid(),
    )
