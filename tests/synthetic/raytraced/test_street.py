"""The ray caster on scenes with known answers, and the streets built for it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import lfzoo
from lfzoo import classes as c
from lfzoo.data import open_dataset
from lfzoo.synthetic.raytraced import furniture as catalogue
from lfzoo.synthetic.raytraced.camera import CameraArray, sample_daylight
from lfzoo.synthetic.raytraced.geometry import (
    Material,
    Mesh,
    MeshInstance,
    Texture,
    X,
    Y,
    Z,
    normalise_vectors,
)
from lfzoo.synthetic.raytraced.street import SceneRenderer, Street

SIZE = (40, 64)
# At 64 pixels, a metre at depth z is 64 / z pixels wide, and has disparity 8 / z - 1.
RIG = CameraArray(Y * 20, 0, 0, 0, focal=1, baseline=1 / 8, far=-1 / 64)
LIGHT = replace(
    sample_daylight(np.random.default_rng(0)),
    towards_sun=normalise_vectors([1, 0, -1]),
    sun=np.ones(3),
    ambient=np.full(3, 0.3),
    haze=0,
)
WALL = Material(c.BUILDING, (200, 200, 200), dirt=0)
HELD_OUT_MODELS = """bike scooter2 pedestrianRailing2 iron-railing-2 park-trashcan painted-bench
fire-hydrant female02 male02 holdingFemale03 girlStanding sitMale02 classic-lamppost park-light
poplar acacia hedge fordFocus renault-scenic smart-car van"""


def create_quad(material, depth, width, height):
    mesh = Mesh()
    mesh.add_quad([-width / 2, -height / 2, 0], X * width, Y * height, material)
    return MeshInstance(mesh, RIG.position + Z * depth, np.eye(3), 1, mesh.materials)


def create_scene_with_wall(*instances, light=LIGHT):
    return SceneRenderer([create_quad(WALL, 8, 40, 40), *instances], RIG, light)


@pytest.mark.parametrize("offset", [(0, 0), (2, 0), (0, -3), (-4, 4)])
def test_square_is_displaced_by_its_disparity(offset):
    rendered = create_scene_with_wall(create_quad(Material(c.SIGN), 4, 1, 1)).render([offset], SIZE)
    square = torch.zeros(SIZE, dtype=torch.bool)
    square[12 - offset[0] : 28 - offset[0], 24 - offset[1] : 40 - offset[1]] = True
    assert torch.equal(rendered.labels[0], torch.where(square, c.SIGN, c.BUILDING).byte())
    assert torch.allclose(rendered.disparity[0], square.float(), atol=1e-4)


def test_sky_has_the_minimum_disparity():
    rendered = SceneRenderer([create_quad(WALL, 4, 1, 1)], RIG, LIGHT).render(size=SIZE)
    assert (rendered.labels[0, 0, 0], rendered.disparity[0, 0, 0]) == (c.SKY, -1)


def test_rays_and_light_pass_through_transparent_texels():
    image = Image.new("RGBA", (64, 64))
    image.paste("white", (0, 0, 64, 32))  # only the upper half is there
    rendered = create_scene_with_wall(
        create_quad(Material(c.FENCE, texture=Texture(image)), 6, 1, 2)
    ).render(size=SIZE)
    assert rendered.labels[0, [14, 25], 32].tolist() == [c.FENCE, c.BUILDING]
    shadow, adjacent, below = rendered.pixels[0, 1, [15, 15, 25], [16, 56, 16]].tolist()
    assert shadow < 0.75 * adjacent and abs(below - adjacent) < 3


def test_glass_shows_what_is_behind_but_keeps_its_label_and_depth():
    red = create_quad(Material(c.SIGN, (255, 0, 0)), 6, 1, 1)
    rendered = create_scene_with_wall(
        red, create_quad(Material(c.FENCE, opacity=0.3), 4, 2, 2)
    ).render(size=SIZE)
    assert rendered.labels[0, 20, 32] == c.FENCE
    assert rendered.disparity[0, 20, 32] == pytest.approx(1, abs=1e-4)
    assert rendered.pixels[0, 0, 20, 32] > 1.5 * rendered.pixels[0, 1, 20, 32] > 0


def test_wire_between_pixel_centres_shows_in_every_view():
    wire = create_quad(Material(c.POLE, (0, 0, 0)), 4, 0.4 / 16, 9)
    stage = create_scene_with_wall(wire, light=replace(LIGHT, sun=np.zeros(3)))
    rendered = stage.render([(0, 0), (0, 4)], SIZE)
    assert (rendered.labels == c.BUILDING).all()
    assert rendered.pixels[:, 1, 20].argmin(1).tolist() in ([31, 27], [32, 28])
    assert (rendered.pixels[:, 1, 20].amin(1) < rendered.pixels[:, 1, 20, 5] - 5).all()


def test_texture_finer_than_a_pixel_does_not_alias():
    checks = Image.fromarray((np.indices((64, 64)).sum(0) % 2 * 255).astype(np.uint8))
    fine = replace(WALL, texture=Texture(checks), repeat_length=0.83)
    pixels = (
        SceneRenderer([create_quad(fine, 8, 40, 40)], RIG, LIGHT)
        .render(size=SIZE)
        .pixels[0, 1]
        .float()
    )
    assert pixels.std() < 1 and pixels.mean() > 40


def test_held_out_models_appear_only_in_the_test_split(furniture):
    def list_used_models(split):
        return {
            name
            for category_name in catalogue.MODEL_CATEGORIES.values()
            for name in category_name.list_names(split)
        }

    assert list_used_models("test") - list_used_models("train") - list_used_models("val") == set(
        HELD_OUT_MODELS.split()
    )
    assert (
        list_used_models("test") | list_used_models("train")
        <= catalogue.read_catalogue(catalogue.get_furniture_directory()).keys()
    )


def test_railing_of_concave_faces_keeps_its_gaps_and_its_size(furniture):
    mesh = catalogue.load_model("iron-railing-2", c.FENCE)
    assert mesh.size == pytest.approx([1.35, 0.7, 0.11], abs=1e-3)
    railing = MeshInstance(mesh, RIG.position + Z * 1.3 - Y * 0.35, np.eye(3), 1, mesh.materials)
    labels = create_scene_with_wall(railing).render(size=(64, 128)).labels
    assert 0.05 < (labels == c.FENCE).float().mean() < 0.35


def test_docs_credit_every_author(request, furniture):
    page = (request.config.rootpath / "MODEL_CARD.md").read_text(encoding="utf-8")
    for authors in catalogue.list_authors().values():
        assert authors and all(author in page for author in authors)


def test_missing_furniture_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setenv("LFZOO_FURNITURE", str(tmp_path))
    with pytest.raises(lfzoo.LFZooError, match="apt install sweethome3d-furniture"):
        catalogue.load_model("van", c.VEHICLE)


@pytest.fixture(scope="module")
def held_out_street(furniture):
    return Street("test", 0)


def test_seed_determines_the_street(held_out_street):
    rendered = held_out_street.render(size=(48, 64))
    class_pixel_counts = [221, 557, 53, 8, 0, 21, 444, 163, 14, 279, 101, 847, 364]
    assert rendered.labels.flatten().bincount().tolist() == pytest.approx(class_pixel_counts, abs=6)
    assert held_out_street.models & set(HELD_OUT_MODELS.split())
    assert not Street("train", 0).models & set(HELD_OUT_MODELS.split())


def test_window_equals_a_crop_of_the_full_render(held_out_street):
    full_render = held_out_street.render([(0, 0), (4, -4)], (60, 80))
    window_render = held_out_street.render([(4, -4)], (60, 80), window=(10, 20, 30, 40))
    for name in ("pixels", "labels", "disparity"):
        assert torch.equal(
            getattr(window_render, name), getattr(full_render, name)[1:, ..., 10:40, 20:60]
        )


def test_true_disparity_warps_a_view_onto_the_centre(held_out_street):
    rendered = held_out_street.render([(0, 0), (4, -4)], (480, 640), window=(280, 200, 160, 240))
    centre, corner = rendered.pixels.float()

    def compute_error(disparity):
        warped = lfzoo.ops.warp(corner[None], disparity, (4, -4))[0]
        return (warped - centre).abs().quantile(0.7)

    assert compute_error(rendered.disparity[:1]) < 0.7 * min(
        compute_error(rendered.disparity[:1] + d) for d in (-0.2, 0.2)
    )


def test_written_streets_form_a_dataset_and_are_not_rendered_twice(
    held_out_street, tmp_path, run_cli
):
    command = ("render-streets", "--output", tmp_path, "--split", "test", "--count", 1)
    assert run_cli(*command, "--size", "48x36")[0] == 0
    rendered = held_out_street.render([(0, 0), (-4, 4)], (36, 48))
    scene = tmp_path / "test" / "Image1"
    views, labels = open_dataset(tmp_path, "test", views=rendered.offsets)[0]
    assert torch.equal(views.among(rendered.offsets).pixels[0], rendered.pixels)
    assert torch.equal(labels, rendered.labels[0].long())
    assert np.array_equal(np.load(scene / "1_9_label.npy"), rendered.labels[1] + 1)
    assert np.array_equal(np.load(scene / "5_5_disparity.npy"), rendered.disparity[0])

    written = (scene / "5_5.png").stat().st_mtime_ns
    assert run_cli(*command, "--size", "48x36")[0] == 0
    assert (scene / "5_5.png").stat().st_mtime_ns == written
    (scene / "5_5_label.npy").write_text("corrected")
    assert "5_5_label.npy" in run_cli(*command, "--size", "48x36")[0]


@pytest.mark.parametrize("options", [("--split", "../up"), ("--size", "99999x99999")])
def test_invalid_options_are_rejected_before_anything_is_written(tmp_path, run_cli, options):
    status, _ = run_cli("render-streets", "--output", tmp_path / "out", *options)
    assert str(status).startswith("error:") and not list(tmp_path.glob("[!.]*"))
