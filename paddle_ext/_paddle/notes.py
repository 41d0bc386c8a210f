"""Attaching our own facts to tensors."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from paddle import Tensor

_T = TypeVar("_T")


class Notes(Generic[_T]):
    """A note for each of some live tensors. Graph values take no attributes, nor do Paddle 2.6's tensors."""

    def __init__(self) -> None:
        self._by_id: dict[int, _T] = {}

    def get(self, tensor: Tensor | None) -> _T | None:
        return self._by_id.get(id(tensor))

    def set(self, tensor: Tensor, note: _T) -> _T:
        if id(tensor) not in self._by_id:
            weakref.finalize(tensor, self._by_id.pop, id(tensor), None).atexit = False
        self._by_id[id(tensor)] = note
        return note

    def discard(self, tensor: Tensor | None) -> None:
        self._by_id.pop(id(tensor), None)
