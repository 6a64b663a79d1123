"""Downloads from and uploads to the Hugging Face Hub, with errors that name the cause."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub  # imports each attribute on first use; HfApi is slow to import
from huggingface_hub import constants, errors

from lfzoo.errors import (
    LFZooError,
    LFZooFileExistsError,
    LFZooOSError,
    LFZooValueError,
    WeightsError,
    format_truncated_list,
)
from lfzoo.io.atomic import MANIFEST_PATTERN, parse_manifest

_WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")
_log = logging.getLogger("lfzoo")


def get_cache_directory() -> Path:
    """Return lfzoo's directory in the Hugging Face cache, which `HF_HOME` moves."""
    return Path(constants.HF_ASSETS_CACHE) / "lfzoo"


def is_offline() -> bool:
    """Return whether `HF_HUB_OFFLINE` forbids downloads, even if it was set after the import."""
    value = os.environ.get("HF_HUB_OFFLINE", "").upper()
    return constants.HF_HUB_OFFLINE or value in constants.ENV_VARS_TRUE_VALUES


def find_cached_file(repo_id: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the path of a repository's file if it is cached. No request is sent."""
    path = huggingface_hub.try_to_load_from_cache(repo_id, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_file(
    repo_id: str, file_name: str, revision: str | None = None, *, force_download: bool = False
) -> Path:
    """Return the path of a repository's file in the cache, downloading it if it is outdated.

    Args:
        repo_id: `owner/name`.
        file_name: The file's path in the repository.
        revision: A commit, tag or branch.
        force_download: Whether to replace a cached copy.
    """
    try:
        path = huggingface_hub.hf_hub_download(
            repo_id,
            file_name,
            revision=revision,
            local_files_only=is_offline(),
            force_download=force_download,
        )
    except Exception as error:  # the client also propagates its HTTP library's exceptions
        cause = _describe_download_error(error, repo_id, file_name, revision)
        raise WeightsError(f"cannot get {file_name} from {repo_id}: {cause}") from error
    return Path(path)


def _describe_download_error(
    error: BaseException, repo_id: str, file_name: str, revision: str | None
) -> str:
    url = f"{constants.ENDPOINT}/{repo_id}"
    # The client wraps most HTTP errors in LocalEntryNotFoundError.
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status_code = getattr(response, "status_code", None)
    match error:
        case errors.GatedRepoError():
            return f"the repository is gated; request access at {url}, then run `hf auth login`"
        case errors.RepositoryNotFoundError() if status_code == 401:
            return (
                "the repository does not exist, or is private and you are not logged in; "
                "check the name or run `hf auth login`"
            )
        case errors.RepositoryNotFoundError():
            return "the repository does not exist, or your account has no access; check the name"
        case errors.RevisionNotFoundError():
            return f"the repository has no such revision as {revision!r}; see {url}/commits"
        case errors.RemoteEntryNotFoundError():
            contents = _describe_repo_files(repo_id, file_name, revision)
            return f"the repository has no such file; {contents}"
        case _ if response is not None:
            detail = response.headers.get("X-Error-Message", response.reason_phrase)
            return f"the Hub responded with HTTP status {status_code} ({detail})"
        case errors.LocalEntryNotFoundError() if is_offline():
            return "it is not cached, and HF_HUB_OFFLINE forbids downloads; unset that variable"
        case errors.LocalEntryNotFoundError():
            return "it is not cached, and the Hub cannot be reached; check the network"
    return str(error)


def _describe_repo_files(repo_id: str, file_name: str, revision: str | None) -> str:
    """List a repository's weight files, starting with those in the directory of `file_name`."""
    try:
        api = huggingface_hub.HfApi(endpoint=constants.ENDPOINT)
        paths = api.list_repo_files(repo_id, revision=revision)
    except Exception:  # the list is only a hint in another error's message
        return f"see {constants.ENDPOINT}/{repo_id} for its files"
    weight_paths = [path for path in paths if path.endswith(_WEIGHT_SUFFIXES)]
    if not weight_paths:
        return f"it contains no weights, only {format_truncated_list(paths, 10) or 'nothing'}"
    directory = PurePosixPath(file_name).parent
    weight_paths.sort(key=lambda path: (PurePosixPath(path).parent != directory, path))
    return (
        f"it contains {format_truncated_list(weight_paths, 40)}. To load one of those, pass "
        f'checkpoint_path=huggingface_hub.hf_hub_download("{repo_id}", "{weight_paths[0]}")'
    )


def upload_directory(
    directory: Path,
    repo_id: str,
    optional_names: Collection[str] = (),
    *,
    private: bool | None = None,
    token: str | None = None,
    overwrite: bool = False,
) -> str:
    """Commit the output of `write_directory` with its manifest, by the same replacement rule.

    Args:
        directory: The files to upload. It has one manifest and no subdirectory.
        repo_id: `owner/name`. The repository is created if it does not exist.
        optional_names: Files that are skipped with a warning if they conflict.
        private: Whether a new repository is private. If true, an existing one must be private.
        token: By default that of `hf auth login`.
        overwrite: Whether to replace files that the repository's manifest does not list.

    Returns:
        The commit's hash.
    """
    api = huggingface_hub.HfApi(endpoint=constants.ENDPOINT, token=token)
    names = {path.name for path in directory.iterdir()}
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        repo_info = api.repo_info(repo_id)
        if private and not repo_info.private:
            raise LFZooValueError(
                f"got private=True, but {repo_id} exists and is public; nothing was uploaded. "
                "Make the repository private in its settings, or choose another name"
            )
        conflicts = set() if overwrite else _find_conflicts(api, repo_id, repo_info.sha, names)
        if required_conflicts := conflicts - set(optional_names):
            raise LFZooFileExistsError(
                f"{repo_id} contains {format_truncated_list(sorted(required_conflicts))}, which "
                "its lfzoo manifest does not list, or which changed since; nothing was uploaded. "
                "Pass overwrite=True (--overwrite), or choose another repository"
            )
        for name in conflicts:
            _log.warning("Preserved %s in %s; overwrite=True replaces it", name, repo_id)
        operations = [
            huggingface_hub.CommitOperationAdd(name, directory / name)
            for name in sorted(names - conflicts)
        ]
        # parent_commit makes the commit fail if the repository changed after the check.
        commit = api.create_commit(
            repo_id, operations, commit_message="Upload with lfzoo", parent_commit=repo_info.sha
        )
    except LFZooError:
        raise
    except Exception as error:
        raise LFZooOSError(
            f"cannot upload to {repo_id}: {error}. Uploading needs a network and a token with "
            "write access (`hf auth login`)"
        ) from error
    return commit.oid


def _find_conflicts(api: Any, repo_id: str, revision: str | None, names: set[str]) -> set[str]:
    """Return those of `names` that exist in the repository and are not managed."""
    checksums = {}
    manifest_entries = set()
    with tempfile.TemporaryDirectory() as cache_directory:

        def read_file(name: str) -> bytes:
            path = api.hf_hub_download(repo_id, name, revision=revision, cache_dir=cache_directory)
            return Path(path).read_bytes()

        for file in api.get_paths_info(repo_id, sorted(names), revision=revision):
            if PurePosixPath(file.path).match(MANIFEST_PATTERN):
                manifest_entries = parse_manifest(read_file(file.path))
            elif file.lfs:
                checksums[file.path] = file.lfs.sha256
            else:
                checksums[file.path] = hashlib.sha256(read_file(file.path)).hexdigest()
    return {name for name, _ in checksums.items() - manifest_entries}
