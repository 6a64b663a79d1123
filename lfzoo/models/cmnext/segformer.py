"""The structure that CMNeXt and OAFuser take from SegFormer: four stages, decoder, classifier."""

from torch import Tensor, nn

from lfzoo.core.base import CommonOptions, LightFieldModel, Outputs, Request
from lfzoo.core.protocols import Protocol
from lfzoo.errors import LFZooValueError
from lfzoo.layers.blocks import Classifier
from lfzoo.models.cmnext.checkpoints import create_imagenet_part
from lfzoo.models.cmnext.mit import MIN_IMAGE_SIZE, MixTransformer
from lfzoo.models.cmnext.protocol import SHORT_SIDE, WorkingSizeProtocol
from lfzoo.ops.image import resize_pixels
from lfzoo.ops.views import Views
from lfzoo.weights import PretrainedPart


class SegFormerOptions(CommonOptions, total=False):
    """The options of CMNeXt's and OAFuser's factories."""

    scramble: bool
    short_side: int | None


class SegFormer(LightFieldModel):
    """A subclass creates `backbone`, `decoder` and `classifier`, and implements `encode`."""

    backbone: MixTransformer
    decoder: nn.Module
    classifier: Classifier
    lower_precision = True
    default_recipe = "at_working_size"

    def __init__(
        self, num_classes: int, short_side: int | None, authors_protocol: Protocol
    ) -> None:
        super().__init__(num_classes)
        if short_side is not None and short_side not in range(32, 4097):
            raise LFZooValueError(
                f"short_side must be None or an integer from 32 to 4096, got short_side="
                f"{short_side!r}; the published weights were tested at {SHORT_SIDE}"
            )
        self.short_side = short_side
        self.protocols = {"default": WorkingSizeProtocol(short_side), "authors": authors_protocol}

    def pretrained_parts(self) -> list[PretrainedPart]:
        backbones = [child for child in self.children() if isinstance(child, MixTransformer)]
        return [create_imagenet_part(backbone) for backbone in backbones]

    def encode(self, views: Views) -> list[Tensor]:
        """Run the encoder.

        Args:
            views: The light fields.

        Returns:
            Each stage's features `[B, C, h, w]`, at strides 4, 8, 16 and 32.
        """
        raise NotImplementedError

    def compute(self, views: Views, disparity: Tensor | None, request: Request) -> Outputs:
        if min(views.size) < MIN_IMAGE_SIZE:
            size = [max(length, MIN_IMAGE_SIZE) for length in views.size]
            views = views.map(lambda pixels: resize_pixels(pixels, size))
        features = self.decoder(self.encode(views))
        return Outputs([self.classifier(features)], features)
