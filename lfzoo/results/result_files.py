"""The file names of a saved result, and queries of its manifest."""

from pathlib import Path

from lfzoo.io.atomic import check_replaceable, list_managed_files

OUTPUT_TYPE = "result"
LABELS_FILE = "labels.png"
OVERLAY_FILE = "overlay.png"
DISPARITY_FILE = "disparity.png"


def check_result_directory(directory: str | Path, overwrite: bool = False) -> None:
    """Raise before the prediction if `Segmentation.save` could not write to `directory`.

    Args:
        directory: The destination.
        overwrite: As for `Segmentation.save`.
    """
    check_replaceable(directory, OUTPUT_TYPE, [LABELS_FILE, OVERLAY_FILE], overwrite=overwrite)


def list_result_files(directory: Path) -> set[Path]:
    """Return the files that `Segmentation.save` wrote and that are unchanged.

    Args:
        directory: A directory that may contain a result.
    """
    return {directory / name for name in list_managed_files(directory, OUTPUT_TYPE)}
