"""Parse the grid positions of views from their file names. Nothing here opens a file."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import PurePath
from typing import Literal

from lfzoo.errors import LFZooValueError, format_truncated_list
from lfzoo.io.limits import MAX_VIEW_COUNT, check_grid
from lfzoo.ops.rigs import Grid, Position

_NUMBER_PATTERN = re.compile(r"([-+]*)([0-9]+(?:\.[0-9]+)?)")
_INTEGER_PATTERN = re.compile(r"([-+]*)([0-9]+)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_DIRECTION_OFFSETS = {
    **dict.fromkeys(("left", "l"), (0, -1)),
    **dict.fromkeys(("right", "r"), (0, 1)),
    **dict.fromkeys(("top", "up"), (-1, 0)),
    **dict.fromkeys(("bottom", "down"), (1, 0)),
    **dict.fromkeys(("centre", "center", "middle", "mid", "c"), (0, 0)),
}
_DIRECTION_PATTERN = re.compile(
    rf"left|right|(?<![a-z])(?:{'|'.join(_DIRECTION_OFFSETS)})(?![a-z])"
)
_MAX_STRIDED_GRID_LENGTH = 17


@dataclass(frozen=True)
class Layout:
    """The grid positions of a list of views."""

    positions: list[Position]
    grid: Grid
    basis: Literal["stated", "directions", "shape", "sequence", "named line"] = "stated"
    """What the positions are derived from.

    - `stated`: indices in the file names, a list of rows or the `grid` option.
    - `directions`: words such as left and right, which also state the order.
    - `shape`: the axes of an array, or the content of a sequence.
    - `sequence`: a sequence number. The positions form a row, but may be the rows of a grid.
    - `named line`: a sequence number that looks like a row and a column, such as 1_1 to 1_9.
    """
    incomplete_square_message: str = ""
    """For a sequence: the error that names the missing files, if it is part of a square grid."""


def split_camel_case(name: str) -> str:
    """Return a name in lower case, with an underscore between the words of camel case.

    Args:
        name: A name such as `imageLeft`.
    """
    return _CAMEL_CASE_BOUNDARY.sub("_", name).lower()


def _get_stem(name: str) -> str:
    return PurePath(name).stem.lower()


def get_number_template(name: str) -> str:
    """Return a file's stem with `#` for each number, which the views of one series share.

    Args:
        name: A file name.
    """
    return _NUMBER_PATTERN.sub("#", _get_stem(name))


def get_direction_template(name: str) -> str:
    """Return a file's stem with `#` for each direction, as in `a_left.png` and `camL.png`.

    Args:
        name: A file name.
    """
    return _DIRECTION_PATTERN.sub("#", split_camel_case(PurePath(name).stem))


class _NumberTable:
    """The numbers in a series of names: `fields[i][n]` is the i-th number of the n-th name."""

    def __init__(self, file_names: Sequence[str], pattern: re.Pattern[str]) -> None:
        self._example_name = file_names[0]
        self._pattern = pattern
        matches = [list(pattern.finditer(_get_stem(name))) for name in file_names]
        has_equal_lengths = len(set(map(len, matches))) == 1
        self._matches = list(zip(*matches, strict=True)) if has_equal_lengths else []
        self.fields = [self._parse_field(matches) for matches in self._matches]
        self.varying_fields = [i for i, field in enumerate(self.fields) if len(set(field)) > 1]

    @staticmethod
    def _count_separators(field_matches: Sequence[re.Match[str]]) -> int:
        """Count the hyphens before a field that are separators, as in view-1-2, and not signs."""
        first = field_matches[0]
        follows_word = first.string[: first.start()][-1:].isalnum()
        return min(match[1].count("-") for match in field_matches) if follows_word else 0

    def _parse_field(self, field_matches: Sequence[re.Match[str]]) -> list[Fraction]:
        separator_count = self._count_separators(field_matches)
        return [
            -Fraction(match[2]) if match[1].count("-") > separator_count else Fraction(match[2])
            for match in field_matches
        ]

    def get_keys(self, field_indices: Sequence[int]) -> list[tuple[int, ...]]:
        """Return each name's integers in these fields."""
        return list(zip(*(map(int, self.fields[i]) for i in field_indices), strict=True))

    def format_name(self, field_indices: Sequence[int], values: Sequence[int]) -> str:
        """Return the name of the view that has `values` in these fields."""
        texts = {}
        for index, value in zip(field_indices, values, strict=True):
            matches = self._matches[index]
            hyphens = "-" * (self._count_separators(matches) + (value < 0))
            texts[index] = hyphens + str(abs(value)).zfill(min(len(m[2]) for m in matches))
        counter = itertools.count()
        example = PurePath(self._example_name)
        stem = self._pattern.sub(lambda match: texts.get(next(counter), match[0]), example.stem)
        return stem + example.suffix

    def find_index_fields(self) -> tuple[int, ...]:
        """Return the fields that identify a view: a row and a column, a sequence number or none."""
        integer_fields = [
            i for i in self.varying_fields if not any("." in m[2] for m in self._matches[i])
        ]
        name_count = len(self.fields[0]) if integer_fields else 0
        value_counts = {i: len(set(self.fields[i])) for i in integer_fields}
        repeating_fields = [i for i in integer_fields if value_counts[i] < name_count]
        candidates = [*itertools.combinations(repeating_fields, 2), *((i,) for i in integer_fields)]

        def rank_candidate(field_indices: tuple[int, ...]) -> tuple[int, int, Fraction | int]:
            span = sum(max(self.fields[i]) - min(self.fields[i]) for i in field_indices)
            return -len(field_indices), math.prod(value_counts[i] for i in field_indices), span

        unique = [fields for fields in candidates if len(set(self.get_keys(fields))) == name_count]
        return min(reversed(unique), key=rank_candidate, default=())


