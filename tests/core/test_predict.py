import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from analytic_models import GreenThresholdModel, WarpConsistencyModel, threshold_green
from helpers import create_plane, create_small_model, write_views
from PIL import Image, PngImagePlugin

from lfzoo import LFZooError
from lfzoo.core import predict_options, predictor, protocols
from lfzoo.ops import Views, estimate_disparity

LF = create_plane(1)


@pytest.mark.parametrize(
    "options", [{"flip": True}, {"scales": [0.5, 2]}, {"tile": 40, "tile_stride": 16}]
)
def test_scales_flips_and_tiles_preserve_the_geometry(options, device):
    def measure_consistency(disparity):
        model, lf = WarpConsistencyModel().to(device), create_plane(2, (64, 80))
        result = model.predict(lf, disparity=np.full((64, 80), disparity), **options)
        return (result.labels[8:-8, 8:-8] == 0).float().mean()

    assert measure_consistency(2) > 0.99
    assert measure_consistency(-2) < 0.3


def test_predict_preserves_modes_and_weights(lf_ienet):
    lf_ienet.train().implicit.eval()
    modes = [module.training for module in lf_ienet.modules()]
    state = copy.deepcopy(lf_ienet.state_dict())
    lf_ienet.predict(LF, precision="bfloat16", stacks=2)
    assert [module.training for module in lf_ienet.modules()] == modes
    torch.testing.assert_close(lf_ienet.state_dict(), state, atol=0, rtol=0)


def test_path_gives_the_same_result_and_decodes_only_used_views(lf_ienet, tmp_path, monkeypatch):
    decoded, load_end = [], PngImagePlugin.PngImageFile.load_end
    monkeypatch.setattr(
        PngImagePlugin.PngImageFile, "load_end", lambda image: decoded.append(1) or load_end(image)
    )
    from_path = lf_ienet.predict(write_views(tmp_path, LF), orientation="keep")
    assert len(decoded) == len(lf_ienet.views)
    assert torch.equal(from_path.probabilities, lf_ienet.predict(LF).probabilities)


def test_dark_and_black_views_are_corrected_before_the_network(lf_ienet):
    lf, inputs = LF.clone(), []
    lf[2, 2], lf[6, 6] = 0, lf[6, 6] // 2
    with lf_ienet.backbone.register_forward_hook(lambda _, args, __: inputs.append(args[0])):
        result = lf_ienet.predict(lf)
    means = torch.cat(inputs).float().mean((1, 2, 3))
    assert means.min() > 0.9 * means.max()
    assert result.disparity.median() == pytest.approx(1, abs=0.03)


def test_result_saves_disparity_only_if_the_model_had_one(lf_ienet, tmp_path):
    result = lf_ienet.predict(LF, stacks=1)
    result.save(tmp_path)
    labels = Image.open(tmp_path / "labels.png")
    assert labels.mode == "P" and np.array_equal(labels, result.labels)
    assert labels.getpalette()[3:6] == [198, 0, 0]
    assert Image.open(tmp_path / "overlay.png").width > 64
    assert Image.open(tmp_path / "disparity.png").size == (64, 48)
    assert result._repr_png_().startswith(b"\x89PNG")

    GreenThresholdModel().predict(LF).save(tmp_path)
    assert sorted(file.name for file in tmp_path.glob("*.png")) == ["labels.png", "overlay.png"]


