"""Regression values from each family's first release, at which its parity tests passed.

They need no reference data, and detect any change in a network's output.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_plane, create_small_model

EXPECTED = json.loads(Path(__file__).with_name("expected_values.json").read_text())


@torch.no_grad()
def compute_sample_logits(name):
    """Each tensor is seeded by its key, so the order of construction has no effect."""
    model = create_small_model(name).eval()
    for key, tensor in model.state_dict().items():
        rng = np.random.default_rng(zlib.crc32(key.encode()))
        values = torch.from_numpy(np.asarray(rng.uniform(-1, 1, tensor.shape)))
        if tensor.ndim > 1:
            tensor.copy_(values * (4 / tensor[0].numel()) ** 0.5)
        elif tensor.is_floating_point():
            tensor.copy_(values / 5 + key.endswith(("weight", "running_var")))
    lf = create_plane(1, (40, 56))[None]
    disparity = torch.linspace(0, 1.5, 56).expand(1, 40, 56)
    return model(lf, disparity)[0, ::5, 7::20, 9::19].flatten()


@pytest.mark.parametrize("name", EXPECTED)
def test_logits_match_the_stored_values(name):
    expected = torch.tensor(EXPECTED[name])
    torch.testing.assert_close(
        compute_sample_logits(name), expected, atol=2e-3 * float(expected.std()), rtol=0
    )
