"""The input size of CMNeXt and OAFuser, and their authors' test procedures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN
from torch import Tensor

from lfzoo.core.protocols import FullImageProtocol, Protocol, Runner
from lfzoo.errors import LFZooValueError
from lfzoo.ops.image import resize, resize_pixels, split_into_chunks
from lfzoo.ops.views import Views, get_constant, to_float, to_uint8
from lfzoo.results.segmentation import Segmentation

SHORT_SIDE = 480
"""The shorter dimension of an image in the authors' tests."""
_STRIDE = 32
_MAX_AREA_RATIO = 2
"""The largest working area, as a multiple of the square of `short_side`."""
_MAX_AUTHORS_ASPECT_RATIO = 4

Size = tuple[int, int]


def compute_working_size(size: Size, short_side: int | None) -> Size:
    """Compute the size to which an image is resized for the network.

    Args:
        size: The image's height and width.
        short_side: The target for its shorter dimension, before both are rounded up to multiples
            of 32. With None, the image is resized only if it is too large.

    Returns:
        The height and width. To bound the memory, their product is at most about twice the square
        of `short_side`, or of 480 if that is None.
    """
    max_area = _MAX_AREA_RATIO * _round_up(short_side or SHORT_SIDE) ** 2
    scale = short_side / min(size) if short_side else 1
    scale = min(scale, math.sqrt(max_area / math.prod(size)))
    if short_side or scale < 1:
        size = _round_up_size(_scale_size(size, scale))
    # Rounding up enlarges a thin image, so its length is limited too.
    max_length = _round_up(max_area // _round_up(min(size)))
    return min(size[0], max_length), min(size[1], max_length)


@dataclass
class WorkingSizeProtocol(FullImageProtocol):
    """The default: one pass over the full image, at the size from `compute_working_size`."""

    short_side: int | None

    def resize(self, views: Views) -> Views:
        return _resize_views(views, compute_working_size(views.size, self.short_side))

    def rescale(
        self, views: Views, disparity: Tensor | None, scale: float
    ) -> tuple[Views, Tensor | None]:
        size = views.size if scale == 1 else _round_up_size(_scale_size(views.size, scale))
        return _resize_views(views, size), None


@dataclass
class CMNeXtAuthorsProtocol(Protocol):
    """The test procedure of CMNeXt's released program."""

    short_side: int

    scales = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
    default_tile = None
    corrects_exposure = False
    empty_classes_count = True
    unknown_colour_class = 0

    def resize(self, views: Views) -> Views:
        sizes = self._compute_sizes(views.size)

        def resize_twice(images: Tensor) -> Tensor:
            images = to_uint8(images)
            for size in sizes:
                if size != images.shape[2:]:
                    images = resize(images.float(), size).round().byte()
            return images

        return _map_in_chunks(views, sizes[1], resize_twice)

    def rescale(
        self, views: Views, disparity: Tensor | None, scale: float
    ) -> tuple[Views, Tensor | None]:
        size = _round_up_size([int(length * scale) for length in views.size])
        if size == views.size:
            return views, None
        return _map_in_chunks(views, size, lambda x: _resize_aligned(to_float(x), size)), None

    def mirror(self, views: Views) -> Views:
        """Mirror the pixels, but not the offsets."""
        return views.map(lambda pixels: pixels.flip(-1))

    def probabilities(
        self, run: Runner, views: Views, disparity: Tensor | None, size: Size
    ) -> Tensor:
        logits = resize(run.network(views, None).logits[0].float(), views.size)
        run.advance(1)
        return _resize_aligned(logits, size).softmax(1)

    def scored(self, result: Segmentation, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Return both label maps at the working size, with `truth` resized twice like the views."""
        labels = truth[None, None].float()
        for size in self._compute_sizes((truth.shape[0], truth.shape[1])):
            labels = F.interpolate(labels, size, mode="nearest")
        return result.labels_at(size), labels[0, 0].to(truth.dtype)

    def _compute_sizes(self, size: Size) -> tuple[Size, Size]:
        """Return the sizes of the two resizes: to `short_side`, then to multiples of 32."""
        if max(size) > _MAX_AUTHORS_ASPECT_RATIO * min(size):
            raise _create_size_error(size, f"an aspect ratio of {_MAX_AUTHORS_ASPECT_RATIO}:1")
        scaled_size = _scale_size(size, self.short_side / min(size))
        return scaled_size, _round_up_size(scaled_size)


@dataclass
class OAFuserAuthorsProtocol(Protocol):
    """The test procedure of OAFuser's released program: one pass, centred in a padded `window`."""

    window: Size = (480, 640)

    scales = (1.0,)
    default_tile = None
    corrects_exposure = False

    def resize(self, views: Views) -> Views:
        max_pixel_count = 2 * math.prod(self.window)
        if math.prod(map(max, views.size, self.window)) > max_pixel_count:
            raise _create_size_error(views.size, f"{max_pixel_count:,} pixels after padding")
        return views

    def probabilities(
        self, run: Runner, views: Views, disparity: Tensor | None, size: Size
    ) -> Tensor:
        padded_size = tuple(map(max, views.size, self.window))
        rows, columns = (
            slice((padded_length - length) // 2, (padded_length + length) // 2)
            for length, padded_length in zip(views.size, padded_size, strict=True)
        )
        # The network's normalisation maps this colour to zero.
        pad_colour = get_constant(IMAGENET_DEFAULT_MEAN[::-1], views.pixels).view(3, 1, 1)
        pixels = pad_colour.repeat(*views.pixels.shape[:2], 1, *padded_size)
        pixels[..., rows, columns] = to_float(views.pixels)
        logits = run.network(Views(pixels, views.offsets), None).logits[0]
        run.advance(1)
        return resize(resize(logits.float(), padded_size)[..., rows, columns], size).softmax(1)


def _create_size_error(size: Size, max_description: str) -> LFZooValueError:
    return LFZooValueError(
        f"protocol='authors' accepts images up to {max_description}, got {size[1]}x{size[0]}; "
        "protocol='default' accepts any size"
    )


def _scale_size(size: Sequence[int], scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _round_up(length: int) -> int:
    """Round `length` up to a positive multiple of the network's stride."""
    return max(1, math.ceil(length / _STRIDE)) * _STRIDE


def _round_up_size(size: Sequence[int]) -> Size:
    return _round_up(size[0]), _round_up(size[1])


def _map_in_chunks(views: Views, size: Size, transform: Callable[[Tensor], Tensor]) -> Views:
    """Apply `transform`, which resizes images `[N, 3, H, W]` to `size`, with bounded memory."""
    batch_size, view_count = views.pixels.shape[:2]
    element_count = batch_size * 3 * max(math.prod(size), math.prod(views.size))
    outputs = [
        transform(views.pixels[:, chunk].flatten(0, 1)).unflatten(0, (batch_size, -1))
        for chunk in split_into_chunks(view_count, element_count, views.pixels)
    ]
    return Views(torch.cat(outputs, dim=1), views.offsets)


def _resize_views(views: Views, size: Size) -> Views:
    """Resize with antialiasing. uint8 stays uint8: 81 float views would dominate the memory."""
    if size == views.size:
        return views
    convert = to_float if views.pixels.is_floating_point() else to_uint8
    return _map_in_chunks(views, size, lambda images: convert(resize_pixels(images, size)))


def _resize_aligned(x: Tensor, size: Size) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=True)
