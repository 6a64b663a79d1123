"""Atomic writes, and the one rule for which files they may replace.

Each output has a hidden manifest with the checksums of its files. A file is *managed* if the
manifest lists it and it is unchanged. Any other file is replaced only with `overwrite=True`, and is
never deleted.
"""

import errno
import hashlib
import json
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lfzoo.errors import LFZooError, LFZooFileExistsError, LFZooOSError, format_truncated_list

MANIFEST_PATTERN = ".lfzoo-*.json"
"""The file name of a manifest; `*` is the output type."""

_STAGING_PREFIX = ".partial-"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_replace_lock = threading.Lock()
_log = logging.getLogger("lfzoo")


@contextmanager
def write_directory(
    directory: str | Path,
    output_type: str,
    *,
    names: Iterable[str] = (),
    optional: Collection[str] = (),
    overwrite: bool = False,
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files then replace the output in `directory`.

    If the block raises or an unmanaged file conflicts, nothing changes. If the process is killed,
    each file is complete, and the next write finishes the replacement.

    Args:
        directory: The destination. Unrelated files in it are preserved.
        output_type: The manifest's name, such as "result". Output types are independent.
        names: Files that will be written, so that a conflict is detected before the block runs.
        optional: Files that are skipped with a warning if they conflict.
        overwrite: Whether to replace unmanaged files.

    Raises:
        FileExistsError: If an unmanaged file would be replaced and `overwrite` is false.
    """
    target = _resolve_path(directory)
    check_replaceable(target, output_type, set(names) - set(optional), overwrite=overwrite)
    with _create_staging_directory(
        target, inside_target=os.path.isdir(target)
    ) as staging_directory:
        source = staging_directory / "new"
        source.mkdir()
        yield source
        with _replace_lock:
            _replace_output(source, target, output_type, optional, overwrite)


@contextmanager
def write_file(
    path: str | Path, output_type: str = "file", *, overwrite: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which then replaces `path` by the rule of `write_directory`.

    Args:
        path: The destination. A conflict is detected before the block runs.
        output_type: The manifest's name. A file of another output type is a conflict.
        overwrite: Whether to replace an unmanaged file.
    """
    target = _resolve_path(path)
    with write_directory(
        target.parent, f"{output_type}-{target.name}", names=[target.name], overwrite=overwrite
    ) as staging_directory:
        yield staging_directory / target.name


def check_replaceable(
    directory: str | Path, output_type: str, names: Iterable[str], *, overwrite: bool = False
) -> None:
    """Raise the error that `write_directory` would raise for the files `names`.

    Args:
        directory: The destination.
        output_type: The manifest's name.
        names: Paths relative to `directory`.
        overwrite: Whether unmanaged files may be replaced.
    """
    target = _resolve_path(directory)
    for path in (target, *target.parents):
        if os.path.isfile(path):
            raise LFZooFileExistsError(
                f"cannot write in {target}: {path} is not a directory; choose another path"
            )
    with translate_write_errors(target), _replace_lock:
        if conflicts := _find_conflicts(target, output_type, names, overwrite):
            raise _create_conflict_error(target, conflicts, overwrite)


def list_managed_files(directory: str | Path, output_type: str) -> set[str]:
    """Return the relative paths of the managed files.

    Args:
        directory: The output directory. It need not exist.
        output_type: The manifest's name.
    """
    try:
        return set(_verify_manifest(_resolve_path(directory), output_type))
    except OSError:  # a missing or unreadable directory has no managed files
        return set()


def parse_manifest(content: bytes) -> set[tuple[str, str]]:
    """Return a manifest's `(relative path, SHA-256)` entries, or none if it is malformed.

    Args:
        content: The manifest file's bytes.
    """
    try:
        return {(str(name), str(checksum)) for name, checksum in json.loads(content)["files"]}
    except (ValueError, KeyError, TypeError):
        return set()


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` unconditionally if the block succeeds.

    Args:
        path: A file in a directory that only lfzoo writes: a cache or a locked run.
    """
    target = _resolve_path(path)
    with _create_staging_directory(target) as staging_directory:
        yield staging_directory / target.name
        (staging_directory / target.name).replace(target)


def remove_temporary_files(directory: Path) -> None:
    """Remove the staging directories of killed writers.

    Args:
        directory: Searched recursively. No other process may be writing to it.
    """
    for staging_directory in list(directory.rglob(f"{_STAGING_PREFIX}*")):
        shutil.rmtree(staging_directory, ignore_errors=True)  # they can be nested


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Translate a failed write in the block into an error that names the cause.

    Args:
        target: The path that the message names.
    """
    try:
        yield
    except Exception as error:
        # Libraries such as torch.save raise their own exception while handling the OSError.
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in _DISK_FULL_ERRNOS):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, OSError):
            raise LFZooOSError(
                f"cannot write {target}: the disk is full ({cause.strerror}); "
                "free space on it, or choose another path"
            ) from error
        if isinstance(error, OSError) and not isinstance(error, LFZooError):
            raise LFZooOSError(
                f"cannot write {target}: {error}; choose a writable path with enough free space"
            ) from error
        raise


def _resolve_path(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def _create_staging_directory(target: Path, inside_target: bool = False) -> Iterator[Path]:
    # Adjacent to the target, because a rename cannot cross file systems.
    parent = target if inside_target else target.parent
    with translate_write_errors(target):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as directory:
            yield Path(directory)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _get_manifest_path(directory: Path, output_type: str) -> Path:
    return directory / MANIFEST_PATTERN.replace("*", output_type)


def _verify_manifest(directory: Path, output_type: str) -> dict[str, str]:
    """Return the checksum of each managed file."""
    try:
        entries = parse_manifest(_get_manifest_path(directory, output_type).read_bytes())
    except FileNotFoundError:
        return {}
    checksums = {}
    for name in {name for name, _ in entries}:
        path = directory / name
        # A downloaded manifest is untrusted: ignore symlinks and paths outside the directory.
        if path.is_file() and _resolve_path(path) == path and directory in path.parents:
            checksums[name] = _compute_checksum(path)
    return dict(checksums.items() & entries)


def _find_conflicts(
    directory: Path, output_type: str, file_names: Iterable[str], overwrite: bool
) -> set[str]:
    """Return the existing paths that prevent writing the files `file_names`."""
    file_names = list(file_names)
    conflicts = {name for name in file_names if os.path.lexists(directory / name)}
    if overwrite:
        conflicts = {name for name in conflicts if (directory / name).is_dir()}
    elif conflicts:
        conflicts -= _verify_manifest(directory, output_type).keys()
    return conflicts | {
        parent.as_posix()
        for name in file_names
        for parent in Path(name).parents[:-1]
        if (directory / parent).is_symlink() or (directory / parent).is_file()
    }


def _create_conflict_error(
    directory: Path, conflicting_names: Collection[str], overwrite: bool
) -> LFZooFileExistsError:
    hint = (
        "overwrite=True replaces only regular files; move that path, or choose another"
        if overwrite
        else "Pass overwrite=True (--overwrite), or choose another path"
    )
    return LFZooFileExistsError(
        f"{directory} contains {format_truncated_list(sorted(conflicting_names))}, which lfzoo "
        f"did not write as this output, or which changed since; nothing was replaced. {hint}"
    )


def _replace_output(
    source: Path,
    directory: Path,
    output_type: str,
    optional_names: Collection[str],
    overwrite: bool,
) -> None:
    """Move the files of `source` into `directory`, and delete the stale managed files."""
    for nested_manifest in list(source.rglob(MANIFEST_PATTERN)):
        nested_manifest.unlink()
    checksums = {
        path.relative_to(source).as_posix(): _compute_checksum(path)
        for path in sorted(source.rglob("*"))
        if path.is_file()
    }
    conflicts = _find_conflicts(directory, output_type, checksums, overwrite)
    if required_conflicts := conflicts - set(optional_names):
        raise _create_conflict_error(directory, required_conflicts, overwrite)
    for name in conflicts:
        _log.warning("Preserved %s: lfzoo did not write it, or it changed since", directory / name)
        del checksums[name]
    previous_checksums = _verify_manifest(directory, output_type)

    # Write both manifests first, so that a full disk stops the replacement before it starts.
    interim_manifest = source.with_name("interim")
    interim_entries = [*previous_checksums.items(), *checksums.items()]
    interim_manifest.write_text(json.dumps({"files": interim_entries}))
    final_manifest = _get_manifest_path(source, output_type)
    final_manifest.write_text(json.dumps({"files": [*checksums.items()]}))
    if not directory.exists():
        source.replace(directory)
        return
    interim_manifest.replace(_get_manifest_path(directory, output_type))
    for name in checksums:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(directory / name)
    for name in previous_checksums.keys() - checksums.keys():
        (directory / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # not empty
                (directory / parent).rmdir()
    final_manifest.replace(_get_manifest_path(directory, output_type))
