"""The device of this process, and the other processes that torchrun started."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from lfzoo.core.precision import select_device
from lfzoo.errors import LFZooValueError


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank among the `world_size` processes that train together."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def get_local_indices(self, item_count: int) -> range:
        """Return this process's shard of `range(item_count)`."""
        return range(self.rank, item_count, self.world_size)

    def reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over all processes, on the device of `values`."""
        if self.world_size == 1:
            return values
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is set in any process."""
        return bool(self.reduce_sum(torch.tensor(int(flag))))

    def wait_for_all(self) -> None:
        """Block until every process has called this method."""
        self.reduce_any(False)

    def broadcast_state(self, model: nn.Module) -> None:
        """Copy the main process's parameters and buffers to the other processes."""
        if self.world_size > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, 0)


def copy_with_sync_batch_norm[Module: nn.Module](module: Module) -> Module:
    """Return a copy with `SyncBatchNorm` layers, which shares every tensor with `module`."""
    shared_tensors = {id(tensor): tensor for tensor in [*module.parameters(), *module.buffers()]}
    return convert_sync_batchnorm(copy.deepcopy(module, shared_tensors))


def select_local_device(device_name: str | torch.device | None) -> torch.device:
    """Return the named device, by default CUDA. Under torchrun each process has its own GPU."""
    name = str(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and name.startswith("cuda:"):
        raise LFZooValueError(
            f"several processes cannot share device={name!r}; "
            "select their GPUs with CUDA_VISIBLE_DEVICES"
        )
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    return select_device(name)


@contextmanager
def join_process_group(device_name: str | torch.device | None) -> Iterator[ProcessGroup]:
    """Select this process's device, and join the others. An existing group is reused."""
    device = select_local_device(device_name)
    with ExitStack() as stack:
        if device.type == "cuda" and device.index is not None:
            stack.enter_context(torch.cuda.device(device))  # or pinning memory would open GPU 0
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        if dist.is_available() and dist.is_initialized():
            yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
        else:
            yield ProcessGroup(device)
