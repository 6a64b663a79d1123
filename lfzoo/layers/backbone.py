"""timm models as dense feature extractors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import timm
import torch
from timm.models.hrnet import HighResolutionModule
from torch import Tensor, nn

from lfzoo.errors import LFZooValueError, format_close_matches
from lfzoo.ops.image import disable_autocast, resize, resize_pixels
from lfzoo.ops.views import to_float

# The papers' backbones. Their ResNets have a stem of three layers.
RESNET50 = "resnet50c.gluon_in1k"
RESNET101 = "resnet101c.gluon_in1k"
HRNET48 = "hrnet_w48.ms_in1k"

_is_initialisation_skipped = ContextVar("is_initialisation_skipped", default=False)


class Backbone(nn.Module):
    """Maps RGB images `[B, 3, H, W]`, uint8 or 0..1, to one feature map `[B, channels, h, w]`.

    `net` has timm's parameter names, so published weights load into it unchanged.

    Attributes:
        channels: The channel count of the output of `forward`.
        stride: The stride of that output, in pixels.
        stage_channels: The channel count of each output of `stages`.
    """

    channels: int
    stride: int
    stage_channels: list[int]
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, network: Any) -> None:
        super().__init__()
        self.name = name
        self.net = network
        self.frozen = self.built_frozen = False
        for statistic in ("mean", "std"):
            values = torch.tensor(network.pretrained_cfg[statistic], device="cpu").view(3, 1, 1)
            self.register_buffer(statistic, values, persistent=False)

    def stages(self, pictures: Tensor) -> list[Tensor]:
        """Compute the intermediate feature maps.

        Args:
            pictures: Images `[B, 3, H, W]`, uint8 or float in 0..1.

        Returns:
            One `[B, c, h, w]` for each of `stage_channels`, the earliest first.
        """
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return _concatenate_levels(self.stages(images))

    def freeze(self, frozen: bool = True) -> None:
        """Freeze the weights and the batch norm statistics.

        Args:
            frozen: False unfreezes them.
        """
        self.frozen = frozen
        self.requires_grad_(not frozen)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.net.train(mode and not self.frozen)
        return self

    def normalise_images(self, images: Tensor) -> Tensor:
        """Return `images` with the statistics, dtype and memory format that `net` expects."""
        if images.shape[1] == 3:  # other channel counts are feature maps
            images = (to_float(images) - self.mean) / self.std
        return images.to(self.mean.dtype).contiguous(memory_format=torch.channels_last)

    def get_disparity_scale(self, image_width: int, feature_width: int) -> float:
        """Return the factor that converts a disparity from pixels to feature cells."""
        return 1 / self.stride


def _concatenate_levels(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate feature maps at the size of the first."""
    if len(feature_maps) == 1:
        return feature_maps[0]
    return torch.cat([resize(level, feature_maps[0].shape[-2:]) for level in feature_maps], dim=1)


class PyramidBackbone(Backbone):
    """A hierarchical network: its last stage at `stride`, concatenated with the coarser stages."""

    def __init__(self, name: str, network: Any, stride: int) -> None:
        super().__init__(name, network)
        reductions = [stage["reduction"] for stage in network.feature_info]
        first_index = max(
            index for index, reduction in enumerate(reductions) if reduction <= stride
        )
        self.stride = reductions[first_index]
        self.output_stage_count = len(reductions) - first_index
        # Counted from the end: some families list a stem that their indices omit.
        self.indices = list(range(-max(self.output_stage_count, min(4, len(reductions))), 0))
        self.stage_channels = [network.feature_info[index]["num_chs"] for index in self.indices]
        self.channels = sum(self.stage_channels[-self.output_stage_count :])
        network.prune_intermediate_layers(self.indices, prune_norm=True, prune_head=True)
        for attribute in ("head", "conv_head", "bn2", "norm_head", "final_conv"):
            if hasattr(network, attribute):
                setattr(network, attribute, nn.Identity())

    def stages(self, pictures: Tensor) -> list[Tensor]:
        return self.net.forward_intermediates(
            self.normalise_images(pictures), indices=self.indices, intermediates_only=True
        )

    def forward(self, images: Tensor) -> Tensor:
        return _concatenate_levels(self.stages(images)[-self.output_stage_count :])


