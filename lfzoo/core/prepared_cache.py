"""Reuse a model's inference copy for as long as the model is unchanged."""

import operator
import threading
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lfzoo.core.inference_optimisation import PrecastLayer, is_prepared, prepare_for_inference
from lfzoo.core.network import LightFieldNetwork

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_CHECKSUM_LENGTH = 8191  # prime, so that moving rows or channels changes the sums


def create_prepared_copy[Model: LightFieldNetwork](model: Model) -> Model:
    """Call `prepare_for_inference`, with float16 weights if a GPU will run the model in it."""
    uses_float16 = model.lower_precision and model.device.type == "cuda"
    prepared_model = prepare_for_inference(model, torch.float16 if uses_float16 else None)
    vars(prepared_model)["_prepared_cache"] = PreparedModelCache()  # avoids a reference cycle
    return prepared_model


class PreparedModelCache:
    """The prepared copy of one model. It is thread-safe, and empty after pickling or copying."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry: _CacheEntry | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedModelCache, ()

    def clear(self) -> None:
        """Release the copy."""
        self._entry = None

    def get_model(self, model: LightFieldNetwork) -> tuple[LightFieldNetwork, Tensor | None]:
        """Return the prepared copy of `model`, which is recreated if `model` has changed.

        Writes through `.data` bypass a tensor's version counter, so only a checksum detects them.
        To avoid a synchronisation, a GPU's comparison of the checksum is left to the caller.

        Returns:
            The copy, and None or a boolean scalar on the device. If that is true, the copy is
            stale: call `clear`, and repeat the work.
        """
        if is_prepared(model) and not model.training:
            return model, None
        with self._lock:
            entry = self._entry
            if entry is not None and entry.matches_structure(model):
                is_stale = entry.compare_checksum()
                if not is_stale.is_cpu or not is_stale:
                    return entry.prepared_model, None if is_stale.is_cpu else is_stale
            entry = self._entry = None  # release the old copy before allocating the new one
            entry = self._entry = _CacheEntry(model)
            return entry.prepared_model, None


class _CacheEntry:
    """A prepared copy, and a fingerprint of the model from which it was created."""

    def __init__(self, model: LightFieldNetwork) -> None:
        modules = list(model.modules())
        self._device = model.device
        # The root's attributes are read on each call, since they include the cache itself.
        self._dicts = [vars(module) for module in modules[1:]]
        self._dicts += [getattr(module, name) for module in modules for name in _REGISTRIES]
        self._attributes = self._list_attributes(model)
        self._tensors = [tensor for tensor in _list_tensors(model) if not tensor.is_inference()]
        self._versions = self._list_versions()

        self.prepared_model = create_prepared_copy(model)
        shared_ids = {id(tensor) for tensor in _list_tensors(self.prepared_model)}
        for module in self.prepared_model.modules():
            if isinstance(module, PrecastLayer):
                shared_ids -= {id(module.weight), id(module.bias)}
        self._copied_tensors = [t for t in _list_tensors(model) if id(t) not in shared_ids]
        self._checksum = _compute_checksum(self._copied_tensors, self._device)

    def matches_structure(self, model: LightFieldNetwork) -> bool:
        """Return whether every attribute, layer, hook and tensor version is unchanged."""
        attributes = self._list_attributes(model)
        return (
            len(attributes) == len(self._attributes)
            and all(map(operator.is_, attributes, self._attributes))
            and self._list_versions() == self._versions
        )

    def compare_checksum(self) -> Tensor:
        """Return, as a scalar on the device, whether a tensor that was copied has changed."""
        checksum = _compute_checksum(self._copied_tensors, self._device)
        return (checksum != self._checksum).any()

    def _list_attributes(self, model: LightFieldNetwork) -> list[object]:
        root_values = [v for v in vars(model).values() if not isinstance(v, PreparedModelCache)]
        return [*root_values, *chain.from_iterable(d.values() for d in self._dicts if d)]

    def _list_versions(self) -> list[int]:
        return [tensor._version for tensor in self._tensors]


def _list_tensors(model: nn.Module) -> list[Tensor]:
    return [t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()]


def _compute_checksum(source_tensors: list[Tensor], device: torch.device) -> Tensor:
    """Sum the bit patterns of all values, in `_CHECKSUM_LENGTH` interleaved integer sums."""
    max_group_size = 2**20 if device.type == "cpu" else 2**26  # a CPU's cache; few GPU launches
    groups: list[list[Tensor]] = [[]]
    group_sizes = [0]
    for tensor in source_tensors:
        if group_sizes[-1] >= max_group_size:
            groups.append([])
            group_sizes.append(0)
        groups[-1].append(tensor.reshape(-1))
        group_sizes[-1] += tensor.numel()
    sums = []
    for group, size in zip(groups, group_sizes, strict=True):
        padding = torch.zeros(-size % _CHECKSUM_LENGTH, dtype=torch.float32, device=device)
        bits = torch.cat([*group, padding]).float().view(torch.int32)
        sums.append(bits.view(-1, _CHECKSUM_LENGTH).sum(0, dtype=torch.int32))
    return torch.stack(sums).sum(0, dtype=torch.int32)
