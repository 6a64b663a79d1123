"""A run's directory. An existing run is resumed or replaced only on request."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lfzoo.errors import (
    LFZooFileExistsError,
    LFZooRuntimeError,
    LFZooValueError,
    format_truncated_list,
)
from lfzoo.io.atomic import remove_temporary_files, translate_write_errors, write_atomically

SETTINGS_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.pt"
SCORES_FILE = "scores.json"
LOG_FILE = "log.txt"

Settings = Mapping[str, Any]


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file in a locked run directory."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_settings(directory: Path, required_key: str) -> dict[str, Any]:
    """Return the contents of `run.json`, or an empty dict if there is no such file.

    Args:
        directory: The run's directory.
        required_key: A key that identifies the type of run that the caller can resume.
    """
    path = directory / SETTINGS_FILE
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        settings = None
    if not isinstance(settings, dict) or required_key not in settings:
        raise LFZooValueError(
            f"cannot resume {directory}: {SETTINGS_FILE} has no key {required_key!r}, so it "
            "belongs to another command or is corrupt; choose a new output directory"
        )
    return settings


def validate_run_directory(directory: Path, *, resume: bool, overwrite: bool) -> None:
    """Raise unless `directory` is new or empty, or the caller asked to resume or overwrite it.

    Args:
        directory: The run's directory. It need not exist.
        resume: Whether an existing run may continue.
        overwrite: Whether a new run may start among existing files.
    """
    if resume and overwrite:
        raise LFZooValueError("resume and overwrite are mutually exclusive, got both")
    if overwrite or not directory.is_dir():
        return
    if not (directory / SETTINGS_FILE).exists():
        if any(not path.name.startswith(".") for path in directory.iterdir()):
            raise LFZooFileExistsError(
                f"{directory} contains files but no run; choose a new or empty output directory, "
                "or pass overwrite=True (--overwrite)"
            )
    elif not resume:
        raise LFZooFileExistsError(
            f"{directory} already contains a run; pass resume=True (--resume) to continue it, "
            "overwrite=True (--overwrite) to replace it, or choose a new output directory"
        )


def find_changed_keys(stored_settings: Settings, settings: Settings) -> list[str]:
    """Return the keys that are in both mappings, with different values."""
    return [key for key, value in stored_settings.items() if settings.get(key, value) != value]


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other processes from it."""
    lock = FileLock(directory / ".lock")
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout as error:
            raise LFZooRuntimeError(
                f"another process is writing to {directory}; wait for it, "
                "or choose a new output directory"
            ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def open_run_directory(
    directory: Path,
    settings: Settings,
    stored_settings: Settings,
    *,
    overwrite: bool = False,
    find_differences: Callable[[Settings, Settings], list[str]] = find_changed_keys,
) -> Iterator[None]:
    """Validate and lock `directory`, and write `settings` to its `run.json`.

    Args:
        directory: The run's directory.
        settings: JSON values.
        stored_settings: Those of the run to resume, or an empty mapping for a new run.
        overwrite: Whether a new run may start among existing files. The previous run's
            checkpoint, scores, text log and weights are deleted.
        find_differences: Returns the names of the settings that prevent resuming.
    """
    resume = bool(stored_settings)
    if changed_names := find_differences(stored_settings, json.loads(json.dumps(settings))):
        raise LFZooValueError(
            f"cannot resume {directory}, which differs in "
            f"{format_truncated_list(changed_names)}; pass the data and the settings in "
            f"{directory / SETTINGS_FILE}, or choose a new output directory"
        )
    validate_run_directory(directory, resume=resume, overwrite=overwrite)
    with lock_run_directory(directory):
        # Another process may have written a run before the lock was acquired.
        validate_run_directory(directory, resume=resume, overwrite=overwrite)
        if resume:
            remove_temporary_files(directory)
        if overwrite:
            _delete_previous_run(directory)
        write_json(directory / SETTINGS_FILE, settings)
        yield


def _delete_previous_run(directory: Path) -> None:
    model_files = [
        f"{subdirectory}/{name}"
        for subdirectory in ("best", "last")
        for name in ("config.json", "model.safetensors")
    ]
    with translate_write_errors(directory):
        for name in (SETTINGS_FILE, CHECKPOINT_FILE, SCORES_FILE, LOG_FILE, *model_files):
            (directory / name).unlink(missing_ok=True)
