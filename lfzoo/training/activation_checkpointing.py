"""Activation checkpointing: store only a module's input, and rerun it in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


@contextmanager
def _use_temporary_buffers(model: nn.Module) -> Iterator[None]:
    """Let batch norms update copies of their statistics."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _copy_lists(inputs: tuple[Any, ...]) -> list[Any]:
    """Some modules, as in timm's HRNet, modify a list argument in place."""
    return [list(value) if type(value) is list else value for value in inputs]


def _measure_activations(
    model: nn.Module, run_forward: Callable[[], object]
) -> tuple[int, dict[nn.Module, int]]:
    """Return the bytes saved for the backward pass: in total, and in one call of each module."""
    counted_storages = WeakSet(tensor.untyped_storage() for tensor in model.parameters())
    total_bytes = 0
    totals_at_entry: list[int] = []
    module_bytes: dict[nn.Module, int] = {}

    def count_tensor(tensor: Tensor) -> None:
        nonlocal total_bytes
        storage = tensor.untyped_storage()
        if storage not in counted_storages:
            counted_storages.add(storage)
            total_bytes += storage.nbytes()

    def record_entry(*_: Any) -> None:
        totals_at_entry.append(total_bytes)

    def record_exit(module: nn.Module, *_: Any) -> None:
        call_bytes = total_bytes - totals_at_entry.pop()
        module_bytes[module] = max(module_bytes.get(module, 0), call_bytes)

    with ExitStack() as stack:
        for module in model.modules():
            if module is not model and next(module.children(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(record_entry))
                stack.enter_context(module.register_forward_hook(record_exit))
        stack.enter_context(_use_temporary_buffers(model))
        with saved_tensors_hooks(count_tensor, lambda _: torch.empty(0)):
            run_forward()
    return total_bytes, module_bytes


class Checkpointing:
    """A reusable context in which a model's activations are recomputed in the backward pass.

    Gradients and batch norm statistics are unaffected. The modules that run twice are the largest
    ones with at most a tenth of the activations.

    Args:
        model: Any module.
        run: Runs its forward pass on a batch. It is called once, and changes no buffer.
        mode: Creates a context that the forward pass runs in, for the recomputation.

    Attributes:
        activation_bytes: What `run` saves for the backward pass without checkpointing.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[], object],
        mode: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.activation_bytes, module_bytes = _measure_activations(model, run)
        self._blocks = [
            module
            for module, byte_count in module_bytes.items()
            if 0 < byte_count <= self.activation_bytes / 10
        ]
        self._create_context = mode
        self._is_inside_block = False
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        for block in self._blocks:
            if "forward" not in vars(block):
                vars(block)["forward"] = partial(self._run_block, block, block.forward)
                self._exit_stack.callback(vars(block).pop, "forward")

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextmanager
    def _enter_block(self) -> Iterator[None]:
        self._is_inside_block = True
        try:
            yield
        finally:
            self._is_inside_block = False

    @contextmanager
    def _enter_recomputation(self, block: nn.Module) -> Iterator[None]:
        with self._enter_block(), _use_temporary_buffers(block), self._create_context():
            yield

    def _run_block(
        self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside_block or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(
            lambda *inputs: forward(*_copy_lists(inputs), **kwargs),
            *_copy_lists(args),
            use_reentrant=False,
            context_fn=lambda: (self._enter_block(), self._enter_recomputation(block)),
        )
