import pickle

import numpy as np
import pytest
import torch
from helpers import create_plane
from PIL import Image

from lfzoo.ops import Views
from lfzoo.ops.image import resize
from lfzoo.results import fonts
from lfzoo.results.lazy_tensor import LazyTensor
from lfzoo.results.point_cloud import Camera
from lfzoo.results.result_files import list_result_files
from lfzoo.results.segmentation import Segmentation

COLOURS = ((10, 200, 30), (250, 0, 120))


def create_result(
    class_names=("wall", "box"), class_colours=COLOURS, has_disparity=True, view=None
):
    """Return a box whose disparity is 1, in front of a wall whose disparity is 0."""
    box = torch.zeros(48, 64)
    box[16:32, 20:40] = 1
    return Segmentation.from_probabilities(
        torch.stack([0.9 - 0.6 * box, 0.1 + 0.6 * box]),
        create_plane(0, grid=(1, 1))[0, 0] if view is None else view,
        class_names,
        disparity=box if has_disparity else None,
        class_colours=class_colours,
    )


def list_visible_files(directory):
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


def read_ply(path):
    header, _, body = path.read_bytes().partition(b"end_header\n")
    lines = [line.split() for line in header.decode("ascii").splitlines()]
    dtypes = {"float": "<f4", "uchar": "u1"}
    fields = [(words[2], dtypes[words[1]]) for words in lines if words[0] == "property"]
    return np.frombuffer(body, fields)


@pytest.mark.parametrize("size", [(30, 40), (701, 933), (30, 5000), (7, 9), (1, 1)])
def test_low_resolution_probabilities_equal_upsampled_ones(size):
    probabilities = torch.randn(5, 30, 40).softmax(0)
    view = torch.zeros(3, *size).byte()
    result = Segmentation.from_probabilities(probabilities, view, list("abcde"))
    confidence = result.confidence
    expected = resize(probabilities[None], size)[0]
    torch.testing.assert_close(result.probabilities, expected, atol=1e-4, rtol=0)
    assert result.labels.dtype == torch.int64
    assert torch.equal(result.labels, result.probabilities.argmax(0))
    assert torch.equal(result.labels_at((30, 40)), probabilities.argmax(0))
    assert torch.equal(confidence, result.probabilities.amax(0))


def test_uncertainty_is_one_minus_the_mean_confidence():
    box_fraction = 16 * 20 / (48 * 64)
    expected = 0.3 * box_fraction + 0.1 * (1 - box_fraction)
    assert create_result().uncertainty == pytest.approx(expected, abs=1e-6)


def test_lazy_attributes_are_computed_only_when_read(tmp_path):
    computed = []

    def create_lazy_tensor(name, tensor):
        return LazyTensor(lambda value: computed.append(name) or value, tensor)

    result = Segmentation(
        torch.zeros(48, 64).byte(),
        create_lazy_tensor("probabilities", torch.full((2, 6, 8), 0.5)),
        create_lazy_tensor("disparity", torch.ones(6, 8)),
        ["a", "b"],
        torch.zeros(3, 48, 64).byte(),
        confidence=torch.full((48, 64), 0.5),
        full_disparity=create_lazy_tensor("full", torch.full((48, 64), 2.0)),
    )
    assert (repr(result), result.uncertainty, computed) == ("Segmentation(64x48: a 100%)", 0.5, [])
    assert (result.save(tmp_path, confidence=True) / "disparity.png").exists()
    assert computed == ["disparity"]
    assert result.disparity.mean() == result.disparity[0, 0] == 2
    assert computed == ["disparity", "full"]
    assert pickle.loads(pickle.dumps(result)).probabilities.shape == (2, 48, 64)


def test_save_writes_edited_labels_without_upsampling_the_probabilities(tmp_path):
    view = torch.zeros(3, 48, 64).byte()
    result = Segmentation.from_probabilities(torch.rand(2, 6, 8), view, ["a", "b"])
    result.labels[:] = 1
    assert np.asarray(Image.open(result.save(tmp_path) / "labels.png")).all()
    assert "probabilities" not in vars(result)


def test_images_have_the_class_colours(tmp_path):
    result = create_result()
    labels = Image.open(result.save(tmp_path, legend=False) / "labels.png")
    assert np.array_equal(labels, result.labels)
    assert np.array_equal(labels.convert("RGB"), np.array(COLOURS)[result.labels])
    assert np.array_equal(Image.open(tmp_path / "overlay.png"), result.overlay(legend=False))
    assert np.array_equal(result.overlay(1, legend=False), labels.convert("RGB"))


@pytest.mark.parametrize("grey_level", [0, 128, 255])
def test_black_class_is_visible_on_any_image(grey_level):
    view = torch.full((3, 48, 64), grey_level).byte()
    result = create_result(class_colours=[(0, 0, 0), (255, 0, 0)], view=view)
    assert np.abs(np.asarray(result.overlay(legend=False))[:16] - float(grey_level)).min() > 25


def test_legend_draws_glyphs_or_escapes_and_never_boxes(monkeypatch):
    monkeypatch.setattr(fonts, "_SYSTEM_FONTS", ())
    monkeypatch.setattr(fonts, "_find_font", fonts._find_font.__wrapped__)
    names = ["é", "e", "ß", "н", "ж", "λ", "ệ", "ł", "道", "路"]
    assert len({create_result((name, "box")).overlay().tobytes() for name in names}) == len(names)
    texts = [fonts.select_font(name, 12)[0] for name in [*names, "e\u0301\n"]]
    assert texts == [*names[:-2], "<U+9053>", "<U+8DEF>", "é"]


