import copy

import pytest
import torch
from helpers import create_plane, create_small_model
from torch import nn

from lfzoo.training.activation_checkpointing import Checkpointing


@pytest.mark.parametrize(
    "model_name",
    ["lf_ienet1_hr48", "lf_ienetpp4_res50", "lfrsnet_res18", "ocr_lf_hr48", "lf_prism_vits.street"],
)
def test_checkpointing_reduces_memory_and_preserves_gradients(model_name):
    lf = torch.stack([create_plane(1, (32, 48), seed=seed) for seed in (0, 1)])
    disparity = torch.ones(2, 32, 48)
    labels = torch.randint(14, (2, 32, 48))
    reference = create_small_model(model_name, freeze_backbone=False).train()
    model = copy.deepcopy(reference)

    def compute_loss(module):
        torch.manual_seed(1)
        return module(lf, disparity, labels=labels)

    checkpointing = Checkpointing(model, lambda: compute_loss(model))

    def compute_checkpointed_loss():
        with checkpointing:
            return compute_loss(model)

    reduced_bytes = Checkpointing(model, compute_checkpointed_loss).activation_bytes
    assert reduced_bytes < 0.9 * checkpointing.activation_bytes
    compute_loss(reference).backward()
    compute_checkpointed_loss().backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()],
        [parameter.grad for parameter in reference.parameters()],
    )
    batch_counts = [int(x) for key, x in model.named_buffers() if key.endswith("batches_tracked")]
    assert max(batch_counts) >= 1
    assert not [module for module in model.modules() if "forward" in vars(module)]


def test_activation_bytes_counts_each_tensor_once_and_excludes_weights():
    model = nn.Sequential(nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 10))
    checkpointing = Checkpointing(model, lambda: model(torch.ones(8, 100)))
    assert checkpointing.activation_bytes == 4 * 8 * (100 + 50)