class ResNetBackbone(Backbone):
    """A dilated ResNet, whose stem and layers can also run separately."""

    def __init__(self, name: str, network: Any, stride: int) -> None:
        super().__init__(name, network)
        self.stride = stride
        self.channels = network.num_features
        self.stem_channels: int = network.feature_info[0]["num_chs"]
        self.stage_channels = [stage["num_chs"] for stage in network.feature_info[1:]]

    def forward_stem(self, images: Tensor) -> Tensor:
        """Return the output of layer 0, `[B, stem_channels, H / 4, W / 4]`."""
        net = self.net
        return net.maxpool(net.act1(net.bn1(net.conv1(self.normalise_images(images)))))

    def forward_layers(self, stem_features: Tensor) -> list[Tensor]:
        """Return the outputs of layers 1 to 4."""
        with disable_autocast(stem_features):  # rounding this early would change 1% of the labels
            maps = [self.net.layer1(stem_features.to(self.mean.dtype))]
        for layer in (self.net.layer2, self.net.layer3, self.net.layer4):
            maps.append(layer(maps[-1]))
        return maps

    def stages(self, pictures: Tensor) -> list[Tensor]:
        return self.forward_layers(self.forward_stem(pictures))

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]


class BilinearFusion(nn.Module):
    """An HRNet module that fuses as HRNetV2 does for segmentation: bilinearly, at any size."""

    def __init__(self, module: HighResolutionModule) -> None:
        super().__init__()
        self.branches = module.branches
        self.fuse_layers = module.fuse_layers
        for layer in self.fuse_layers.modules():
            if isinstance(layer, nn.Upsample):
                layer.mode = "bilinear"
                layer.align_corners = False

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        levels = [branch(maps) for branch, maps in zip(self.branches, levels, strict=True)]
        fused = []
        for target, paths in zip(levels, self.fuse_layers, strict=True):
            total = target
            for path, source in zip(paths, levels, strict=True):
                if source is not target:
                    total = total + resize(path(source), target.shape[-2:])
            fused.append(total.relu_())
        return fused


class HRNetBackbone(Backbone):
    """HRNetV2: its four branches, concatenated at stride 4."""

    def __init__(self, name: str, network: Any) -> None:
        super().__init__(name, network)
        self.stride = 4
        self.stage_channels = list(network.stage4_cfg["num_channels"])
        self.channels = sum(self.stage_channels)
        for path, module in list(network.named_modules()):
            if isinstance(module, HighResolutionModule):
                network.set_submodule(path, BilinearFusion(module))

    def stages(self, pictures: Tensor) -> list[Tensor]:
        net = self.net
        stem = net.act1(net.bn1(net.conv1(self.normalise_images(pictures))))
        return net.stages(net.act2(net.bn2(net.conv2(stem))))


