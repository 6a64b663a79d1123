"""The locations that weights are read from."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import ClassVar

from lfzoo.errors import WeightsError, format_truncated_list
from lfzoo.weights import drive, hub
from lfzoo.weights.checkpoints import Checkpoint, CheckpointFormat, read_checkpoint


def normalise_file_name(text: str) -> str:
    """Return `text` in lower case without punctuation, which downloads and users change."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


class Source(ABC):
    """One file of weights. `str(source)` is its location."""

    needs_cache: ClassVar[bool] = False
    """Whether every `read` downloads the file, so that lfzoo must cache a copy."""
    omits_pretrained_parts: ClassVar[bool] = False
    """Whether the file contains only the trained layers."""

    @abstractmethod
    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        """Return the file's content, or raise an `LFZooError` that names the cause."""

    def is_cached(self) -> bool:
        """Return whether `read` needs no network."""
        return False

    def matches_name(self, text: str) -> bool:
        """Return whether `text`, a path or a training run's name, identifies this file."""
        return False

    def get_web_location(self) -> tuple[str, str] | None:
        """Return the URL of a page for a manual download, and the file's path there."""
        return None


@dataclass(frozen=True)
class LocalFile(Source):
    """A local checkpoint or saved model.

    Args:
        path: The file or directory.
    """

    path: str | os.PathLike[str]

    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        return read_checkpoint(Path(self.path).expanduser(), checkpoint_format)

    def is_cached(self) -> bool:
        return Path(self.path).expanduser().exists()

    def __str__(self) -> str:
        return os.fspath(self.path)


@dataclass(frozen=True)
class BundledFile(LocalFile):
    """Trained layers in lfzoo's wheel. The frozen backbone comes from the Hub."""

    sha256: str
    omits_pretrained_parts = True

    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        path = Path(self.path)
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != self.sha256:
            raise WeightsError(f"{path} is missing or corrupt; reinstall lfzoo")
        return super().read(checkpoint_format)

    def __str__(self) -> str:
        return "lfzoo's wheel, and the backbone from the Hub"


@dataclass(frozen=True)
class HubFile(Source):
    """A file in a repository on the Hugging Face Hub. Once it is cached, no request is sent.

    Args:
        repo: `owner/name`.
        filename: The path in the repository of a safetensors or `torch.save` file.
        revision: A commit, tag or branch. Pin a commit if you can.
    """

    repo: str
    filename: str = "model.safetensors"
    revision: str | None = None

    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        cached_path = hub.find_cached_file(self.repo, self.filename, self.revision)
        if cached_path:
            try:
                return read_checkpoint(cached_path, checkpoint_format)
            except WeightsError:  # download a corrupt file again
                if hub.is_offline():
                    raise
        path = hub.download_file(
            self.repo, self.filename, self.revision, force_download=cached_path is not None
        )
        return read_checkpoint(path, checkpoint_format)

    def is_cached(self) -> bool:
        return hub.find_cached_file(self.repo, self.filename, self.revision) is not None

    def matches_name(self, text: str) -> bool:
        stem = normalise_file_name(PurePath(self.filename).stem)
        text = normalise_file_name(re.sub(r"\(\d+\)", "", text))  # a browser appends " (1)"
        return bool(re.search(rf"{stem}(?!\d)", text))  # "views8" must not match "views80"

    def get_web_location(self) -> tuple[str, str]:
        return f"https://huggingface.co/{self.repo}", self.filename

    def __str__(self) -> str:
        return ", ".join(self.get_web_location())


@dataclass(frozen=True)
class DriveFile(Source):
    """A file in a public Google Drive folder.

    Args:
        folder: The Drive folder's ID, the last component of its URL.
        path: The file's path in that Drive folder.
    """

    folder: str
    path: str
    needs_cache = True

    def find_candidates(self, listed_paths: list[str]) -> list[str]:
        """Return those of `listed_paths` that can be this file. `read` requires exactly one."""
        return [path for path in listed_paths if PurePath(path) == PurePath(self.path)]

    def _select_path(self, listed_paths: list[str]) -> str:
        candidates = self.find_candidates(listed_paths)
        if not candidates:
            raise WeightsError(
                f"the Drive folder lists no checkpoint that matches {self.path}, "
                f"only {format_truncated_list(listed_paths) or 'nothing'}"
            )
        if len(candidates) > 1:
            raise WeightsError(
                f"several files match {self.path}: {format_truncated_list(candidates)}"
            )
        return candidates[0]

    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        if hub.is_offline():
            raise WeightsError("HF_HUB_OFFLINE forbids downloads")
        file_name = PurePath(self.path).name
        with drive.download_temporarily(self.folder, self._select_path, file_name) as path:
            return read_checkpoint(path, checkpoint_format)

    def matches_name(self, text: str) -> bool:
        stem = str(PurePath(self.path).with_suffix(""))
        return normalise_file_name(stem) in normalise_file_name(text)

    def get_web_location(self) -> tuple[str, str]:
        return f"https://drive.google.com/drive/folders/{self.folder}", self.path

    def __str__(self) -> str:
        return self.get_web_location()[0]
