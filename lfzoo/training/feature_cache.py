"""A cache of tensors that are expensive to compute, in memory or in a directory."""

from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo.io.atomic import write_atomically

Features = dict[str, Tensor]


class FeatureCache:
    """Maps an index to named CPU tensors, which are computed on first access.

    Args:
        compute_features: Returns the tensors of an index. Shapes may differ between indices.
        directory: Where to store one safetensors file per index; by default they stay in memory.
            Files are memory-mapped and outlive the process, so an interrupted fill resumes.
            Nothing detects a change of `compute_features`: use a new directory.
    """

    def __init__(
        self, compute_features: Callable[[int], Features], directory: Path | None = None
    ) -> None:
        self.directory = directory
        self._compute_features = compute_features
        self._entries: dict[int, Features] = {}

    def __getitem__(self, index: int) -> Features:
        if self.directory is None:
            if index not in self._entries:
                self._entries[index] = self._compute_on_cpu(index)
            return self._entries[index]
        path = self.directory / f"{index:06d}.safetensors"
        if not path.exists():
            features = self._compute_on_cpu(index)
            with write_atomically(path) as temporary_path:
                # safetensors rejects strided tensors, and tensors that share memory.
                copies = {name: tensor.contiguous().clone() for name, tensor in features.items()}
                save_file(copies, temporary_path)
        return load_file(path)

    def fill(self, indices: Iterable[int], progress_label: str = "features") -> None:
        """Compute the missing entries among `indices`, with a progress bar."""
        for index in tqdm(indices, desc=progress_label, mininterval=1):
            self[index]

    def evict_below(self, min_index: int) -> None:
        """Free the memory of the entries with an index below `min_index`."""
        self._entries = {
            index: features for index, features in self._entries.items() if index >= min_index
        }

    def _compute_on_cpu(self, index: int) -> Features:
        features = self._compute_features(index)
        return {name: tensor.detach().cpu() for name, tensor in features.items()}
