"""The context modules of PSPNet and OCR."""

import torch
from torch import Tensor, nn

from lfzoo.layers.attention import compute_attention, to_tokens
from lfzoo.layers.blocks import ConvNormAct
from lfzoo.ops.image import resize


def compute_adaptive_mean(features: Tensor, bin_count: int) -> Tensor:
    """Compute adaptive average pooling as matrix products, which ONNX supports at any size.

    Args:
        features: `[B, C, h, w]`.
        bin_count: The output's height and width.

    Returns:
        `[B, C, bin_count, bin_count]`.
    """
    height, width = features.shape[2:]
    rows = _build_pooling_matrix(height, bin_count, features.device).to(features.dtype)
    columns = _build_pooling_matrix(width, bin_count, features.device).to(features.dtype)
    row_means = (rows @ features.permute(0, 2, 3, 1).flatten(2)).unflatten(2, (width, -1))
    return (columns @ row_means).permute(0, 3, 1, 2)


def _build_pooling_matrix(length: int, bin_count: int, device: torch.device) -> Tensor:
    """Return the `[bin_count, length]` weights of adaptive pooling along one axis."""
    bins = torch.arange(bin_count, device=device)[:, None]
    positions = torch.arange(length, device=device)
    starts = bins * length // bin_count
    stops = ((bins + 1) * length + bin_count - 1) // bin_count
    return ((positions >= starts) & (positions < stops)) / (stops - starts)


class PyramidPooling(nn.Module):
    """PSPNet's module: fuses the features with their means over grids of 1, 2, 3 and 6 bins."""

    BIN_COUNTS = (1, 2, 3, 6)

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(ConvNormAct(in_channels, width, 1) for _ in self.BIN_COUNTS)
        self.fuse = ConvNormAct(in_channels + len(self.BIN_COUNTS) * width, width, 3)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [
            resize(level(compute_adaptive_mean(features, bin_count)), features.shape[2:])
            for level, bin_count in zip(self.levels, self.BIN_COUNTS, strict=True)
        ]
        return self.fuse(torch.cat([features, *pooled], dim=1))


class ObjectContext(nn.Module):
    """OCR's module: each pixel attends to the mean feature of each class's region."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        key_width = width // 2
        self.reduce = ConvNormAct(in_channels, width, 3)
        self.query, self.key = (
            nn.Sequential(ConvNormAct(width, key_width, 1), ConvNormAct(key_width, key_width, 1))
            for _ in range(2)
        )
        self.value = ConvNormAct(width, key_width, 1)
        self.expand = ConvNormAct(key_width, width, 1)
        self.fuse = ConvNormAct(2 * width, width, 1)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        features = self.reduce(features)
        class_means = (logits.flatten(2).softmax(2) @ to_tokens(features)).mT[..., None]
        keys = to_tokens(self.key(class_means))
        values = to_tokens(self.value(class_means))
        context = compute_attention(self.query(features), keys / keys.shape[2] ** 0.5, values)
        return self.fuse(torch.cat([self.expand(context), features], dim=1))
