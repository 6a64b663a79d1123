import pytest
import torch
from analytic_models import GreenThresholdModel
from helpers import create_plane

from lfzoo.ops import Views

BATCH = create_plane(1)[None]


@pytest.mark.parametrize(
    ("args", "error_type", "message"),
    [
        ((BATCH[0],), ValueError, "batch axis"),
        ((BATCH.numpy(),), TypeError, "got ndarray"),
        ((BATCH.movedim(3, -1),), ValueError, "RGB views"),
        ((BATCH.long(),), ValueError, "uint8 or float"),
        ((BATCH, torch.zeros(48, 64)), ValueError, r"\[1, 48, 64\]"),
        ((Views.from_grid(BATCH).among([(0, 0), (0, 1)]),), ValueError, "without the offsets"),
        ((BATCH.float(),), ValueError, r"0\.\.1.*divide by 255"),
        (((BATCH / 255 - 0.45) / 0.225,), ValueError, "do not normalise"),
        ((BATCH, torch.zeros(1, 48, 64).long()), TypeError, "labels=labels"),
    ],
)
def test_forward_names_invalid_input(lf_ienet, args, error_type, message):
    with pytest.raises(error_type, match=message):
        lf_ienet(*args)


@pytest.mark.parametrize("value", [2, -1, 254, 0.5])
def test_forward_rejects_labels_out_of_range(value):
    labels = torch.zeros(1, 48, 64).to(type(value))
    labels[0, 3, 4] = value
    with pytest.raises(ValueError, match="from 0 to 1, or 255"):
        GreenThresholdModel()(BATCH, labels=labels)


@pytest.mark.cuda
@pytest.mark.parametrize(("scale", "label", "message"), [(255, 0, r"0\.\.1"), (1, 2, "0 to 1,")])
def test_gpu_rejects_invalid_values_without_synchronising(scale, label, message):
    model, lf = GreenThresholdModel().cuda(), (BATCH / 255).cuda()
    labels = torch.zeros(1, 48, 64, dtype=torch.long).cuda()
    with pytest.raises(ValueError, match=message):
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = model(lf * scale, labels=labels + label)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert loss.isnan()  # on a real GPU the flag may arrive only by the next call
        model(lf, labels=labels)
    assert model(lf, labels=labels).isfinite()
