"""LF-Prism: one pass of a frozen ViT for semantics, and the other views for geometry."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from lfzoo.arguments import validate_integer
from lfzoo.core.base import CommonOptions, LightFieldModel, Outputs, Request
from lfzoo.core.protocols import FullImageProtocol, Protocol
from lfzoo.core.registry import is_built_in, register_model
from lfzoo.errors import LFZooValueError
from lfzoo.layers.backbone import VitBackbone, create_backbone
from lfzoo.layers.blocks import Classifier
from lfzoo.models.lf_prism import matching
from lfzoo.models.lf_prism.adapter import Adapter, standardise_disparity
from lfzoo.models.lf_prism.cues import CUE_CHANNELS, compute_geometry_cues
from lfzoo.models.lf_prism.decoder import (
    CELLS_PER_PATCH,
    PIXELS_PER_CELL,
    GuidedUpsampler,
    SemanticDecoder,
)
from lfzoo.models.lf_prism.guide import CELL_SIZE, Guide, LayerCompositor
from lfzoo.ops.disparity import MAX_RADIUS, estimate_disparity
from lfzoo.ops.image import (
    compute_scale_factor,
    disable_autocast,
    resize_disparity,
    resize_nearest,
    resize_pixels,
)
from lfzoo.ops.views import Views, list_star_offsets
from lfzoo.weights.parts import PretrainedPart
from lfzoo.weights.state_dict import State
from lfzoo.weights.tags import TAGS

_CELL_CHANNELS = 64
_PIXEL_CHANNELS = 32
_GUIDE_TAG = "lf_prism_vits.street2"  # every `.street2` tag has the same guide


class LFPrism(LightFieldModel):
    """LF-Prism, for any grid from a single photo up.

    Args:
        backbone: timm's name of the backbone, which sees only the centre view.
        num_classes: The number of classes.
        freeze_backbone: Whether the backbone's weights are fixed.
        width: The width of the semantic decoder.
        light_field: If false, only the centre view is read.
        patches: About how many patches a ViT divides an image into. More resolve thinner objects.
        full_size: Whether a guide matches the views and locates edges at the image's size.
            Otherwise a smaller upsampler works at 8 pixels per patch, as in the `.street` weights.
        freeze_guide: Whether the guide's weights are fixed.
        source_class_count: If above 0, the classifier has this many classes, and an `Adapter`
            maps them to `num_classes`. Fine-tuning from pretrained weights sets it.
    """

    any_grid = True
    default_recipe = "lf_prism"
    lower_precision = True
    protocols: Mapping[str, Protocol] = {"default": FullImageProtocol()}

    def __init__(
        self,
        backbone: str,
        num_classes: int = 14,
        freeze_backbone: bool = True,
        width: int = 256,
        light_field: bool = True,
        patches: int = VitBackbone.patches,
        full_size: bool = True,
        freeze_guide: bool = True,
        source_class_count: int = 0,
    ) -> None:
        super().__init__(num_classes)
        patches = validate_integer("patches", patches, 1)
        self.views = tuple(list_star_offsets(range(1, MAX_RADIUS + 1) if light_field else []))
        self.full_size = full_size
        self.freeze_guide = freeze_guide
        self.backbone = create_backbone(backbone, stride=16, frozen=freeze_backbone)
        if isinstance(self.backbone, VitBackbone):
            self.backbone.patches = patches
        self.semantics = SemanticDecoder(self.backbone.channels, width, _CELL_CHANNELS)
        if full_size:
            self.guide = Guide().requires_grad_(not freeze_guide)
            self.guide.planes.requires_grad_(False)  # only ground-truth disparity can train it
            self.painter = LayerCompositor(_CELL_CHANNELS, _PIXEL_CHANNELS)
        else:
            self.sharpener = GuidedUpsampler(_CELL_CHANNELS, _PIXEL_CHANNELS)
        row_count = validate_integer("source_class_count", source_class_count, 0) or num_classes
        self.cell_classifier = Classifier(_CELL_CHANNELS, row_count, dropout=0)
        self.classifier = Classifier(_PIXEL_CHANNELS, row_count, dropout=0)
        self.class_adapter: Adapter | None = None
        if source_class_count:
            self._create_adapter()

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        outputs = self.decode(self.encode(views, disparity), request)
        if disparity is not None and len(views.offsets) > 1:
            outputs.disparity = disparity
        return outputs

    def encode(self, views: Views, disparity: Tensor | None) -> dict[str, Tensor]:
        """Run the frozen layers: the backbone on the centre view, and the geometry on all views."""
        features = self.backbone(views.centre)
        encode_geometry = self._run_guide if self.full_size else self._compute_cues
        maps = {"features": features, **encode_geometry(views, disparity, features)}
        if self.class_adapter is not None:
            maps["relative_disparity"] = _compute_relative_disparity(maps, views, disparity)
        return maps

    def decode(self, maps: Mapping[str, Tensor], request: Request) -> Outputs:
        """Run the trainable layers on the result of `encode`, or on a crop of it."""
        cells = self.semantics(maps["features"])
        if self.full_size:
            layers = self.painter.compute_layers(cells, maps["context"])
            features = self.painter(layers, maps["weights"], maps["detail"])
        else:
            features = self.sharpener(cells, maps["picture"], maps["cues"])
        logits = self.classifier(features)
        aux = {}
        if self.class_adapter is not None:
            logits = self.class_adapter(logits, features, maps)
        elif request.aux:
            aux["cells"] = self.cell_classifier(cells)
        disparity = maps["disparity"][:, 0] if "disparity" in maps else None
        return Outputs([logits], features, aux, disparity)

    def classifiers(self) -> list[nn.Module]:
        if self.class_adapter is None:
            return super().classifiers()
        return [self.class_adapter.mixer, *self.class_adapter.probes.values()]

    @property
    def supports_adapter(self) -> bool:
        """Whether `add_adapter` works: a user's factory may not accept `source_class_count`."""
        return self.full_size and is_built_in(self.architecture)

    def add_adapter(self) -> None:
        """Add an untrained `Adapter`, unless there is one, and record it for saving."""
        if self.class_adapter is None:
            self._create_adapter()
            options = {**self.options, "source_class_count": self.num_classes}
            self.record_factory(self.architecture, options)

    def create_adapter_sampler(
        self, maps: Mapping[str, Tensor]
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        """Return `Adapter.sample_inputs` for one encoded scene, as a function of the positions."""
        assert self.class_adapter is not None
        maps = {name: feature_map.float() for name, feature_map in maps.items()}
        features = self.decode(maps, Request(features=True)).features
        assert features is not None
        return partial(self.class_adapter.sample_inputs, self.classifier(features), features, maps)

    def _create_adapter(self) -> None:
        if not self.full_size:
            raise LFZooValueError("source_class_count requires full_size=True, got full_size=False")
        self.cell_classifier.requires_grad_(False)  # no loss reaches the source classes' rows
        widths = (self.backbone.channels, _PIXEL_CHANNELS)
        adapter = Adapter(self.classifier.out_channels, self.num_classes, *widths)
        self.class_adapter = adapter.to(self.device).train(self.training)

    def estimate_disparity(
        self, views: Views, disparity_range: tuple[float, float] | None = None
    ) -> Tensor:
        return estimate_disparity(views, disparity_range, coarse=True, align=False)

    def pretrained_parts(self) -> list[PretrainedPart]:
        """Return the backbone and the guide, whose weights suit any backbone and any classes."""
        parts = super().pretrained_parts()
        if self.full_size:
            tag = TAGS[_GUIDE_TAG]
            name = f"the guide of {tag.name}"
            parts.append(PretrainedPart(self.guide, tag.source, _extract_guide, name, tag.licence))
        return parts

    def infer_options(self, state: State) -> dict[str, Any]:
        """Detect weights that were saved when `full_size=False` was the default."""
        has_upsampler = any(key.startswith("sharpener.") for key in state)
        return {"full_size": False} if self.full_size and has_upsampler else {}

    def _run_guide(
        self, views: Views, disparity: Tensor | None, features: Tensor
    ) -> dict[str, Tensor]:
        """Return the guide's maps, and its disparity unless one was passed."""
        size = _select_guide_size(views.size, features.shape[2:])
        device_type = features.device.type
        has_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if has_autocast else torch.float32
        with torch.no_grad(), disable_autocast(features):
            circle = matching.build_circle(views, disparity, size)
            if circle is None:
                image = resize_pixels(views.centre, size)
                costs = image.new_zeros(image.shape[0], matching.COST_CHANNELS, *size, dtype=dtype)
            else:
                image = circle.pixels[:, 0]
                costs = matching.compute_matching_costs(circle, dtype)
        maps: dict[str, Tensor] = self.guide(image, costs)
        if circle is not None and disparity is None:
            if self.freeze_guide:
                scores = self.guide.planes(maps["detail"])
                estimate = matching.compute_swept_disparity(circle, scores)
            else:  # training changes the features that `guide.planes` was fitted to
                estimate = circle.coarse_disparity / circle.radius
            maps["disparity"] = estimate * compute_scale_factor(views.size, size)
        return maps

    def _compute_cues(
        self, views: Views, disparity: Tensor | None, features: Tensor
    ) -> dict[str, Tensor]:
        """Return the image, the cues and any estimated disparity, at 8 pixels per patch."""
        size = [length * CELLS_PER_PATCH * PIXELS_PER_CELL for length in features.shape[2:]]
        resized = views.map(lambda pixels: resize_pixels(pixels, size))
        maps = {"picture": resized.centre}
        if len(views.offsets) == 1:
            maps["cues"] = resized.pixels.new_zeros(features.shape[0], CUE_CHANNELS, *size)
        elif disparity is not None:
            maps["cues"] = compute_geometry_cues(resized, resize_disparity(disparity, size))
        else:
            estimate = self.estimate_disparity(resized)
            maps["cues"] = compute_geometry_cues(resized, estimate)
            maps["disparity"] = estimate[:, None] * compute_scale_factor(views.size, size)
        return maps


def _select_guide_size(image_size: Sequence[int], patch_grid: Sequence[int]) -> list[int]:
    """Return two cells per patch, or the image's own size if that is close, to save resampling."""
    default_size = [length * CELLS_PER_PATCH * CELL_SIZE for length in patch_grid]
    if 0.6 <= compute_scale_factor(image_size, default_size) <= 1.1:
        return [max(1, round(length / CELL_SIZE)) * CELL_SIZE for length in image_size]
    return default_size


def _compute_relative_disparity(
    maps: Mapping[str, Tensor], views: Views, disparity: Tensor | None
) -> Tensor:
    """Return standardised disparity `[B, 1, H, W]` at the guide's size; 0 for a single view."""
    detail = maps["detail"]
    if "disparity" in maps:
        return standardise_disparity(maps["disparity"])
    if disparity is None or len(views.offsets) == 1:
        return torch.zeros_like(detail[:, :1])
    return standardise_disparity(resize_nearest(disparity[:, None], detail.shape[2:]))


def _extract_guide(state: State) -> State:
    return {k.removeprefix("guide."): v for k, v in state.items() if k.startswith("guide.")}


class LFPrismOptions(CommonOptions, total=False):
    light_field: bool
    patches: int
    full_size: bool
    freeze_guide: bool
    source_class_count: int


@register_model
def lf_prism_vits(**options: Unpack[LFPrismOptions]) -> LFPrism:
    """LF-Prism on DINOv2-S."""
    return partial(LFPrism, backbone="vit_small_patch14_dinov2")(**options)


@register_model
def lf_prism_vitb(**options: Unpack[LFPrismOptions]) -> LFPrism:
    """LF-Prism on DINOv2-B."""
    return partial(LFPrism, backbone="vit_base_patch14_dinov2")(**options)


@register_model
def lf_prism_vitl(**options: Unpack[LFPrismOptions]) -> LFPrism:
    """LF-Prism on DINOv2-L."""
    return partial(LFPrism, backbone="vit_large_patch14_dinov2")(**options)
