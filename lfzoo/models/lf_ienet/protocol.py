"""The test procedure of LF-IENet's released program, including its deviations from the paper."""

import torch
from torch import Tensor

from lfzoo.core.protocols import Protocol, Runner
from lfzoo.core.tiling import list_sliding_windows
from lfzoo.errors import LFZooValueError
from lfzoo.models.lf_ienet import opencv
from lfzoo.ops.image import resize
from lfzoo.ops.views import Views, to_uint8

_SYN_WINDOW_SIZE = 480
_REAL_WINDOW_SIZE = 432
_WINDOW_STRIDE = 100


class LFIENetAuthorsProtocol(Protocol):
    """Averages the logits of sliding windows, resizes like OpenCV and mirrors only the pixels."""

    corrects_exposure = False
    reads_whole_grid = True
    disparity_range = (-0.5, 1.5)
    disparity_method = "oavc"

    def rescale(
        self, views: Views, disparity: Tensor | None, scale: float
    ) -> tuple[Views, Tensor | None]:
        if scale == 1:
            return views, disparity
        height, width = views.size
        factor = min(int(height * scale) / height, int(width * scale) / width)
        size = (int(height * factor + 0.5), int(width * factor + 0.5))
        if disparity is not None:
            disparity = opencv.resize_nearest(disparity, size) * (int(height * scale) / height)
        return views.map(lambda pixels: opencv.resize_linear(to_uint8(pixels), size)), disparity

    def mirror(self, views: Views) -> Views:
        # Deviation: the offsets are not mirrored, so the warp's horizontal direction is reversed.
        return views.map(lambda pixels: pixels.flip(-1))

    def probabilities(
        self, run: Runner, views: Views, disparity: Tensor | None, size: tuple[int, int]
    ) -> Tensor:
        default_size = _SYN_WINDOW_SIZE if min(size) >= _SYN_WINDOW_SIZE else _REAL_WINDOW_SIZE
        window_size = run.tile or default_size
        stride = run.stride or min(window_size, _WINDOW_STRIDE)
        if stride > window_size:
            raise LFZooValueError(
                f"tile_stride must be between 1 and tile={window_size}, got tile_stride={stride}"
            )
        windows = list_sliding_windows(views.size, window_size, stride)
        logit_sum = None
        window_count = torch.zeros(views.size, device=views.device)
        for window in windows:
            crop = Views(views.pixels[window], views.offsets)
            # Deviation: the disparity is not cropped, so the model resizes all of it to the window.
            stack_logits = run.network(crop, disparity).logits
            logits = resize(torch.cat(stack_logits).float(), crop.size)
            if logit_sum is None:
                logit_sum = logits.new_zeros(*logits.shape[:2], *views.size)
            logit_sum[window] += logits
            window_count[window] += 1
            run.advance(1 / len(windows))
        assert logit_sum is not None
        probabilities = resize(logit_sum / window_count, size).softmax(1)
        return probabilities.unflatten(0, (len(stack_logits), -1)).mean(0)
