"""The disparity network: a plane sweep at low resolution, then coarse-to-fine refinement.

Control flow depends on the rig and the image size only, never on pixel values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.ops.disparity import semiglobal
from lfzoo.ops.disparity.matching import (
    COST_COUNT,
    GUIDANCE_CHANNEL_COUNT,
    Level,
    Pyramid,
    apply_box_filter,
    get_level_size,
    rank_offsets,
)
from lfzoo.ops.image import disable_autocast, resize
from lfzoo.ops.views import Offset, Views, get_constant, get_view_distance

_HIDDEN_CHANNEL_COUNT = 16
_MAX_PLANE_COUNT = 129
_COARSE_VIEW_COUNT = 8
_FINE_VIEW_COUNT = 16
_MAX_STRIP_AREA = 640 * 640
_STRIP_MARGIN = 32
_PROPAGATION_DILATIONS = (1, 3, 9)


class Mixture(NamedTuple):
    """A distribution over each pixel's shift, with one component per candidate."""

    logits: Tensor
    """`[B, K, H, W]`."""
    means: Tensor
    """`[B, K, H, W]`."""
    log_scale: Tensor
    """`[B, 1, H, W]`."""
    accuracy_logit: Tensor
    """`[B, 1, H, W]`: the log odds that the pass's shift is within half a pixel of the target."""

    def compute_mode(self) -> Tensor:
        """Average the components near the most probable one, which keeps depth edges sharp."""
        logits = self.logits.detach()
        best = self.means.gather(1, logits.max(1, keepdim=True).indices)
        weights = logits.masked_fill((self.means - best).abs() > 0.5, -1e4).softmax(1)
        return (weights * self.means).sum(1, keepdim=True)


class Prediction(NamedTuple):
    """The output of one pass, at the resolution of its level."""

    shift: Tensor
    """`[B, 1, H, W]`."""
    shift_per_disparity: float
    hidden: Tensor
    """`[B, 16, H, W]`, for the next pass."""
    confidence: Tensor
    """`[B, 1, H, W]`, in 0..1."""
    mixture: Mixture | None
    """For the training loss. None for semi-global matching, and for a pass in strips."""


