import pytest

from lfzoo import LFZooError
from lfzoo.cli import common


@pytest.mark.parametrize("text", ["-2,5.5", "-2:5.5", "-2..5.5", " -2.0 , +5.5 "])
def test_parse_disparity_range_accepts_common_notations(text):
    assert common.parse_disparity_range(text) == (-2, 5.5)


@pytest.mark.parametrize("text", ["3", "5,-2", "1,1", "nan,1", "1,2,3", ""])
def test_parse_disparity_range_rejects_invalid_text(text):
    with pytest.raises(LFZooError, match="--disparity-range must be"):
        common.parse_disparity_range(text)


def test_grid_and_centre_parse_as_integer_pairs():
    assert (common.parse_grid("1x101"), common.parse_centre("0,4")) == ((1, 101), (0, 4))
    with pytest.raises(LFZooError, match="--centre must be"):
        common.parse_centre("-1,4")


def test_parse_size_converts_width_by_height():
    assert common.parse_size("640x480", "--size") == (480, 640)
