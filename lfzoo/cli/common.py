"""Options that several commands share."""

from __future__ import annotations

import importlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lfzoo.errors import LFZooImportError, LFZooValueError

if TYPE_CHECKING:
    from lfzoo.core import LightFieldModel

DEFAULT_MODEL = "lf_prism_vits"

Model = Annotated[
    str,
    typer.Option(
        help="A name from `lfzoo list`, a saved model's or run's directory, or hf-hub:OWNER/REPO."
    ),
]
Checkpoint = Annotated[
    Path | None, typer.Option(help="Load this file instead of the model's published weights.")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default CUDA where there is one.")
]
Data = Annotated[
    Path, typer.Option(help="An UrbanLF subset, or your own labelled scenes with a class list.")
]
Disparity = Annotated[str, typer.Option(help="estimated, authors (their stored files) or truth.")]
Orientation = Annotated[
    str, typer.Option(help="The order of the views: auto, keep, or one to undo, as transposed.")
]
Precision = Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")]
Protocol = Annotated[
    str, typer.Option(help="The test procedure: default, or authors where the model has it.")
]
MultiScale = Annotated[
    bool,
    typer.Option(
        "--multi-scale", help="Average the protocol's scales, each with and without mirroring."
    ),
]
Tile = Annotated[
    int | None, typer.Option(help="The tile size in pixels; smaller needs less memory.")
]
Stacks = Annotated[
    int | None, typer.Option(help="How many stacks of views to run, where a model has several.")
]
Grid = Annotated[
    str | None,
    typer.Option(
        metavar="UxV", help="Rows x columns of a lenslet image, a mosaic or numbered views."
    ),
]
Centre = Annotated[
    str | None,
    typer.Option(
        metavar="U,V", help="Row and column of the view to label, from 0. By default the middle."
    ),
]
DisparityRange = Annotated[
    str | None,
    typer.Option(
        metavar="MIN,MAX",
        help="The disparities to search, in pixels per view step. By default found from the views.",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="A module or .py file that registers your own models."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON to standard output.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that lfzoo did not write.")
]
ModelOptions = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="NAME=VALUE", help="An option of the model; repeatable."),
]


def parse_integer_pair(text: str, option_name: str) -> tuple[int, int]:
    """Parse `9x9` or `9,9`."""
    match = re.fullmatch(r"\s*(\d+)\s*[xX×,]\s*(\d+)\s*", text)  # noqa: RUF001
    if not match:
        raise LFZooValueError(
            f"{option_name} must be two integers joined by x or a comma, got {text!r}"
        )
    return int(match[1]), int(match[2])


def parse_size(text: str, option_name: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, the order on the command line, into Python's `(height, width)`."""
    width, height = parse_integer_pair(text, option_name)
    return height, width


def parse_grid(text: str | None) -> tuple[int, int] | None:
    """Parse the value of `--grid`."""
    return None if text is None else parse_integer_pair(text, "--grid")


def parse_centre(text: str | None) -> tuple[int, int] | None:
    """Parse the value of `--centre`."""
    return None if text is None else parse_integer_pair(text, "--centre")


def parse_disparity_range(text: str | None) -> tuple[float, float] | None:
    """Parse the value of `--disparity-range`: `-2,5.5`, `-2:5.5` or `-2..5.5`."""
    if text is None:
        return None
    number_pattern = r"\s*([-+]?(?:\d+(?:\.\d+)?|\.\d+))\s*"
    match = re.fullmatch(rf"{number_pattern}(?:,|:|\.\.|x|\s){number_pattern}", text)
    if not match or float(match[1]) >= float(match[2]):
        raise LFZooValueError(
            f"--disparity-range must be MIN,MAX with MIN < MAX, as in -2,5.5, got {text!r}"
        )
    return float(match[1]), float(match[2])


def parse_model_options(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the values of `--option`. All but numbers, true and false are strings."""
    options = {}
    for assignment in assignments or []:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise LFZooValueError(f"--option must be name=value, got {assignment!r}")
        literal = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?|true|false", text.lower())
        options[name] = json.loads(literal[0]) if literal else text
    return options


def import_modules(module_names: list[str] | None) -> None:
    """Import the values of `--import`: module names, or paths of .py files."""
    for name in module_names or []:
        path = Path(name).expanduser()
        is_file = path.suffix == ".py"
        module_name = path.stem if is_file else name
        # A console script, unlike `python -m`, does not search the working directory.
        directory = str((path.parent if is_file else Path()).resolve())
        if directory not in sys.path:
            sys.path.insert(0, directory)
        try:
            module = importlib.import_module(module_name)
        except (ImportError, TypeError, ValueError) as error:
            raise LFZooImportError(
                f"--import {name} failed: {error}; pass an installed module, "
                "one in the working directory, or the path of a .py file"
            ) from error
        if is_file and Path(module.__file__ or "").resolve() != path.resolve():
            raise LFZooImportError(
                f"--import {name}: another module is named {module_name}; rename the file"
            )


def load_model(
    model_name: str,
    checkpoint_path: Path | None,
    device_name: str | None,
    option_assignments: list[str] | None = None,
) -> LightFieldModel:
    """Create a model from `--model`, `--checkpoint`, `--device` and `--option`."""
    from lfzoo.core.precision import select_device
    from lfzoo.factory import create_model

    device = select_device(device_name)
    options = parse_model_options(option_assignments)
    model = create_model(
        model_name, pretrained=checkpoint_path is None, checkpoint_path=checkpoint_path, **options
    )
    return model.to(device)
