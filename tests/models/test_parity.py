"""With synthetic weights, LF-IENet and LF-IENet++ reproduce the authors' outputs."""

import numpy as np
import pytest
import torch
from model_suite import assert_matches_reference

import lfzoo

# For each reference directory: the model's name and its number of parameters.
VARIANTS = {
    "lf_ienet3_hr48": ("lf_ienet3_hr48", 117_431_400),
    "lf_ienet4_res50": ("lf_ienet4_res50", 94_618_294),
    "lf_ienetpp3_hr48": ("lf_ienetpp3_hr48.urbanlf_syn_big", 124_704_787),
    "lf_ienetpp4_res50": ("lf_ienetpp4_res50.urbanlf_syn_big", 102_571_617),
    "lf_ienetpp3_res101": ("lf_ienetpp3_res101.urbanlf_syn_big", 109_722_675),
    "lf_ienetpp3_hr48_real": ("lf_ienetpp3_hr48", 122_148_379),
    "lf_ienetpp4_res50_real": ("lf_ienetpp4_res50", 100_015_209),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("directory", VARIANTS)
@torch.no_grad()
def test_matches_the_authors_program(directory, device, shared, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    name, parameter_count = VARIANTS[directory]
    is_plus = "pp" in directory
    file = tmp_path / "best_mIoU.pth"
    torch.save({"state_dict": stand_in(directory), "meta": {"best_score": np.float64(0.8)}}, file)
    model = lfzoo.create_model(name, checkpoint_path=file).to(device)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count

    inputs = np.load(shared / "parity" / "input.npz")
    expected = np.load(shared / "parity" / directory / "expected.npz")
    suffix = "_pp" if is_plus else ""
    lf = torch.from_numpy(inputs[f"lf{suffix}"]).permute(0, 1, 4, 2, 3)[None].to(device)
    labels = torch.from_numpy(inputs[f"label{suffix}"])[None].to(device)
    disparity = None if is_plus else torch.from_numpy(inputs["disparity"])[None].to(device)

    assert_matches_reference(model(lf, disparity).softmax(1)[0], expected["probs"])
    terms = model.loss_terms(lf, disparity, labels)
    assert_matches_reference(terms.pop("main"), expected["loss_main"])
    assert_matches_reference(terms.pop("centre"), expected["loss_aux_centre"])
    assert_matches_reference(sum(terms.values()), expected["loss_aux_aligned"])

    def predict_subsampled(model, **options):
        result = model.predict(lf[0], disparity=disparity, precision="float32", **options)
        return result.probabilities[:, ::3, ::3]

    if is_plus:
        sliding_window = predict_subsampled(
            model, protocol="authors", tile=122, tile_stride=10, stacks=[0]
        )
        assert_matches_reference(sliding_window, expected["probs_slide_stack0"])
    else:
        assert_matches_reference(predict_subsampled(model), expected["probs"][:, ::3, ::3])
        window_options = {"protocol": "authors", "tile": 64, "tile_stride": 40}
        assert_matches_reference(
            predict_subsampled(model, **window_options), expected["probs_slide"]
        )
        multiscale = predict_subsampled(model, multi_scale=True, stacks=[0], **window_options)
        assert_matches_reference(multiscale, expected["probs_multiscale_stack0"])
    if "probs_small" in expected:
        small_model = lfzoo.create_model(name.replace("big", "small"), checkpoint_path=file).to(
            device
        )
        assert_matches_reference(predict_subsampled(small_model), expected["probs_small"])
    file.unlink()
