import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lfzoo.results import lazy_tensor
from lfzoo.results.lazy_tensor import LazyTensor
from lfzoo.results.segmentation import Segmentation


def test_function_runs_once_on_first_use_across_threads():
    calls = []

    def double_tensor(tensor):
        calls.append(torch.is_grad_enabled())
        return tensor * 2

    lazy = LazyTensor(double_tensor, torch.ones(3))
    assert not calls
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: lazy.compute().tolist(), range(8)))
    assert values == [[2, 2, 2]] * 8
    assert calls == [False]


def test_closure_can_be_pickled_and_copied():
    lazy = LazyTensor(lambda tensor: tensor + 1, torch.ones(1))
    assert pickle.loads(pickle.dumps(lazy)).compute() == 2
    assert copy.deepcopy(lazy).compute() == 2


@pytest.mark.cuda
def test_oldest_inputs_move_to_the_host_and_return_for_the_computation(monkeypatch):
    monkeypatch.setattr(lazy_tensor, "DEVICE_BUDGET_BYTES", 1000)
    batch = torch.arange(5.0, device="cuda")[:, None].repeat(1, 100)
    lazy_rows = [LazyTensor(lambda row: row + row.is_cuda, row) for row in batch]
    assert [lazy._inputs[0].is_cuda for lazy in lazy_rows] == [False] * 3 + [True] * 2
    assert lazy_rows[-1]._inputs[0].untyped_storage().nbytes() == 400
    assert [lazy.compute()[0].item() for lazy in lazy_rows] == [1, 2, 3, 4, 5]
    assert not lazy_tensor._device_bytes


@pytest.mark.cuda
@pytest.mark.parametrize("size", [(6, 8), (30, 41)])
def test_device_result_equals_cpu_result_and_defers_the_probabilities(size):
    probabilities = torch.randn(150, 6, 8).softmax(0)
    arguments = torch.zeros(3, *size).byte(), [str(index) for index in range(150)]
    expected = Segmentation.from_probabilities(probabilities, *arguments)
    result = Segmentation.from_probabilities(probabilities.cuda(), *arguments)
    assert torch.equal(result.labels, expected.labels)
    torch.testing.assert_close(result.confidence, expected.confidence)
    assert result._probabilities._inputs[0].is_cuda
    torch.testing.assert_close(result.probabilities, expected.probabilities)
