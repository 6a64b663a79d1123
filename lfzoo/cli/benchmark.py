"""`lfzoo benchmark`."""

import json
from typing import Annotated, Any

import typer

from lfzoo.cli import common


def benchmark(
    model: Annotated[
        list[str] | None, typer.Option(help="Repeatable. By default one of each family.")
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeatable: operators, predict, forward, train, cli, read, disparity, help; and "
            "on request compiled, stream, eager, authors, all_views, evaluate, many (segment on "
            "200 scenes)."
        ),
    ] = None,
    size: Annotated[list[str] | None, typer.Option(help="WIDTHxHEIGHT; repeatable.")] = None,
    include_slow: Annotated[
        bool, typer.Option("--slow", help="Include the slow cases, as --model or --size does.")
    ] = False,
    precision: common.Precision = "auto",
    as_json: common.Json = False,
    device: common.Device = None,
) -> None:
    """Measure time, memory and operator counts. One pass of HRNet-W48 is the baseline."""
    import torch

    from lfzoo.benchmark.timing import measure_cases, select_cases
    from lfzoo.core.precision import select_device
    from lfzoo.core.registry import resolve_model_name

    for name in model or []:
        resolve_model_name(name)
    view_sizes = [common.parse_size(text, "--size") for text in size or []]
    include_slow = include_slow or bool(model or size)
    cases = select_cases(model or [], task or [], view_sizes, include_slow, precision)
    torch_device = select_device(device)
    thread_count = torch.get_num_threads()
    typer.echo(f"torch {torch.__version__} on {torch_device}, {thread_count} threads", err=True)
    header = f"{'task':11}{'model':19}{'size':>10}{'seconds':>10}{'baselines':>12}{'peak GB':>9}"
    typer.echo(header, err=as_json)

    rows: list[dict[str, Any]] = []
    for case, figures in measure_cases(cases, torch_device):
        size_text = f"{case.size[1]}x{case.size[0]}"
        row: dict[str, Any] = {"task": case.task, "model": case.model, "size": size_text, **figures}
        rows.append(row)
        if "seconds" in row:
            row["baselines"] = row["seconds"] / rows[0]["seconds"]
            columns = "{seconds:10.4f}{baselines:12.2f}{gigabytes:9.2f}"
        else:
            columns = "    operators: {operators}, synchronisations: {synchronisations}"
        typer.echo(("{task:11}{model:19}{size:>10}" + columns).format(**row), err=as_json)
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