def test_legend_and_repr_are_bounded_with_150_classes():
    labels = (torch.arange(480 * 640) % 150).view(480, 640)
    names = [f"class {index}" for index in range(150)]
    result = Segmentation(
        labels, torch.ones(150, 1, 1), None, names, torch.zeros(3, 480, 640).byte()
    )
    overlay = result.overlay()
    assert overlay.height == 480 and overlay.width < 640 + 250
    assert repr(result).endswith("class 13 1%, and 136 more)")
    assert len(result.shares()) == 150


def test_save_replaces_all_of_the_previous_result(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    result = create_result()
    result.label_views(Views.from_grid(create_plane(1, grid=(3, 3))[None]))
    options = dict.fromkeys(["confidence", "disparity_values", "point_cloud", "animation"], True)
    directory = result.save("~/out", **options)
    assert directory == tmp_path / "out" and len(list_visible_files(directory)) == 9
    assert np.array_equal(np.load(directory / "disparity.npy"), result.disparity)
    assert np.load(directory / "confidence.npy")[20, 30] == pytest.approx(0.7)
    assert np.array_equal(Image.open(directory / "view_labels/1_3.png"), result.view_labels[0, 2])
    (directory / "notes.txt").touch()
    create_result(has_disparity=False).save(directory)
    assert list_visible_files(directory) == {"labels.png", "overlay.png", "notes.txt"}


@pytest.mark.parametrize("name", ["labels.png", "overlay.png", "disparity.png"])
def test_edited_image_is_replaced_only_with_overwrite(tmp_path, name):
    path = create_result().save(tmp_path) / name
    image = Image.open(path)
    image.putpixel((0, 0), 1)
    image.save(path)
    edited_bytes = path.read_bytes()
    with pytest.raises(FileExistsError, match=name):
        create_result().save(tmp_path)
    assert path.read_bytes() == edited_bytes and path not in list_result_files(tmp_path)
    create_result().save(tmp_path, overwrite=True)
    assert path.read_bytes() != edited_bytes and path in list_result_files(tmp_path)


@pytest.mark.parametrize(
    ("method_name", "name"), [("save_point_cloud", "a.ply"), ("save_animation", "a.gif")]
)
def test_user_file_is_replaced_only_with_overwrite(tmp_path, method_name, name):
    result = create_result()
    result.label_views(Views.from_grid(create_plane(1, grid=(1, 2))[None]))
    (tmp_path / name).write_text("user")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        getattr(result, method_name)(tmp_path / name)
    path = getattr(result, method_name)(tmp_path / name, overwrite=True)
    assert path.read_bytes()[:3].lower() == name[2:].encode()


def test_point_cloud_is_metric_with_a_camera(tmp_path):
    result = create_result(("end_header\n", "ящик"))
    camera = Camera(focal_length=100, baseline=0.01, focus=4)
    points = read_ply(result.save_point_cloud(tmp_path / "a.ply", camera=camera)).reshape(48, 64)
    assert np.array_equal(points["label"], result.labels)
    assert np.array_equal(points["green"], result.centre_view[1])
    assert points[0, 0].tolist()[:3] == pytest.approx((-1.26, 0.94, -4))
    assert points[31, 39].tolist()[:3] == pytest.approx((0.06, -0.06, -0.8))
    points = read_ply(result.save_point_cloud(tmp_path / "a.ply", by_class=True)).reshape(48, 64)
    assert points["z"][0, 0] < points["z"][20, 30] < 0
    assert points[20, 30].tolist()[3:6] == COLOURS[1]


@pytest.mark.parametrize(
    "option_name", ["point_cloud", "disparity_values", "animation", "view_labels"]
)
def test_unavailable_output_raises_and_writes_nothing(tmp_path, option_name):
    with pytest.raises(ValueError, match="all_views=True"):
        create_result(has_disparity=False).save(tmp_path / "out", **{option_name: True})
    assert not list(tmp_path.iterdir())


def test_label_views_estimates_disparity_if_the_result_has_none():
    views = Views.from_grid(create_plane(1)[None])
    result = create_result(has_disparity=False)
    result.label_views(views.among([(0, 0), (0, 2), (2, 0)]), [(-1, -3), (2, 2)])
    assert result.view_labels.shape == (4, 6, 48, 64) and result.centre == (1, 3)
    assert torch.equal(result.view_labels[3, 0].long(), result.labels.roll((-2, 3), (0, 1)))
    photo = create_result(has_disparity=False)
    photo.label_views(views.among([(0, 0)]))
    assert torch.equal(photo.view_labels.long(), photo.labels[None, None])
    with pytest.raises(ValueError, match="over the limit"):
        photo.label_views(views, [(0, 0), (2000, 2000)])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
@pytest.mark.parametrize(
    ("offsets", "frame_count"),
    [(None, 8), ([(0, 0), (0, 1)], 2), ([(0, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)], 5)],
)
def test_animation_visits_the_views_of_any_rig(tmp_path, offsets, frame_count, suffix):
    views = Views.from_grid(create_plane(1, grid=(3, 3))[None])
    result = create_result()
    result.label_views(views.among(offsets or views.offsets))
    with Image.open(result.save_animation(tmp_path / f"a.{suffix}", legend=False)) as animation:
        assert (animation.n_frames, animation.size) == (frame_count, (64, 48))
