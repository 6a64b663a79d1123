import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import create_small_model, run_python

import lfzoo
from lfzoo.data import render_street
from lfzoo.export import export_onnx

CLASS_NAMES = ["mur", "дерево", 'a "b"']


@pytest.fixture
def onnxruntime():
    reason = "onnxruntime is not installed; it has no build for Python 3.15"
    return pytest.importorskip("onnxruntime", reason=reason)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class PointwiseModel(lfzoo.LightFieldModel):
    views = ((0, 0), (0, 1))

    def __init__(self, transform=lambda logits: logits):
        super().__init__(3)
        self.classifier = torch.nn.Conv2d(6, 3, 1)
        self.norm = torch.nn.LayerNorm(3)
        self.transform = transform

    def compute(self, views, disparity, request):
        logits = self.classifier(views.pixels.flatten(1, 2) / 50)
        return self.transform(self.norm(logits.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize(
    ("name", "options", "cli_flags"),
    [
        ("lf_prism_vits", {}, "--labels-output"),  # runs the disparity network
        ("lf_ienet1_res50", {}, "--disparity-input"),
        mark_slow("lf_prism_vits", {}, "--dynamic-batch --precision float16"),
        mark_slow("lf_prism_vits", {"full_size": False}, "--disparity-output --precision float16"),
        mark_slow("lf_ienet1_res50", {}, "--disparity-output --dynamic-batch --precision float16"),
        mark_slow("cmnext8_b4", {"short_side": 64}, "--dynamic-batch --precision float16"),
        mark_slow("lf_ienetpp3_res101", {}, "--dynamic-batch"),
        mark_slow("lfrsnet_res18", {"grid": 3}, "--disparity-output --dynamic-batch"),
        mark_slow("oafuser9_b0", {}, "--dynamic-batch"),
        mark_slow("pspnet_lf_res101", {}, "--dynamic-batch --precision float16"),
    ],
)
def test_onnx_runtime_agrees_with_predict(name, options, cli_flags, onnxruntime, run_cli, tmp_path):
    model = create_small_model(name, class_names=CLASS_NAMES, **options).eval()
    for classifier in model.classifiers():  # otherwise all classes are about equally likely
        classifier.weight.data *= 100
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.onnx"
    # Over 25 views, so that `predict` does not align them.
    grid_size = max(7, 2 * max(abs(step) for offset in model.views for step in offset) + 1)
    arguments = ["--output", file, "--size", "56x40", "--grid", f"{grid_size}x{grid_size}"]
    assert run_cli("export", "--model", tmp_path, *arguments, *cli_flags.split())[0] == 0
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    assert not run_python("-c", script, file).stderr
    session = onnxruntime.InferenceSession(file)

    scene = render_street(7, (40, 56), (grid_size, grid_size))
    scene.lf[grid_size // 2, grid_size // 2 + 1] //= 2  # as a plenoptic camera's outer views are
    disparity = {"disparity": scene.disparity[None]} if "--disparity-input" in cli_flags else {}
    lf = torch.stack([scene.lf // 3, 255 - scene.lf, scene.lf])
    inputs = {"lf": lf if "--dynamic-batch" in cli_flags else lf[-1:], **disparity}
    arrays = session.run(None, {key: value.numpy() for key, value in inputs.items()})
    names = [output.name for output in session.get_outputs()]
    outputs = {key: torch.from_numpy(x[-1]) for key, x in zip(names, arrays, strict=True)}
    assert names[1:] == [key for key in ("disparity", "labels") if f"--{key}-output" in cli_flags]

    result = model.predict(
        scene.lf, precision="float32", all_views="disparity" in names, **disparity
    )
    tolerance = 2e-3 if "float16" in cli_flags else 1e-4
    error = (outputs["probabilities"] - result.probabilities).abs().mean()
    assert error < tolerance < result.probabilities.std((1, 2)).max()
    if "disparity" in names:
        assert (outputs["disparity"] - result.disparity).abs().mean() < 0.01
    if "labels" in names:
        assert outputs["labels"].dtype == torch.uint8
        assert (outputs["labels"] == result.labels).float().mean() > 0.999
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == CLASS_NAMES
    assert tuple(map(tuple, json.loads(metadata["class_colours"]))) == model.class_colours
    assert str(Path(lfzoo.__file__).parent).encode() not in file.read_bytes()


def test_views_input_dynamic_batch_and_float16(onnxruntime, tmp_path):
    import onnx

    model, file = PointwiseModel(), tmp_path / "model.onnx"
    export_onnx(model, file, (16, 24), views_input=True, dynamic_batch=True, precision="float16")
    session = onnxruntime.InferenceSession(file)
    offsets = json.loads(session.get_modelmeta().custom_metadata_map["view_offsets"])
    assert offsets == [[0, 0], [0, 1]]
    lf = render_street(3, (16, 24)).lf
    views = torch.stack([lf[4 + du, 4 + dv] for du, dv in offsets])
    (probabilities,) = session.run(None, {"views": torch.stack([views * 0] * 2 + [views]).numpy()})
    expected = model.predict(lf).probabilities
    torch.testing.assert_close(torch.from_numpy(probabilities[2]), expected, atol=0.02, rtol=0)
    weight_types = [
        x.data_type for x in onnx.load(file).graph.initializer if x.dims == [3, 6, 1, 1]
    ]
    assert weight_types == [onnx.TensorProto.FLOAT16]
    assert str(Path(lfzoo.__file__).parent).encode() not in file.read_bytes()
    assert "Softmax" not in {node.op_type for node in onnx.load(file).graph.node}


def test_only_an_earlier_export_is_replaced_without_overwrite(onnxruntime, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_small_model("lf_prism_vits").save_pretrained(tmp_path)
    (tmp_path / "user.onnx").write_text("user data")
    for name in ("model.safetensors", "user.onnx"):
        content = (tmp_path / name).read_bytes()
        with pytest.raises(FileExistsError, match=name):
            export_onnx(PointwiseModel(), f"~/{name}", (16, 16), (1, 3))
        assert (tmp_path / name).read_bytes() == content
    export_onnx(PointwiseModel(), "~/user.onnx", (16, 16), (1, 3), overwrite=True)
    export_onnx(PointwiseModel(), "~/user.onnx", (24, 24), (1, 3))
    assert onnxruntime.InferenceSession(tmp_path / "user.onnx").get_inputs()[0].shape[-1] == 24


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda logits: logits + torch.randn_like(logits), "differ by"),
        (lambda logits: logits if logits.sum() > 0 else -logits, "cannot export"),
        (lambda logits: torch.stack([logits[i] for i in range(len(logits))]), "batch"),
    ],
)
def test_incorrect_graph_is_not_written(transform, message, onnxruntime, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        export_onnx(
            PointwiseModel(transform), tmp_path / "a.onnx", (16, 16), (1, 3), dynamic_batch=True
        )
    assert not list(tmp_path.iterdir())


def test_export_names_the_cause_on_python_3_15(run_cli, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr("lfzoo.export.onnx_file.sys", SimpleNamespace(version_info=(3, 15, 0)))
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *_: None if name == "onnxruntime" else find_spec(name),
    )
    assert "onnxruntime, which has no build for Python 3.15" in run_cli("export")[0]
