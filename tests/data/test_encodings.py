"""Label files as tools write them: each is decoded correctly or rejected with the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageFilter

from lfzoo import LFZooError
from lfzoo.classes import URBANLF_CLASSES, create_palette
from lfzoo.data.class_lists import read_class_list
from lfzoo.data.encodings import select_encodings
from lfzoo.data.label_maps import has_blurred_edges, read_label_map

PROPERTY_SETTINGS = settings(max_examples=100, derandomize=True, deadline=None, database=None)
THREE_CLASSES, TWO_CLASSES = "sky\nroad\ncar", "ground\nthing"
COLOURED_CLASSES = "sky 70 130 180\nroad 0 0 0\ncar 0 0 142"
URBANLF_LIST = "\n".join(URBANLF_CLASSES)
COLOURS = np.full((256, 3), 255, np.uint8)
COLOURS[:3] = [(70, 130, 180), (0, 0, 0), (0, 0, 142)]
VOC = [0, 0, 0, 128, 0, 0, 0, 128, 0]

LABELS = np.zeros((48, 64), np.uint8)
LABELS[16:], LABELS[20:40, 30:50], LABELS[:3, :5] = 1, 2, 255
MASK = (LABELS == 2).astype(np.uint8)


def create_palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette([*colours, *[224] * (768 - len(colours))])
    return image


def to_adaptive_palette(rgb_pixels):
    return Image.fromarray(rgb_pixels).convert("P", palette=Image.Palette.ADAPTIVE)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_48_bit_png(rgb_pixels):
    def encode_chunk(chunk_body):
        return (
            struct.pack(">I", len(chunk_body) - 4)
            + chunk_body
            + struct.pack(">I", zlib.crc32(chunk_body))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb_pixels)
    header = struct.pack(">IIBBBBB", *rgb_pixels.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def encode_rotated_image(labels):
    exif = Image.Exif()
    exif[274] = 6
    return encode_image(Image.fromarray(np.rot90(labels).copy()), exif=exif)


@pytest.fixture(scope="module")
def decode_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")

    def write_and_read(index, content):
        if isinstance(content, np.ndarray):
            file = directory / f"{index}.npy"
            np.save(file, content)
        else:
            file = directory / f"{index}.png"
            file.write_bytes(content if isinstance(content, bytes) else encode_image(content))
        return read_label_map(file, None)

    def decode_files(class_list_text, *contents):
        (directory / "classes.txt").write_text(class_list_text)
        label_maps = [write_and_read(*pair) for pair in enumerate(contents)]
        encodings = select_encodings(label_maps, read_class_list(directory / "classes.txt"))
        return [m.decode(encodings[m.file_type].get_class_indices(m)) for m in label_maps]

    return decode_files


WRITERS = {
    "grey": Image.fromarray,
    "grey with alpha": lambda labels: Image.fromarray(labels).convert("LA"),
    "grey as colour": lambda labels: Image.fromarray(labels).convert("RGB"),
    "grey as an optimised palette": lambda labels: to_adaptive_palette(np.dstack([labels] * 3)),
    "16 bits": lambda labels: Image.fromarray(labels.astype(np.uint16)),
    "stretched to 16 bits": lambda labels: Image.fromarray(labels * np.uint16(257)),
    "48 bits": lambda labels: encode_48_bit_png(np.dstack([labels] * 3)),
    "48 bits of colour": lambda labels: encode_48_bit_png(COLOURS[labels] * np.uint16(257)),
    "float TIFF": lambda labels: encode_image(Image.fromarray(labels.astype(np.float32)), "TIFF"),
    "lossless WebP": lambda labels: encode_image(
        Image.fromarray(COLOURS[labels]), "WEBP", lossless=True
    ),
    "rotated by EXIF": encode_rotated_image,
    "VOC palette": lambda labels: create_palette_image(labels, VOC),
    "colour": lambda labels: Image.fromarray(COLOURS[labels]),
    "colour as a palette": lambda labels: to_adaptive_palette(COLOURS[labels]),
    "transparent for unknown": lambda labels: Image.fromarray(
        np.dstack([COLOURS[labels], np.full_like(labels, 255)]) * (labels != 255)[..., None]
    ),
    "array": lambda labels: labels.astype(np.float32)[..., None],
    "array with -1": lambda labels: labels.astype(np.int8),
}


@pytest.mark.parametrize("writer_name", WRITERS)
def test_every_encoding_yields_the_same_labels(writer_name, decode_files):
    scenes = [LABELS, np.ones_like(LABELS), np.zeros_like(LABELS)]
    assert np.array_equal(
        decode_files(COLOURED_CLASSES, *map(WRITERS[writer_name], scenes)), scenes
    )


def test_file_types_can_be_mixed(decode_files):
    writer_names = ("grey", "colour", "VOC palette", "array")
    assert np.array_equal(
        decode_files(COLOURED_CLASSES, *(WRITERS[k](LABELS) for k in writer_names)), [LABELS] * 4
    )


@pytest.mark.parametrize(
    ("class_list_text", "content", "expected"),
    [
        (TWO_CLASSES, Image.fromarray(MASK * 255), MASK),
        (TWO_CLASSES, Image.fromarray(MASK > 0), MASK),
        (TWO_CLASSES, Image.fromarray(MASK * 255).convert("RGB"), MASK),
        (TWO_CLASSES, Image.fromarray(MASK * np.uint16(65535)), MASK),
        (TWO_CLASSES, MASK * 255, MASK),
        (TWO_CLASSES, create_palette_image(MASK, [0, 0, 0, 255, 255, 255]), MASK),
        ("a 255 255 255\nb 0 0 0", Image.fromarray(MASK * 255), 1 - MASK),
        ("a 9 0 0\nb 0 0 0", Image.fromarray(MASK * 255), 1 - MASK),
        ("0 a\n1 b\n255 __ignore__", Image.fromarray(MASK * 255), MASK * 255),
        ("0 a\n128 b\n255 c", Image.fromarray(np.uint8([0, 128, 255])[LABELS % 3]), LABELS % 3),
        ("0 __ignore__\n1 a\n2 b\n3 c", Image.fromarray(LABELS + 1), LABELS),
        ("bg\nroad\nothers", create_palette_image(0 * MASK, VOC), 0 * MASK),
        (
            URBANLF_LIST,
            to_adaptive_palette(np.uint8(create_palette(URBANLF_CLASSES))[MASK * 3]),
            MASK * 3,
        ),
        ("background\nb", Image.fromarray(np.dstack([MASK] * 3 + [MASK * 255])), MASK),
        # A translucent layer on which the background is painted too.
        (
            COLOURED_CLASSES.replace("sky", "background"),
            Image.fromarray(np.dstack([COLOURS[LABELS], np.uint8(100) * (LABELS != 255)])),
            LABELS,
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_masks_and_declared_ids_decode_to_their_classes(
    class_list_text, content, expected, decode_files
):
    assert np.array_equal(decode_files(class_list_text, content)[0], expected)


UNLISTED_COLOUR_IMAGE = COLOURS[LABELS]
UNLISTED_COLOUR_IMAGE[9, 9] = (1, 2, 3)
NON_ADJACENT_IDS = Image.fromarray(np.uint8([1, 6, 11])[LABELS % 3])
NON_ADJACENT_IDS = NON_ADJACENT_IDS.rotate(20, fillcolor=1)


@pytest.mark.parametrize(
    ("class_list_text", "contents", "message"),
    [
        (COLOURED_CLASSES, [Image.fromarray(UNLISTED_COLOUR_IMAGE)], r"#010203 \(1 pixels\)"),
        (COLOURED_CLASSES, [to_adaptive_palette(UNLISTED_COLOUR_IMAGE)], r"#010203 \(1 pixels\)"),
        (
            THREE_CLASSES,
            [to_adaptive_palette(COLOURS[MASK]), to_adaptive_palette(COLOURS[MASK + 1])],
            "each class's colour",
        ),
        (THREE_CLASSES, [Image.fromarray(MASK * 255)], "black and white"),
        ("thing", [Image.fromarray(MASK * 255)], "black and white"),
        (TWO_CLASSES, [create_palette_image(MASK, [255, 255, 255, 0, 0, 0])], "black and white"),
        (
            TWO_CLASSES,
            [Image.fromarray(MASK), Image.fromarray(MASK * 255)],
            "1.png is black and white",
        ),
        (
            THREE_CLASSES,
            [Image.fromarray(LABELS % 3 + 1)],
            "ids 3, but the 3 classes have the ids 0 to 2",
        ),
        ("1 a\n2 b\n3 c", [Image.fromarray(LABELS)], "ids 0, but.*'0 __ignore__'"),
        (
            COLOURED_CLASSES,
            [Image.fromarray(COLOURS[LABELS]), Image.fromarray(LABELS).convert("RGB")],
            "in the same way",
        ),
        (URBANLF_LIST, [encode_image(NON_ADJACENT_IDS, "JPEG")], "lossy compression"),
        (URBANLF_LIST, [encode_image(NON_ADJACENT_IDS, "WEBP")], "lossy compression"),
        (
            URBANLF_LIST,
            [Image.open(io.BytesIO(encode_image(NON_ADJACENT_IDS, "JPEG")))],
            "blurring or JPEG",
        ),
        (URBANLF_LIST, [NON_ADJACENT_IDS.filter(ImageFilter.GaussianBlur(1))], "blurring"),
        (
            URBANLF_LIST,
            [NON_ADJACENT_IDS.resize((100, 75), Image.Resampling.BILINEAR).convert("RGB")],
            "blurring",
        ),
        (
            URBANLF_LIST,
            [np.asarray(NON_ADJACENT_IDS.resize((128, 96), Image.Resampling.BICUBIC))],
            "blurring",
        ),
        (THREE_CLASSES, [LABELS / 2], "fractions"),
        (THREE_CLASSES, [LABELS * np.nan], "NaN"),
        (THREE_CLASSES, [np.array([[None]])], "numeric .npy"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_ambiguous_or_lossy_labels_are_rejected(class_list_text, contents, message, decode_files):
    with pytest.raises(LFZooError, match=message):
        decode_files(class_list_text, *contents)


def test_ignore_line_maps_an_unlisted_colour_to_unknown(decode_files):
    labels = decode_files(
        COLOURED_CLASSES + "\n__ignore__ #010203", to_adaptive_palette(UNLISTED_COLOUR_IMAGE)
    )[0]
    assert np.argwhere(labels != LABELS).tolist() == [[9, 9]] and labels[9, 9] == 255


def test_real_labels_are_not_detected_as_blurred(shared):
    for name in (shared / "street" / "train.txt").read_text().split()[::40]:
        file = shared / "street" / f"{name.replace('/', '/labels/')}.png"
        assert not has_blurred_edges(np.asarray(Image.open(file))), name


@PROPERTY_SETTINGS
@given(
    st.sampled_from(sorted(WRITERS)),
    st.lists(
        arrays(np.uint8, (3, 4), elements=st.sampled_from([0, 1, 2, 255])), min_size=1, max_size=3
    ),
)
def test_random_labels_round_trip_through_every_encoding(decode_files, writer_name, scenes):
    class_ids = {value for scene in scenes for value in np.unique(scene)} - {255}
    if all((scene == 255).all() for scene in scenes) or len(class_ids) < 2:
        scenes = [*scenes, LABELS]  # A single class is ambiguous.
    if writer_name == "transparent for unknown":
        scenes = [scene for scene in scenes if (scene != 255).any()]
    for labels, scene in zip(
        decode_files(COLOURED_CLASSES, *map(WRITERS[writer_name], scenes)), scenes, strict=True
    ):
        assert np.array_equal(labels, scene)


CORRUPTIONS = st.tuples(
    st.sampled_from(sorted(WRITERS)), st.integers(0, 300), st.binary(max_size=3)
)


@PROPERTY_SETTINGS
@given(CORRUPTIONS)
def test_corrupt_file_yields_labels_or_lfzoo_error(tmp_path_factory, corruption):
    try:
        writer_name, position, noise = corruption
        file = tmp_path_factory.getbasetemp() / (
            "label.npy" if "array" in writer_name else "label.png"
        )
        content = WRITERS[writer_name](LABELS)
        if "array" in writer_name:
            np.save(file, content)
            content = file.read_bytes()
        content = content if isinstance(content, bytes) else encode_image(content)
        file.write_bytes(content[:position] + noise + content[position + 2 :])
        label_map = read_label_map(file, None)
        assert sum(label_map.pixel_counts) == np.prod(label_map.size)
    except LFZooError:
        pass


def test_scattered_ids_from_jpeg_are_logged(decode_files, caplog):
    rows, columns = np.mgrid[:96, :128]
    disc = Image.fromarray(np.uint8(3) * (np.hypot(rows - 47, columns - 62) < 33))
    decode_files(URBANLF_LIST, disc)
    assert not caplog.text
    decode_files(URBANLF_LIST, Image.open(io.BytesIO(encode_image(disc, "JPEG", quality=100))))
    assert "scattered pixels" in caplog.text


def test_unused_id_zero_is_logged_and_the_declared_ids_apply(decode_files, caplog):
    assert np.array_equal(decode_files(THREE_CLASSES, Image.fromarray(MASK + 1))[0], MASK + 1)
    assert "if the labels count from 1" in caplog.text
