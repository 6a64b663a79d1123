"""Find the state dict in a checkpoint, whichever program wrote it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lfzoo.errors import LFZooFileNotFoundError, WeightsError, format_truncated_list
from lfzoo.weights.config import METADATA_KEY, ModelConfig
from lfzoo.weights.pickled import read_pickled
from lfzoo.weights.serialisation import read_embedded_config, read_model_directory
from lfzoo.weights.state_dict import State, read_safetensors

# The keys under which training programs commonly store the model's state dict.
_CONTAINER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a file, and its metadata.

    Args:
        state: The tensors, under the file's keys.
        class_names: The class names, if the file stores them.
        run: The name of the training run, if the file stores it.
    """

    state: State
    class_names: tuple[str, ...] | None = None
    run: str = ""
    # `read_checkpoint` sets the remaining fields.
    architecture: str | None = None
    format: CheckpointFormat | None = None
    config: ModelConfig | None = None
    is_saved_model: bool = False
    """Whether lfzoo wrote the file. If not, `config` may describe a model that was then edited."""

    @classmethod
    def from_saved_model(cls, config: ModelConfig, state: State) -> Checkpoint:
        """Return the checkpoint of a saved model with `config` and the state dict `state`."""
        return cls(
            state,
            config.class_names,
            architecture=config.architecture,
            config=config,
            is_saved_model=True,
        )

    def extract_state(self, expected_state: State, source: object) -> State:
        """Return the model's tensors, under the model's keys.

        Args:
            expected_state: The model's state dict. Only its keys are read.
            source: Where the checkpoint is from, for the error message.
        """
        if self.format:
            return self.format.convert(dict(self.state))
        if self.is_saved_model:
            return self.state
        return _extract_submodule_state(self.state, expected_state, source)


def _unwrap_container(content: Any) -> State:
    return next((content[key] for key in _CONTAINER_KEYS if _is_state(content.get(key))), content)


@dataclass(frozen=True)
class CheckpointFormat:
    """How another program stores the weights of a family's models.

    Args:
        name: The format's name in messages.
        convert: Maps that program's state dict to the model's.
        recognise: Returns the architecture of a state dict, or None if it has another format.
            Without it, only a tag's own source is read in this format.
        unwrap: Maps the unpickled content to the state dict, or to a `Checkpoint`. By default
            that is the content itself, or its `state_dict`, `model_state_dict` or `model`.
        may_be: Returns whether a `Checkpoint` can be the file of a `Tag` of its architecture.
            By default true.
    """

    name: str
    convert: Callable[[State], State]
    recognise: Callable[[State], str | None] = lambda state: None
    unwrap: Callable[[Any], State | Checkpoint] = _unwrap_container
    may_be: Callable[[Checkpoint, Any], bool] = lambda checkpoint, tag: True


FORMATS: dict[str, CheckpointFormat] = {}


def register_checkpoint_format(format: CheckpointFormat) -> CheckpointFormat:
    """Let `checkpoint_path=` read files of a format. `register_tag` registers a tag's format.

    Args:
        format: It replaces a registered format of the same name.

    Returns:
        `format`.
    """
    FORMATS[format.name] = format
    return format


def read_checkpoint(path: Path, expected_format: CheckpointFormat | None = None) -> Checkpoint:
    """Read weights without running any code that the file names.

    Args:
        path: A saved model's or a run's directory, a safetensors file or a `torch.save` file.
        expected_format: The format of a file that lfzoo did not write. By default each registered
            format is tried.
    """
    if path.is_dir():
        return Checkpoint.from_saved_model(*read_model_directory(path))
    if not path.is_file():
        raise LFZooFileNotFoundError(
            f"{path} is not a file; expected a checkpoint or a saved model's directory"
        )
    if path.suffix.lower() == ".safetensors":
        content = read_safetensors(path)
        config = read_embedded_config(path)
    else:
        content = read_pickled(path)
        config = _read_run_config(content, path)

    if config is None:
        for checkpoint_format in [expected_format] if expected_format else FORMATS.values():
            # The tensors may also be in a common container or in none, as in lfzoo's cache.
            checkpoint = _unwrap_content(content, checkpoint_format.unwrap)
            checkpoint = checkpoint or _unwrap_content(content, _unwrap_container)
            architecture = checkpoint_format.recognise(checkpoint.state) if checkpoint else None
            if checkpoint and (architecture or expected_format):
                return replace(checkpoint, architecture=architecture, format=checkpoint_format)
    checkpoint = _unwrap_content(content, _unwrap_container)
    if checkpoint is None:
        raise WeightsError(f"{path} contains no state_dict of tensors; expected a checkpoint")
    return Checkpoint.from_saved_model(config, checkpoint.state) if config else checkpoint


