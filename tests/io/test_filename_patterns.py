import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lfzoo import LFZooError
from lfzoo.io.filename_patterns import get_number_template, parse_layout

seeded_settings = settings(max_examples=120, derandomize=True, deadline=None, database=None)

PATTERNS = {
    "full": lambda du, dv, radius: True,
    "cross": lambda du, dv, radius: du * dv == 0,
    "star": lambda du, dv, radius: du * dv == 0 or abs(du) == abs(dv),
    "centre and corners": lambda du, dv, radius: abs(du) == abs(dv) in (0, radius),
}


def list_positions(row_count, column_count):
    return list(itertools.product(range(row_count), range(column_count)))


def list_rig_positions(pattern, radius):
    side_length = 2 * radius + 1
    has_view = PATTERNS[pattern]
    return [
        (u, v)
        for u, v in list_positions(side_length, side_length)
        if has_view(u - radius, v - radius, radius)
    ]


@st.composite
def draw_name_formatter(draw):
    """Return a function that formats a row and a column as a file name."""
    prefix = draw(st.sampled_from(["", "view_", "IMG_0001_", "scene7-a-", "Ansicht ü ", "v1.2_"]))
    separator = draw(st.sampled_from(["_", "-", "x", "_col", " "]))
    first_index, stride = draw(st.integers(-4, 3)), draw(st.integers(1, 5))
    # A hyphen between a word and every index is read as a separator, not as a sign.
    has_unambiguous_signs = separator in "_ " and not prefix.endswith("-")
    assume(has_unambiguous_signs or first_index + stride >= 0)
    width, decimals = draw(st.integers(1, 3)), draw(st.none() | st.integers(0, 6))

    def format_name(u, v):
        row, column = (f"{first_index + stride * index:0{width}}" for index in (u, v))
        position = (
            ""
            if decimals is None
            else f"_{53.7 * u - 80:.{decimals}f}_{9 - 53.7 * v:.{decimals}f}_"
        )
        return f"{prefix}{row}{separator}{column}{position}.png"

    return format_name


@seeded_settings
@given(draw_name_formatter(), st.integers(2, 7), st.integers(2, 7), st.randoms())
def test_parses_full_grid_in_any_name_format(name, row_count, column_count, rng):
    positions = list_positions(row_count, column_count)
    rng.shuffle(positions)
    layout = parse_layout("scene", [name(*position) for position in positions])
    assert (layout.positions, layout.grid) == (positions, (row_count, column_count))


@seeded_settings
@given(
    st.sampled_from(list(PATTERNS)), st.integers(2, 7), st.booleans(), st.integers(0, 1), st.data()
)
def test_parses_symmetric_rig_and_names_missing_view(
    pattern, radius, is_sequence, first_index, example_data
):
    side_length = 2 * radius + 1
    positions = list_rig_positions(pattern, radius)
    assume(not (is_sequence and pattern == "full"))
    file_names = [
        f"input_Cam{first_index + u * side_length + v:03}.png"
        if is_sequence
        else f"{u + first_index}_{v + first_index}.png"
        for u, v in positions
    ]
    layout = parse_layout("scene", file_names)
    assert (layout.positions, layout.grid) == (positions, (side_length, side_length))
    removed_name = example_data.draw(st.sampled_from(file_names))
    # Four corners are a valid rig without their centre.
    assume(len(file_names) > 5 or removed_name != file_names[2])
    with pytest.raises(LFZooError, match="missing") as error_info:
        parse_layout(
            "scene",
            [name for name in file_names if name != removed_name],
            (side_length, side_length) if is_sequence else None,
        )
    assert is_sequence or f"; {removed_name} is missing" in str(error_info.value)


@settings(seeded_settings, max_examples=300)
@given(
    st.sampled_from(["{}.png", "{}_{}.png", "a{}-{}.jpg", "{}.{}.png", "{}_{}_{}.png", "x{}{}y"]),
    st.lists(
        st.tuples(
            *[
                st.sampled_from(
                    [*"0123", "-1", "+1", "01", "1.5", "-0", "9" * 12, "", "l", "r", "٣"]
                )
            ]
            * 3
        ),
        min_size=2,
        max_size=9,
    ),
    st.none() | st.tuples(st.integers(1, 4), st.integers(1, 4)),
)
def test_arbitrary_names_yield_valid_layout_or_error(name_format, values, grid):
    file_names = sorted({name_format.format(*value) for value in values})
    for group in (
        file_names,
        [
            name
            for name in file_names
            if get_number_template(name) == get_number_template(file_names[0])
        ],
    ):
        try:
            layout = parse_layout("scene", group, grid) if len(group) > 1 else None
        except LFZooError:
            continue
        if layout:
            assert len(set(layout.positions)) == len(group)
            assert all(
                0 <= u < layout.grid[0] and 0 <= v < layout.grid[1] for u, v in layout.positions
            )


@pytest.mark.parametrize(
    "name",
    [
        lambda u, v: f"view_{u}.{v}.png",
        lambda u, v: f"u{u - 1:+}v{v - 1:+}.png",
        lambda u, v: f"cam_{12.5 * u - 12.5:g}_{12.5 * v:g}.png",
        lambda u, v: f"cam_{11.7 * u + 0.01 * v:.2f}_{11.7 * v - 0.02 * u:.2f}.png",
        lambda u, v: f"cam_{11.7 * u:.0f}_{11.7 * v - 300:.0f}.png",
        lambda u, v: f"IMG_{3 * u + (v if u % 2 else 2 - v):03}_{u}_{v}.png",
    ],
)
def test_parses_dots_signs_coordinates_and_serial_numbers(name):
    positions = list_positions(3, 3)
    assert parse_layout("scene", [name(*position) for position in positions]).positions == positions


@pytest.mark.parametrize(
    ("file_names", "positions"),
    [
        ("right left", [(0, 1), (0, 0)]),
        ("a_L a_R", [(0, 0), (0, 1)]),
        ("camR camL", [(0, 1), (0, 0)]),
        ("IMGLeft IMGRight", [(0, 0), (0, 1)]),
        ("yard7-imgL yard7-imgR", [(0, 0), (0, 1)]),
        ("imleft imright", [(0, 0), (0, 1)]),
        ("center left right top bottom", [(1, 1), (1, 0), (1, 2), (0, 1), (2, 1)]),
        ("im2 im6", [(0, 0), (0, 1)]),
        ("1_1 1_8 8_1 8_8", list_positions(2, 2)),
        ("Cam000 Cam008 Cam072 Cam080", list_positions(2, 2)),
        ("1_3 2_3 3_3", list_positions(3, 1)),
    ],
)
def test_parses_pairs_corners_and_directions(file_names, positions):
    assert (
        parse_layout("scene", [f"{name}.png" for name in file_names.split()]).positions == positions
    )


def test_final_letter_of_lower_case_word_is_no_direction():
    assert parse_layout("scene", ["towel.png", "tower.png"]) is None