class VitBackbone(Backbone):
    """A vision transformer: the concatenated outputs of three blocks.

    An image is resized to about `patches` patches, but upsampled at most twofold. That bounds the
    cost of attention, and gives objects the scale at which the head was trained.
    """

    patches = 1500

    def __init__(self, name: str, network: Any) -> None:
        super().__init__(name, network)
        depth = len(network.blocks)
        self.blocks = [depth // 2 - 1, depth * 3 // 4 - 1, depth - 1]
        self.stride = network.patch_embed.patch_size[0]
        self.stage_channels = [network.embed_dim] * len(self.blocks)
        self.channels = sum(self.stage_channels)

    def get_patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the row and column counts of patches for an image of `height` by `width`."""
        scale = min(2 / self.stride, math.sqrt(self.patches / (height * width)))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def get_disparity_scale(self, image_width: int, feature_width: int) -> float:
        return feature_width / image_width

    def forward_unresized(self, images: Tensor) -> Tensor:
        """As `forward`, for `images` whose height and width are multiples of `stride`."""
        outputs = self.net.forward_intermediates(
            self.normalise_images(images),
            indices=self.blocks,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        rows = images.shape[-2] // self.stride
        return torch.cat(outputs, dim=-1).unflatten(1, (rows, -1)).permute(0, 3, 1, 2)

    def stages(self, pictures: Tensor) -> list[Tensor]:
        return list(self(pictures).split(self.stage_channels, dim=1))

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = self.get_patch_grid(*images.shape[-2:])
        return self.forward_unresized(
            resize_pixels(images, (rows * self.stride, columns * self.stride))
        )


@contextmanager
def skip_backbone_initialisation() -> Iterator[None]:
    """Let `create_backbone` return uninitialised weights, which the caller must all overwrite."""
    token = _is_initialisation_skipped.set(True)
    try:
        yield
    finally:
        _is_initialisation_skipped.reset(token)


def create_backbone(
    name: str, *, stride: int = 8, frozen: bool = False, inputs: int = 3
) -> Backbone:
    """Build a timm model as a feature extractor. `pretrained_backbone=True` loads its weights.

    Args:
        name: The model's name in timm.
        stride: The output stride of a hierarchical network, in pixels.
        frozen: Whether to freeze its weights and batch norm statistics.
        inputs: The number of input channels.

    Returns:
        A module that maps images `[B, inputs, H, W]` to features `[B, channels, h, w]`.
    """
    if not timm.is_model(name):
        suggestions = format_close_matches(name, timm.list_models())
        raise LFZooValueError(f"timm has no backbone named {name!r}; the nearest are {suggestions}")
    family = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
    backbone: Backbone
    try:
        if family == "hrnet":
            backbone = HRNetBackbone(name, _create_network(name, in_chans=inputs, head=""))
        elif family in ("resnet", "res2net", "resnest", "sknet"):
            network = _create_network(name, in_chans=inputs, output_stride=stride)
            backbone = ResNetBackbone(name, network, stride)
        elif family in ("vision_transformer", "deit"):
            network = _create_network(name, in_chans=inputs, dynamic_img_size=True, global_pool="")
            backbone = VitBackbone(name, network)
        else:
            backbone = _create_pyramid_backbone(name, stride, inputs)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise LFZooValueError(
            f"backbone={name!r}, of timm's family {family}, is not supported ({error!r}); expected "
            "a ResNet, HRNet, ConvNeXt, EfficientNet, RegNet or plain vision transformer"
        ) from error
    backbone.built_frozen = frozen
    backbone.freeze(frozen)
    return backbone


def _create_network(name: str, **options: Any) -> Any:
    if _is_initialisation_skipped.get():
        with torch.device("meta"):
            network = timm.create_model(name, num_classes=0, **options)
        # A checkpoint cannot restore non-persistent buffers, such as a blur filter.
        if dict(network.named_buffers()).keys() <= network.state_dict().keys():
            return network.to_empty(device=torch.get_default_device())
    return timm.create_model(name, num_classes=0, **options)


def _create_pyramid_backbone(name: str, stride: int, channel_count: int) -> PyramidBackbone:
    """Build any other family, and raise unless it accepts images of any size."""
    network: Any = timm.create_model(name, num_classes=0, in_chans=channel_count)
    if network.pretrained_cfg["fixed_input_size"]:
        raise ValueError("it has a fixed input size")
    backbone = PyramidBackbone(name, network, stride)
    with torch.no_grad():
        test_images = torch.zeros(1, channel_count, 83, 101)  # no patch size divides these
        network.eval().forward_intermediates(test_images, intermediates_only=True)
    return backbone
