"""Paddle keys an optimizer's state by its parameters' names, so a table's name must not depend on where it is held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor

_NAMES = "_paddle_ext_names"


class _Names(NamedTuple):
    sharded: str
    unsharded: str
    by_place: str  # Version 0.2.0 numbered a sharded table by its place among its rank's.


def name_tables(layer: str, tables: Sequence[Tensor | None], sharded: bool) -> None:
    """For those of a layer's tables that the user did not name. None is one on another rank."""
    held = [(number, table) for number, table in enumerate(tables) if table is not None]
    for place, (number, table) in enumerate(held):
        names = _Names(f"{layer}.table_{number}", f"{layer}.w_{number}", f"{layer}.w_{place}")
        setattr(table, _NAMES, names)
        table.name = names.sharded if sharded else table.name


def with_present_names(state: dict[str, Any], parameters: Sequence[Tensor]) -> dict[str, Any]:
    """The keys go by place if they name exactly this rank's places. An unsharded layer's name more tables."""
    by_layer: dict[str, list[tuple[str, _Names]]] = {}
    for table in parameters:
        if table.name in (names := getattr(table, _NAMES, ()))[:2] and not table.stop_gradient:
            by_layer.setdefault(table.name.rpartition(".")[0], []).append((table.name, _Names(*names)))
    for layer, tables in by_layer.items():
        prefix, keys = f"{layer}.w_", [*state, *state.get("master_weights", ())]
        stored = {prefix + key.removeprefix(prefix).partition("_")[0] for key in keys if key.startswith(prefix)}
        by_place = stored <= {names.by_place for _, names in tables}
        present = {names.by_place if by_place else names.unsharded: name for name, names in tables}
        present |= {names.sharded: name for name, names in tables}
        if changed := {old: new for old, new in present.items() if old != new}:
            state = _renamed(state, changed)
    return state


def _renamed(state: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    def rename(key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in names.items() if f"{key}_".startswith(f"{old}_")), key)

    renamed = {rename(key): value for key, value in state.items()}
    if "master_weights" in state:  # Their own names key their moments.
        renamed["master_weights"] = {rename(key): value.detach() for key, value in state["master_weights"].items()}
        for new, old in zip(renamed["master_weights"].values(), state["master_weights"].values()):
            new.name = rename(old.name)
    return renamed