class UNet(nn.Module):
    """A 2D or 3D U-Net. It has no normalisation, because levels and rigs differ in statistics."""

    def __init__(
        self,
        input_count: int,
        channel_counts: Sequence[int],
        output_count: int,
        *,
        is_3d: bool = False,
    ) -> None:
        super().__init__()
        convolution = nn.Conv3d if is_3d else nn.Conv2d
        transposed = nn.ConvTranspose3d if is_3d else nn.ConvTranspose2d

        def create_block(
            inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1
        ) -> nn.Module:
            layer = convolution(inputs, outputs, kernel_size, stride, kernel_size // 2)
            nn.init.kaiming_normal_(layer.weight, a=0.5)
            return nn.Sequential(layer, nn.LeakyReLU(0.1, inplace=True))

        self.stem = nn.Sequential(create_block(input_count, channel_counts[0], kernel_size=1))
        if not is_3d:
            self.stem.append(create_block(channel_counts[0], channel_counts[0]))
        self.encoder = nn.ModuleList(
            nn.Sequential(create_block(narrow, wide, stride=2), create_block(wide, wide))
            for narrow, wide in pairwise(channel_counts)
        )
        # The mean over the image tells each plane what else lies on it, which a plain sky needs.
        self.context = (
            convolution(channel_counts[-1], channel_counts[-1], 3, padding=1) if is_3d else None
        )
        pairs = list(pairwise(channel_counts))[::-1]
        self.upsamplers = nn.ModuleList(transposed(wide, narrow, 2, 2) for narrow, wide in pairs)
        self.decoder = nn.ModuleList(create_block(narrow, narrow) for narrow, _ in pairs)
        self.head = convolution(channel_counts[0], output_count, 1)
        nn.init.normal_(self.head.weight, std=0.01)
        self.memory_format = torch.channels_last_3d if is_3d else torch.channels_last

    def forward(self, inputs: Tensor) -> Tensor:
        skips = [self.stem(inputs.contiguous(memory_format=self.memory_format))]
        for block in self.encoder:
            skips.append(block(skips[-1]))
        features = skips.pop()
        if self.context is not None:
            features = features + self.context(features.mean((-2, -1), keepdim=True))
        for upsampler, block in zip(self.upsamplers, self.decoder, strict=True):
            skip = skips.pop()
            window = (..., *(slice(length) for length in skip.shape[2:]))
            features = block(skip + upsampler(features)[window])
        return self.head(features + skip)


def _list_planes(level: Level, disparity_range: tuple[float, float] | None) -> list[float]:
    """Cover `disparity_range`, or by default a quarter of the longer side in each direction."""
    length = max(level.size)
    highest = max(4, math.ceil(length / 4))
    lowest = -highest
    if disparity_range is not None:
        # Beyond the image's length, no pixel is visible in another view.
        limits = [min(max(d * level.shift_per_disparity, -length), length) for d in disparity_range]
        lowest, highest = math.floor(limits[0]) - 3, math.ceil(limits[1]) + 3
    count = min(highest - lowest + 1, _MAX_PLANE_COUNT)
    return [lowest + (highest - lowest) * index / (count - 1) for index in range(count)]


class PlaneSweep(nn.Module):
    """Scores fronto-parallel planes one pixel of shift apart, with a 3D U-Net."""

    def __init__(self) -> None:
        super().__init__()
        input_count = 2 * COST_COUNT + GUIDANCE_CHANNEL_COUNT + 3
        self.unet = UNet(input_count, (16, 32, 48, 64), _HIDDEN_CHANNEL_COUNT, is_3d=True)

    def forward(self, level: Level, disparity_range: tuple[float, float] | None) -> Prediction:
        with torch.no_grad(), disable_autocast(level.centre):
            plane_shifts = _list_planes(level, disparity_range)
            encodings = tuple(
                (shift, math.tanh(shift / 2), 1 / (1 + shift**2), 1.0) for shift in plane_shifts
            )
            shape = (level.centre.shape[0], -1, len(plane_shifts), *level.size)
            planes = get_constant(encodings, level.centre).T[:, :, None, None].expand(shape)
            costs, lowest_costs = level.compute_costs(planes[:, 0])
            maps = [each[:, :, None].expand(shape) for each in (lowest_costs, level.guidance)]
            inputs = torch.cat([costs, *maps, planes[:, 1:]], dim=1)
        outputs = self.unet(inputs).float()
        logits = 4 * outputs[:, 0] - costs[:, 1]
        # The outputs of the most probable planes are the first hidden state.
        hidden = (outputs * logits.detach().softmax(1)[:, None]).sum(2)
        log_scale, accuracy_logit = hidden[:, 2:3].clamp(-3.0, 3.0) - 1, hidden[:, 3:4]
        mixture = Mixture(logits, planes[:, 0] + outputs[:, 1], log_scale, accuracy_logit)
        return Prediction(
            mixture.compute_mode(),
            level.shift_per_disparity,
            hidden.tanh(),
            accuracy_logit.sigmoid(),
            mixture,
        )


class Refiner(nn.Module):
    """Selects each pixel's shift among candidates from the previous pass, and corrects it.

    The candidates include the minimum and maximum of the previous shift in three windows.

    Args:
        channel_counts: The U-Net's channels at each scale.
        shift_deltas: Offsets from the previous shift that are candidates. The first must be 0.
        sweep_count: The number of candidates between the extremes of the widest window.
        is_subpixel: Add Gauss-Newton steps and edge-aware smoothing.
    """

    def __init__(
        self,
        channel_counts: Sequence[int],
        shift_deltas: Sequence[float],
        sweep_count: int,
        *,
        is_subpixel: bool,
    ) -> None:
        super().__init__()
        self.is_subpixel = is_subpixel
        # Each row weights (shift, then the negated minimum and the maximum of each window).
        identity = [tuple(float(row == column) for column in range(7)) for row in range(7)]
        extremes = [tuple(w * (-1) ** row for w in identity[row]) for row in range(1, 7)]
        fractions = [(index + 1) / (sweep_count + 1) for index in range(sweep_count)]
        sweep = [(0.0,) * 5 + (fraction - 1, fraction) for fraction in fractions]
        self.candidate_weights = (*[identity[0]] * len(shift_deltas), *extremes, *sweep)
        self.candidate_deltas = (*shift_deltas, *[0.0] * (6 + sweep_count))

        count = len(self.candidate_deltas)
        input_count = (COST_COUNT + 2) * count + COST_COUNT + GUIDANCE_CHANNEL_COUNT + 1
        input_count += _HIDDEN_CHANNEL_COUNT + (8 if is_subpixel else 0)
        self.output_counts = [count, count, COST_COUNT, 1, 1]
        self.output_counts.append(3 + 5 * len(_PROPAGATION_DILATIONS) if is_subpixel else 0)
        self.unet = UNet(
            input_count, channel_counts, _HIDDEN_CHANNEL_COUNT + sum(self.output_counts)
        )

    def forward(self, level: Level, previous_pass: Prediction) -> Prediction:
        with torch.no_grad(), disable_autocast(level.centre):
            candidates = self._create_candidates(level, previous_pass)
        with disable_autocast(level.centre):
            hidden = resize(previous_pass.hidden, level.size)
        height, width = level.size
        if height * width <= _MAX_STRIP_AREA:
            return self._refine_strip(level, candidates, hidden)

        row_count = max(2 * _STRIP_MARGIN, _MAX_STRIP_AREA // width // 8 * 8 - 2 * _STRIP_MARGIN)
        strips = []
        for top in range(0, height, row_count):
            margin = min(top, _STRIP_MARGIN)
            rows = slice(top - margin, top + row_count + _STRIP_MARGIN)
            strip = self._refine_strip(
                level.crop_rows(rows), candidates[:, :, rows], hidden[:, :, rows]
            )
            maps = (strip.shift, strip.hidden, strip.confidence)
            strips.append([each[:, :, margin : margin + row_count].clone() for each in maps])
        shift, hidden, confidence = (torch.cat(parts, dim=2) for parts in zip(*strips, strict=True))
        return Prediction(shift, level.shift_per_disparity, hidden, confidence, None)

    def _create_candidates(self, level: Level, previous_pass: Prediction) -> Tensor:
        """Return shifts `[B, K, H, W]`."""
        shift = previous_pass.shift * (
            level.shift_per_disparity / previous_pass.shift_per_disparity
        )
        signed = torch.cat([-shift, shift], dim=1)
        small = F.max_pool2d(signed, 3, 1, 1)
        medium = F.max_pool2d(signed, 13, 4, 6)
        large = F.max_pool2d(medium, 11, 1, 5)
        windows = [F.interpolate(each, level.size) for each in (small, medium, large)]
        sources = torch.cat([resize(shift, level.size), *windows], dim=1).flatten(2)
        candidates = get_constant(self.candidate_weights, shift) @ sources
        shift_deltas = get_constant(self.candidate_deltas, shift)
        return (candidates + shift_deltas[:, None]).unflatten(2, level.size)

    def _refine_strip(self, level: Level, candidates: Tensor, hidden: Tensor) -> Prediction:
        with torch.no_grad(), disable_autocast(level.centre):
            current = candidates[:, :1]
            costs, lowest_costs = level.compute_costs(candidates)
            detail = current - apply_box_filter(current)
            inputs = [costs.flatten(1, 2), lowest_costs, level.guidance, (12 * detail).atan()]
            # JPEG blocks and fixed-pattern noise match at zero shift, so the network is told of it.
            inputs += [_compress_range(candidates - current), (-candidates.square()).exp_()]
            if self.is_subpixel:
                steps, log_weights, mean_error = level.compute_gauss_newton_steps(current)
                inputs += [(4 * steps).atan(), log_weights / 3, mean_error.atan()]
        outputs = self.unet(torch.cat([*inputs, hidden], dim=1))
        hidden = outputs[:, :_HIDDEN_CHANNEL_COUNT].tanh().float()
        outputs = outputs[:, _HIDDEN_CHANNEL_COUNT:].contiguous().float()
        logits, residuals, cost_gains, log_scale, accuracy_logit, extras = outputs.split(
            self.output_counts, dim=1
        )
        logits = 3 * logits - ((cost_gains[:, :, None] + 0.4) * costs).sum(1)
        means = torch.add(candidates, residuals, alpha=0.4)
        log_scale = (log_scale - 1.5).clamp(-4.5, 3.0)
        if self.is_subpixel:
            step_gains, edge_gain, affinity_logits = extras.split(
                [2, 1, extras.shape[1] - 3], dim=1
            )
            is_local = (-(candidates - current).square()).exp()
            means = means + is_local * ((step_gains + 0.25) * steps).sum(1, keepdim=True)
        mixture = Mixture(logits, means, log_scale, 3 * accuracy_logit)
        shift = mixture.compute_mode()
        if self.is_subpixel:
            edge_penalty = (edge_gain + 1).clamp(-3.0, 4.0).exp()
            shift = _propagate_shift(shift, -log_scale.detach(), 3 * affinity_logits, edge_penalty)
        confidence = mixture.accuracy_logit.sigmoid() * _measure_support(costs)
        return Prediction(shift, level.shift_per_disparity, hidden, confidence, mixture)


def _measure_support(costs: Tensor) -> Tensor:
    """Return how clearly the views prefer one candidate of `[B, 6, K, H, W]`, from 0 to 1."""
    pooled = F.avg_pool2d(costs[:, 2], min(4, *costs.shape[3:]))
    margin = pooled.mean(1, keepdim=True) - pooled.amin(1, keepdim=True)
    return resize((margin * 3).square().tanh(), costs.shape[3:])


def _compress_range(values: Tensor) -> Tensor:
    """Return a signed square root that is linear near 0."""
    return values * values.abs().add_(0.5).rsqrt_()


def _propagate_shift(
    shift: Tensor, log_weight: Tensor, affinity_logits: Tensor, edge_penalty: Tensor
) -> Tensor:
    """Average each pixel with four neighbours at each dilation, weighted by learned affinities."""
    height, width = shift.shape[2:]
    for dilation, logits in zip(
        _PROPAGATION_DILATIONS, affinity_logits.split(5, dim=1), strict=True
    ):
        padded = F.pad(torch.cat([shift, log_weight], dim=1), [dilation] * 4, mode="replicate")
        corners = [
            (y * dilation, x * dilation) for y, x in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2))
        ]
        taps = torch.stack([padded[..., y : y + height, x : x + width] for y, x in corners], dim=2)
        shifts, log_weights = taps.unbind(1)
        logits = logits + log_weights.detach() - edge_penalty * (shifts - shift).detach().abs()
        shift = (logits.softmax(1) * shifts).sum(1, keepdim=True)
    return shift


