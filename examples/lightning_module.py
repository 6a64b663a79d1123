"""Fine-tune with Lightning: python lightning_module.py [STEPS] [DIRECTORY]"""

import sys

import lightning
import torch
from camouflage import find_or_render_dataset
from torch.utils.data import DataLoader

import lfzoo
from lfzoo.data import Augmentation, open_dataset


class Segmenter(lightning.LightningModule):
    def __init__(self, class_names: list[str]) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = lfzoo.create_model("lf_prism_vits", pretrained=True, class_names=class_names)
        self.model.train()  # pretrained models come in eval mode, and Lightning keeps it

    def training_step(self, batch, batch_index):
        lf, labels = batch
        loss = self.model(lf, labels=labels)
        self.log("loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=2e-3)


if __name__ == "__main__":
    step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 40
    data_directory = find_or_render_dataset(sys.argv[2:])
    validation_set = open_dataset(data_directory, "val")
    class_names = list(validation_set.class_names)
    module = Segmenter(class_names)

    # Full frames: a ViT resizes its input, so crops would change its scale.
    augmentation = Augmentation(size=validation_set.labels(0).shape, scales=(1.0, 1.25))
    training_set = open_dataset(
        data_directory, "train", views=module.model.views, transform=augmentation
    )
    trainer = lightning.Trainer(max_steps=step_count, devices=1, logger=False)
    trainer.fit(module, DataLoader(training_set, batch_size=4, shuffle=True))
    trainer.save_checkpoint("segmenter.ckpt")

    model = lfzoo.create_model(
        "lf_prism_vits", checkpoint_path="segmenter.ckpt", class_names=class_names
    )
    print(f"validation mIoU: {lfzoo.training.evaluate(model, validation_set)['miou']:.1f}")
