"""Cheap digests that change when a scene's files or a function do."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType

from lfzoo.io.files import File

_PNG_TAIL_SIZE = 2**14


def compute_content_digest(files: Iterable[File]) -> bytes:
    """Return a digest of `files` that is independent of their paths and modification times."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            # A PNG ends with a checksum of all its pixels, so its tail suffices.
            is_png = isinstance(file, Path) and stream.read(4) == b"\x89PNG"
            start = max(0, stream.seek(0, 2) - _PNG_TAIL_SIZE) if is_png else 0
            digest.update(str(stream.seek(start)).encode())
            while block := stream.read(2**20):
                digest.update(block)
    return digest.digest()


def list_file_stats(scene: Path) -> list[tuple[str, int, int]]:
    """Return the path, size and modification time of each file of `scene`."""
    scene = scene.resolve()
    stats = {file: file.stat() for file in (scene, *sorted(scene.rglob("*"))) if file.is_file()}
    return [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]


def describe_bytecode(function: Callable[..., object]) -> object:
    """Return a value that changes when the source of `function` does."""
    code = function.__code__
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return code.co_code, code.co_names, constants
