"""The Mix Transformer (MiT), SegFormer's encoder (Xie et al., NeurIPS 2021)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import DropPath, LayerNorm2d
from torch import Tensor, nn

from lfzoo.errors import LFZooValueError
from lfzoo.layers.backbone import Backbone
from lfzoo.layers.vit_attention import dispatch_attention
from lfzoo.models.cmnext.layers import (
    MixFeedForward,
    create_conv,
    create_linear,
    merge_heads,
    split_heads,
)

MIN_IMAGE_SIZE = 29
"""With a smaller height or width, the first stage's attention would have no keys."""

# Each stage's channels and number of blocks.
_VARIANTS = {
    "mit_b0": ((32, 64, 160, 256), (2, 2, 2, 2)),
    "mit_b1": ((64, 128, 320, 512), (2, 2, 2, 2)),
    "mit_b2": ((64, 128, 320, 512), (3, 4, 6, 3)),
    "mit_b3": ((64, 128, 320, 512), (3, 4, 18, 3)),
    "mit_b4": ((64, 128, 320, 512), (3, 8, 27, 3)),
    "mit_b5": ((64, 128, 320, 512), (3, 6, 40, 3)),
    "mit_test": ((8, 16, 20, 32), (1, 1, 1, 1)),
}
_STRIDES = (4, 2, 2, 2)
_HEAD_COUNTS = (1, 2, 5, 8)
_REDUCTION_RATIOS = (8, 4, 2, 1)
_MAX_DROP_RATE = 0.1


@dataclass(frozen=True)
class StageConfig:
    """The dimensions of one of the four stages, which all branches share.

    Attributes:
        reduction_ratio: The factor by which attention downsamples its keys and values.
        drop_rates: The stochastic depth of each block.
    """

    in_channels: int
    channels: int
    stride: int
    head_count: int
    reduction_ratio: int
    drop_rates: tuple[float, ...]

    def create_embedding(self) -> nn.Conv2d:
        """Create the convolution that embeds overlapping patches."""
        return create_conv(self.in_channels, self.channels, 2 * self.stride - 1, self.stride)


def get_stage_configs(backbone: str) -> list[StageConfig]:
    """Return the four stages of the MiT named `backbone`."""
    if backbone not in _VARIANTS:
        raise LFZooValueError(
            f"backbone must be one of {', '.join(_VARIANTS)}, got backbone={backbone!r}"
        )
    channels, depths = _VARIANTS[backbone]
    block_count = sum(depths)
    drop_rates = (_MAX_DROP_RATE * index / (block_count - 1) for index in range(block_count))
    return [
        StageConfig(
            in_channels=channels[index - 1] if index else 3,
            channels=channels[index],
            stride=_STRIDES[index],
            head_count=_HEAD_COUNTS[index],
            reduction_ratio=_REDUCTION_RATIOS[index],
            drop_rates=tuple(islice(drop_rates, depth)),
        )
        for index, depth in enumerate(depths)
    ]


class EfficientAttention(nn.Module):
    """Self-attention whose keys and values come from a downsampled feature map."""

    def __init__(self, channels: int, head_count: int, reduction_ratio: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attend: Callable[..., Tensor] = F.scaled_dot_product_attention
        self.query = create_linear(channels, channels)
        self.shrink = nn.Sequential()
        if reduction_ratio > 1:
            self.shrink.append(create_conv(channels, channels, reduction_ratio, reduction_ratio))
            self.shrink.append(LayerNorm2d(channels, eps=1e-5))
        self.key_value = create_linear(channels, 2 * channels)
        self.output = create_linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        queries = self.query(x)
        keys, values = self.key_value(self.shrink(x)).chunk(2, dim=1)
        attended = self.attend(*(split_heads(y, self.head_count) for y in (queries, keys, values)))
        return self.output(merge_heads(attended, x.shape[2:]))

    def for_inference(self) -> nn.Module:
        self.attend = dispatch_attention
        return self


class TransformerBlock(nn.Module):
    """A pre-norm block of attention and a feed-forward layer."""

    def __init__(self, config: StageConfig, drop_rate: float, eps: float) -> None:
        super().__init__()
        channels = config.channels
        self.norm1 = LayerNorm2d(channels, eps=eps)
        self.attention = EfficientAttention(channels, config.head_count, config.reduction_ratio)
        self.norm2 = LayerNorm2d(channels, eps=eps)
        self.feed_forward = MixFeedForward(channels, 4 * channels)
        self.drop = DropPath(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.feed_forward(self.norm2(x)))


class MitStage(nn.Module):
    """A patch embedding, which downsamples its input, and transformer blocks."""

    def __init__(self, config: StageConfig, eps: float) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            config.create_embedding(), LayerNorm2d(config.channels, eps=1e-5)
        )
        self.blocks = nn.Sequential(
            *(TransformerBlock(config, drop_rate, eps) for drop_rate in config.drop_rates)
        )
        self.norm = LayerNorm2d(config.channels, eps=eps)

    def encode(self, x: Tensor) -> Tensor:
        """Run the blocks on the output of `embed`."""
        return self.norm(self.blocks(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.encode(self.embed(x))


class _StageList(nn.ModuleList):
    pretrained_cfg: ClassVar = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


class MixTransformer(Backbone):
    """A MiT. `net` is the list of its stages, so that a model can insert layers between them.

    Args:
        name: The variant, such as `mit_b4`.
        stage_configs: From `get_stage_configs`.
        eps: That of the layer norms in the blocks and at the end of each stage.
        frozen: Whether the weights are fixed.
    """

    def __init__(
        self, name: str, stage_configs: Sequence[StageConfig], eps: float, frozen: bool
    ) -> None:
        super().__init__(name, _StageList(MitStage(config, eps) for config in stage_configs))
        self.stage_channels = [config.channels for config in stage_configs]
        self.channels = self.stage_channels[-1]
        self.stride = 32
        self.built_frozen = frozen
        self.freeze(frozen)

    def stages(self, pictures: Tensor) -> list[Tensor]:
        x = self.normalise_images(pictures)
        features = []
        for stage in self.net:
            x = stage(x)
            features.append(x)
        return features

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]
