"""`init_from`: load the compatible tensors into a changed model, and report the others."""

import logging
import os
from dataclasses import dataclass

from lfzoo.classes import match_names
from lfzoo.core import loading
from lfzoo.core.classifiers import copy_class_rows
from lfzoo.core.zoo_model import ZooModel
from lfzoo.errors import WeightsError, format_truncated_list
from lfzoo.weights.checkpoints import Checkpoint
from lfzoo.weights.state_dict import State
from lfzoo.weights.tags import TAGS


@dataclass(frozen=True)
class InitReport:
    """The result of `init_from`, as state dict keys. Print it for a summary.

    Attributes:
        loaded: Copied from the source; for a classifier, at least one of its rows.
        new: Absent from the source, so unchanged.
        reshaped: In the source with another shape, so unchanged.
        unused: Only in the source.
        new_classes: The model's class names that the source lacks.
    """

    loaded: tuple[str, ...]
    new: tuple[str, ...]
    reshaped: tuple[str, ...]
    unused: tuple[str, ...]
    new_classes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"loaded: {len(self.loaded)} tensors"]
        categories = {
            "new": self.new,
            "of another shape, not loaded": self.reshaped,
            "only in the source": self.unused,
        }
        for heading, keys in categories.items():
            if layers := dict.fromkeys(key.rpartition(".")[0] or key for key in keys):
                lines.append(
                    f"{heading}: {len(keys)} tensors, in {format_truncated_list(layers, 12)}"
                )
        if self.new_classes:
            lines.append(f"new classes: {format_truncated_list(self.new_classes, 12)}")
        return "\n".join(lines)


def init_from(
    model: ZooModel, source: str | os.PathLike[str], *, adopt_classes: bool = False
) -> InitReport:
    """Load each tensor whose key and shape match, and leave the others unchanged.

    Args:
        model: The model to initialise.
        source: A tag, a saved model, a run directory or a checkpoint file. Classifier rows are
            matched by class name if the source stores its names.
        adopt_classes: Whether the model first takes the source's class names, if it stores them.

    Returns:
        The keys that were and were not loaded. The report is also logged.
    """
    checkpoint = _read_source(source)
    config = checkpoint.config
    if adopt_classes and checkpoint.class_names:
        model.set_classes(checkpoint.class_names, config.class_colours if config else None)
    model_state = model.state_dict()
    state = dict(checkpoint.extract_state(model_state, source))
    new_classes = _align_class_rows(model, state, checkpoint.class_names or ())
    compatible_state = {
        key: state[key]
        for key, tensor in model_state.items()
        if key in state and state[key].shape == tensor.shape
    }
    if not any(tensor.is_floating_point() for tensor in compatible_state.values()):
        raise WeightsError(
            f"no weight of {source} matches this model by key and shape: it has "
            f"{format_truncated_list(state, 3)}, and the model has "
            f"{format_truncated_list(model_state, 3)}"
        )
    model.load_state_dict({**model_state, **compatible_state})
    if config:
        model.origin = config.origin or model.origin
        model.licences |= config.licences
        if tag := TAGS.get(config.origin or ""):  # a config of lfzoo 0.2 has no licences
            model.licences.setdefault(tag.name, tag.licence)
    report = InitReport(
        loaded=tuple(compatible_state),
        new=tuple(key for key in model_state if key not in state),
        reshaped=tuple(key for key in model_state if key in state and key not in compatible_state),
        unused=tuple(key for key in state if key not in model_state),
        new_classes=new_classes,
    )
    logging.getLogger("lfzoo").warning("Weights from %s\n%s", source, report)
    return report


def _read_source(source: str | os.PathLike[str]) -> Checkpoint:
    if loading.is_saved_model(source):
        return loading.read_saved_model(source)
    model = loading.load_pretrained_model(os.fspath(source), {})
    return Checkpoint.from_saved_model(model.get_config(), model.state_dict())


def _align_class_rows(
    model: ZooModel, state: State, source_names: tuple[str, ...]
) -> tuple[str, ...]:
    """Reorder the classifier rows in `state` to the model's classes, and return the new classes."""
    row_indices = match_names(model.class_names, source_names)
    new_names = tuple(
        name for name, row in zip(model.class_names, row_indices, strict=True) if row is None
    )
    if len(new_names) == model.num_classes:
        # As in `set_classes`, an equal count of new names denotes the same classes.
        return () if len(source_names) in (0, model.num_classes) else new_names
    for path in model.list_classifier_paths():
        for key, parameter in model.get_submodule(path).named_parameters(path, recurse=False):
            if key in state and state[key].shape == (len(source_names), *parameter.shape[1:]):
                merged_rows = parameter.detach().clone()
                copy_class_rows(merged_rows, state[key], row_indices)
                state[key] = merged_rows
    return new_names
