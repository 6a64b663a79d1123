"""A model's name, classes and stored form."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lfzoo.arguments import validate_integer
from lfzoo.classes import (
    Colour,
    create_palette,
    get_default_class_names,
    match_names,
    validate_class_names,
    validate_colours,
)
from lfzoo.core.classifiers import (
    find_default_classifiers,
    find_possible_classifiers,
    has_class_rows,
    resize_classifier,
)
from lfzoo.core.inference_optimisation import is_prepared
from lfzoo.errors import LFZooError, LFZooValueError, WeightsError, format_truncated_list
from lfzoo.layers.backbone import Backbone
from lfzoo.weights import LocalFile, PretrainedPart
from lfzoo.weights.cards import create_model_card
from lfzoo.weights.config import METADATA_KEY, ModelConfig
from lfzoo.weights.parts import create_backbone_part
from lfzoo.weights.serialisation import upload_model, write_model_directory
from lfzoo.weights.state_dict import State

_log = logging.getLogger("lfzoo")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_REGISTRATION_HINT = (
    "Build it in a function decorated with @lfzoo.register_model, and call lfzoo.create_model "
    "with that function's name. new.load_state_dict(old.state_dict()) copies the weights"
)


class ZooModel(nn.Module):
    """The base of `LightFieldModel` that is independent of light fields.

    Attributes:
        architecture: The name of the factory that built the model, or "" if none did.
        options: The keywords that the factory was called with.
        class_names: In the order of the logits.
        origin: The tag that the weights started from.
        licences: The terms of each tag and pretrained part that the weights derive from, by name.
        selection_scenes: Digests of the scenes whose score selected the weights. None if unknown.
    """

    backbone: Backbone

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.architecture = ""
        self.options: dict[str, Any] = {}
        self.class_names = get_default_class_names(num_classes)
        self.origin: str | None = None
        self.licences: dict[str, str] = {}
        self.selection_scenes: tuple[str, ...] | None = None
        self._custom_colours: dict[str, Colour] = {}
        self._factory_layout: dict[str, str] = {}
        self.register_state_dict_post_hook(_add_config_to_metadata)
        self.register_load_state_dict_pre_hook(_inherit_licences)

    # Classes

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def class_colours(self) -> Sequence[Colour]:
        """One (red, green, blue) for each class. It can be assigned, and is saved."""
        defaults = zip(self.class_names, create_palette(self.class_names), strict=True)
        return tuple(self._custom_colours.get(name, colour) for name, colour in defaults)

    @class_colours.setter
    def class_colours(self, colours: Sequence[Colour]) -> None:
        colours = validate_colours(colours, self.num_classes)
        self._custom_colours = dict(zip(self.class_names, colours, strict=True))

    def classifiers(self) -> list[nn.Module]:
        """Return the convolutions and linear layers that have one output for each class.

        By default every `lfzoo.layers.blocks.Classifier`, and `self.classifier`. Override it
        if the model has others.
        """
        return find_default_classifiers(self, self.num_classes)

    def list_classifier_paths(self) -> list[str]:
        """Return the paths of `classifiers()` in the state dict."""
        layers = set(self.classifiers())
        return [path for path, module in self.named_modules() if module in layers]

    def name_classes(self, names: Sequence[str], colours: Sequence[Colour] | None = None) -> None:
        """Rename the classes by position. The weights do not change.

        Args:
            names: One for each of the model's classes.
            colours: One (red, green, blue) for each. By default custom colours stay at their index.
        """
        names = validate_class_names(names)
        if len(names) != self.num_classes:
            raise LFZooValueError(
                f"names must have num_classes={self.num_classes} items, got {len(names)}; "
                "set_classes changes the class count"
            )
        self._assign_classes(names, range(len(names)), colours)

    def set_classes(
        self, classes: int | Sequence[str], colours: Sequence[Colour] | None = None
    ) -> None:
        """Change the classes. Call it before creating an optimiser.

        An existing name retains its row in every classifier, and a new name gets a new row.
        If the count is unchanged and every name is new, the classes are only renamed.

        Args:
            classes: Their names, or their count.
            colours: One (red, green, blue) for each. By default existing names retain theirs.
        """
        if isinstance(classes, Iterable) and getattr(classes, "ndim", 1) > 0:
            names = validate_class_names(classes)
        elif validate_integer("classes", classes) == self.num_classes:
            names = self.class_names
        else:
            names = get_default_class_names(validate_integer("classes", classes))
        if colours is not None:
            colours = validate_colours(colours, len(names))
        row_indices = match_names(names, self.class_names)
        if row_indices not in (list(range(self.num_classes)), [None] * self.num_classes):
            self._resize_classifiers(row_indices)
            new_names = [name for name, row in zip(names, row_indices, strict=True) if row is None]
            if self.origin and new_names:
                _log.warning(
                    "These classes are new, and need training: %s", format_truncated_list(new_names)
                )
        self._assign_classes(names, row_indices, colours)

    def _resize_classifiers(self, row_indices: Sequence[int | None]) -> None:
        if problem := self._find_classifier_problem():
            raise LFZooValueError(
                f"cannot change the classes of {type(self).__name__}: {problem}. Override "
                "classifiers() to return the layers that have one output for each class"
            )
        is_unedited = _describe_layout(self) == self._factory_layout
        for layer in dict.fromkeys(self.classifiers()):
            resize_classifier(layer, row_indices)
        if is_unedited:
            self._factory_layout = _describe_layout(self)

    def _find_classifier_problem(self) -> str | None:
        paths = self.list_classifier_paths()
        class_count = self.num_classes
        for path in paths:
            if not has_class_rows(self.get_submodule(path), class_count):
                return f"{path} is not a convolution or linear layer with {class_count} outputs"
        if type(self).classifiers is ZooModel.classifiers:
            for path in find_possible_classifiers(self, class_count):
                if path not in paths:
                    return f"{path} has {class_count} outputs, so it may be a classifier"
        return None if paths else "it has no layer named classifier"

    def _assign_classes(
        self,
        class_names: tuple[str, ...],
        row_indices: Sequence[int | None],
        colours: Sequence[Colour] | None,
    ) -> None:
        old_colours = [self._custom_colours.get(name) for name in self.class_names]
        self._custom_colours = {}
        for name, row in zip(class_names, row_indices, strict=True):
            colour = None if row is None else old_colours[row]
            if colour:
                self._custom_colours[name] = colour
        self.class_names = class_names
        if colours is not None:
            self.class_colours = colours

    # Pretrained parts

    def pretrained_parts(self) -> list[PretrainedPart]:
        """Return the submodules that `pretrained_backbone=True` loads, the backbone first.

        By default each attribute that came from `create_backbone`. Override it to add others.
        """
        backbones = [child for child in self.children() if isinstance(child, Backbone)]
        return [create_backbone_part(backbone) for backbone in backbones]

    def load_pretrained_parts(self, file: str | os.PathLike[str] | None = None) -> bool:
        """Load the published weights of `pretrained_parts()`, and add their terms to `licences`.

        Args:
            file: A local copy of the first part's published file, which is then not downloaded.

        Returns:
            Whether the model has any pretrained parts.
        """
        parts = self.pretrained_parts()
        if file is not None:
            parts = [
                replace(part, source=LocalFile(file)) if part.source == parts[0].source else part
                for part in parts
            ]
        try:
            states = [part.published_state() for part in parts]
        except WeightsError as error:
            if file is not None:
                raise
            raise WeightsError(
                f"{error}. If you have the file, pass its path as pretrained_backbone="
            ) from error
        paths = {module: path for path, module in self.named_modules()}
        for part, state in zip(parts, states, strict=True):
            part.module.load_state_dict(state)
            self.licences[part.name or paths[part.module]] = part.licence
        return bool(parts)

    # The stored form

    def infer_options(self, state: State) -> dict[str, Any]:
        """Return the options that a checkpoint needs and that this model was not built with.

        Override it when an option's default changes, because a stored config omits defaults.
        The loader then rebuilds the model with these options.

        Args:
            state: The checkpoint's tensors, under the model's keys.
        """
        return {}

    def record_factory(self, architecture: str, options: dict[str, Any]) -> None:
        """Record that the factory `architecture` builds this model's layers from `options`."""
        self.architecture = architecture
        self.options = options
        self._factory_layout = _describe_layout(self)

    def get_config(self) -> ModelConfig:
        """Return everything but the tensors that rebuilds this model."""
        options = dict(self.options)
        backbone = getattr(self, "backbone", None)
        if isinstance(backbone, Backbone) and backbone.frozen != backbone.built_frozen:
            options["freeze_backbone"] = backbone.frozen
        colours = tuple(self.class_colours)
        has_default_colours = list(colours) == create_palette(self.class_names)
        licences: dict[str, str] = {}
        for module in self.modules():  # a user's model may contain one of lfzoo's
            if isinstance(module, ZooModel):
                licences |= module.licences
        return ModelConfig(
            architecture=self.architecture,
            options=options,
            class_names=self.class_names,
            origin=self.origin,
            class_colours=None if has_default_colours else colours,
            licences=licences,
            selection_scenes=self.selection_scenes,
        )

    def check_saveable(self) -> None:
        """Raise unless the factory rebuilds this model's module types and tensor shapes.

        Saving and training call it. Other edits, such as a stride or a hook, are not detected.
        """
        if is_prepared(self):
            raise LFZooValueError(
                "this model is a copy that was prepared for inference; use the original model"
            )
        if not self.architecture:
            raise LFZooValueError(
                f"this {type(self).__name__} did not come from create_model, so it could not be "
                f"loaded after saving. {_REGISTRATION_HINT}"
            )
        self.get_config().to_json()
        layout = _describe_layout(self)
        edits = [
            f"{path or 'the model'} was {self._factory_layout.get(path, 'absent')} "
            f"and is now {layout.get(path, 'absent')}"
            for path in self._factory_layout | layout
            if self._factory_layout.get(path) != layout.get(path)
        ]
        if edits:
            raise LFZooValueError(
                f"this {self.architecture} was edited after create_model, and would be loaded "
                f"without the edit: {format_truncated_list(edits, 3)}. {_REGISTRATION_HINT}"
            )
        layers = self.classifiers()
        if layers and not any(has_class_rows(layer, self.num_classes) for layer in layers):
            raise LFZooValueError(
                f"this model has {self.num_classes} class names, but its classifier has another "
                "number of outputs; change the classes only with set_classes"
            )

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `config.json`, `model.safetensors` and a model card.

        Args:
            folder: The output directory, which `create_model(folder)` loads.
            overwrite: Whether to replace files other than the unchanged files of an earlier save.

        Raises:
            FileExistsError: If such a config or weights file exists and `overwrite` is false.
                Such a `README.md` is preserved with a warning.
        """
        self.check_saveable()
        config = self.get_config()
        write_model_directory(
            config, self.state_dict(), create_model_card(config), Path(folder), overwrite=overwrite
        )

    def push_to_hub(
        self,
        repo: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        overwrite: bool = False,
    ) -> str:
        """Upload the files of `save_pretrained`, which `create_model("hf-hub:owner/name")` loads.

        Args:
            repo: `owner/name` on the Hugging Face Hub.
            private: Whether a new repository is private. If true, an existing one must be private.
            token: By default that of `hf auth login`.
            overwrite: As for `save_pretrained`.

        Returns:
            The revision.
        """
        self.check_saveable()
        config = self.get_config()
        model_card = create_model_card(config)
        return upload_model(
            config,
            self.state_dict(),
            model_card,
            repo,
            private=private,
            token=token,
            overwrite=overwrite,
        )


def _describe_layout(model: nn.Module) -> dict[str, str]:
    """Return the type of each module and the shape of each stored tensor, by path."""
    layout = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # Distributed training converts these batch norms to SyncBatchNorm.
        is_builtin = type(module).__module__.startswith(("torch.", "lfzoo."))
        is_batch_norm = is_builtin and isinstance(module, _BATCH_NORMS)
        layout[path] = "BatchNorm" if is_batch_norm else type(module).__qualname__
    for key, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            layout[key] = str(list(tensor.shape))
    return layout


def _add_config_to_metadata(
    model: ZooModel, state: State, prefix: str, local_metadata: dict[str, Any]
) -> None:
    """Store the config in the state dict, for checkpoints of a user's or Lightning's loop."""
    with suppress(LFZooError):  # options that are not JSON values
        local_metadata.update(model.get_config().to_metadata())


def _inherit_licences(
    model: ZooModel, state: State, prefix: str, local_metadata: dict[str, Any], *_: Any
) -> None:
    """Add the licences of the model whose state dict is being loaded."""
    if config_text := local_metadata.get(METADATA_KEY):
        model.licences |= ModelConfig.from_json(config_text, "the state dict").licences
