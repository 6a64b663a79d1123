import pytest
from helpers import create_small_model


@pytest.fixture(scope="module")
def lf_ienet():
    return create_small_model("lf_ienet2_res50")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