class DisparityNetwork(nn.Module):
    """Estimates the centre view's disparity from any rig."""

    def __init__(self) -> None:
        super().__init__()
        self.sweep = PlaneSweep()
        coarse_deltas = (0.0, -0.6, 0.6, -1.5, 1.5, -3.0, 3.0)
        self.coarse = Refiner((48, 64, 96, 128), coarse_deltas, 3, is_subpixel=False)
        self.fine = Refiner((48, 64, 80), (0.0, -0.7, 0.7), 2, is_subpixel=True)

    def forward(
        self,
        views: Views,
        offsets: Sequence[Offset],
        coarse_level_index: int,
        disparity_range: tuple[float, float] | None = None,
        *,
        coarse_pass_count: int = 2,
        final_pass_count: int = 2,
    ) -> Iterator[Prediction]:
        """Yield the prediction of each pass, coarsest first.

        Args:
            views: uint8, or float in 0..1.
            offsets: The views that may be read.
            coarse_level_index: The pyramid level of the last coarse pass.
            disparity_range: The lowest and highest disparity of the plane sweep.
            coarse_pass_count: The number of coarse levels. The plane sweep runs one level above.
            final_pass_count: The number of passes at full resolution. With 0, the last prediction
                is at `coarse_level_index`.
        """
        offsets = rank_offsets(offsets)
        radius = max(get_view_distance(offset) for offset in offsets)
        coarse = self._predict_coarse_levels(
            views, offsets, coarse_level_index, coarse_pass_count, disparity_range
        )
        yield from coarse
        if final_pass_count == 0:
            return

        prediction = coarse[-1]
        level_indices = [*range(coarse_level_index - 1, 0, -1), *[0] * final_pass_count]
        for pass_index, level_index in enumerate(level_indices):
            is_large = math.prod(get_level_size(views.size, level_index)) > 4 * _MAX_STRIP_AREA
            selected = offsets[: _COARSE_VIEW_COUNT if is_large else _FINE_VIEW_COUNT]
            if pass_index < len(level_indices) - 1:
                # Earlier passes need fewer views, preferably ones that the last pass does not read.
                unused = offsets[_FINE_VIEW_COUNT:]
                selected = unused if len(unused) >= _COARSE_VIEW_COUNT else offsets
                selected = selected[:_COARSE_VIEW_COUNT]
            prediction = self.fine(
                Pyramid(views, selected, level_index).create_level(selected, level_index, radius),
                prediction,
            )
            yield prediction

    def _predict_coarse_levels(
        self,
        views: Views,
        offsets: Sequence[Offset],
        level_index: int,
        pass_count: int,
        disparity_range: tuple[float, float] | None,
    ) -> list[Prediction]:
        distances = [get_view_distance(offset) for offset in offsets]
        radius = max(distances)
        # Sweeping with the inner half of the rig doubles the range.
        sweep_radius = max(min(distances), radius // 2)
        inner_offsets = [offset for offset in offsets if get_view_distance(offset) <= sweep_radius]
        sweep_offsets = rank_offsets(inner_offsets)[:_COARSE_VIEW_COUNT]
        selected = offsets[:_COARSE_VIEW_COUNT]
        required = [*selected, *(offset for offset in sweep_offsets if offset not in selected)]
        pyramid = Pyramid(views, required, level_index)

        if len(offsets) + 1 <= semiglobal.MAX_VIEW_COUNT:
            range_level = pyramid.create_level(sweep_offsets, level_index + 2, sweep_radius)
            level = pyramid.create_level(selected, level_index, radius)
            with disable_autocast(views.pixels):
                planes = _list_planes(range_level, disparity_range)
                shift, confidence = semiglobal.match_semiglobally(range_level, planes, level)
            hidden = torch.zeros_like(shift).expand(-1, _HIDDEN_CHANNEL_COUNT, -1, -1)
            return [Prediction(shift, level.shift_per_disparity, hidden, confidence, None)]

        level = pyramid.create_level(sweep_offsets, level_index + pass_count, sweep_radius)
        predictions = [self.sweep(level, disparity_range)]
        for index in reversed(range(level_index, level_index + pass_count)):
            level = pyramid.create_level(selected, index, radius)
            predictions.append(self.coarse(level, predictions[-1]))
        return predictions
