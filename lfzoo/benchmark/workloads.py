"""The benchmark's cases, and the process that times one of them."""

import importlib
import json
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from torch import Tensor

from lfzoo.core import LightFieldModel, Request
from lfzoo.factory import create_model
from lfzoo.io.reader import read_light_field
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.image import resize
from lfzoo.training import evaluate

_MIN_TOTAL_SECONDS = 4
_MAX_RUN_COUNT = 30
_STREAM_LENGTH = 20
_TRAINING_CROP = 448


@dataclass(frozen=True)
class BenchmarkCase:
    """One task on a 9x9 light field of `size` (height, width)."""

    task: str
    model: str = ""
    size: tuple[int, int] = (480, 640)
    precision: str = "auto"


@torch.no_grad()
def measure_workload(case: BenchmarkCase, scene: Path, device: torch.device) -> dict[str, float]:
    """Return the median `seconds` of warm runs, and on CUDA the peak `gigabytes`.

    On a CPU, a workload that exceeds the total time runs once.
    """
    run_workload = _create_workload(case, scene, device)

    def measure_run() -> float:
        start = time.perf_counter()
        run_workload()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    if device.type == "cuda" or case.task == "compiled":
        for _ in range(3):  # load or compile kernels, and record CUDA graphs
            measure_run()
    times: list[float] = []
    while sum(times) < _MIN_TOTAL_SECONDS and len(times) < _MAX_RUN_COUNT:
        times.append(measure_run())
    scene_count = _STREAM_LENGTH if case.task == "stream" else 1
    figures = {"seconds": statistics.median(times[1:] or times) / scene_count}
    if device.type == "cuda":
        figures["gigabytes"] = torch.cuda.max_memory_allocated(device) / 1e9
    return figures


def _create_workload(
    case: BenchmarkCase, scene: Path, device: torch.device
) -> Callable[[], object]:
    if case.task == "baseline":
        network = timm.create_model(
            "hrnet_w48", features_only=True, feature_location="", out_indices=(1, 2, 3, 4)
        )
        network.eval().to(device)
        image = torch.rand(1, 3, 480, 640, device=device)
        return lambda: network(image)
    if case.task == "read":
        return lambda: read_light_field(scene)
    lf = read_light_field(scene)
    if case.task == "disparity":
        batch = lf[None].to(device)
        return lambda: estimate_disparity(batch)

    model = create_model(case.model).to(device).train(case.task == "train")
    labels = torch.randint(model.num_classes, case.size)
    precision = case.precision
    if case.task == "train":
        return _create_training_step(model, lf, labels)
    if case.task == "forward":
        batch = lf[None].to(device)
        return lambda: model(batch)
    if case.task == "compiled":
        model.compile(mode="reduce-overhead")
    frames = [lf] * _STREAM_LENGTH
    return {
        "predict": lambda: model.predict(lf, precision=precision),
        "compiled": lambda: model.predict(lf, precision=precision),
        "stream": lambda: deque(model.predict(frames, stream=True, precision=precision), maxlen=0),
        "eager": lambda: _run_eager_loop(model, lf),
        "authors": lambda: model.predict(lf, protocol="authors", precision=precision),
        "all_views": lambda: model.predict(lf, all_views=True, precision=precision),
        "evaluate": lambda: evaluate(model, [(lf, labels)], precision=precision),
    }[case.task]


def _create_training_step(model: LightFieldModel, lf: Tensor, labels: Tensor) -> Callable[[], None]:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    crop = (None, ..., slice(_TRAINING_CROP), slice(_TRAINING_CROP))
    lf, labels = lf[crop].to(model.device), labels[crop].to(model.device)

    def run_step() -> None:
        with torch.enable_grad():
            model(lf, labels.float(), labels=labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return run_step


def _run_eager_loop(model: LightFieldModel, lf: Tensor) -> None:
    """Predict with torch's defaults: the unoptimised model in float32, one pass at a time."""
    views = model.select_views(lf[None].to(model.device))
    disparity = model.estimate_disparity(views) if model.needs_disparity else None
    passes = [
        resize(model.run_network(views, disparity, Request(passes=[index])).logits[0], views.size)
        for index in range(len(model.training_views))
    ]
    torch.cat(passes).softmax(1).mean(0).cpu()


if __name__ == "__main__":
    case_json, scene_path, device_name, module_name = sys.argv[1:]
    importlib.import_module(module_name)
    fields = json.loads(case_json)
    benchmark_case = BenchmarkCase(**{**fields, "size": tuple(fields["size"])})
    print(json.dumps(measure_workload(benchmark_case, Path(scene_path), torch.device(device_name))))
