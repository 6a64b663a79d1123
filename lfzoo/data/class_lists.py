"""Parse a dataset's class list: a table with a header, or one line format throughout."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lfzoo.classes import IGNORE, Colour, create_palette, normalise_name, validate_class_names
from lfzoo.errors import LFZooValueError
from lfzoo.io.files import File

CLASS_LIST_FILENAMES = (
    *("classes.txt", "labelmap.txt", "labels.txt", "class_names.txt", "label_colors.txt"),
    *("classes.csv", "_classes.csv", "class_dict.csv", "objectInfo150.txt"),
)
IGNORE_NAME = "__ignore__"
"""LabelMe's name for pixels of unknown class."""
BACKGROUND_NAMES = ("background", "bg")
"""The normalised names of the class that undrawn pixels belong to."""

_MAX_FILE_SIZE = 2**16
_MAX_LINE_LENGTH = 300

# A colour or a spreadsheet error (#N/A, #REF!) starts no comment. Excel writes the line `sep=;`.
_COMMENT = re.compile(r"^\s*#(?![0-9a-fA-F]{6}\b|N/A|[A-Z/0]+[!?]).*|\s# .*|^sep=.$")
_FLOAT = re.compile(r"[0-9]{1,5}(\.[0-9]+)?([eE]\+?0?[0-4])?")
_SEPARATOR = r"[ \t,;:|=]+"
_ID = r"(?P<id>-1|[0-9]{1,5})"
_RGB = r"[0-9]{1,3}[ \t,;]+[0-9]{1,3}[ \t,;]+[0-9]{1,3}"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|(?:rgb)?[(\[]? ?{_RGB} ?[)\]]?)"
# A name contains no field separator, except before a word, as in "person, human".
_NAME = r"(?P<name>[^\s,;:|=\[\]{}](?:[^\t,;:|=\[\]{}]|,(?= ?[^\W\d])|\|(?![ \d]))*?)"
_ID_PREFIX = rf"[(\[]?{_ID}(?:[.)\]]| ?-)?[ \t,;:|=]*(?<![0-9])"
_ID_SUFFIX = rf"{_SEPARATOR}[(\[]?{_ID}[)\]]?"

_LINE_FORMATS = {
    "name:r,g,b:parts:actions": rf"(?P<name>[^:]+): ?(?P<colour>{_RGB})? ?:[^:]*:[^:]*",
    "id r g b name": rf"{_ID_PREFIX}{_COLOUR}{_SEPARATOR}(?![0-9]+$){_NAME}",
    "r g b name": rf"{_COLOUR}{_SEPARATOR}(?![0-9]+$){_NAME}",
    "id name r g b": rf"{_ID_PREFIX}{_NAME}{_SEPARATOR}{_COLOUR}",
    "name id r g b": rf"{_NAME}{_ID_SUFFIX}{_SEPARATOR}{_COLOUR}",
    "name r g b": rf"{_NAME}(?:{_SEPARATOR}|(?=[(\[])){_COLOUR}",
    "id name": rf"{_ID_PREFIX}{_NAME}",
    "name, id": rf"{_NAME} ?[\t,;:|=]+ ?{_ID}",
    "name id": rf"{_NAME}{_ID_SUFFIX}",
    "name": _NAME,
}
"""In order of precedence. A list has the first format that most of its lines match."""
_OPAQUE_COLOUR = re.compile(rf"({_RGB})[ \t,;]+255(?![ \t,;]*[0-9])")
_UNPARSED_FIELDS = re.compile(r"[0-9.] [0-9.]+$|#[0-9a-fA-F]{3,8}$")
_TITLE = re.compile(r"(.* )?(classes|labels|categories|names|list)")

_HEADINGS = {
    "id": r"(class|label|category|train|pixel|gr[ae]y|mask)?(id|index|idx|value|number|no|code)",
    "name": r"(class|label|category|object)?names?",
    "label": r"class(es)?|labels?|categor(y|ies)",
    "colour": r"(colou?r)?(rgb|hex)|colou?r",
    "red": r"r|red",
    "green": r"g|green",
    "blue": r"b|blue",
}
_ADE20K_HEADER = re.compile(r"Idx\W+Ratio\W+Train\W+Val\W+(Stuff\W+)?Name")


