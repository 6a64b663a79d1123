import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfzoo import LFZooError
from lfzoo.data.class_lists import read_class_list

NAMES = ("sky", "traffic sign", "café")
COLOURS = [(0, 0, 0), (200, 10, 255), (1, 20, 3)]
PROPERTY_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def parse_text(tmp_path_factory):
    file = tmp_path_factory.mktemp("lists") / "classes.txt"

    def parse_text(text):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_class_list(file)

    return parse_text


LINE_FORMATS = [
    ("", "{name}"),
    ("# classes", "  {name}  # a note"),
    ("Classes:", "- {name}"),
    ("Street classes:\n-----", '"{name}"'),
    ("", "{name};;"),
    ("names:", "  {n}: {name}"),
    ("Pixel Value, Class", "{n}, {name}"),
    ("name,id", "{name},{n}.0"),
    ("label,name", "{n},{name}"),
    ("", "{name} {n}"),
    ("", "{name} ({n})"),
    ("", "[{n}] {name}"),
    ("", "{n}-{name}"),
    ("name b g r", "{name} {b} {g} {r}"),
    ("# label:color_rgb:parts:actions", "{name}:::"),
    ("__ignore__", "{name}"),
    ("id,name", "{n},{name}"),
    ("id name", "{n} {name}"),
    ("", "{n}: {name}"),
    ("", "{n}. {name}"),
    ("", "{n}\t{name}"),
    ("", "{name},{n}"),
    ("", "{name} = {n}"),
    ("Class Name;Notes;ID", "{name};seen 3 times;{n}"),
    ("", "{name} {r} {g} {b}"),
    ("", "{name} {r} {g} {b} 255"),
    ("", "{name}\t({r}, {g}, {b})"),
    ("", "{name}: [{r}, {g}, {b}]"),
    ("", "{name} #{r:02x}{g:02X}{b:02x}"),
    ("", "#{r:02x}{g:02x}{b:02x} {name}"),
    ("", "{r} {g} {b}\t{name}"),
    ("", '"{name}";"{r}";"{g}";"{b}"'),
    ("", "{n} {name} {r} {g} {b}"),
    ("", "{name},{n},{r},{g},{b}"),
    ("name, r, g, b", "{name}, {r}, {g}, {b}"),
    ("Exported on Monday\nb,g,r,name,id", "{b},{g},{r},{name},{n}"),
    ("name r g b", "{name} {r} {g} {b}"),
    ("name,color", '{name},"{r},{g},{b}"'),
    ("color,id,label", "#{r:02x}{g:02x}{b:02x},{n},{name}"),
    ("# label:color_rgb:parts:actions", "{name}:{r},{g},{b}::"),
    ("", "{name}:{r},{g},{b}:head,foot:sitting"),
]


def format_class_list(line_format, class_names, colours, newline="\n"):
    header, template = line_format
    rows = enumerate(zip(class_names, colours, strict=True))
    lines = [template.format(n=n, name=name, r=r, g=g, b=b) for n, (name, (r, g, b)) in rows]
    return newline.join([header, *lines, ""])


def assert_class_list(class_list, line_format, class_names, colours):
    assert class_list.names == tuple(class_names)
    assert [entry.id for entry in class_list.classes] == list(range(len(class_names)))
    assert class_list.has_colours == ("{r" in line_format[1])
    assert class_list.colours == colours or not class_list.has_colours


@pytest.mark.parametrize("line_format", LINE_FORMATS)
def test_every_format_yields_the_same_classes(line_format, parse_text):
    class_list = parse_text("\ufeff" + format_class_list(line_format, NAMES, COLOURS, "\r\n"))
    assert_class_list(class_list, line_format, NAMES, COLOURS)


@pytest.mark.parametrize(
    "class_names",
    [
        ("class 0", "class 1"),
        ("lane 1", "lane 2"),
        ("2 wheeler", "car", "bus"),
        ("person, individual", "car"),
        ("_background_", "C#"),
        ("green", "red"),
        ("@road", "sky|$"),
        ("0", "1"),
    ],
)
def test_unusual_names_are_not_parsed_as_fields(class_names, parse_text):
    assert parse_text("\n".join(class_names)).names == class_names
    assert (
        parse_text("\n".join(f"{name} {n} 0 9" for n, name in enumerate(class_names))).names
        == class_names
    )


