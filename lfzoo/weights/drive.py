"""Download one file from a public Google Drive folder."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from lfzoo.errors import WeightsError
from lfzoo.weights.hub import get_cache_directory

_TIMEOUT_SECONDS = 60


@contextmanager
def download_temporarily(
    drive_folder_id: str, select_path: Callable[[list[str]], str], file_name: str
) -> Iterator[Path]:
    """Yield the path of a downloaded file, which is deleted after the block.

    Args:
        drive_folder_id: The last component of the Drive folder's URL.
        select_path: Selects one of the paths that the Drive folder lists.
        file_name: The temporary file's name, whose suffix determines how it is read.
    """
    # Only the lock's holder uses this directory, so it also removes a killed download's files.
    directory = get_cache_directory() / "weights" / "drive.partial"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        try:
            directory.mkdir(exist_ok=True)
            _download_file(drive_folder_id, select_path, directory / file_name)
            yield directory / file_name
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _download_file(
    drive_folder_id: str, select_path: Callable[[list[str]], str], target: Path
) -> None:
    import gdown  # slow to import, and rarely needed

    # Without cookies, so that a user's Google session is neither sent nor rewritten.
    options: dict[str, Any] = {"use_cookies": False, "timeout": _TIMEOUT_SECONDS}
    try:
        files: list[Any] = gdown.download_folder(
            id=drive_folder_id, skip_download=True, quiet=True, **options
        )
        selected_path = select_path([file.path for file in files])
        file_id = next(file.id for file in files if file.path == selected_path)
        gdown.download(id=file_id, output=str(target), retries=2, **options)
    except (gdown.exceptions.DownloadError, OSError) as error:
        # Drop gdown's offer to resume: the partial file is deleted.
        cause = " ".join(str(error).split()).partition(" The received bytes are kept")[0]
        raise WeightsError(cause) from error
