"""Views and their positions in the grid: circles, rays and stacks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from lfzoo.errors import LFZooTypeError, LFZooValueError, format_truncated_list

Offset = tuple[int, int]
"""(du, dv): how many rows below and columns right of the centre a view lies."""

CENTRE: Offset = (0, 0)

RAYS: tuple[Offset, ...] = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))
"""The eight directions, anticlockwise from the right in steps of 45 degrees."""


def list_grid_offsets(grid: tuple[int, int]) -> list[Offset]:
    """Return the offset of every view of a grid of (rows, columns), row by row."""
    rows, columns = grid
    return [(u - rows // 2, v - columns // 2) for u in range(rows) for v in range(columns)]


def get_view_distance(offset: Offset) -> int:
    """Return the Chebyshev distance from the centre, which is the radius of the view's circle."""
    return max(abs(offset[0]), abs(offset[1]))


def circle_groups(grid: tuple[int, int]) -> list[list[Offset]]:
    """Group the views around the centre by Chebyshev distance.

    Args:
        grid: The rows and columns of views.

    Returns:
        The offsets `(du, dv)` of each circle, the innermost first.
    """
    offsets = list_grid_offsets(grid)
    return [
        [offset for offset in offsets if get_view_distance(offset) == radius]
        for radius in range(1, max(grid) // 2 + 1)
    ]


def list_ray_offsets(direction: Offset, steps: Iterable[int]) -> list[Offset]:
    """Return the offsets that lie `steps` views from the centre in one direction."""
    return [(direction[0] * step, direction[1] * step) for step in steps]


def list_star_offsets(steps: Sequence[int]) -> list[Offset]:
    """Return the centre, then the offsets at `steps` along each of the eight rays."""
    return [CENTRE, *(offset for ray in RAYS for offset in list_ray_offsets(ray, steps))]


def list_ray_epi_offsets(radius: int) -> list[list[Offset]]:
    """Return the offsets of each RayEPI stack (LFRSNet, section 3.2).

    Stacks start at the centre, and those from 90 to 225 degrees are reversed, so that two opposite
    rays run the same way through the grid and show a disparity as the same slope.
    """
    stacks = [list_ray_offsets(ray, range(radius + 1)) for ray in RAYS]
    return [stack[::-1] if 2 <= index <= 5 else stack for index, stack in enumerate(stacks)]


def ray_epi_stacks(lf: Tensor) -> Tensor:
    """Stack the views along the eight rays from the centre: LFRSNet's RayEPI stacks.

    Args:
        lf: `[B, U, V, C, H, W]`.

    Returns:
        `[B, 8, R + 1, C, H, W]`, anticlockwise from the right. R is the longest ray that the grid
        has in every direction: 4 for 9x9. The rays from 90 to 225 degrees end at the centre.
    """
    views = Views.from_grid(lf)
    radius = (min(lf.shape[1:3]) - 1) // 2
    return torch.stack([views.take(stack) for stack in list_ray_epi_offsets(radius)], dim=1)


def mirror_offsets(offsets: Iterable[Offset], axis: int) -> tuple[Offset, ...]:
    """Return the offsets that views have after the image is flipped along `axis` (-2 or -1)."""
    return tuple((-du, dv) if axis == -2 else (du, -dv) for du, dv in offsets)


def get_constant(values: Any, reference: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a number or nested sequence as a tensor on the device of `reference`.

    On CUDA the tensor is uploaded once and shared, so that a CUDA graph can replay its use. Do
    not modify it in place.

    Args:
        values: Python numbers.
        reference: Any tensor on the target device.
        dtype: The result's type.
    """
    if reference.is_cuda and not torch.compiler.is_compiling():
        return _upload_constant(_to_nested_tuple(values), reference.device, dtype)
    return torch.tensor(values, dtype=dtype, device=reference.device)


def _to_nested_tuple(values: Any) -> Any:
    return tuple(map(_to_nested_tuple, values)) if hasattr(values, "__len__") else values


@functools.lru_cache(maxsize=4096)
def _upload_constant(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # a later call may need to save it for backward
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def to_float(pixels: Tensor) -> Tensor:
    """Convert uint8 pixels to float32 in 0..1, and return float pixels unchanged."""
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


def to_uint8(pixels: Tensor) -> Tensor:
    """Convert float pixels in 0..1 to uint8, and return uint8 pixels unchanged."""
    return pixels.mul(255).round_().clamp_(0, 255).byte() if pixels.is_floating_point() else pixels


class Views:
    """Some views of a batch of light fields: `pixels[:, i]` is the view at `offsets[i]`.

    Requesting a missing view is an error, so one that was never decoded cannot be mistaken for a
    black one. A `DataLoader` collates and pins `Views` as it does tensors.

    Args:
        pixels: `[B, N, C, H, W]`, uint8 or float in 0..1.
        offsets: Each view's `(du, dv)` from the centre.
    """

    # Not a dataclass: Lightning recurses into those, and treats the offsets as part of the batch.
    def __init__(self, pixels: Tensor, offsets: Sequence[Offset]) -> None:
        if pixels.ndim != 5 or pixels.shape[1] != len(offsets):
            raise LFZooValueError(
                f"expected pixels of shape [B, {len(offsets)}, 3, H, W], one view for each "
                f"offset, but got {list(pixels.shape)}"
            )
        self.pixels = pixels
        self.offsets = tuple(offsets)

    def __repr__(self) -> str:
        offsets = format_truncated_list(self.offsets, 3)
        return f"Views({list(self.pixels.shape)}, {self.pixels.dtype}, at {offsets})"

    def __len__(self) -> int:
        """Return the batch size."""
        return len(self.pixels)

    @classmethod
    def from_grid(cls, lf: Tensor | Views) -> Views:
        """Wrap all views of a grid, without a copy.

        Args:
            lf: `[B, U, V, C, H, W]`, or `Views`, which are returned unchanged.

        Returns:
            `U * V` views, row by row.
        """
        if isinstance(lf, Views):
            return lf
        expected = "expected a tensor of light fields, [B, U, V, 3, H, W]"
        if not isinstance(lf, Tensor):
            raise LFZooTypeError(f"{expected}, but got {type(lf).__name__}")
        if lf.ndim != 6 or 0 in lf.shape:
            raise LFZooValueError(
                f"{expected}, but got shape {list(lf.shape)}; "
                "a single light field needs a batch axis: lf[None]"
            )
        return cls(lf.flatten(1, 2), list_grid_offsets((int(lf.shape[1]), int(lf.shape[2]))))

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of a view."""
        return self.pixels.shape[-2], self.pixels.shape[-1]

    @property
    def device(self) -> torch.device:
        """The device of the pixels."""
        return self.pixels.device

    @property
    def centre(self) -> Tensor:
        """The centre view, `[B, C, H, W]`."""
        return self.take([CENTRE])[:, 0]

    def holds(self, offsets: Iterable[Offset]) -> bool:
        """Return whether these views contain all of `offsets`.

        Args:
            offsets: `(du, dv)` pairs.
        """
        return set(offsets) <= set(self.offsets)

    def require(self, offsets: Sequence[Offset], who: str = "this") -> None:
        """Check that these views contain all of `offsets`.

        Args:
            offsets: `(du, dv)` pairs.
            who: The name of the model or operation, for the error message.

        Raises:
            ValueError: If a view is missing. The message names the required grid.
        """
        if missing := [offset for offset in offsets if offset not in self.offsets]:
            grid_size = 2 * max(map(get_view_distance, offsets)) + 1
            rows, columns = (max(axis) - min(axis) + 1 for axis in zip(*self.offsets, strict=True))
            raise LFZooValueError(
                f"{who} needs a grid of at least {grid_size}x{grid_size} views, but got "
                f"{len(self.offsets)} from a {rows}x{columns} grid, without the offsets "
                f"{format_truncated_list(missing, 4)}; "
                "pass a larger grid, or use lf_prism_vits, which accepts any"
            )

    def take(self, offsets: Sequence[Offset]) -> Tensor:
        """Select the pixels of some views.

        Args:
            offsets: N `(du, dv)` pairs, all of which must be present.

        Returns:
            `[B, N, C, H, W]`, in the order of `offsets`.
        """
        if tuple(offsets) == self.offsets:
            return self.pixels
        self.require(offsets)
        return torch.stack([self.pixels[:, self.offsets.index(offset)] for offset in offsets], 1)

    def among(self, offsets: Iterable[Offset]) -> Views:
        """Select a subset of the views.

        Args:
            offsets: `(du, dv)` pairs. Missing ones are skipped.

        Returns:
            The views that are present, in the order of `offsets`.
        """
        present_offsets = tuple(offset for offset in offsets if offset in self.offsets)
        return Views(self.take(present_offsets), present_offsets)

    def map(self, change: Callable[[Tensor], Tensor]) -> Views:
        """Apply a function to the pixels.

        Args:
            change: Maps `[B, N, C, H, W]` to `[B, N, c, h, w]`.

        Returns:
            Its result, with the same offsets.
        """
        return Views(change(self.pixels), self.offsets)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Views:
        """Return these views on another device.

        Args:
            device: As for `Tensor.to`.
            non_blocking: As for `Tensor.to`.
        """
        return Views(self.pixels.to(device, non_blocking=non_blocking), self.offsets)

    def cuda(self, device: torch.device | int | None = None, non_blocking: bool = False) -> Views:
        """Return these views on a CUDA device.

        Args:
            device: As for `Tensor.cuda`.
            non_blocking: As for `Tensor.cuda`.
        """
        return Views(self.pixels.cuda(device, non_blocking=non_blocking), self.offsets)

    def cpu(self) -> Views:
        """Return these views on the CPU."""
        return self.to("cpu")

    def pin_memory(self) -> Views:
        """Return these views in pinned memory. A `DataLoader` with `pin_memory=True` calls it."""
        return Views(self.pixels.pin_memory(), self.offsets)

    def flip(self, axis: int) -> Views:
        """Mirror the scene.

        Args:
            axis: -2 for vertically, -1 for horizontally.

        Returns:
            The flipped images, with that axis of the grid reversed too.
        """
        return Views(self.pixels.flip(axis), mirror_offsets(self.offsets, axis))


def collate_views(batch: Sequence[Views], **_: Any) -> Views:
    """Concatenate batches that contain the same views, in the view order of the first."""
    offsets = batch[0].offsets
    sizes = {f"{views.size[1]}x{views.size[0]}" for views in batch}
    if len(sizes) > 1:
        raise LFZooValueError(
            f"a batch needs scenes of one size, but got {format_truncated_list(sorted(sizes))}; "
            "pass transform=Augmentation(size=...), or use batch_size=1"
        )
    if any(set(views.offsets) != set(offsets) for views in batch):
        raise LFZooValueError(
            "a batch needs the same views of every scene; end each item with views.among(offsets)"
        )
    samples = [sample for views in batch for sample in views.take(offsets)]
    return Views(default_collate(samples), offsets)


# The extension mechanism that the documentation of `default_collate` describes.
default_collate_fn_map[Views] = collate_views
