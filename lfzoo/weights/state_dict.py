"""Read, write and strictly load state dicts."""

import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from lfzoo.errors import WeightsError, format_truncated_list
from lfzoo.io.atomic import write_atomically

State = dict[str, Tensor]


def rename_keys(
    state: State, rename_rules: Iterable[tuple[str, str | Callable[[re.Match[str]], str]]]
) -> State:
    """Return the tensors of `state` under new keys.

    Args:
        state: The state dict.
        rename_rules: (pattern, replacement) pairs for `re.sub`, applied in order.
    """
    keys = list(state)
    for pattern, replacement in rename_rules:
        keys = [re.sub(pattern, replacement, key) for key in keys]
    return dict(zip(keys, state.values(), strict=True))


def _compute_checksum(state: State) -> str:
    checksum = 0
    for key in sorted(state):
        checksum = zlib.crc32(state[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise WeightsError(
            f"{path} is truncated or not a safetensors file ({error}); download or save it again"
        ) from error


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of the safetensors file `path`."""
    with _open_safetensors(path) as file:
        return dict(file.metadata() or {})


def read_safetensors(path: Path) -> State:
    """Return the tensors of the file `path`, verified by its checksum if it has one."""
    with _open_safetensors(path) as file:
        state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    expected_checksum = read_metadata(path).get("crc32")
    if expected_checksum and expected_checksum != _compute_checksum(state):
        raise WeightsError(f"{path} is corrupt: its checksum is wrong; download or save it again")
    return state


def write_safetensors(state: State, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file atomically, with a checksum.

    Args:
        state: The tensors, on any device.
        path: The destination, in a cache or staging directory. An existing file is replaced.
        metadata: Text to store with the tensors.
    """
    # Copy, because the format rejects tensors that share memory.
    tensors = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    metadata = {**(metadata or {}), "crc32": _compute_checksum(tensors)}
    with write_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(tensors, temporary_path, metadata)
        except safetensors.SafetensorError as error:  # also raised for a full disk
            raise OSError(str(error)) from error
        # safetensors creates the file with mode 0600; apply the umask instead.
        reference_file = temporary_path.with_name("mode")
        reference_file.touch()
        shutil.copymode(reference_file, temporary_path)


def validate_state(expected_state: State, state: State, source: object, model_name: str) -> State:
    """Check that `state` has exactly the keys and shapes of `expected_state`.

    Args:
        expected_state: The model's state dict. Its values are not read.
        state: The tensors to load.
        source: Where `state` is from, for the error message.
        model_name: The model's name, for the error message.

    Returns:
        `state`, with zero for each missing batch norm counter: files from before PyTorch 0.4.1
        and from other frameworks have none.
    """
    counter_keys = [key for key in expected_state if key.endswith("num_batches_tracked")]
    state = dict.fromkeys(counter_keys, torch.tensor(0, device="cpu")) | state
    mismatches = {
        "missing": sorted(expected_state.keys() - state.keys()),
        "unexpected": sorted(state.keys() - expected_state.keys()),
        "of another shape": [
            f"{key} is {list(tensor.shape)}, expected {list(expected_state[key].shape)}"
            for key, tensor in state.items()
            if key in expected_state and tensor.shape != expected_state[key].shape
        ],
    }
    summary = "; ".join(
        f"{len(keys)} tensors {category} ({format_truncated_list(keys, 2)})"
        for category, keys in mismatches.items()
        if keys
    )
    if summary:
        raise WeightsError(
            f"{source} does not match {model_name}: {summary}. Check the model's name and options"
        )
    return state


def load_state_strictly(module: nn.Module, state: State, source: object, model_name: str) -> None:
    """Load every tensor of `module`, or change nothing and raise. See `validate_state`."""
    module.load_state_dict(validate_state(module.state_dict(), state, source, model_name))
