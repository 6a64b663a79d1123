"""Models whose correct output is known without training."""

import torch

import lfzoo
from lfzoo.ops import warp
from lfzoo.ops.views import to_float


class WarpConsistencyModel(lfzoo.LightFieldModel):
    """Class 0 is likely only where the views, their offsets and the disparity agree."""

    views = ((0, 0), (1, 2), (1, -2))
    needs_disparity = True

    def __init__(self):
        super().__init__(2)
        self.gain = torch.nn.Parameter(torch.tensor(100.0))

    def compute(self, views, disparity, request):
        views = views.map(to_float)
        error = (warp(views.take([(1, 2)])[:, 0], disparity, (1, 2)) - views.centre).abs().mean(1)
        return lfzoo.Outputs([torch.stack([0.05 - error, error * 0], 1) * self.gain])


class GreenThresholdModel(lfzoo.LightFieldModel):
    """Reads only the centre view, and returns bare logits: class 1 is where green exceeds 127."""

    def __init__(self, logit_scale=50.0, stride=1):
        super().__init__(2)
        self.classifier = torch.nn.Conv2d(3, 2, 1, stride)
        with torch.no_grad():
            self.classifier.weight.zero_()[1, 1] = logit_scale
            self.classifier.bias.copy_(torch.tensor([logit_scale / 2, 0]))

    def compute(self, views, disparity, request):
        return self.classifier(views.centre / 255)


def threshold_green(lf):
    """Return the labels that `GreenThresholdModel` must predict for `[U, V, 3, H, W]`."""
    return (lf[lf.shape[0] // 2, lf.shape[1] // 2, 1] > 127).long()
