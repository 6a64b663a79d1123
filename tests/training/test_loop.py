import pytest
import torch
from timm.optim import Muon
from torch import nn

from lfzoo.training.loop import TrainingLoop, create_cosine_schedule, read_checkpoint

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def create_loop(checkpoint_path=None, device="cpu", **options):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2)).to(device)
    options = {"schedule": create_cosine_schedule(30), "precision": "float32", **options}
    optimiser = Muon(module.parameters(), lr=0.03)
    return TrainingLoop(module, optimiser, 30, checkpoint_path=checkpoint_path, **options)


def run_regression(loop, **hooks):
    def load_batches(indices):
        return (torch.randn(16, 4, device=loop.device) for _ in indices)

    def compute_loss(inputs):
        return (loop.module(inputs) - inputs[:, :2]).square().mean()

    loop.run(compute_loss, load_batches, **hooks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_loop_reduces_loss_and_reports_every_step(device, precision):
    losses = {}
    run_regression(create_loop(device=device, precision=precision), on_loss=losses.__setitem__)
    assert list(losses) == list(range(1, 31))
    assert sum(losses[step] for step in (28, 29, 30)) < sum(losses[step] for step in (1, 2, 3)) / 2


@pytest.mark.parametrize("device", DEVICES)
def test_resumed_loop_matches_uninterrupted_loop(tmp_path, device):
    expected = create_loop(device=device)
    run_regression(expected)
    interrupted = create_loop(tmp_path / "checkpoint.pt", device, metadata={"score": 3})
    assert not interrupted.resume()
    run_regression(interrupted, on_step=lambda step: step == 11)

    resumed = create_loop(tmp_path / "checkpoint.pt", device)
    assert resumed.resume()
    assert (resumed.step, resumed.metadata) == (11, {"score": 3})
    run_regression(resumed)
    torch.testing.assert_close(
        resumed.module.state_dict(), expected.module.state_dict(), rtol=0, atol=0
    )


def test_loop_preserves_global_rng_state():
    loop = create_loop()
    expected = torch.get_rng_state()
    run_regression(loop)
    assert torch.equal(torch.get_rng_state(), expected)


def test_step_averages_micro_batches_then_clips_and_applies_schedule():
    def train_scalar(max_gradient_norm):
        module = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(module.weight)
        loop = TrainingLoop(
            module,
            torch.optim.SGD(module.parameters(), lr=2),
            step_count=2,
            schedule=[1.0, 0.25].__getitem__,
            micro_batch_count=2,
            max_gradient_norm=max_gradient_norm,
        )
        loop.run(lambda index: index * module.weight.sum())
        return module.weight.item()

    assert train_scalar(None) == pytest.approx(-2 * 0.5 - 0.5 * 2.5)
    assert train_scalar(1.0) == pytest.approx(-2 * 0.5 - 0.5 * 1.0)


def test_non_finite_loss_raises_and_preserves_last_checkpoint(tmp_path):
    loop = create_loop(tmp_path / "checkpoint.pt", checkpoint_interval_seconds=0)
    with pytest.raises(RuntimeError, match="loss is nan at step 4"):
        loop.run(lambda index: loop.module[0].weight.sum() * (torch.nan if index == 3 else 1))
    assert read_checkpoint(tmp_path / "checkpoint.pt")["step"] == 3
