"""The labels that the recipe adds to its photos."""

import numpy as np
import pytest
import torch
from helpers import create_texture, run_python, to_pil_image
from PIL import Image

from lfzoo import classes as c
from lfzoo.rebuild import annotations, photos


@pytest.fixture
def root(tmp_path):
    """Photos of a dark post before a pale wall, whose source labels only a person."""
    view = (create_texture((120, 160)) * 40 + 200).byte()
    view[:, 20:100, 100:112] = 20
    labels = np.full((120, 160), c.IGNORE, np.uint8)
    labels[40:80, 20:40] = c.PERSON
    root = tmp_path / "photos"
    for subdirectory in ("images", "labels"):
        (root / "voc_people" / subdirectory).mkdir(parents=True)
    for name in range(16):
        to_pil_image(view).save(root / "voc_people" / "images" / f"{name}.jpg")
        Image.fromarray(labels).save(root / "voc_people" / "labels" / f"{name}.png")
    (root / "train.txt").write_text("".join(f"voc_people/{name}\n" for name in range(16)))
    return root


@pytest.fixture
def annotated(root, tmp_path, monkeypatch):
    def load_photos(split, row):
        file = tmp_path / "annotations.csv"
        rows = "".join(f"voc_people/{name},{row}\n" for name in range(16))
        file.write_text(f"photo,class,shape,points\n{rows}")
        monkeypatch.setattr(annotations, "ANNOTATIONS_PATH", file)
        return annotations.load_annotated_photos(root, tmp_path / "work", split)

    return load_photos


def test_box_annotation_becomes_the_object_mask(root):
    box = annotations.Annotation(
        c.POLE, "box", np.array([[96 / 160, 16 / 120], [116 / 160, 104 / 120]])
    )
    pole = annotations.draw_annotations(photos.Photo(root, "voc_people", "0"), [box]) == c.POLE
    post = torch.zeros_like(pole)
    post[20:100, 100:112] = True
    assert (pole & post).sum() / (pole | post).sum() > 0.85  # the box itself would reach 0.55


@pytest.mark.parametrize(("shape", "expected_at_person"), [("area", c.PERSON), ("front", c.FENCE)])
def test_polygon_lies_behind_or_before_labelled_objects(annotated, shape, expected_at_person):
    photo = annotated("train", f"fence,{shape},0 500 500 500 500 1000 0 1000")[0]
    for labels in (photo.load_labels(), photo.load_partial_labels()):
        assert (labels[50, 30], labels[70, 30], labels[110, 70]) == (
            c.PERSON,
            expected_at_person,
            c.FENCE,
        )
    assert (photo.load_labels()[110, 120], photo.load_partial_labels()[110, 120]) == (
        c.IGNORE,
        photos.NO_OBJECT,
    )


def test_validation_annotations_are_disjoint_from_training(annotated, root):
    training, validation = (
        {photo.name for photo in annotated(split, "fence,area,0 0 9 0 9 9")}
        for split in ("train", "val")
    )
    assert training and not training & validation
    assert validation > {photo.name for photo in photos.list_photos(root, "val")}


def test_every_annotation_is_well_formed():
    for name, photo_annotations in annotations.read_annotations().items():
        for annotation in photo_annotations:
            assert 0 <= annotation.points.min() <= annotation.points.max() <= 1, name
            if annotation.shape == "box":
                assert (
                    len(annotation.points) == 2
                    and (annotation.points[0] < annotation.points[1]).all()
                ), name
            else:
                assert annotation.shape in ("area", "front") and len(annotation.points) > 2, name


def test_only_photos_of_train_txt_are_annotated(shared):
    assert annotations.read_annotations().keys() <= set(
        (shared / "street" / "train.txt").read_text().split()
    )


def test_every_model_builds_without_memory_after_transformers_has_loaded_one():
    script = """
import torch, lfzoo
from lfzoo.rebuild.annotations import segment_boxes
segment_boxes(torch.zeros(3, 32, 32, dtype=torch.uint8), [[4, 4, 20, 20]])
with torch.device("meta"):
    for name in lfzoo.list_models(pretrained=True):
        lfzoo.create_model(name)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
