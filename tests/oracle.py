"""Scenes whose red channel encodes their labels, and a model that decodes it."""

import numpy as np
import torch
import torch.nn.functional as F
from helpers import create_plane, write_views

from lfzoo.core import LightFieldModel

NAMES = ["road", "sky", "car"]
"""Their red values are 0, 100 and 200. Sky covers half of a scene, the others a quarter each."""


def write_scenes(root, names=NAMES, blind_centre=False):
    """Write two validation scenes. With `blind_centre`, the centre view encodes only sky."""
    labels = torch.ones(32, 32, dtype=torch.long)
    labels[16:, :16] = 0
    labels[16:, 16:] = 2
    for index in range(2):
        lf = create_plane(0, (32, 32), (3, 3), index).clone()
        lf[:, :, 0] = labels * 100
        if blind_centre:
            lf[1, 1, 0] = 100
        np.save(write_views(root / "val" / f"s{index}", lf) / "label.npy", labels)
    (root / "classes.txt").write_text("\n".join(names))
    return root


class Oracle(LightFieldModel):
    """Decodes the labels from `view`. `mistakes` maps a true class to the one to predict."""

    def __init__(self, names, mistakes=None, view=(0, 0)):
        super().__init__(len(names))
        self.name_classes(names)
        self.views = tuple({(0, 0), view})
        self.view = view
        self.mix = torch.nn.Conv2d(3, len(names), 1, bias=False).requires_grad_(False)
        predictions = [(mistakes or {}).get(name, name) for name in NAMES]
        weight = [[float(name.lower() == other) for other in predictions] for name in names]
        self.mix.weight.copy_(torch.tensor(weight)[..., None, None])

    def compute(self, views, disparity, request):
        red = views.take([self.view])[:, 0, 0]
        labels = (red * 2.55 if red.is_floating_point() else red / 100).round().long().clamp(max=2)
        return self.mix(F.one_hot(labels, 3).permute(0, 3, 1, 2).float())
