"""The inference function compiles as one graph, exports, and does not wait for the device."""

import pytest
import torch
from helpers import create_plane, create_small_model
from model_suite import assert_probabilities_close, create_calibrated_model

from lfzoo.benchmark.operators import OperatorCounter, count_operators
from lfzoo.export import InferenceModule
from lfzoo.ops import estimate_disparity
from lfzoo.ops.views import get_constant

FAMILIES = [
    "lf_prism_vits",
    "lf_ienet1_res50",
    "lf_ienetpp3_res101",
    "lfrsnet_res18",
    "pspnet_lf_res101",
    "ocr_lf_hr48",
    "cmnext8_b4",
    "oafuser9_b0",
]
TRACED_FAMILIES = [FAMILIES[0], *(pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES[1:])]
BATCH = torch.stack([create_plane(1, (40, 48)), create_plane(-1, (40, 48), seed=1)])


@pytest.mark.parametrize("name", TRACED_FAMILIES)
def test_compiles_as_one_graph(name):
    module = InferenceModule(create_calibrated_model(name))
    actual = torch.compile(module, backend="eager", fullgraph=True, dynamic=False)(BATCH[:1])
    assert_probabilities_close(actual[0][0], module(BATCH[:1])[0][0], 1e-3)


@pytest.mark.parametrize("name", TRACED_FAMILIES)
def test_exports_with_a_dynamic_batch_and_agrees_with_predict(name):
    model = create_calibrated_model(name)
    dynamic_shapes = {"lf": {0: torch.export.Dim("batch", min=1)}}
    program = torch.export.export(
        InferenceModule(model), (BATCH * 0,), dynamic_shapes=dynamic_shapes
    )
    (probabilities,) = program.module()(BATCH[[0, 0, 1]])
    expected = model.predict(BATCH[1], precision="float32").probabilities
    assert_probabilities_close(probabilities[2], expected, 0.01)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_predict_synchronises_once(name, device):
    counter = count_operators(create_small_model(name).to(device), (40, 48))
    assert counter.synchronisation_count == 1 < counter.operator_count


def test_authors_protocol_estimates_disparity_with_oavc_from_the_full_grid():
    lf = create_plane(1, (32, 32), (5, 5))
    expected = estimate_disparity(lf[None], (-0.5, 1.5), method="oavc")[0]
    assert not torch.equal(expected, estimate_disparity(lf[None], (-0.5, 1.5))[0])
    result = create_small_model("lf_ienet1_res50").predict(lf, protocol="authors", stacks=1)
    assert torch.equal(result.disparity, expected)


@pytest.mark.cuda
def test_constant_is_uploaded_once():
    reference = torch.zeros(1).cuda()
    with torch.inference_mode():
        constant = get_constant([(1, 2.5)], reference)
    with OperatorCounter() as counter:
        assert get_constant(((1, 2.5),), reference) is constant
    assert counter.operator_count == 0 and not constant.is_inference()
    assert constant.tolist() == [[1, 2.5]]
