"""The `lfzoo` command. Each module imports torch only when its command runs."""

import atexit
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from lfzoo.cli import (
    benchmark,
    compare,
    convert,
    demo,
    evaluate,
    export,
    inspection,
    listing,
    publish,
    rebuild,
    segment,
    train,
)
from lfzoo.cli.common import Imports, import_modules
from lfzoo.errors import LFZooError
from lfzoo.version import __version__

_MAINTAINER_COMMANDS = {
    "publish": "Upload the zoo's weights to the Hub.",
    "rebuild": "Train the weights that the wheel ships.",
    "render-streets": "Render simulated 3D streets with exact labels.",
    "benchmark": "Measure speed and memory.",
}
# "\b" stops the help formatter from wrapping the lines.
_EPILOG = "\b\nCommands for maintainers:\n" + "\n".join(
    f"{name:16}{summary}" for name, summary in _MAINTAINER_COMMANDS.items()
)

app = typer.Typer(
    epilog=_EPILOG,
    help=f"Light-field semantic segmentation (lfzoo {__version__}).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _apply_global_options(imports: Imports = None) -> None:
    import_modules(imports)


def _register_command(name: str, command: Callable[..., None]) -> None:
    """Register a command, with `--import` after its own options."""

    @functools.wraps(command)
    def run_command(imports: list[str] | None = None, **arguments: Any) -> None:
        import_modules(imports)
        command(**arguments)

    parameters = inspect.signature(command, eval_str=True).parameters.values()
    import_option = inspect.Parameter(
        "imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Imports
    )
    # typer reads a command's options from its signature.
    run_command.__signature__ = inspect.Signature([*parameters, import_option])  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        option.name: option.annotation for option in (*parameters, import_option)
    }
    app.command(name, hidden=name in _MAINTAINER_COMMANDS)(run_command)


_register_command("demo", demo.demo)
_register_command("list", listing.list_models)
_register_command("inspect", inspection.inspect_scene)
_register_command("segment", segment.segment)
_register_command("train", train.train)
_register_command("evaluate", evaluate.evaluate)
_register_command("compare", compare.compare)
_register_command("convert", convert.convert_checkpoint)
_register_command("publish", publish.publish_tags)
_register_command("export", export.export)
_register_command("benchmark", benchmark.benchmark)
_register_command("rebuild", rebuild.rebuild_weights)
_register_command("render-streets", rebuild.render_streets)


def main() -> None:
    """Run a command, and report an input error without a traceback."""
    try:
        app(prog_name="lfzoo")
    except LFZooError as error:
        sys.exit(f"error: {error}")


def run_script() -> None:
    """Run `main` as a process, without the garbage collection that torch's modules make slow."""
    gc.set_threshold(100_000)
    has_succeeded = False

    # Registered first, so it runs after threads are joined and all other exit handlers have run.
    @atexit.register
    def skip_module_teardown() -> None:
        if has_succeeded:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    try:
        main()
    except SystemExit as exit_request:
        has_succeeded = not exit_request.code
        raise
