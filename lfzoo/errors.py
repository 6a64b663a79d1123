"""Exception types, and helpers for their messages.

Every input error subclasses both `LFZooError` and the builtin that a caller would catch.
"""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_PACKAGES_WITHOUT_3_15_WHEELS = ("h5py", "onnxruntime", "tinyobjloader")


class LFZooError(Exception):
    """Base class of the errors that lfzoo raises for invalid input or a failed operation."""


class LFZooValueError(LFZooError, ValueError):
    """An argument or a file's content has an invalid value."""


class LFZooTypeError(LFZooError, TypeError):
    """An argument has an unsupported type, or a keyword is unknown."""


class LFZooFileNotFoundError(LFZooError, FileNotFoundError):
    """A required file or directory does not exist."""


class LFZooFileExistsError(LFZooError, FileExistsError):
    """Writing would replace a file that lfzoo does not manage."""


class LFZooOSError(LFZooError, OSError):
    """A file or network operation failed."""


class LFZooRuntimeError(LFZooError, RuntimeError):
    """A computation failed, for example with a non-finite loss or out of memory."""


class LFZooImportError(LFZooError, ImportError):
    """An optional dependency or a user's module cannot be imported."""


class WeightsError(LFZooValueError):
    """Weights are unavailable, corrupt or incompatible with the model."""


def format_close_matches(name: str, valid_names: Iterable[str]) -> str:
    """Return the four `valid_names` most similar to `name`, separated by commas."""
    return ", ".join(difflib.get_close_matches(name, list(valid_names), n=4, cutoff=0.0))


def format_truncated_list(items: Iterable[object], max_count: int = 6) -> str:
    """Return the first `max_count` items, separated by commas, and a count of the others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


@contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Translate a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        hint = f'in the lfzoo clone, run: pip install ".[{extra_name}]"'
        if sys.version_info >= (3, 15) and error.name in _PACKAGES_WITHOUT_3_15_WHEELS:
            hint = f"it has no wheel for Python 3.15, so use Python 3.14 and, {hint}"
        raise LFZooImportError(
            f"the package {error.name} is required but not installed; {hint}"
        ) from error
