"""Select the benchmark's cases, and measure each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from lfzoo.benchmark.operators import count_operators
from lfzoo.benchmark.workloads import BenchmarkCase
from lfzoo.core.registry import resolve_model_name
from lfzoo.errors import LFZooRuntimeError, LFZooValueError
from lfzoo.factory import create_model
from lfzoo.synthetic.planar.presets import render_street

DEFAULT_MODELS = (
    "lf_prism_vits",
    "lf_ienet3_hr48",
    "lf_ienetpp3_hr48",
    "lfrsnet_res101",
    "pspnet_lf_res101",
    "ocr_lf_hr48",
    "cmnext8_b4",
    "oafuser9_b4",
)
DEFAULT_SIZES = ((192, 256), (480, 640), (1600, 1920))
DEFAULT_TASKS = ("help", "read", "disparity", "operators", "predict", "forward", "train", "cli")
TASKS = (*DEFAULT_TASKS, "compiled", "stream", "eager", "authors", "all_views", "evaluate", "many")
_TASKS_WITHOUT_MODEL = ("help", "read", "disparity")
_MANY_SCENE_COUNT = 200

Figures = dict[str, float]
"""`seconds` and peak `gigabytes`; or the counts `operators` and `synchronisations`."""

# A child inherits its parent's peak memory, so a small process stands between the two.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024))
sys.exit(code)
"""


def select_cases(
    model_names: Sequence[str],
    task_names: Sequence[str],
    view_sizes: Sequence[tuple[int, int]],
    include_slow: bool,
    precision: str = "auto",
) -> list[BenchmarkCase]:
    """List the baseline, if any case is timed, and then every combination of the arguments.

    Args:
        model_names: If empty, one model of each family.
        task_names: If empty, `DEFAULT_TASKS`.
        view_sizes: Heights and widths. If empty, `DEFAULT_SIZES`.
        include_slow: Whether to include cases that take minutes on a small CPU.
        precision: As for `predict`.
    """
    for task in task_names:
        if task not in TASKS:
            raise LFZooValueError(f"--task must be one of {', '.join(TASKS)}, got {task!r}")
    task_names = task_names or DEFAULT_TASKS
    cases = [BenchmarkCase("help")] if "help" in task_names else []
    for size in view_sizes or DEFAULT_SIZES:
        cases += [
            BenchmarkCase(task, "", size) for task in task_names if task in ("read", "disparity")
        ]
        cases += [
            BenchmarkCase(task, model, size, precision)
            for model in model_names or DEFAULT_MODELS
            for task in task_names
            if task not in _TASKS_WITHOUT_MODEL
        ]
    cases = [case for case in cases if include_slow or not _is_slow(case)]
    return cases if set(task_names) == {"operators"} else [BenchmarkCase("baseline"), *cases]


def measure_cases(
    cases: Sequence[BenchmarkCase], device: torch.device
) -> Iterator[tuple[BenchmarkCase, Figures]]:
    """Yield each case with its figures. Weights are random, which does not change the time."""
    if os.name != "posix":
        raise LFZooRuntimeError("the benchmark needs Linux, macOS or WSL to measure memory")
    with tempfile.TemporaryDirectory() as directory:
        for case in cases:
            yield case, _measure_case(case, Path(directory), device)


def _is_slow(case: BenchmarkCase) -> bool:
    if case.task == "operators":
        return case.size != DEFAULT_SIZES[1]
    is_small_model = case.model in ("", "lf_prism_vits") and case.size != DEFAULT_SIZES[2]
    is_small_input = case.task == "predict" and case.size == DEFAULT_SIZES[0]
    return not is_small_model and not is_small_input


def _measure_case(case: BenchmarkCase, directory: Path, device: torch.device) -> Figures:
    if case.task == "help":
        return _run_module(case, "lfzoo", "--help")[0]
    if case.task == "operators":
        model = create_model(case.model).to(device if device.type == "cuda" else "meta")
        counter = count_operators(model, case.size, case.precision)
        return {
            "operators": counter.operator_count,
            "synchronisations": counter.synchronisation_count,
        }
    scene = directory / "x".join(map(str, case.size))
    if case.task != "baseline" and not scene.exists():
        render_street(2, case.size).save(scene)
    # A user's model is unknown to a new process until its module is imported.
    module_name = resolve_model_name(case.model)[0].__module__ if case.model else "lfzoo"
    if case.task in ("cli", "many"):
        return _measure_segment_command(case, scene, module_name, device)
    arguments = json.dumps(asdict(case)), scene, device, module_name
    process_figures, lines = _run_module(case, "lfzoo.benchmark.workloads", *arguments)
    return process_figures | json.loads(lines[-1])


def _measure_segment_command(
    case: BenchmarkCase, scene: Path, module_name: str, device: torch.device
) -> Figures:
    """Time `lfzoo segment` on one scene with start-up; for `many`, what each further scene adds."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        create_model(case.model).save_pretrained(directory / "model")
        options: list[object] = ["--model", directory / "model", "--output", directory / "out"]
        options += ["--import", module_name, "--device", device, "--precision", case.precision]
        single = _run_module(case, "lfzoo", "segment", scene, *options)[0]
        if case.task == "cli":
            return single
        scenes = [directory / f"scene{index}" for index in range(_MANY_SCENE_COUNT)]
        for copy in scenes:
            shutil.copytree(scene, copy, copy_function=os.link)
        total = _run_module(case, "lfzoo", "segment", *scenes, *options)[0]
    return total | {"seconds": (total["seconds"] - single["seconds"]) / (_MANY_SCENE_COUNT - 1)}


def _run_module(case: BenchmarkCase, *args: object) -> tuple[Figures, list[str]]:
    """Run `python -m *args`; return its wall time and peak memory, and its lines of output."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise LFZooRuntimeError(
            f"{case} failed, possibly out of memory: {process.stderr.strip()[-400:]}"
        )
    *lines, usage = process.stdout.splitlines()
    seconds, gigabytes = map(float, usage.split())
    return {"seconds": seconds, "gigabytes": gigabytes}, lines
