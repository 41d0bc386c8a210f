"""Checked arguments, as the front end hands them to either back end."""

from __future__ import annotations

import math
from typing import NamedTuple

from paddle import Tensor

ADAGRAD_EPSILON = 1e-8


class Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: str = "sum"
    padding_idx: int | None = None
    include_last_offset: bool = False
    scale_grad_by_freq: bool = False
    max_norm: float = math.inf
    norm_type: float = 2.0


class RowGradient(NamedTuple):
    """A table's touched rows, each once and in ascending order, and their gradients."""

    rows: Tensor
    values: Tensor


class FusedStep(NamedTuple):
    optimizer: str
    learning_rate: float
    accumulators: list[Tensor]


class Groups(NamedTuple):
    """Rows grouped by site. Group g holds the rows members[offsets[g]:offsets[g + 1]]."""

    sites: Tensor
    group_of: Tensor
    members: Tensor
    offsets: Tensor


class Geometry(NamedTuple):
    """Along each axis, coarse site o meets fine site o·stride − padding + k·dilation under tap k."""

    fine: tuple[int, ...]
    coarse: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
