"""Attaching our own facts to tensors."""

from __future__ import annotations

import functools
import weakref
from typing import Generic, TypeVar

from paddle import Tensor

_T = TypeVar("_T")


class WeakTensorMap(Generic[_T]):
    """A note for each of some live tensors. Graph values take no attributes, nor do Paddle 2.6's tensors."""

    def __init__(self) -> None:
        # A weak reference's callback runs only while the reference itself lives.
        self._by_id: dict[int, tuple[_T, weakref.ref[Tensor]]] = {}

    def get(self, tensor: Tensor | None) -> _T | None:
        entry = self._by_id.get(id(tensor))
        return entry[0] if entry else None

    def set(self, tensor: Tensor, note: _T) -> _T:
        self._by_id[id(tensor)] = note, weakref.ref(tensor, functools.partial(self._by_id.pop, id(tensor)))
        return note

    def discard(self, tensor: Tensor | None) -> None:
        self._by_id.pop(id(tensor), None)