def test_failed_save_leaves_no_files(lf_ienet, tmp_path, monkeypatch):
    result, save = lf_ienet.predict(LF, stacks=1), Image.Image.save

    def save_to_full_disk(image, path, **options):
        if path.name == "disparity.png":
            raise OSError("No space left on device")
        save(image, path, **options)

    monkeypatch.setattr(Image.Image, "save", save_to_full_disk)
    with pytest.raises(LFZooError, match="No space"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_out_of_memory_error_names_the_tile_option():
    def raise_out_of_memory(*args):
        raise torch.OutOfMemoryError

    model = GreenThresholdModel()
    model.compute = raise_out_of_memory
    with pytest.raises(LFZooError, match="--tile"):
        model.predict(LF)


@pytest.mark.parametrize(
    ("lf", "options", "error_type", "message"),
    [
        (create_plane(1, grid=(3, 3)), {}, ValueError, "at least 5x5.*3x3"),
        (LF.float(), {}, LFZooError, r"must be in 0\.\.1"),
        (LF * torch.nan, {}, LFZooError, r"must be in 0\.\.1"),
        ("nowhere", {}, FileNotFoundError, "nowhere does not exist"),
        (LF, {"disparity": "nowhere.npy"}, FileNotFoundError, "nowhere.npy"),
        ([LF] * 2, {"disparity": np.zeros((48, 64))}, ValueError, "one light field"),
        (LF, {"disparity": np.zeros((4, 4))}, ValueError, r"\[48, 64\], but got \[4, 4\]"),
        (LF, {"disparity": np.full((48, 64), np.nan)}, ValueError, "NaN"),
        (LF, {"disparity": {}}, TypeError, "disparity must be an array"),
        (LF, {"disparity_range": (2, 1)}, ValueError, r"disparity_range=\(2, 1\)"),
        (LF, {"disparity_range": 3}, TypeError, "disparity_range=3"),
        (LF, {"stacks": [8]}, ValueError, "has 8 stacks"),
        (LF, {"stacks": 1.5}, TypeError, "stacks=1.5"),
        (LF, {"scales": [0]}, ValueError, "scales=0"),
        (LF, {"scales": 2}, TypeError, "scales=2"),
        (LF, {"scales": []}, ValueError, "scales must not be empty"),
        (LF, {"tile": 4}, ValueError, "at least 32"),
        (LF, {"tile": (64, 64)}, TypeError, r"tile=\(64, 64\)"),
        (LF, {"tile": 64, "tile_stride": 100}, ValueError, "tile=64, got tile_stride=100"),
        (LF, {"precision": "int8"}, ValueError, "precision='int8'"),
        (LF, {"protocol": "author"}, ValueError, "no protocol 'author'"),
        (LF, {"progress": True}, TypeError, "progress=True"),
        (LF, {"flip": "no"}, TypeError, "flip='no'"),
        (LF, {"flips": True}, TypeError, "nearest are flip"),
        (LF, {"stream": True}, TypeError, "iterable of light fields"),
        ("scene", {"stream": True}, TypeError, "iterable of light fields"),
        ([LF], {"return_exceptions": True}, ValueError, "requires stream=True"),
    ],
)
def test_predict_names_invalid_input(lf_ienet, lf, options, error_type, message):
    with pytest.raises(error_type, match=message) as error_info:
        lf_ienet.predict(lf, **options)
    assert isinstance(error_info.value, LFZooError)


@pytest.mark.parametrize("convert_value", [np.array, torch.tensor])
def test_numpy_and_torch_values_count_as_numbers(lf_ienet, convert_value):
    options = {"disparity_range": [-2, 2], "scales": [1, 0.5], "tile": 40, "stacks": [3], "flip": 0}
    converted = {name: convert_value(value) for name, value in options.items()}
    expected = predict_options.parse_predict_options(lf_ienet, options)
    assert predict_options.parse_predict_options(lf_ienet, converted) == expected
    assert (expected.tile, expected.stacks, expected.disparity_range) == (40, (3,), (-2, 2))


def test_flip_reads_the_mirrored_offsets_of_an_asymmetric_model(tmp_path):
    model, lf = WarpConsistencyModel(), create_plane(2, (64, 80))
    model.views = ((0, 0), (1, 2))
    options = {"disparity": np.full((64, 80), 2), "flip": True}
    result = model.predict(write_views(tmp_path, lf), **options)
    assert (result.probabilities[0, 8:-8, 8:-8] > 0.99).all()
    with pytest.raises(ValueError, match="once mirrored"):
        model.predict(Views.from_grid(lf[None]).among(model.views), **options)


@pytest.mark.parametrize("suffix", [".npy", ".pfm"])
def test_disparity_may_be_a_file(suffix, tmp_path):
    disparity = np.linspace(1, 2, 48 * 64, dtype="<f4").reshape(48, 64)
    np.save(tmp_path / "map.npy", disparity.astype(np.float64))
    (tmp_path / "map.pfm").write_bytes(b"Pf\n64 48\n-1\n" + disparity[::-1].tobytes())
    result = WarpConsistencyModel().predict(LF, disparity=tmp_path / f"map{suffix}")
    assert np.array_equal(result.disparity, disparity)


def test_result_disparity_is_the_full_estimate_and_is_computed_on_first_use(monkeypatch, tmp_path):
    calls = []

    def record_estimate(*args, **kwargs):
        calls.append(kwargs)
        return estimate_disparity(*args, **kwargs)

    monkeypatch.setattr(predictor, "estimate_disparity", record_estimate)
    model = create_small_model("lf_prism_vits")
    lf = Views.from_grid(LF[None]).among(model.views)
    expected = estimate_disparity(LF[None])[0]
    result = model.predict(predictor.LoadedViews(lf, Views.from_grid(LF[None]).offsets))
    result.save(tmp_path)
    assert (tmp_path / "disparity.png").exists() and not calls
    lf.pixels.zero_()  # the result must not depend on the caller's buffer
    torch.testing.assert_close(result.disparity, expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(result)).disparity, expected)
    assert len(calls) == 1