class Line(NamedTuple):
    """A line of a text file, with its 1-based number."""

    number: int
    text: str


type _Record = tuple[Line, dict[str, str]]
"""A line, and the text of its fields `name`, `id` and `colour`."""


@dataclass(frozen=True)
class ClassEntry:
    """A class or `IGNORE_NAME`, with the id and the colour that represent it in label files."""

    name: str
    id: int
    colour: Colour | None = None


@dataclass(frozen=True)
class ClassList:
    """A dataset's classes, in label order."""

    entries: tuple[ClassEntry, ...]

    @classmethod
    def from_names(cls, class_names: Sequence[str]) -> ClassList:
        """Number `class_names` from 0."""
        names = validate_class_names(class_names)
        return cls(tuple(ClassEntry(name, index) for index, name in enumerate(names)))

    @property
    def classes(self) -> list[ClassEntry]:
        """The entries other than `IGNORE_NAME`."""
        return [entry for entry in self.entries if entry.name != IGNORE_NAME]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.classes)

    @property
    def has_colours(self) -> bool:
        """Whether the list declares the colour of every class."""
        return all(entry.colour for entry in self.classes)

    @property
    def colours(self) -> list[Colour]:
        """The declared colours, or else those of `create_palette`."""
        pairs = zip(self.classes, create_palette(self.names), strict=True)
        return [entry.colour or default_colour for entry, default_colour in pairs]

    @property
    def background_index(self) -> int:
        """The index of the background class, or `IGNORE` if there is none."""
        keys = [normalise_name(name) for name in self.names]
        return next((index for index, key in enumerate(keys) if key in BACKGROUND_NAMES), IGNORE)

    def rename_classes(self, class_names: Sequence[str]) -> ClassList:
        """Return the same ids and colours under `class_names`."""
        new_names = dict(zip(self.names, class_names, strict=True))
        return ClassList(
            tuple(replace(e, name=new_names.get(e.name, IGNORE_NAME)) for e in self.entries)
        )


def read_lines(file: File) -> list[Line]:
    """Return the lines of a short text file, without blank lines, rules and comments.

    Args:
        file: UTF-8 text of at most 64 kB.
    """
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_SIZE + 1)
        if len(content) > _MAX_FILE_SIZE or b"\0" in content:
            raise ValueError(f"it exceeds {_MAX_FILE_SIZE} bytes, or contains NUL bytes")
        text = content.decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise LFZooValueError(
            f"cannot read {file} ({error}); save it as UTF-8 text with one class per line"
        ) from error
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"[^\S\t]+", " ", line.replace("\ufeff", "")).strip(" ")
        line = _COMMENT.sub("", line)
        if line.strip('-=",; \t'):
            lines.append(Line(number, line))
    return lines


def read_class_list(file: File) -> ClassList:
    """Read a class list in one of the formats of `docs/data.md`.

    Args:
        file: The list.

    Raises:
        ValueError: With the number of the first line that does not fit the list's format.
    """
    lines = read_lines(file)
    for line in lines:
        if len(line.text) > _MAX_LINE_LENGTH:
            raise _create_line_error(file, line, f"exceeds {_MAX_LINE_LENGTH} characters")
    records = _parse_table(file, lines)
    if records is None:
        records = _parse_lines(file, lines)
    if not records:
        raise LFZooValueError(f"{file} is empty; write one class name per line")
    entries = _create_entries(file, records)
    if _ADE20K_HEADER.fullmatch(lines[0].text):  # ADE20K stores 0 for unlabelled pixels.
        entries.append(ClassEntry(IGNORE_NAME, 0))
    class_list = ClassList(tuple(sorted(entries, key=lambda entry: entry.id)))
    if not 1 <= len(class_list.classes) <= IGNORE:
        raise LFZooValueError(
            f"{file} lists {len(class_list.classes)} classes, expected 1 to {IGNORE}"
        )
    return class_list