def test_declared_ids_determine_the_class_order(parse_text):
    class_list = parse_text("26 car\n7 road\n0 __ignore__")
    assert [(entry.name, entry.id) for entry in class_list.classes] == [("road", 7), ("car", 26)]
    assert parse_text("sky, road, car").names == parse_text("sky 0\ncar 2\nroad 1").names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("name,r,g,b", "is empty"),
        ("a,0.5,0.0,0.0", "line 1: .*three integers"),
        ("a 1 2\nb 3 4", "line 1: .*three integers"),
        ("a\nb,1,2,3\nc,4,5,6", "line 1: 'a' does not have .*'name r g b'"),
        ("a 1 2 3\nb 1 2 3", "line 2: .*repeats the colour of line 1"),
        ("a 1 2 300", "line 1: .*above 255"),
        ("0 a\n\n0 b", "line 3: .*repeats the id of line 1"),
        ("title\n0 a\n1 b\n2 c", "line 1: 'title' does not have .*'id name'"),
        ("name;r;g;b\na;about 1;2;3", "line 2: .*invalid colour"),
        ("traffic sign\nTraffic_Sign", "line 2: .*repeats the name"),
        ("3\na\nb\nc", "line 1: '3'"),
        ("nc: 2\nnames:\n- a\n- b", "line 1: 'nc: 2'"),
        ('[\n"a",\n"b"\n]', "line 1"),
        ("label\nbottle", "line 1: .*title or a class"),
        ("Street classes\na\nb", "line 1: .*title or a class"),
        ("name,id,trainId\nroad,7,0", "line 1: .*exactly one column named 'id'"),
        ("name,level\nroad,7", "line 1: .*exactly one column named 'id'"),
        ("id,name\n#N/A,a\n1,b", "line 2: .*invalid id"),
        ("id,name\n0,a,b", "line 2: .*does not have the columns"),
        ("a\nb".encode("utf-16"), "save it as UTF-8"),
        ("a\n" * 40_000, "exceeds 65536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_list_raises_with_the_line_number(text, message, parse_text):
    with pytest.raises(LFZooError, match=message):
        parse_text(text)


@PROPERTY_SETTINGS
@given(
    st.sampled_from(LINE_FORMATS),
    st.dictionaries(
        st.from_regex(r"[kqzé][a-z_]{0,5}( [a-z]{1,4})?", fullmatch=True),
        st.tuples(*[st.integers(0, 255)] * 3),
        min_size=2,
        max_size=5,
    ).filter(lambda classes: len(set(classes.values())) == len(classes)),
)
def test_random_classes_round_trip_through_every_format(parse_text, line_format, classes):
    class_names, colours = list(classes), list(classes.values())
    assert_class_list(
        parse_text(format_class_list(line_format, class_names, colours)),
        line_format,
        class_names,
        colours,
    )


TOKENS = [*' \n\n\t,;:#"()-.²', "0", "1", "255", "a", "name", "id", "__ignore__", "#00ff00"]


@PROPERTY_SETTINGS
@given(st.lists(st.sampled_from(TOKENS), max_size=14).map("".join) | st.binary(max_size=20))
def test_random_text_yields_valid_classes_or_lfzoo_error(parse_text, text):
    try:
        class_list = parse_text(text)
    except LFZooError:
        return
    assert all(class_list.names) and len(set(class_list.names)) == len(class_list.colours) > 0


@pytest.mark.parametrize(
    "class_names", [("background", "2 wheeler", "4 wheeler"), ("background", "bolt M8 40", "a,1")]
)
def test_cvat_labelmap_allows_any_name(class_names, parse_text):
    assert (
        parse_text("\n".join(f"{name}:{n},0,0::" for n, name in enumerate(class_names))).names
        == class_names
    )


def test_ade20k_table_counts_from_one_with_zero_for_unknown(parse_text):
    rows = ["Idx\tRatio\tTrain\tVal\tName", "1\t0.15\t11\t2\twall", "2\t0.1\t6\t1\tsky, heaven"]
    entries = [(entry.id, entry.name) for entry in parse_text("\n".join(rows)).entries]
    assert entries == [(0, "__ignore__"), (1, "wall"), (2, "sky, heaven")]