def test_camera_array_is_aligned_before_the_network():
    lf = create_plane(1, (96, 128), (3, 3))
    misaligned = lf.clone()
    misaligned[1, 2] = lf[1, 2].roll(1, -2)
    model, inputs = GreenThresholdModel(), []
    model.views = Views.from_grid(lf[None]).offsets
    model.compute = lambda views, *_: inputs.append(views) or model.classifier(views.centre / 255)
    model.predict(misaligned)

    def measure_error(view):
        return (view.float() - lf[1, 2])[:, 4:-4, 4:-4].abs().mean()

    assert measure_error(inputs[0].take([(0, 1)])[0, 0]) < 0.3 * measure_error(misaligned[1, 2])


def test_threads_may_share_a_model_in_training_mode():
    model = create_small_model("lfrsnet_res18", grid=3).train()
    state = copy.deepcopy(model.state_dict())
    expected = copy.deepcopy(model).predict(LF).probabilities
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(model.predict, [LF] * 8):
            torch.testing.assert_close(result.probabilities, expected)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_list_gives_the_results_of_separate_calls(device, tmp_path):
    model, batch_sizes, fractions = WarpConsistencyModel().to(device), [], []
    model.views = (*model.views, (0, 2), (0, -2), (2, 0), (-2, 0))
    model.compute = lambda views, *args: (
        batch_sizes.append(len(views)) or WarpConsistencyModel.compute(model, views, *args)
    )
    scenes = [LF, write_views(tmp_path, create_plane(-1, seed=1)), create_plane(2, (40, 56))]
    results = model.predict(scenes, progress=fractions.append)
    assert batch_sizes == ([1, 1, 1] if device == "cpu" else [2, 1])
    assert sum(fractions) == pytest.approx(1)
    for scene, result, disparity in zip(scenes, results, (1, -1, 2), strict=True):
        assert result.disparity.median() == pytest.approx(disparity, abs=0.05)
        expected = model.predict(scene).probabilities
        assert (result.probabilities - expected).abs().mean() < 1e-3


def iterate_through_one_buffer(frame_list):
    buffer = torch.empty_like(frame_list[0])
    for frame in frame_list:
        yield buffer.copy_(frame)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("wrap_frames", [tuple, iter, torch.stack, iterate_through_one_buffer])