def _is_state(content: Any) -> bool:
    return (
        isinstance(content, dict)
        and all(isinstance(key, str) for key in content)
        and any(isinstance(value, Tensor) for value in content.values())
        and not any(key in content for key in _CONTAINER_KEYS)
    )


def _unwrap_content(
    content: Any, unwrap_state: Callable[[Any], State | Checkpoint]
) -> Checkpoint | None:
    """Return the checkpoint that `unwrap_state` finds in `content`, or None."""
    try:
        result = unwrap_state(content)
    except (LookupError, TypeError, AttributeError):  # another program's container
        return None
    checkpoint = result if isinstance(result, Checkpoint) else Checkpoint(result)
    if not _is_state(checkpoint.state):
        return None
    if config := _read_state_config(checkpoint.state):
        checkpoint = replace(checkpoint, class_names=config.class_names, config=config)
    return replace(checkpoint, state=_remove_wrapper_prefixes(checkpoint.state))


def _remove_wrapper_prefixes(state: State) -> State:
    """Remove what `torch.compile` and DistributedDataParallel add to the keys."""
    state = {
        key.replace("_orig_mod.", ""): value
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
    if all(key.startswith("module.") for key in state):
        return {key.removeprefix("module."): tensor for key, tensor in state.items()}
    return state


def _read_state_config(state: State) -> ModelConfig | None:
    """Return the config in a state dict's metadata, which `torch.save` preserves."""
    module_metadata = getattr(state, "_metadata", {}).values()
    texts = {metadata.get(METADATA_KEY) for metadata in module_metadata} - {None}
    return ModelConfig.from_json(texts.pop(), "the checkpoint") if len(texts) == 1 else None


def _read_run_config(content: Any, path: Path) -> ModelConfig | None:
    """Return the config in lfzoo's training checkpoint, or else in the sibling `run.json`."""
    if not (isinstance(content, dict) and {"format_version", "model"} <= content.keys()):
        return None
    if "description" in content:
        return ModelConfig.from_json(content["description"], path)
    settings_path = path.with_name("run.json")
    if not settings_path.is_file():
        return None
    try:
        settings = {**json.loads(settings_path.read_bytes()), "format_version": 1}
    except (ValueError, TypeError) as error:
        raise WeightsError(f"{settings_path} is corrupt ({error}); move it away") from error
    return ModelConfig.from_json(json.dumps(settings), settings_path)


def _extract_submodule_state(state: State, expected_state: State, source: object) -> State:
    """Return the tensors under the prefix that matches the most keys of `expected_state`.

    A Lightning module, for example, stores the model under an attribute, with other tensors.
    """
    if expected_state.keys() <= state.keys():
        return state
    match_counts: Counter[str] = Counter()
    for key in state:
        starts = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        match_counts.update(key[:start] for start in starts if key[start:] in expected_state)
    max_count = max(match_counts.values(), default=0)
    candidates = {
        prefix: {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        for prefix, count in match_counts.items()
        if count == max_count
    }
    first_state, *other_states = candidates.values() or [state]
    if max_count == len(expected_state) and any(
        not first_state[key].equal(other_state[key])
        for other_state in other_states
        for key in expected_state
    ):
        raise WeightsError(
            f"{source} contains different copies of the model, under "
            f"{format_truncated_list(map(repr, candidates))}; save the state_dict() of one of them"
        )
    return first_state
