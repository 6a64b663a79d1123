import pytest
import torch

from lfzoo.ops.label_propagation import carry_labels
from lfzoo.ops.views import list_grid_offsets

OFFSETS = list_grid_offsets((5, 5))


def render_boxes(box_layers, offset=(0, 0)):
    """Render layers `(label, disparity, top, bottom, left, right)`, from far to near."""
    labels, disparity = torch.zeros(60, 80).long(), torch.full((60, 80), -1.0)
    for label, d, top, bottom, left, right in box_layers:
        y, x = torch.arange(60)[:, None] + d * offset[0], torch.arange(80) + d * offset[1]
        inside = (y >= top) & (y < bottom) & (x >= left) & (x < right)
        labels[inside], disparity[inside] = label, d
    return labels, disparity


@pytest.mark.parametrize(
    "box_layers",
    [
        [(1, 2, 20, 40, 30, 50)],
        [(1, 0, 10, 50, 10, 40), (255, 3, -99, 99, 43, 45)],
        [(1, 4, -99, 99, left, left + 1) for left in range(20, 60, 5)],
        [(1, 1, 30, 99, -99, 199), (2, 3, 20, 45, 60, 199)],
    ],
    ids=["a box", "a pole crosses an edge", "a fence", "at the border"],
)
def test_exact_input_gives_exact_views(box_layers):
    labels, disparity = render_boxes(box_layers)
    propagated = carry_labels(labels[None], disparity[None], OFFSETS)[0]
    for view, offset in zip(propagated, OFFSETS, strict=True):
        assert torch.equal(view.long(), render_boxes(box_layers, offset)[0]), offset


@pytest.mark.parametrize("edge_error", [-1, 1])
def test_boundary_follows_its_object_despite_a_misaligned_depth_edge(edge_error):
    layers = [(1, 2, 15, 45, 20, 60)]
    _, disparity = render_boxes(
        [(1, 2, 15 + edge_error, 45 - edge_error, 20 + edge_error, 60 - edge_error)]
    )
    propagated = carry_labels(render_boxes(layers)[0][None], disparity[None], [(1, -1)])[0, 0]
    assert (propagated != render_boxes(layers, (1, -1))[0]).sum() < 20


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (17, 23)])
@pytest.mark.parametrize("disparity_std", [0.5, 30, 1e9])
def test_noise_creates_no_new_label_and_batch_items_are_independent(size, disparity_std):
    torch.manual_seed(0)
    labels, disparity = torch.randint(3, 7, (2, *size)), disparity_std * torch.randn(2, *size)
    propagated = carry_labels(labels, disparity, OFFSETS)
    assert propagated.dtype == torch.uint8 and propagated.min() >= 3 and propagated.max() <= 6
    assert torch.equal(propagated[:, 12].long(), labels)
    assert torch.equal(propagated[1:, 3:5], carry_labels(labels[1:], disparity[1:], OFFSETS[3:5]))


def test_maps_of_different_sizes_are_rejected():
    with pytest.raises(ValueError, match=r"\[1, 4, 5\]"):
        carry_labels(torch.zeros(1, 4, 4).long(), torch.zeros(1, 4, 5), OFFSETS)