def test_any_iterable_gives_its_results_in_order(wrap_frames, stream, device):
    frames = [create_plane(0, grid=(3, 3), seed=seed) for seed in range(4)]
    results = GreenThresholdModel().to(device).predict(wrap_frames(frames), stream=stream)
    assert isinstance(results, list) != stream
    for frame, result in zip(frames, list(results), strict=True):
        assert torch.equal(result.labels, threshold_green(frame))
        assert torch.equal(result.centre_view, frame[1, 1])


@pytest.mark.parametrize("from_files", [False, True])
def test_stream_reads_a_bounded_number_ahead_and_preserves_grad_mode(from_files, device, tmp_path):
    frame = create_plane(0, grid=(1, 1))
    source = write_views(tmp_path, frame) / "1_1.png" if from_files else frame
    requested = []

    def iterate_forever():
        while True:
            requested.append(source)
            yield source

    stream = GreenThresholdModel().to(device).predict(iterate_forever(), stream=True)
    for count in range(1, 12):
        next(stream)
        assert len(requested) <= count + (5 if from_files else 1)
        assert torch.is_grad_enabled()
    stream.close()


def test_stream_raises_an_error_after_the_preceding_results(device):
    def iterate_until_disconnected():
        yield from (LF, LF)
        raise ConnectionError

    model = GreenThresholdModel().to(device)
    for sources, error_type in (
        ([LF, LF, "nowhere", LF], FileNotFoundError),
        (iterate_until_disconnected(), ConnectionError),
    ):
        results = []
        with pytest.raises(error_type):
            results.extend(model.predict(sources, stream=True))
        assert len(results) == 2
    first, error, last = model.predict([LF, "nowhere", LF], stream=True, return_exceptions=True)
    assert isinstance(error, FileNotFoundError) and torch.equal(first.labels, last.labels)


def test_single_view_model_labels_all_views():
    lf = create_plane(2, (64, 80))
    result = GreenThresholdModel().predict(lf, all_views=True)
    assert result.view_labels.shape == (9, 9, 64, 80)
    is_correct = result.view_labels.bool() == (lf[:, :, 1] > 127)
    assert is_correct[..., 8:-8, 8:-8].float().mean((2, 3)).min() > 0.98


def test_another_view_can_be_the_centre():
    labels = GreenThresholdModel().predict(LF, centre=(1, 7)).labels
    assert torch.equal(labels.bool(), LF[1, 7, 1] > 127)


@pytest.mark.parametrize("tile_size", [None, 48])
def test_large_image_has_small_probabilities_and_aligned_labels(tile_size, device, monkeypatch):
    monkeypatch.setattr(protocols, "_MAX_PROBABILITY_PIXELS", 1000)
    photo = torch.zeros(1, 1, 3, 160, 240, dtype=torch.uint8)
    photo[..., 40:120, 80:200] = 255
    result = GreenThresholdModel(stride=8).to(device).predict(photo, tile=tile_size)
    assert result._probabilities.compute().numel() < 2 * 160 * 240 / 10
    assert (result.labels == threshold_green(photo)).float().mean() > 0.93
    torch.testing.assert_close(result.probabilities.sum(0), torch.ones(160, 240))
    torch.testing.assert_close(result.confidence, result.probabilities.amax(0))


def test_overflow_in_automatic_precision_is_repeated_in_float32(device, monkeypatch):
    monkeypatch.setattr(predict_options, "select_auto_dtype", lambda model: torch.float16)
    model = GreenThresholdModel(1e6).to(device)
    assert torch.equal(model.predict(LF).labels, threshold_green(LF))
    with pytest.raises(LFZooError, match="not finite"):
        model.predict(LF, precision="float16")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_tf32_is_disabled_only_on_request_and_only_during_the_call(precision, request):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    model, settings = GreenThresholdModel().cuda(), []
    model.classifier.register_forward_hook(
        lambda *_: settings.extend([conv.fp32_precision, matmul.fp32_precision])
    )
    model.predict(LF, precision=precision)
    assert settings == ["ieee" if precision == "float32" else "tf32"] * 2
    assert (conv.fp32_precision, matmul.fp32_precision) == ("tf32", "tf32")
