"""Add a module to a pretrained model, and train it: python new_module.py [STEPS] [DIRECTORY]

Commands load the new model too: lfzoo segment SCENE --import new_module.py --model runs/adapted
"""

import sys

from camouflage import find_or_render_dataset
from torch import nn

import lfzoo
from lfzoo.models.lf_prism.model import LFPrism


class AdaptedPrism(LFPrism):
    """LF-Prism with an adapter on its backbone's features."""

    def __init__(self, **options) -> None:
        super().__init__(**options)
        width = self.backbone.channels
        self.adapter = nn.Sequential(nn.Conv2d(width, 32, 1), nn.GELU(), nn.Conv2d(32, width, 1))
        # The adapter adds nothing at first, so training starts from the pretrained result.
        nn.init.zeros_(self.adapter[-1].weight)
        nn.init.zeros_(self.adapter[-1].bias)

    def decode(self, maps, request):
        features = maps["features"] + self.adapter(maps["features"])
        return super().decode({**maps, "features": features}, request)


@lfzoo.register_model
def adapted_prism(backbone: str = "vit_small_patch14_dinov2", **options) -> AdaptedPrism:
    return AdaptedPrism(backbone=backbone, full_size=True, **options)


if __name__ == "__main__":
    step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 40
    model = lfzoo.create_model("adapted_prism")
    print(model.init_from("lf_prism_vits.street2"))
    data_directory = find_or_render_dataset(sys.argv[2:])
    lfzoo.training.train(model, data_directory, "runs/adapted", steps=step_count, overwrite=True)
    best_model = lfzoo.create_model("runs/adapted")
    print(f"validation mIoU: {lfzoo.training.evaluate(best_model, data_directory)['miou']:.1f}")
