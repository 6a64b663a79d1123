"""LabelMe and CVAT annotations, dense and sparse, read through `open_dataset`."""

import base64
import io
import json

import numpy as np
import pytest
from helpers import create_plane, write_views
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lfzoo import LFZooError
from lfzoo.data import open_dataset
from lfzoo.data.annotations import read_labelme_file

LF = create_plane(1, grid=(3, 3))
LABELME_LIST = "__ignore__\n_background_\nroad\ncar"
CVAT_TEMPLATE = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version><meta><task><labels>
<label><name>road</name><color>#112233</color><type>any</type></label>
<label><name>car</name><color>#fa3253</color><type>any</type></label>
<label><name>night</name><color>#000001</color><type>tag</type></label>
</labels></task></meta>
<image id="0" name="train/a/1_1.png" width="64" height="48"><tag label="night"/></image>
<image id="1" name="train/a/2_2.png" width="64" height="48">{}</image>
</annotations>"""


def create_shape(label, shape_type, *points, **extra_fields):
    return {"label": label, "shape_type": shape_type, "points": points, **extra_fields}


def create_mask_shape(label, points, size):
    buffer = io.BytesIO()
    Image.new("L", size, 1).save(buffer, "PNG")
    return create_shape(label, "mask", *points, mask=base64.b64encode(buffer.getvalue()).decode())


ROAD_STROKE = create_shape("road", "line", (5, 40), (60, 40))
CAR_STROKE = create_shape("car", "linestrip", (5, 20), (30, 20), (60, 20))


@pytest.fixture
def root(tmp_path):
    write_views(tmp_path / "train" / "a", LF)
    return tmp_path


def open_labelme(root, shapes, class_list_text=None, filename="2_2.json", **extra_fields):
    document = {"shapes": shapes, "imageHeight": 48, "imageWidth": 64, **extra_fields}
    (root / "train" / "a" / filename).write_text(json.dumps(document, sort_keys=True))
    if class_list_text:
        (root / "classes.txt").write_text(class_list_text)
    return open_dataset(root, orientation="keep")


def open_cvat(root, shapes_xml):
    (root / "annotations.xml").write_text(CVAT_TEMPLATE.format(shapes_xml))
    return open_dataset(root, orientation="keep")


def test_labelme_shapes_cover_the_background_in_file_order(root):
    shapes = [
        create_shape("Road", "rectangle", (63, 47), (0, 16)),
        create_shape("car", "polygon", (30, 20), (49, 20), (49, 39), (30, 39)),
        create_mask_shape("__ignore__", [(0, 0), (4, 2)], (9, 9)),
        create_mask_shape("car", [(20.8, 4.8), (22.8, 6.8)], (3, 3)),
    ]
    expected = np.zeros((48, 64))
    expected[16:] = 1
    expected[20:40, 30:50] = expected[5:8, 21:24] = 2
    expected[:3, :5] = 255
    assert np.array_equal(open_labelme(root, shapes, LABELME_LIST).labels(0), expected)
    labels = open_labelme(root, shapes, "sky\nroad\ncar").labels(0)
    assert np.array_equal(labels, np.where(expected, expected, 255))


def test_labelme_file_needs_neither_size_nor_key_order_nor_class_list(root):
    circle = create_shape("traffic sign", "circle", (30, 24), (36, 32))
    shapes = [{**circle, "label": "Traffic_Sign"}, create_shape("traffic sign", "point", (30, 24))]
    dataset = open_labelme(root, shapes, imageHeight=None, imageData="A" * 100_000)
    assert dataset.class_names == ("_background_", "Traffic_Sign")
    assert dataset.labels(0).sum() == pytest.approx(np.pi * 10.5**2, rel=0.05)


@pytest.mark.parametrize("filename", ["1_1.json", "label.json"])
def test_labelme_file_must_label_the_centre_view(filename, root):
    shapes = [create_shape("kite", "rectangle", (0, 0), (9, 4))]
    with pytest.raises(LFZooError, match=r"another view \(1_1.*--centre"):
        open_labelme(root, shapes, filename=filename, imagePath="..\\1_1.png")
    assert open_dataset(root, centre=(0, 0)).labels(0).sum() == 50


@pytest.mark.parametrize(
    ("shapes", "class_list_text", "undrawn_label"),
    [
        ([ROAD_STROKE, CAR_STROKE], None, 255),
        ([ROAD_STROKE, CAR_STROKE], "road\ncar", 255),
        ([ROAD_STROKE, CAR_STROKE], LABELME_LIST, 255),
        ([CAR_STROKE, {**ROAD_STROKE, "label": "_background_"}], LABELME_LIST, 255),
        ([CAR_STROKE, {**ROAD_STROKE, "shape_type": "rectangle"}], None, 255),
        ([CAR_STROKE, {**ROAD_STROKE, "shape_type": "rectangle"}], LABELME_LIST, 0),
        ([CAR_STROKE], LABELME_LIST, 0),
    ],
)
def test_pixels_outside_sparse_strokes_are_unknown(shapes, class_list_text, undrawn_label, root):
    dataset = open_labelme(root, shapes, class_list_text)
    assert dataset.labels(0)[0, 0] == undrawn_label
    assert dataset.class_names[dataset.labels(0)[20, 30]] == "car"


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (create_shape("bus", "point", (1, 1)), "labels 'bus', but the classes"),
        (create_shape("car", "cuboid", (1, 1)), "not a valid LabelMe file.*'cuboid'"),
    ],
)
def test_invalid_labelme_shape_is_rejected(shape, message, root):
    with pytest.raises(LFZooError, match=message):
        open_labelme(root, [shape], LABELME_LIST)


def test_cvat_shapes_are_drawn_in_z_order_with_declared_classes(root):
    dataset = open_cvat(
        root,
        """<polygon label="car" points="30,20;50,20;50,40;30,40" z_order="1"/>
        <box label="road" xtl="0" ytl="16" xbr="64" ybr="48" z_order="0"/>
        <box label="road" xtl="10" ytl="6" xbr="20" ybr="8" rotation="90"/>
        <mask label="car" rle="1, 3, 2" left="2" top="1" width="3" height="2"/>""",
    )
    expected = np.zeros((48, 64))
    expected[16:] = expected[2:12, 14:16] = 1
    expected[20:40, 30:50] = expected[1, 3:5] = expected[2, 2] = 2
    assert dataset.class_names == ("_background_", "road", "car")
    assert dataset.colours[1:] == [(0x11, 0x22, 0x33), (0xFA, 0x32, 0x53)]
    assert np.array_equal(dataset.labels(0), expected)
    ellipse = open_cvat(root, '<ellipse label="road" cx="32" cy="24" rx="20" ry="10"/>').labels(0)
    assert ellipse.sum() == pytest.approx(np.pi * 200, rel=0.02)


def test_cvat_polylines_are_sparse(root):
    shapes_xml = '<polyline label="road" points="5,40;60,40"/><points label="car" points="9,9"/>'
    dataset = open_cvat(root, shapes_xml)
    assert dataset.class_names == ("road", "car")
    assert dataset.labels(0)[[40, 9, 0], 9].tolist() == [0, 1, 255]


@pytest.mark.parametrize(
    ("shapes_xml", "message"),
    [
        ('<cuboid label="car"/>', "'cuboid' is not supported"),
        ('<mask label="car" rle="9" left="0" top="0" width="2" height="2"/>', "encodes 9 pixels"),
        ("<box", "not a valid CVAT file"),
        ("</image><track/><image>", "CVAT for images"),
    ],
)
def test_invalid_cvat_file_is_rejected(shapes_xml, message, root):
    with pytest.raises(LFZooError, match=message):
        open_cvat(root, shapes_xml)


JSON_VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=2)
SHAPE_TYPES = ["polygon", "rectangle", "circle", "point", "line", "mask", "cube", None]
POINTS = st.tuples(*[st.floats(-99, 99)] * 2) | st.lists(JSON_VALUES)
SHAPES = st.fixed_dictionaries(
    {
        "label": st.just("car") | JSON_VALUES,
        "shape_type": st.sampled_from(SHAPE_TYPES),
        "points": st.lists(POINTS, max_size=3),
    }
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(SHAPES, max_size=2))
def test_random_shapes_yield_an_annotation_or_lfzoo_error(tmp_path_factory, shapes):
    file = tmp_path_factory.getbasetemp() / "label.json"
    file.write_text(json.dumps({"shapes": shapes}))
    try:
        annotation = read_labelme_file(file, lambda: (48, 64))
    except LFZooError:
        return
    assert annotation.indices.shape == (48, 64)
    assert annotation.indices.max() <= len(annotation.names)
