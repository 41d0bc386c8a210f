"""Reads labels and texts from a CSV or TSV file, as people and spreadsheets save one."""

from __future__ import annotations

import codecs
import csv
import io
import re
import unicodedata
from pathlib import Path

from common import InputError

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
LABEL_NAMES = ("label", "labels", "class", "category", "target", "tag", "topic", "sentiment", "intent")
TEXT_NAMES = ("text", "sentence", "content", "review", "message", "body", "comment", "document", "description")
# UTF-32's marks come first, because its little-endian one starts like UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Rows = list[tuple[int, list[str]]]
"""Each row that is not empty, with the line it starts on."""


def _guess_encoding(data: bytes) -> str:
    if marked := next((name for mark, name in MARKS.items() if data.startswith(mark)), None):
        return marked
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("this is a spreadsheet or an archive, not text: save it as CSV")
    if data.count(0) > len(data) / 4:
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    lenient = data.decode("utf-8", "ignore")
    if not lenient.isascii() or data.isascii():
        return "utf-8"
    # Western text has an accent here and there. Runs of high bytes are some other script's code page.
    if len(re.findall(rb"[\x80-\xff]{4}", data)) * 20 <= len(re.findall(rb"[\x80-\xff]", data)):
        return "cp1252"
    raise UnicodeError


def _decode(data: bytes, encoding: str | None) -> str:
    try:
        text = data.decode(encoding or _guess_encoding(data))
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known encoding") from None
    except UnicodeError as error:
        from charset_normalizer import from_bytes

        guess = from_bytes(data).best()
        where = f" (line {data[: error.start].count(10) + 1})" if isinstance(error, UnicodeDecodeError) else ""
        hint = f", which may be {guess.encoding}" if guess else ""
        raise InputError(f"the text is not valid {encoding or 'UTF-8'}{where}: pass its --encoding{hint}") from None
    return text.replace("\ufeff", "").replace("\x00", "").rstrip("\x1a")


def _split(text: str, separator: str) -> Rows:
    csv.field_size_limit(2**31 - 1)
    # Tab-separated files are often written with no quoting, and then a quotation mark is just text.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        padded = re.sub(rf'(?<=") +(?={re.escape(separator)}|\r|\n|\Z)', "", text)
        reader = csv.reader(
            io.StringIO(padded, newline=None), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
        )
        rows, line = [], 1
        try:
            for cells in reader:
                if any(stripped := [unicodedata.normalize("NFKC", cell).strip() for cell in cells]):
                    rows.append((line, stripped))
                line = reader.line_num + 1
            return rows
        except csv.Error:
            continue
    raise InputError(f"line {line} has a quotation mark that is not closed, or not doubled inside its cell")


def _find_header(rows: Rows, names: list[tuple[str, ...]]) -> tuple[int, list[int]] | None:
    """The header's place among the rows, and its label and text columns. A title may stand above it."""
    for place, (line, cells) in enumerate(rows[:30]):
        found = [[c for c, cell in enumerate(cells) if cell.casefold() in wanted] for wanted in names]
        if all(found):
            for columns, wanted, role in zip(found, names, ("label", "text")):
                exact = [c for c in columns if cells[c].casefold() == wanted[0]]
                columns[:] = exact or columns
                if len(columns) > 1:
                    raise InputError(
                        f"line {line} has several {role} columns, {[cells[c] for c in columns]}: pass --{role}-column"
                    )
            return place, [columns[0] for columns in found]
    return None


def _records(rows: Rows, columns: list[int], header: list[str]) -> list[tuple[str, str]]:
    records = []
    for line, cells in rows:
        if [cell.casefold() for cell in cells] == [name.casefold() for name in header]:  # Joined files repeat it.
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise InputError(f"line {line} has {len(cells)} cells where {len(header)} are expected: {cells!r:.80}")
        if not cells[columns[0]]:
            raise InputError(f"line {line} has no label")
        records.append((cells[columns[0]].casefold().rstrip("."), cells[columns[1]]))
    if not any(text for _, text in records):
        raise InputError("no row has any text")
    return records


def _without_header(tables: dict[str, Rows]) -> list[tuple[str, str]]:
    """Two bare columns, of which the one that repeats itself is the label."""
    fitting = {s: rows for s, rows in tables.items() if rows and all(len(cells) == 2 for _, cells in rows)}
    if len(fitting) > 1:
        raise InputError(
            f"it splits in two by both {' and '.join(SEPARATORS[s] for s in fitting)}: add the header label,text"
        )
    advice = "add a header that names a label and a text column, or pass --label-column and --text-column"
    if not fitting:
        raise InputError(f"no header was recognised, and the rows are not two cells each: {advice}")
    (rows,) = fitting.values()
    values = [[cells[column] for _, cells in rows] for column in (0, 1)]
    repeating = [column for column in (0, 1) if len(set(values[column])) <= len(rows) / 2]
    if len(repeating) != 1:
        raise InputError(f"it is unclear which column is the label: {advice}")
    if values[repeating[0]].count(values[repeating[0]][0]) == 1:
        raise InputError(
            f"line {rows[0][0]}, {rows[0][1]!r:.80}, may be a header or a row with a label of its own: {advice}"
        )
    return _records(rows, [repeating[0], 1 - repeating[0]], ["", ""])


def _parse(text: str, label_column: str | None, text_column: str | None) -> list[tuple[str, str]]:
    if not text.strip():
        raise InputError("the file is empty")
    names: list[tuple[str, ...]] = [
        (given.casefold(),) if given else usual
        for given, usual in ((label_column, LABEL_NAMES), (text_column, TEXT_NAMES))
    ]
    tables, refusals = {}, []
    for separator in SEPARATORS:
        try:
            tables[separator] = rows = _split(text, separator)
        except InputError as error:
            refusals.append((text.count(separator), str(error)))
            continue
        if header := _find_header(rows, names):
            return _records(rows[header[0] + 1 :], header[1], rows[header[0]][1])
    if refusals and max(refusals)[0] >= max(map(text.count, SEPARATORS)):
        raise InputError(max(refusals)[1])
    if label_column or text_column:
        raise InputError(f"no header has the columns {names[0][0]!r} and {names[1][0]!r}")
    return _without_header(tables)


def read_labelled_text(
    path: Path, encoding: str | None = None, label_column: str | None = None, text_column: str | None = None
) -> list[tuple[str, str]]:
    """(label, text) for each row. Labels that differ only in letter case or a final full stop are the same."""
    try:
        return _parse(_decode(path.read_bytes(), encoding), label_column, text_column)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
