"""`predict` reuses its inference copy, and follows every change of the model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from helpers import create_plane
from torch import nn

import lfzoo
from lfzoo.core import prepared_cache

LF = create_plane(0, grid=(1, 1))


class ConvNormModel(lfzoo.LightFieldModel):
    lower_precision = "float16"

    def __init__(self):
        super().__init__(3)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.classifier = nn.Linear(8, 3)
        self.temperature = 0.1

    def compute(self, views, disparity, request):
        features = self.stem(views.centre / 255).movedim(1, -1)
        return self.classifier(features).movedim(-1, 1) / self.temperature


@torch.no_grad()
def run_training_pass(model):
    model.train()(LF[None].to(model.device))
    model.eval()


EDITS = {
    "in place": lambda m: m.stem[0].weight.detach().mul_(3),
    "convolution through data": lambda m: m.stem[0].weight.data.neg_(),
    "linear layer through data": lambda m: m.classifier.weight.data[1].add_(1),
    "permuted data": lambda m: m.stem[0].weight.data.copy_(m.stem[0].weight.flip(0).detach()),
    "running statistics": run_training_pass,
    "state dict": lambda m: m.load_state_dict(ConvNormModel().state_dict()),
    "layer": lambda m: m.stem.__setitem__(2, nn.Tanh()),
    "layer attribute": lambda m: setattr(m.stem[1], "eps", 9.0),
    "model attribute": lambda m: setattr(m, "temperature", 1.0),
    "hook": lambda m: m.stem[0].register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("name", EDITS)
def test_predict_follows_an_edit(name, device):
    model = ConvNormModel().to(device).eval()
    before = model.predict(LF).probabilities
    EDITS[name](model)
    expected = model(LF[None].to(device))[0].detach().softmax(0).cpu()
    assert (before - expected).abs().max() > 0.03
    torch.testing.assert_close(model.predict(LF).probabilities, expected, atol=0.01, rtol=0)


def test_unchanged_model_is_prepared_once(device, monkeypatch):
    calls, create_copy = [], prepared_cache.create_prepared_copy
    monkeypatch.setattr(
        prepared_cache, "create_prepared_copy", lambda model: calls.append(1) or create_copy(model)
    )
    model = ConvNormModel().to(device)
    # The emulated CUDA device does not support transfers in inference mode.
    with torch.inference_mode(model.device.type == "cpu"):
        model.predict(LF)
    model.predict([LF, LF], precision="float32")
    assert len(calls) == 1


def test_cache_is_not_copied_and_does_not_keep_the_model_alive():
    model = ConvNormModel()
    byte_count = len(pickle.dumps(model))
    model.predict(LF)
    assert len(pickle.dumps(model)) == byte_count
    assert copy.deepcopy(model)._prepared_cache._entry is None
    weight = weakref.ref(model.classifier.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
