"""The label table, which names the attribute and object of each mask in a dataset."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from wigseg.datasets.samples import MASK_SUFFIX, get_sample_name, list_images, raise_validation_errors
from wigseg.errors import WigsegError

REQUIRED_COLUMNS = ("photo", "attribute", "object")
_COLUMN_ALIASES = {"image": "photo", "file": "photo", "filename": "photo", "file name": "photo"}
# What spreadsheets and databases export for a missing value or a failed formula: #N/A, #REF!, Err:502, NULL.
_MISSING_VALUE = re.compile(r"#n/?[a-z]|#\S+[!?]|err:\d+|n/?a|nan|null|<na>|\\n|[-–—?.]*")
# Between non-ASCII characters, as in Persian or emoji, a joiner is part of the spelling.
_JOINERS = "\u200c\u200d"
_STRAY_CHARACTER = re.compile(rf"\0|(?<![^\0-\x7f])[{_JOINERS}]|[{_JOINERS}](?![^\0-\x7f])")


class AttributeObjectPair(NamedTuple):
    """An attribute–object pair."""

    attribute: str
    object: str

    def __str__(self) -> str:
        return f"{self.attribute} {self.object}"


class Label(NamedTuple):
    image_path: Path
    mask_path: Path
    pair: AttributeObjectPair


def _remove_invisible(text: str) -> str:
    """Without NULs and format characters, such as the zero-width spaces and soft hyphens of pasted text."""
    text = _STRAY_CHARACTER.sub("", text)
    return "".join(c for c in text if c in _JOINERS or unicodedata.category(c) != "Cf")


def normalize_text(text: str) -> str:
    """One spelling for words that differ only in case, spacing, invisible characters or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", _remove_invisible(text)).lower().split())


def _find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """The line number on which the header row ends, its delimiter and its column names."""
    for delimiter in ",;\t":
        reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # With the wrong delimiter, a field can exceed the size limit.
            for row in reader:
                names = [_COLUMN_ALIASES.get(normalize_text(cell), normalize_text(cell)) for cell in row]
                if set(REQUIRED_COLUMNS) <= set(names):
                    if repeated := [name for name in (*REQUIRED_COLUMNS, "mask") if names.count(name) > 1]:
                        raise WigsegError(f"{path}: two columns name the {repeated[0]}")
                    return reader.line_num, delimiter, names
    raise WigsegError(f"{path}: has no row with the headings {', '.join(REQUIRED_COLUMNS)}")


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The first line's number and the cells, by column name, of each non-empty row below the header."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise WigsegError(f"{path}: is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise WigsegError(f"{path}: cannot be read: {error.strerror}") from error
    header_end, delimiter, names = _find_header(text, path)
    # Strict, or a quote that is left open would consume the rows after it. Padding after a quote is harmless.
    lines = StringIO(re.sub(rf'" +(?={delimiter}|$)', '"', text, flags=re.MULTILINE)).readlines()
    reader = csv.reader(lines[header_end:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_end + 1
    try:
        for row in reader:
            cells = [cell.strip() if normalize_text(cell) else "" for cell in row]
            if any(cells[len(names) :]):
                raise WigsegError(f"{path}, line {line_number}: has more cells than headings")
            if any(cells):
                yield line_number, dict(zip(names, cells, strict=False))
            line_number = header_end + reader.line_num + 1
    except csv.Error as error:
        raise WigsegError(
            f"{path}, line {line_number}: a quotation mark that opens a cell is never closed, or text "
            f"follows the closing one ({error})"
        ) from error


def _parse_word(row: dict[str, str], column: str) -> str:
    if _MISSING_VALUE.fullmatch(word := normalize_text(row[column])):
        raise WigsegError(f"the {column} is missing: {row[column]!r} is a placeholder or a formula's error")
    if any(unicodedata.category(character) == "Cc" for character in word):
        raise WigsegError(f"the {column} {row[column]!r} contains a control character")
    return word


def _build_file_finder(directory: Path) -> Callable[..., Path]:
    """Returns a function from file names, with or without extension, to the first match in `directory`."""
    files: dict[str, list[Path]] = {}
    for path in list_images(directory):
        name = get_sample_name(directory, path)
        for key in (name, name + path.suffix):
            files.setdefault(_remove_invisible(key), []).append(path)

    def find_file(*names: str) -> Path:
        for name in names:
            found = files.get(unicodedata.normalize("NFC", _remove_invisible(name).replace("\\", "/")), [])
            if len(found) > 1:
                raise WigsegError(f"{names[0]!r} could be {' or '.join(map(str, found))}")
            if found:
                return found[0]
        raise WigsegError(f"there is no {names[0]!r} in {directory}")

    return find_file


def read_labels(table: Path, image_directory: Path, mask_directory: Path) -> list[Label]:
    """One label for each mask that the table names. The error lists every invalid row."""
    rows = list(_read_rows(table))
    find_image, find_mask = _build_file_finder(image_directory), _build_file_finder(mask_directory)
    labels: dict[tuple[Path, Path], Label] = {}
    errors = []
    for line_number, row in rows:
        try:
            if empty := [name for name in REQUIRED_COLUMNS if not row.get(name)]:
                raise WigsegError(f"the {empty[0]} is missing")
            image_path = find_image(row["photo"])
            name = get_sample_name(image_directory, image_path)
            mask_path = find_mask(row["mask"]) if row.get("mask") else find_mask(name, name + MASK_SUFFIX)
            label = Label(
                image_path,
                mask_path,
                AttributeObjectPair(_parse_word(row, "attribute"), _parse_word(row, "object")),
            )
            if (existing := labels.setdefault((image_path, mask_path), label)) != label:
                raise WigsegError(
                    f"{mask_path.name} is already '{existing.pair}'. For several objects in an image, "
                    "name each one's file in a column 'mask'."
                )
        except WigsegError as error:
            errors.append(f"{table}, line {line_number}: {error}")
    raise_validation_errors(errors if rows else [f"{table}: has no rows below its headings"])
    return list(labels.values())
