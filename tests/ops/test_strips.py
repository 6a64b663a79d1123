import pytest
import torch

from lfzoo.ops.image import resize
from lfzoo.ops.strips import compute_labels, map_upsampled_strips


@pytest.mark.parametrize("class_count", [1, 3, 255])
@pytest.mark.parametrize("input_size", [(1, 4), (3, 4), (45, 61)])
def test_labels_equal_the_argmax_of_all_upsampled_classes(class_count, input_size):
    scores = resize(torch.randn(1, class_count, 3, 3), input_size)[0]
    for size in [(45, 61), (90, 70), (2, 2)]:
        expected = map_upsampled_strips(scores, size, lambda strip: strip).argmax(0)
        assert torch.equal(compute_labels(scores, size).long(), expected)


def test_class_that_is_the_maximum_only_between_pixels_is_found():
    scores = torch.tensor([[0.6, 0], [0, 0.6], [0.4, 0.4], [0, 0]])[:, None].expand(-1, 2, -1)
    assert compute_labels(scores, (1, 3)).tolist() == [[0, 2, 1]]


def test_ties_select_the_first_class_and_nan_a_valid_class():
    assert not compute_labels(torch.ones(4, 2, 2), (3, 3)).any()
    assert compute_labels(torch.full((4, 2, 2), torch.nan), (3, 3)).max() < 4
