"""Reads labels and texts from a CSV or TSV file, as people and spreadsheets save one."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from pathlib import Path

from common import InputError, read_text

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
LABEL_NAMES = ("label", "labels", "class", "category", "target", "tag", "topic", "sentiment", "intent")
TEXT_NAMES = (
    "text",
    "text_a",
    "sentence",
    "content",
    "review",
    "message",
    "body",
    "comment",
    "document",
    "description",
)
Rows = list[tuple[int, list[str]]]
"""Each row that is not empty, with the line it starts on."""


def _normalised(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip()


def _split(text: str, separator: str, quote: str | None) -> Rows:
    """With no `quote`, no character encloses a cell."""
    csv.field_size_limit(2**31 - 1)
    unpadded = re.sub(rf"(?<={re.escape(quote)}) +(?={re.escape(separator)}|\n|\Z)", "", text) if quote else text
    reader = csv.reader(
        io.StringIO(unpadded),
        delimiter=separator,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, line = [], 1
    try:
        for cells in reader:
            if any(stripped := list(map(_normalised, cells))):
                rows.append((line, stripped))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"line {line} has a quotation mark that is not closed, or not doubled inside its cell"
        ) from None
    return rows


def _split_tabs(text: str, quote: str) -> Rows:
    """Tab-separated files are often written with no quoting, and then a quotation mark is just text."""
    try:
        rows = _split(text, "\t", quote)
    except InputError:
        return _split(text, "\t", None)
    for line, cells in rows:
        if any("\n" in cell and "\t" in cell for cell in cells):
            raise InputError(
                f"the quotation mark on line {line} may enclose several lines, or be text: pass --quotes yes or no"
            )
    return rows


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
    advice = "pass --label-column and --text-column, as names or as numbers from 1"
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


def _by_number(tables: dict[str, Rows], columns: list[int], header: str | None) -> list[tuple[str, str]]:
    if min(columns) < 0 or columns[0] == columns[1]:
        raise InputError("--label-column and --text-column must be different columns, counted from 1")
    wide = {s: rows for s, rows in tables.items() if rows and all(len(cells) > max(columns) for _, cells in rows)}
    even = {s: rows for s, rows in wide.items() if len({len(cells) for _, cells in rows}) == 1} or wide
    if not even:
        raise InputError(f"not every row has a column {max(columns) + 1}")
    if len(even) > 1 and "\t" not in even:
        raise InputError(
            f"it splits by both {' and '.join(SEPARATORS[s] for s in even)}: add a header, and pass its names"
        )
    rows = even.get("\t") or next(iter(even.values()))
    line, first = rows[0]
    if header is None and [cells[columns[0]] for _, cells in rows].count(first[columns[0]]) == 1:
        raise InputError(
            f"line {line}, {first!r:.80}, may be a header or a row with a label of its own: pass --header yes or no"
        )
    return _records(rows[1:], columns, first) if header == "yes" else _records(rows, columns, [""] * len(first))


def _parse(
    text: str, label_column: str | None, text_column: str | None, header: str | None, quotes: str | None, quote: str
) -> list[tuple[str, str]]:
    if not text.strip():
        raise InputError("the file is empty")
    given = [_normalised(column or "").casefold() for column in (label_column, text_column)]
    names = [(name,) if name else usual for name, usual in zip(given, (LABEL_NAMES, TEXT_NAMES))]
    numbered = all(name.isdecimal() for name in given)
    tables, refusals = {}, []
    for separator in SEPARATORS:
        try:
            if separator == "\t" and not quotes:
                rows = _split_tabs(text, quote)
            else:
                rows = _split(text, separator, None if quotes == "no" else quote)
        except InputError as error:
            refusals.append((text.count(separator), str(error)))
            continue
        tables[separator] = rows
        if not numbered and (found := _find_header(rows, names)):
            return _records(rows[found[0] + 1 :], found[1], rows[found[0]][1])
    if refusals and max(refusals)[0] >= max(map(text.count, SEPARATORS)):
        raise InputError(max(refusals)[1])
    if numbered:
        return _by_number(tables, [int(name) - 1 for name in given], header)
    if any(given):
        raise InputError(
            f"no header has the columns {names[0][0]!r} and {names[1][0]!r}: give both by name, or both by number"
        )
    return _without_header(tables)


def read_labelled_text(
    path: Path,
    encoding: str = "utf-8-sig",
    label_column: str | None = None,
    text_column: str | None = None,
    header: str | None = None,
    quotes: str | None = None,
    quote_char: str = '"',
) -> list[tuple[str, str]]:
    """(label, text) for each row. Labels that differ only in letter case or a final full stop are the same."""
    if len(quote_char) != 1 or quote_char in SEPARATORS or quote_char.isspace():
        raise InputError(f"--quote-char must be one character, and no separator or space, got {quote_char!r}")
    text = read_text(path, encoding).replace("\ufeff", "")  # Joined files have a byte-order mark at each join.
    try:
        return _parse(text, label_column, text_column, header, quotes, quote_char)
    except InputError as error:
        apostrophes = quote_char != "'" and re.search(r"(^|[,;\t|])'", text, re.MULTILINE)
        advice = """. If apostrophes enclose its cells, pass --quote-char "'" first""" if apostrophes else ""
        raise InputError(f"{path}: {error}{advice}") from None
