"""A collection's tables in files that any number of ranks can read back, under any plan.

docs/distributed.md describes the format, which users' checkpoints depend on.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from .._errors import ArgumentValueError, Refusal
from .._paddle.stock import set_rows
from .._paddle.tensors import as_dtype, copy_of, declare_write, dtype_of, moved_to, rows_of, shares_memory, viewed_as
from .._parallel import exchange
from .sharding.plan import Plan

_T = TypeVar("_T")
_INDEX, _FORMAT = "shards.json", 1
_SAVE = re.compile(r"save-[0-9a-f]{16}")
# A file is held in memory a few times over, so it is a small part of a rank's share.
_FILES_IN_A_SHARE, _FILE_BYTES = 64, (2**20, 2**28)


class Tensors(NamedTuple):
    """What a rank holds of one table, by name."""

    by_row: dict[str, Tensor]
    whole: dict[str, Tensor]  # Counts, which are the same on every rank.

    def add(self, name: str, state: Tensor, shape: list[int]) -> None:
        """An optimizer's state for a table of that shape. ASGD's is a stack of such matrices."""
        if state.ndim == 3:
            self.by_row.update({f"{name}.{n}": viewed_as(rows_of(state, n, n + 1), shape) for n in range(len(state))})
        else:
            (self.by_row if state.ndim == 2 else self.whole)[name] = state


def _on_every_rank(plan: Plan, step: Callable[[], _T]) -> list[_T]:
    """Each rank's result. If any rank fails, all raise."""
    if plan.ranks == 1:
        return [step()]
    try:
        outcome: tuple[Any, Exception | None] = step(), None
    except Exception as error:
        outcome = None, error
    outcomes = exchange.all_gather_objects([outcome[0], outcome[1] and getattr(outcome[1], "reason", str(outcome[1]))])
    if outcome[1]:
        raise outcome[1]
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise ArgumentValueError(f"on rank {rank}: {failure}")
    return [result for result, _ in outcomes]