def has_rows_and_columns(file_names: Sequence[str]) -> bool:
    """Return whether each name of a series contains a row index and a column index.

    Args:
        file_names: The names of the series.
    """
    return len(_NumberTable(file_names, _INTEGER_PATTERN).find_index_fields()) == 2


def _get_extent(view_positions: Collection[Position]) -> Grid:
    return max(u for u, _ in view_positions) + 1, max(v for _, v in view_positions) + 1


def _list_positions(grid: Grid) -> list[Position]:
    return list(itertools.product(range(grid[0]), range(grid[1])))


def _find_missing_positions(view_positions: set[Position], grid: Grid) -> list[Position]:
    """Return the positions that would complete a symmetric pattern with a centre."""
    row_count, column_count = grid
    centre = (row_count // 2, column_count // 2)
    if row_count == column_count >= 4 and row_count % 2 == 0:
        # The cross and the star of an even grid are not symmetric.
        cross = {(u, v) for u, v in _list_positions(grid) if u == centre[0] or v == centre[1]}
        diagonals = {
            (u, v) for u, v in _list_positions(grid) if abs(u - centre[0]) == abs(v - centre[1])
        }
        if view_positions in (cross, cross | diagonals):
            return []
    expected = {
        (row, column)
        for u, v in view_positions
        for row in (u, row_count - 1 - u)
        for column in (v, column_count - 1 - v)
    }
    is_four_corners = len(expected) == 4 and (0, 0) in expected
    if not is_four_corners:
        expected.add(centre)
    return sorted(expected - view_positions)


def _describe_missing_views(
    origin: object, view_count: int, missing_names: Sequence[str], grid: Grid
) -> str:
    verb = "is" if len(missing_names) == 1 else "are"
    return (
        f"{origin}: found {view_count} of {view_count + len(missing_names)} views of a "
        f"{grid[0]}x{grid[1]} grid; {format_truncated_list(missing_names, 12)} {verb} missing"
    )


def _remove_stride(keys: Sequence[tuple[int, ...]]) -> tuple[list[Position], int]:
    """Return the positions from 0 and divided by their common stride, and that stride."""
    top, left = (min(axis) for axis in zip(*keys, strict=True))
    stride = math.gcd(*(step for u, v in keys for step in (u - top, v - left))) or 1
    return [((u - top) // stride, (v - left) // stride) for u, v in keys], stride


def _create_layout(keys: Sequence[tuple[int, ...]]) -> Layout:
    """Remove the stride of a full grid. The offsets of a sparse rig stay as numbered."""
    positions, stride = _remove_stride(keys)
    grid = _get_extent(positions)
    if len(positions) < math.prod(grid) and (max(grid) - 1) * stride < _MAX_STRIDED_GRID_LENGTH:
        positions = [(u * stride, v * stride) for u, v in positions]
    return Layout(positions, _get_extent(positions))


def _quantize_coordinates(values: Sequence[Fraction]) -> tuple[list[int], Fraction] | None:
    """Return evenly spaced camera coordinates, which may jitter, as indices, and their spacing."""
    sorted_values = sorted(set(values))
    gaps = [after - before for before, after in itertools.pairwise(sorted_values)]
    max_gap = max(gaps)
    if any(max_gap / 5 < gap < max_gap * 3 / 4 for gap in gaps):
        return None
    indices = itertools.accumulate((int(gap > max_gap / 5) for gap in gaps), initial=0)
    index_by_value = dict(zip(sorted_values, indices, strict=True))
    return [index_by_value[value] for value in values], max_gap


def _parse_coordinates(axis_values: Sequence[Sequence[Fraction]]) -> Layout | None:
    """Parse a full grid or line whose names contain camera coordinates instead of indices."""
    axes = [axis for axis in map(_quantize_coordinates, axis_values) if axis]
    if len(axes) != len(axis_values) or len(axes) not in (1, 2):
        return None
    rows = axes[0][0] if len(axes) == 2 else [0] * len(axis_values[0])
    positions = list(zip(rows, axes[-1][0], strict=True))
    spacings = [spacing for _, spacing in axes]
    is_full = len(set(positions)) == len(positions) == math.prod(_get_extent(positions))
    is_isotropic = max(spacings) < min(spacings) * 4 / 3
    return Layout(positions, _get_extent(positions)) if is_full and is_isotropic else None


def _parse_rows_and_columns(
    origin: object, keys: list[tuple[int, ...]], format_name: Callable[..., str]
) -> Layout:
    _, stride = _remove_stride(keys)
    low = [min(axis) for axis in zip(*keys, strict=True)]
    high = [max(axis) for axis in zip(*keys, strict=True)]
    # Both axes start at the same index, unless the views are a centred crop of a larger grid.
    is_crop = high[0] - low[0] == high[1] - low[1] or low[0] + high[0] == low[1] + high[1]
    has_common_start = not is_crop and (low[0] - low[1]) % stride == 0
    top, left = [min(low)] * 2 if has_common_start else low
    positions = {((u - top) // stride, (v - left) // stride) for u, v in keys}
    grid = _get_extent(positions)
    check_grid(grid, f"{origin}, whose names run to {format_name(*high)}")
    missing = _find_missing_positions(positions, grid)
    if not missing:
        return _create_layout(keys)
    square = (max(grid), max(grid))  # a cross without one tip does not span its grid
    if math.prod(square) <= MAX_VIEW_COUNT:
        missing_from_square = _find_missing_positions(positions, square)
        if 0 < len(missing_from_square) < len(missing):
            missing = missing_from_square
            grid = square
    missing_names = [format_name(top + u * stride, left + v * stride) for u, v in missing]
    raise LFZooValueError(_describe_missing_views(origin, len(keys), missing_names, grid))


def check_stated_grid(stated_grid: Grid | None, actual_grid: Grid | None, origin: object) -> None:
    """Reject a `grid` option that contradicts the source.

    Args:
        stated_grid: The option's value.
        actual_grid: The grid that the file names or the array's shape state, if any.
        origin: The file or description that the error names.
    """
    if stated_grid and actual_grid and stated_grid != actual_grid:
        raise LFZooValueError(
            f"{origin} contains a {actual_grid[0]}x{actual_grid[1]} grid, but got "
            f"grid={stated_grid}; omit grid"
        )


def create_sequential_layout(view_count: int, grid: Grid | None, origin: object) -> Layout:
    """Return the layout of views that are stored row by row.

    Args:
        view_count: The number of views.
        grid: Their grid, or None if the content must determine it.
        origin: The file or description that an error names.
    """
    if grid is None:
        row = (1, view_count)
        return Layout(_list_positions(row), row, "sequence" if view_count > 1 else "shape")
    if view_count != math.prod(grid):
        raise LFZooValueError(
            f"{origin}: found {view_count} views, but a {grid[0]}x{grid[1]} grid has "
            f"{math.prod(grid)}; check the grid"
        )
    return Layout(_list_positions(grid), grid)


def _parse_sequence_numbers(
    origin: object, sequence_numbers: list[int], grid: Grid | None, format_name: Callable[..., str]
) -> Layout:
    view_count = len(sequence_numbers)
    low, high = min(sequence_numbers), max(sequence_numbers)
    stride = math.gcd(*(number - low for number in sequence_numbers))
    span = (high - low) // stride + 1
    ranks = {number: rank for rank, number in enumerate(sorted(sequence_numbers))}
    if grid and view_count == math.prod(grid) and (span == view_count or span > 2 * view_count):
        return Layout([divmod(ranks[number], grid[1]) for number in sequence_numbers], grid)
    if span == view_count and not grid:
        length = math.ceil(math.sqrt(view_count))
        message = ""
        if names := [format_name(low + stride * i) for i in range(view_count, length**2)]:
            message = _describe_missing_views(origin, view_count, names, (length, length))
        positions = [(0, ranks[number]) for number in sequence_numbers]
        return Layout(positions, (1, view_count), "sequence", message)

    # The numbers have gaps: either a sparse rig, numbered as its full grid, or missing files.
    # Each hypothesis is the missing numbers, the grid and its first number.
    hypotheses: list[tuple[list[int], Grid, int]] = []
    for first in dict.fromkeys((min(low, 0), min(low, 1), low)):
        min_length = math.isqrt(high - first) + 1
        for shape in [grid] if grid else [(n, n) for n in range(min_length, min_length + 3)]:
            if high - first < math.prod(shape) <= MAX_VIEW_COUNT:
                present = {divmod(number - first, shape[1]) for number in sequence_numbers}
                missing = _find_missing_positions(present, shape)
                hypotheses.append(([first + u * shape[1] + v for u, v in missing], shape, first))
    if not grid and span <= 2 * view_count:
        hypotheses.append((sorted({*range(low, high, stride)} - ranks.keys()), (1, span), low))
    if not hypotheses:
        problem = f"do not match a {grid[0]}x{grid[1]} grid" if grid else "are not evenly spaced"
        raise LFZooValueError(
            f"{origin}: the numbers of the {view_count} images, {format_name(low)} to "
            f"{format_name(high)}, {problem}; pass their grid, or --grid 1x1 for separate photos"
        )
    missing_numbers, shape, first = min(hypotheses, key=lambda hypothesis: len(hypothesis[0]))
    if missing_numbers:
        names = [format_name(number) for number in missing_numbers]
        hint = "" if grid else ". For separate photos, use --grid 1x1"
        raise LFZooValueError(_describe_missing_views(origin, view_count, names, shape) + hint)
    return _create_layout([divmod(number - first, shape[1]) for number in sequence_numbers])


def parse_directions(file_names: Sequence[str]) -> Layout | None:
    """Return the layout of names that differ only in a direction, such as left and right.

    Args:
        file_names: Two or more file names.
    """
    words = [_DIRECTION_PATTERN.findall(split_camel_case(PurePath(n).stem)) for n in file_names]
    if len(set(map(get_direction_template, file_names))) > 1 or len(set(map(len, words))) > 1:
        return None
    varying_fields = [field for field in zip(*words, strict=True) if len(set(field)) > 1]
    if len(varying_fields) != 1:
        return None
    offsets = [_DIRECTION_OFFSETS[word] for word in varying_fields[0]]
    if len(set(offsets)) != len(file_names):
        return None
    return replace(_create_layout(offsets), basis="directions")


def _ends_with_index_pair(name: str) -> bool:
    match = re.search(r"(?<![a-z0-9])([0-9]{1,2})[^0-9]([0-9]{1,2})$", _get_stem(name))
    return bool(match and len(match[1]) == len(match[2]))


def _create_ambiguity_error(
    origin: object, file_names: Sequence[str], number_table: _NumberTable
) -> LFZooValueError:
    first_names: dict[tuple[Fraction, ...], str] = {}
    for name, *values in zip(file_names, *number_table.fields, strict=True):
        first_name = first_names.setdefault(tuple(values), name)
        if first_name != name:
            return LFZooValueError(
                f"{origin}: {first_name} and {name} are the same view; remove one"
            )
    return LFZooValueError(
        f"{origin}: the numbers in {format_truncated_list(file_names, 4)} are neither a row and a "
        "column, nor a sequence number, nor evenly spaced coordinates; store one light field per "
        "directory, and name its views like 5_5.png"
    )


def _parse_numbers(origin: object, file_names: Sequence[str], grid: Grid | None) -> Layout:
    table = _NumberTable(file_names, _NUMBER_PATTERN)
    fields = table.find_index_fields()
    if not fields:  # the dot in view_1.2.png may be a separator
        integer_table = _NumberTable(file_names, _INTEGER_PATTERN)
        integer_fields = integer_table.find_index_fields()
        if len(integer_fields) == 2:
            positions, stride = _remove_stride(integer_table.get_keys(integer_fields))
            if stride == 1 and math.prod(_get_extent(positions)) <= len(file_names) + 1:
                table = integer_table
                fields = integer_fields
    axes = [table.fields[i] for i in fields or table.varying_fields]
    is_widely_spaced = all(max(axis) - min(axis) >= 8 * (len(set(axis)) - 1) for axis in axes)
    can_be_coordinates = not fields or (len(fields) == 2 and is_widely_spaced)
    layout = _parse_coordinates(axes) if can_be_coordinates else None
    if layout:
        check_stated_grid(grid, layout.grid, origin)
        return layout
    if not fields:
        raise _create_ambiguity_error(origin, file_names, table)

    def format_name(*values: int) -> str:
        return table.format_name(fields, values)

    if len(fields) == 2:
        layout = _parse_rows_and_columns(origin, table.get_keys(fields), format_name)
        # Corner views may be passed with the grid that they span.
        if grid != tuple(max(axis) - min(axis) + 1 for axis in axes):
            check_stated_grid(grid, layout.grid, origin)
        return layout
    numbers = [number for (number,) in table.get_keys(fields)]
    layout = _parse_sequence_numbers(origin, numbers, grid, format_name)
    trailing_field_count = len(table.fields) - 1 - fields[0]
    is_named_line = trailing_field_count <= 1 and _ends_with_index_pair(file_names[0])
    if layout.basis != "sequence" or not is_named_line:
        return layout
    positions = layout.positions
    if trailing_field_count:  # the row index varies
        positions = [(column, row) for row, column in positions]
    return replace(layout, positions=positions, grid=_get_extent(positions), basis="named line")


def parse_layout(
    origin: object, file_names: Sequence[str], grid: Grid | None = None
) -> Layout | None:
    """Return each view's row and column, from the file names of one light field.

    Args:
        origin: The directory or description that an error names.
        file_names: Two or more file names.
        grid: The stated grid, if any.

    Returns:
        The layout, or None if the names are not one series.

    Raises:
        ValueError: If a view is missing or duplicated.
    """
    if len(set(file_names)) < len(file_names):
        return None
    is_one_series = len(set(map(get_number_template, file_names))) == 1
    if is_one_series and _NUMBER_PATTERN.search(_get_stem(file_names[0])):
        return _parse_numbers(origin, file_names, grid)
    layout = parse_directions(file_names)
    check_stated_grid(grid, layout.grid if layout else None, origin)
    return layout
