"""Fine-tune in a plain PyTorch loop: python finetune.py [STEPS] [DIRECTORY]"""

import sys

import torch
from camouflage import find_or_render_dataset
from torch.utils.data import DataLoader, RandomSampler

import lfzoo
from lfzoo.data import Augmentation, open_dataset

if __name__ == "__main__":  # the loader's workers may import this file again
    step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 40
    data_directory = find_or_render_dataset(sys.argv[2:])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    validation_set = open_dataset(data_directory, "val")
    class_names = validation_set.class_names
    model = lfzoo.create_model("lf_prism_vits", pretrained=True, class_names=class_names).to(device)

    # Full frames: a ViT resizes its input, so crops would change its scale.
    augmentation = Augmentation(size=validation_set.labels(0).shape, scales=(1.0, 1.25))
    training_set = open_dataset(data_directory, "train", views=model.views, transform=augmentation)
    sampler = RandomSampler(training_set, num_samples=4 * step_count)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

    model.train()
    for lf, labels in DataLoader(training_set, batch_size=4, sampler=sampler, num_workers=1):
        loss = model(lf.to(device), labels=labels.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    model.save_pretrained("finetuned")
    print(f"validation mIoU: {lfzoo.training.evaluate(model, validation_set)['miou']:.1f}")
