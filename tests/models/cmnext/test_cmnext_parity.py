"""With synthetic weights, CMNeXt and OAFuser reproduce the outputs of the authors' programs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_suite import assert_matches_reference

import lfzoo
from lfzoo.models.cmnext.protocol import CMNeXtAuthorsProtocol, OAFuserAuthorsProtocol
from lfzoo.ops import Views

# OAFuser's counts exclude the layers that its program never calls.
PARAMETER_COUNTS = {
    "cmnext1_b4": 62_425_806,
    "cmnext8_b4": 116_667_441,
    "cmnext33_b4": 116_987_025,
    "cmnext80_b4": 117_626_193,
    "oafuser9_b0": 18_191_066 - 2_512_908,
    "oafuser9_b4": 164_136_858 - 10_031_116,
}
ON_CUDA = [pytest.param(n, "cuda", marks=pytest.mark.cuda) for n in ("cmnext8_b4", "oafuser9_b0")]


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "cpu") for name in PARAMETER_COUNTS), *ON_CUDA]
)
@torch.no_grad()
def test_matches_the_authors_program(name, device, shared, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    is_cmnext = name.startswith("cmnext")
    file = tmp_path / "weights.pth"
    torch.save(stand_in(name) if is_cmnext else {"model": stand_in(name), "epoch": 100}, file)
    model = lfzoo.create_model(name, checkpoint_path=file, short_side=80).to(device)
    file.unlink()
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETER_COUNTS[name]

    inputs = np.load(shared / "parity" / "input_full.npz")
    expected = np.load(shared / "parity" / name / "expected.npz")
    lf = torch.from_numpy(inputs["lf"]).permute(0, 1, 4, 2, 3)[None].to(device)
    labels = torch.from_numpy(inputs["label"])[None].to(device)
    assert_matches_reference(model(lf).softmax(1)[0], expected["probs"])
    assert_matches_reference(model(lf, labels=labels), expected["loss"])
    model = model.prepared()
    assert_matches_reference(
        model(lf[..., :64, :96]).softmax(1)[0, :, ::3, ::3], expected["probs_64x96"]
    )

    def predict_subsampled(lf, **options):
        result = model.predict(lf, protocol="authors", precision="float32", **options)
        return result.probabilities[:, ::3, ::3]

    if is_cmnext:
        resized = model.protocol("authors").resize(Views.from_grid(lf))
        probabilities = model(resized).softmax(1)
        assert_matches_reference(probabilities[0, :, ::3, ::3], expected["probs_resized"])
        at_input_size = F.interpolate(probabilities, (70, 102), mode="bilinear")
        assert_matches_reference(
            predict_subsampled(lf[0]), at_input_size[0, :, ::3, ::3].cpu().numpy()
        )
        if name == "cmnext8_b4":  # the twelve passes are slow, and the same for all four
            # The reference is at the resized size, 96x128, which this protocol does not resize.
            model.protocols = {"authors": CMNeXtAuthorsProtocol(96)}
            assert_matches_reference(
                predict_subsampled(resized, multi_scale=True), expected["probs_multiscale"]
            )
    else:
        model.protocols = {"authors": OAFuserAuthorsProtocol((95, 128))}
        assert_matches_reference(predict_subsampled(lf[0]), expected["probs_padded"])
