"""One call of a sparse convolution of any kind and rank: its checks, its sites, and running it."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ... import _checks
from ..._errors import ArgumentValueError
from ..._ops import sparse_block
from ..._ops.sparse_conv import Kind, NeighbourMap
from ..._paddle.amp import auto_cast, half_dtype
from ..._paddle.tensors import dtype_of
from .. import _object, _sites
from ._window import Window, window_of


def checked_groups(groups: Any, **channels: int) -> int:
    count = _checks.integer("groups", groups, 1)
    for name, size in channels.items():
        if size % count:
            raise ArgumentValueError(f"groups must divide {name}, got groups = {groups} and {name} = {size}")
    return count


class Convolution:
    """`regular`, `submanifold` or `transposed` finds the output's sites, and then `run` gives the output."""

    _kind: Kind
    _onto: _sites.Sites
    _neighbours: NeighbourMap

    def __init__(self, x: Any, weight: Tensor, bias: Tensor | None, groups: int, window: Window) -> None:
        """`weight` must have the window's kernel, and `groups` divide its channels."""
        shape, self._groups, self._window = weight.shape, groups, window
        sites, values = _object.unpack("x", x, [window.layout], shape[-2] * groups)
        self._sites = sites if sites.on_cpu and weight.place.is_cpu_place() else sites.beside(weight)
        if half_dtype("sparse_conv"):
            values, weight, bias = (auto_cast("sparse_conv", value) for value in (values, weight, bias))
        self.dtype = _checks.tensor("weight", weight, [dtype_of(values)])
        if bias is not None:
            _checks.tensor("bias", bias, [self.dtype])
            _checks.shape("bias", bias, shape[-1:], "weight")
        self._operands, self.weight = (values, weight, bias), weight

    @classmethod
    def checked(cls, layout: str, x: Any, weight: Any, bias: Any, groups: Any, *window: Any) -> Convolution:
        """`window` is the stride, padding and dilation."""
        _checks.tensor("weight", weight, _checks.ALL_FLOATS)
        _checks.shape(
            "weight", weight, [*(f"k{axis}" for axis in layout[1:-1]), "in_channels / groups", "out_channels"]
        )
        *kernel, _, channels = weight.shape
        if min(weight.shape) < 1:
            raise ArgumentValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        return cls(x, weight, bias, checked_groups(groups, out_channels=channels), window_of(layout, kernel, *window))

    def regular(self) -> Convolution:
        geometry = self._window.from_fine(self._sites.grid)
        self._kind, self._onto = "regular", self._sites.output_sites(geometry, transposed=False)
        self._neighbours = self._sites.map_to(self._onto, geometry)
        return self

    def submanifold(self) -> Convolution:
        self._kind, self._onto = "submanifold", self._sites
        self._neighbours = self._sites.map_to(self._sites, self._window.centred(self._sites.grid))
        return self

    def transposed(self, output_padding: Any, like: Tensor | None) -> Convolution:
        coarse, extra = self._sites, self._window.checked_output_padding(output_padding)
        if like is None:
            geometry = self._window.from_coarse(coarse.grid, extra)
            fine = coarse.output_sites(geometry, transposed=True)
        else:
            fine = _object.unpack("like", like, [self._window.layout])[0].beside(self.weight)
            geometry = self._window.from_fine(fine.grid)
            if geometry.coarse != coarse.grid:
                grids = f"{list(fine.grid)}, which convolves to {list(geometry.coarse)}"
                raise ArgumentValueError(f"like has the grid {grids} and not to x's {list(coarse.grid)}")
        self._kind, self._onto, self._neighbours = "transposed", fine, fine.map_to(coarse, geometry)
        return self

    def run(self, then: sparse_block.Epilogue | None = None) -> _object.Unpacked:
        if then is None:
            values = self._neighbours.convolve(*self._operands, self._kind, self._groups)
        else:
            values = sparse_block.block(self._neighbours, *self._operands, self._kind, self._groups, then)
        return _object.Unpacked(self._onto, values, from_kernel=True)
