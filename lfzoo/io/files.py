"""Files on disk or in a zip archive, and the errors of reading them."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lfzoo.errors import LFZooError, LFZooFileNotFoundError, LFZooOSError, LFZooValueError

File = Path | zipfile.Path


def check_exists(path: Path) -> None:
    """Raise `LFZooFileNotFoundError` if `path` is missing or is a broken symbolic link.

    Args:
        path: A file or directory.
    """
    if os.path.exists(path):
        return
    if os.path.islink(path):
        raise LFZooFileNotFoundError(
            f"{path} is a link to {os.readlink(path)}, which does not exist; "
            "restore the target, or remove the link"
        )
    raise LFZooFileNotFoundError(f"{path} does not exist")


@contextmanager
def translate_read_errors(file: object, expected_format: str) -> Iterator[None]:
    """Translate a decoder's failure in the block into an `LFZooError` that names `file`.

    Args:
        file: The file that the block reads, or its description.
        expected_format: What the file should be, such as "an image".
    """
    try:
        yield
    except (LFZooError, MemoryError):
        raise
    except PermissionError as error:
        raise LFZooOSError(f"cannot read {file}: permission denied") from error
    except Exception as error:  # each codec has its own exception type
        if isinstance(file, Path):
            check_exists(file)
        raise LFZooValueError(
            f"{file} is truncated or not {expected_format} ({error}); copy or save it again"
        ) from error