@contextlib.contextmanager
def _alone_in(folder: Path, plan: Plan) -> Iterator[None]:
    """The ranks that replicate an unsharded layer may all come here, and each does all of the work."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Not every system has these locks.
            if plan.ranks == 1:
                import fcntl

                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _flush(path: Path) -> None:
    if os.name != "nt" or path.is_file():
        handle = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _file_name(table: int, rows: range) -> str:
    return f"table-{table}-row-{rows.start}.safetensors"


def _write_files(folder: Path, save: str, plan: Plan, tables: dict[int, Tensors]) -> list[dict[str, Any]]:
    from safetensors.numpy import save_file

    (folder / save).mkdir(parents=True, exist_ok=True)
    sizes = {t: sum(math.prod(v.shape) * v.element_size() for v in own.by_row.values()) for t, own in tables.items()}
    most, entries = np.clip(sum(sizes.values()) // _FILES_IN_A_SHARE, *_FILE_BYTES), []
    for table, own in tables.items():
        rows = plan.rows(table) or range(0)
        count = max(1, int(most) * len(rows) // max(1, sizes[table]))
        for begin in range(0, len(rows), count):
            part = rows[begin : begin + count]
            name = f"{save}/{_file_name(table, part)}"
            values = {key: rows_of(value, begin, begin + len(part)) for key, value in own.by_row.items()} | own.whole
            # On a view, `numpy()` would copy all of the memory behind it.
            arrays = {key: copy_of(value).numpy() for key, value in values.items()}
            save_file(arrays, folder / name, {"paddle_ext": name})
            _flush(folder / name)
            entries.append({"file": name, "table": table, "rows": [part.start, part.stop, part.step]})
    _flush(folder / save)
    return entries


def _write_index(folder: Path, save: str, plan: Plan, files: list[dict[str, Any]]) -> None:
    """Replacing the index is what makes a save count. Earlier ones, whole or not, go only after that."""
    draft = folder / save / _INDEX
    draft.write_text(json.dumps({"format": _FORMAT, "tables": plan.shapes, "files": files}))
    _flush(draft)
    draft.replace(folder / _INDEX)
    _flush(folder)
    for earlier in folder.iterdir():
        if _SAVE.fullmatch(earlier.name) and earlier.name != save:
            shutil.rmtree(earlier, ignore_errors=True)


def save(folder: Path, plan: Plan, tables_of: Callable[[], dict[int, Tensors]]) -> None:
    def begin() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return f"save-{secrets.token_hex(8)}"

    name = _on_every_rank(plan, begin)[0]
    with _alone_in(folder, plan):
        by_rank = _on_every_rank(plan, lambda: _write_files(folder, name, plan, tables_of()))
        files = [entry for entries in by_rank for entry in entries]

        def finish() -> None:
            if missing := [entry["file"] for entry in files if not (folder / entry["file"]).is_file()]:
                raise ArgumentValueError(f"rank 0 cannot see {folder / missing[0]}: all ranks must share the folder")
            _write_index(folder, name, plan, files)

        _on_every_rank(plan, finish if plan.rank == 0 else lambda: None)


class _File(NamedTuple):
    path: Path
    name: str
    table: int
    rows: range

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path, "numpy") as stored:
                if (stored.metadata() or {}).get("paddle_ext") != self.name:
                    raise ArgumentValueError(f"{self.path} is not the file that this save wrote there")
                yield stored
        except (OSError, SafetensorError) as error:
            raise ArgumentValueError(f"{self.path} is missing or damaged: {error}") from None


def _read_index(folder: Path, plan: Plan) -> list[_File]:
    path = folder / _INDEX
    try:
        index = json.loads(path.read_text("utf-8-sig"))
        if index["format"] != _FORMAT:
            raise ArgumentValueError(f"{path} has format {index['format']!r}, and this release reads {_FORMAT}")
        shapes = list(map(tuple, index["tables"]))
        files = [_File(folder / e["file"], e["file"], int(e["table"]), range(*e["rows"])) for e in index["files"]]
    except Refusal:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ArgumentValueError(f"{path} is missing, or is no index that save_shards wrote: {error!r}") from None
    if shapes != list(plan.shapes):
        raise ArgumentValueError(f"{path} is for the tables {shapes!r:.200}, and the layer has {plan.shapes!r:.200}")
    counts = [0] * len(shapes)
    for file in files:
        is_named = file.name.endswith(_file_name(file.table, file.rows)) and file.table in range(len(shapes))
        if not (is_named and file.rows and 0 <= file.rows.start <= file.rows[-1] < shapes[file.table][0]):
            raise ArgumentValueError(f"{path} lists {file.name} with the wrong table or rows")
        counts[file.table] += len(file.rows)
    if short := [table for table, (height, _) in enumerate(shapes) if counts[table] != height]:
        raise ArgumentValueError(f"{path} does not list all the rows of table {short[0]}")
    return files


def _check(file: _File, own: Tensors) -> None:
    wanted = {key: [len(file.rows), *value.shape[1:]] for key, value in own.by_row.items()}
    with file.opened() as stored:
        for key, shape in (wanted | {key: list(value.shape) for key, value in own.whole.items()}).items():
            if key not in stored.keys() or stored.get_slice(key).get_shape() != shape:  # noqa: SIM118
                raise ArgumentValueError(
                    f"{file.path} has no {key!r} of shape {shape}, only {stored.keys()}: "
                    "was it saved with this optimizer?"
                )


@paddle.no_grad()
def _read(file: _File, rows: range, own: Tensors) -> None:
    theirs = np.arange(file.rows.start, file.rows.stop, file.rows.step)
    places, strays = np.divmod(theirs - rows.start, rows.step)
    wanted = np.flatnonzero(strays == 0)
    with file.opened() as stored:
        for key, target in own.whole.items():
            target.set_value(as_dtype(paddle.to_tensor(stored.get_tensor(key)), dtype_of(target)))
        for key, target in own.by_row.items() if wanted.size else ():
            values = paddle.to_tensor(stored.get_tensor(key)[wanted].reshape(wanted.size, -1), place=target.place)
            matrix = viewed_as(target, [len(rows), values.shape[1]])
            set_rows(matrix, paddle.to_tensor(places[wanted]), values)
            if not shares_memory(matrix, target):  # A device that lacks the kernel leaves its result on the CPU.
                viewed_as(target, matrix.shape).copy_(moved_to(matrix, target.place), True)
            declare_write(target)


def load(folder: Path, plan: Plan, tables_of: Callable[[], dict[int, Tensors]]) -> None:
    """Nothing changes unless every rank's files are there, and fit."""
    needed: list[tuple[_File, range, Tensors]] = []

    def prepare() -> None:
        files, tables = _read_index(folder, plan), tables_of()
        needed.extend((file, rows, tables[file.table]) for file in files if (rows := plan.rows(file.table)))
        for file, _, own in needed:
            _check(file, own)

    with _alone_in(folder, plan):
        _on_every_rank(plan, prepare)
        _on_every_rank(plan, lambda: [_read(*each) for each in needed])
