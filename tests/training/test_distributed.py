"""Run as a script, this file is the program of each of two processes."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import create_plane, create_small_model, run_python

from lfzoo.training import distributed, train

RUN_OPTIONS = {
    "lf_ienet2_res50": {"recipe": "lf_ienet_syn", "crop": 48, "checkpoint_activations": True},
    "lf_prism_vits": {"optimiser": lambda model, lr: torch.optim.SGD(model.parameters(), lr)},
}


def create_model_with_frozen_norms(model_name):
    """CPU processes have local batch statistics and dropout masks, so both are disabled."""
    torch.manual_seed(0)
    model = create_small_model(model_name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.Dropout2d):
            layer.train = partial(lambda layer, mode: nn.Module.train(layer, False), layer)
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    model.check_saveable = lambda: None
    return model


def train_model(model_name, data_directory, output_directory):
    options = {"steps": 2, "disparity": "truth", "device": "cpu", "learning_rate": 0.01}
    model = create_model_with_frozen_norms(model_name)
    train(model, data_directory, output_directory / model_name, **options | RUN_OPTIONS[model_name])


def check_custom_loss_reaches_every_parameter(model_name):
    wrapped = DistributedDataParallel(create_small_model(model_name).train())
    lf = torch.stack([create_plane(1, (32, 32), seed=2 * dist.get_rank() + n) for n in (0, 1)])
    for _ in range(2):  # an unused parameter raises in the second step
        logits = wrapped(lf, torch.ones(2, 32, 32))
        F.cross_entropy(logits, torch.zeros(2, 32, 32, dtype=torch.long)).backward()
    assert wrapped.module.classifier.weight.grad.any()


def test_two_processes_match_one_and_accept_custom_loss(urbanlf, tmp_path):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = run_python("-m", *launcher, "--nproc-per-node=2", __file__, urbanlf, tmp_path / "two")
    assert process.returncode == 0, process.stderr
    for model_name in RUN_OPTIONS:
        train_model(model_name, urbanlf, tmp_path / "one")
        run_directories = [tmp_path / name / model_name for name in ("one", "two")]
        expected, actual = (load_file(path / "last/model.safetensors") for path in run_directories)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        initial = create_model_with_frozen_norms(model_name).state_dict()
        error, update = (
            sum((expected[key] - other[key]).abs().sum() for key in expected if "weight" in key)
            for other in (actual, initial)
        )
        assert error < 0.02 * update
        scores = [json.loads((path / "scores.json").read_text()) for path in run_directories]
        assert scores[0]["history"][0] == scores[1]["history"][0]


def test_each_rank_opens_only_its_gpu(monkeypatch):
    opened_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda x: nullcontext(opened_devices.append(x)))
    monkeypatch.setattr(torch, "empty", lambda *_, device: opened_devices.append(device))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for device_name in (None, "cuda"):
        with distributed.join_process_group(device_name) as process_group:
            assert {*opened_devices, process_group.device} == {torch.device("cuda", 1)}
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        distributed.select_local_device("cuda:0")


def test_sync_batch_norm_copy_shares_tensors_and_preserves_original_layers():
    model = create_small_model("pspnet_res101")
    synchronised = distributed.copy_with_sync_batch_norm(model)
    assert not any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in synchronised.modules())
    shared_state = synchronised.state_dict(keep_vars=True)
    assert all(x is shared_state[key] for key, x in model.state_dict(keep_vars=True).items())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in RUN_OPTIONS:
        train_model(name, *map(Path, sys.argv[1:]))
    for name in [*RUN_OPTIONS, "lf_ienetpp4_res50", "lfrsnet_res18", "ocr_lf_hr48"]:
        check_custom_loss_reaches_every_parameter(name)
    dist.destroy_process_group()