def _create_line_error(file: File, line: Line, problem_description: str) -> LFZooValueError:
    return LFZooValueError(f"{file}, line {line.number}: {line.text[:60]!r} {problem_description}")


def _classify_heading(heading: str) -> str:
    """Return the key of `_HEADINGS` that `heading` matches, or an empty string."""
    key = re.sub(r"[\W_]", "", heading.lower())
    return next((field for field, pattern in _HEADINGS.items() if re.fullmatch(pattern, key)), "")


def _split_cells(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _normalise_number(cell: str) -> str:
    """Return `7` for `7.0` and `7E+00`, as pandas and spreadsheets write integers."""
    is_integer = _FLOAT.fullmatch(cell) and float(cell).is_integer()
    return str(int(float(cell))) if is_integer else cell


def _parse_table(file: File, lines: list[Line]) -> list[_Record] | None:
    """Parse the rows below the header. Return None if no line is a header."""
    for index, header in enumerate(lines[:5]):
        delimiter = next((symbol for symbol in "\t;,|" if symbol in header.text.strip()), " ")
        headings = _split_cells(header.text, delimiter)
        field_names = [_classify_heading(heading) for heading in headings]
        has_values = any(heading.isdecimal() for heading in headings)
        is_phrase = delimiter == " " and (not all(field_names) or _classify_heading(header.text))
        has_names = "name" in field_names or "label" in field_names
        if has_names and sum(map(bool, headings)) > 1 and not has_values and not is_phrase:
            rows = [line for line in lines[index + 1 :] if line.text != header.text]
            return _parse_rows(file, header, field_names, rows, delimiter)
    return None


def _parse_rows(
    file: File, header: Line, field_names: list[str], rows: list[Line], delimiter: str
) -> list[_Record]:
    name_column = field_names.index("name" if "name" in field_names else "label")
    table = []
    for row in rows:
        cells = _split_cells(row.text, delimiter)
        if delimiter == " ":  # Only the name can contain spaces.
            name_cells = slice(name_column, name_column + max(1, len(cells) - len(field_names) + 1))
            cells[name_cells] = [" ".join(cells[name_cells])]
        if any(cells[len(field_names) :]) or not any(cells[name_column : name_column + 1]):
            raise _create_line_error(file, row, f"does not have the columns {header.text!r}")
        table.append(cells + [""] * (len(field_names) - len(cells)))

    # Any other column of integers could hold the ids, so it is not ignored unless one is named.
    integer_columns = [
        column
        for column, field in enumerate(field_names)
        if field in ("", "label")
        and column != name_column
        and all(cells[column].isdecimal() for cells in table)
    ]
    id_columns = [column for column, field in enumerate(field_names) if field == "id"]
    id_columns = id_columns or [
        column for column in integer_columns if field_names[column] == "label"
    ]
    if table and (len(id_columns) > 1 or (integer_columns and not id_columns)):
        problem_description = (
            "must have exactly one column named 'id', with the values of the label files"
        )
        raise _create_line_error(file, header, problem_description)
    channels = [
        field_names.index(field) for field in ("red", "green", "blue") if field in field_names
    ]
    colour_columns = channels or [c for c, field in enumerate(field_names) if field == "colour"][:1]

    records = []
    for row, cells in zip(rows, table, strict=True):
        values = {"name": cells[name_column]}
        for field, columns, pattern in (
            ("id", id_columns, _ID),
            ("colour", colour_columns, _COLOUR),
        ):
            values[field] = " ".join(_normalise_number(cells[column]) for column in columns)
            if columns and not re.fullmatch(pattern, values[field]):
                raise _create_line_error(file, row, f"has the invalid {field} {values[field]!r}")
        records.append((row, values))
    return records


def _parse_lines(file: File, lines: list[Line]) -> list[_Record]:
    """Parse a list without a header, in which all lines have one of `_LINE_FORMATS`."""
    lines = [
        Line(number, re.sub(r"^[-*•] ", "", text.replace('"', "").strip(",; \t")))
        for number, text in lines
    ]
    if lines and re.fullmatch(r"[^:]+:", lines[0].text):  # A title, such as "Classes:".
        lines = lines[1:]
    if len(lines) == 1 and not re.search(r"[0-9:]", lines[0].text):  # All names on one line.
        lines = [Line(lines[0].number, name.strip()) for name in re.split("[,;]", lines[0].text)]
    if not lines:
        return []

    if all(_OPAQUE_COLOUR.search(line.text) for line in lines):  # Drop the alpha channel.
        lines = [Line(number, _OPAQUE_COLOUR.sub(r"\1", text)) for number, text in lines]
    format_name = _select_line_format([line.text for line in lines if line.text != IGNORE_NAME])
    has_only_numbers = all(line.text.isdecimal() for line in lines)
    records = []
    for line in lines:
        if line.text == IGNORE_NAME and "id" not in format_name:
            records.append((line, {"name": IGNORE_NAME}))
            continue
        match = re.fullmatch(_LINE_FORMATS[format_name], line.text)
        is_class = match is not None
        if match and format_name == "name":
            is_count = line.text.isdecimal() and not has_only_numbers
            is_class = not is_count and not _UNPARSED_FIELDS.search(line.text)
        if not match or not is_class:
            raise _create_line_error(
                file,
                line,
                f"does not have the list's format, {format_name!r}. Write an id on every line or "
                "on none, and a colour as three integers in 0..255 or as #rrggbb; start any "
                "other line with #",
            )
        records.append((line, match.groupdict("")))

    first_line = lines[0]
    is_title = _TITLE.fullmatch(normalise_name(first_line.text))
    if format_name == "name" and (
        is_title or _classify_heading(first_line.text) in ("name", "label")
    ):
        problem_description = (
            "may be a title or a class; start a title with #, or number the classes"
        )
        raise _create_line_error(file, first_line, problem_description)
    return records


def _select_line_format(line_texts: list[str]) -> str:
    """Return the first key of `_LINE_FORMATS` that more than half of `line_texts` match."""
    for format_name, pattern in _LINE_FORMATS.items():
        matches = [match for text in line_texts if (match := re.fullmatch(pattern, text))]
        if 2 * len(matches) <= len(line_texts):
            continue
        if format_name.startswith("name id"):
            # After a space, a number may be part of the name, as in "lane 1" and "lane 2".
            names = {match["name"] for match in matches}
            has_more_numbers = any(re.search(" [0-9.]+$", name) for name in names)
            if len(matches) < len(line_texts) or len(names) == 1 or has_more_numbers:
                continue
        return format_name
    return "name"


def _parse_colour(text: str) -> Colour:
    channels = bytes.fromhex(text[1:]) if text[0] == "#" else re.findall("[0-9]+", text)
    return int(channels[0]), int(channels[1]), int(channels[2])


def _create_entries(file: File, records: list[_Record]) -> list[ClassEntry]:
    """Convert the fields, and reject a name, id or colour that an earlier line has."""
    # As in LabelMe, a first line `__ignore__` has the id -1.
    first_id = -1 if records[0][1]["name"] == IGNORE_NAME else 0
    entries = []
    line_numbers: dict[tuple[str, object], int] = {}
    for default_id, (line, values) in enumerate(records, first_id):
        name = " ".join(values["name"].split())
        colour = _parse_colour(values["colour"]) if values.get("colour") else None
        if colour and max(colour) > 255:
            raise _create_line_error(file, line, "has a colour component above 255")
        entry = ClassEntry(name, int(values.get("id") or default_id), colour)
        key = None if name == IGNORE_NAME else normalise_name(name)
        for field, value in (("name", key), ("id", entry.id), ("colour", colour)):
            if value is not None and (field, value) in line_numbers:
                problem_description = f"repeats the {field} of line {line_numbers[field, value]}"
                raise _create_line_error(file, line, problem_description)
            line_numbers[field, value] = line.number
        entries.append(entry)
    return entries
