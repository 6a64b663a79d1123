"""`pretrained=True`: a tag's weights from the cache, lfzoo's Hub copy, or the tag's source."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from filelock import FileLock

from lfzoo.errors import LFZooError, WeightsError
from lfzoo.io.atomic import write_file
from lfzoo.weights import tags
from lfzoo.weights.checkpoints import Checkpoint, read_checkpoint
from lfzoo.weights.hub import get_cache_directory
from lfzoo.weights.serialisation import download_model
from lfzoo.weights.state_dict import write_safetensors
from lfzoo.weights.tags import Tag

_log = logging.getLogger("lfzoo")


def get_cache_path(tag: Tag) -> Path:
    """Return the path of the cached checkpoint of `tag`. It retains the authors' keys."""
    return get_cache_directory() / "weights" / f"{tag.name}.safetensors"


def is_cached(tag: Tag) -> bool:
    """Return whether the file of `tag` can be read without a network."""
    return get_cache_path(tag).is_file() or tag.source.is_cached()


def cache_checkpoint(tag: Tag, checkpoint: Checkpoint, *, overwrite: bool = False) -> Path:
    """Store a checkpoint's tensors in the cache, and return the file's path.

    Args:
        tag: The tag that `pretrained=True` then loads them for.
        checkpoint: The weights.
        overwrite: Whether to replace a file that the manifest does not list.
    """
    config = checkpoint.config if checkpoint.is_saved_model else None
    with write_file(get_cache_path(tag), overwrite=overwrite) as temporary_path:
        write_safetensors(
            checkpoint.state, temporary_path, config.to_metadata() if config else None
        )
    return get_cache_path(tag)


def fetch_checkpoint(tag: Tag, validate_download: Callable[[Checkpoint], object]) -> Checkpoint:
    """Return the weights of a tag, or raise an error that says how to download them manually.

    Args:
        tag: The weights to fetch.
        validate_download: Raises if a download does not match the model; it is then not cached.
    """
    causes = []
    if get_cache_path(tag).exists():
        try:
            return read_checkpoint(get_cache_path(tag), tag.format)
        except WeightsError as error:
            causes.append(str(error))
    if hub_copy := tags.HUB_COPIES.get(tag.name):
        try:
            return Checkpoint.from_saved_model(*download_model(*hub_copy))
        except WeightsError as error:
            causes.append(str(error))
    try:
        return _read_source(tag, validate_download)
    except (LFZooError, OSError) as error:
        causes.append(str(error))
        raise WeightsError(
            f"cannot get the weights of {tag.name}: {'; '.join(causes)}{_format_download_hint(tag)}"
        ) from error


def _read_source(tag: Tag, validate_download: Callable[[Checkpoint], object]) -> Checkpoint:
    if not tag.source.is_cached():
        _log.warning("Fetching %s from %s (licence: %s)", tag.name, tag.source, tag.licence)
    if not tag.source.needs_cache:
        return tag.source.read(tag.format)
    cache_path = get_cache_path(tag)
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_path.with_suffix(".lock")):
        with suppress(LFZooError):  # another process may have cached it while this one waited
            return read_checkpoint(cache_path, tag.format)
        checkpoint = tag.source.read(tag.format)
        validate_download(checkpoint)
        cache_checkpoint(tag, checkpoint, overwrite=True)  # an existing file is corrupt
    return checkpoint


def _format_download_hint(tag: Tag) -> str:
    web_location = tag.source.get_web_location()
    if web_location is None:
        return ""
    url, path = web_location
    cached_names = [
        name
        for name, other_tag in tags.TAGS.items()
        if other_tag is not tag and is_cached(other_tag)
    ]
    return (
        f"\nOpen {url} in a browser, download {path}, and pass it as checkpoint_path=, or run\n"
        f"    lfzoo convert {PurePath(path).name} --tag {tag.name}\n"
        f"pretrained=True then works. These tags are available now: {', '.join(cached_names)}"
    )
