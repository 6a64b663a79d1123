"""The shared suite on lfzoo's models."""

import pytest
from model_suite import *  # noqa: F403

import lfzoo

# Their small variants differ from another model's only in the number of views, or not at all.
SLOW_MODELS = {
    *(f"lf_ienet{count}_hr48" for count in (1, 2, 4)),
    *(f"lf_ienet{count}_res50" for count in (2, 3)),
    *("lf_ienetpp3_res101", "lfrsnet_res50", "lfrsnet_res101", "ocr_hr48"),
    *("cmnext33_b4", "oafuser9_b4", "lf_prism_vitb", "lf_prism_vitl"),
}
# Tracing takes seconds, so by default it runs once for each network class.
TRACED_MODELS = {
    *("lf_ienet1_res50", "lf_ienetpp4_res50", "cmnext8_b4", "oafuser9_b0", "lfrsnet_res18"),
    *("pspnet_lf_res101", "ocr_hr48", "lf_prism_vits"),
}
MODELS = [name for name in lfzoo.list_models() if not name.startswith("toy")]


def pytest_generate_tests(metafunc):
    parameters = []
    for name in [*MODELS, "lf_prism_vits.street"]:
        is_slow = name in SLOW_MODELS
        if metafunc.function is test_network_compiles_exports_and_uses_no_host_tensor:  # noqa: F405
            is_slow = name not in TRACED_MODELS
        parameters.append(pytest.param(name, marks=[pytest.mark.slow] if is_slow else []))
    metafunc.parametrize("name", parameters)
