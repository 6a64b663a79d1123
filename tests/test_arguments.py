import math

import numpy as np
import pytest
import torch

from lfzoo import LFZooError
from lfzoo.arguments import validate_integer, validate_number


@pytest.mark.parametrize("value", [3, np.int64(3), np.array(3), torch.tensor(3)])
def test_scalars_become_python_numbers(value):
    assert repr(validate_integer("steps", value, 3, 3)) == "3"
    assert repr(validate_number("scale", value)) == "3.0"


@pytest.mark.parametrize("value", [True, np.True_, "3", 3.0, None, [3], torch.tensor([3, 4])])
def test_non_integer_raises_type_error(value):
    with pytest.raises(TypeError, match="steps must be an integer, got steps=") as error:
        validate_integer("steps", value)
    assert isinstance(error.value, LFZooError)


@pytest.mark.parametrize("value", [-1, 5, math.nan, math.inf, np.float32("nan")])
def test_out_of_range_number_raises_value_error(value):
    with pytest.raises(ValueError, match="at least 0 and at most 4, got scale="):
        validate_number("scale", value, 0, 4)
