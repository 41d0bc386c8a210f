"""Reading the checkpoints of models that were trained with spconv and PyTorch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from .. import _checks
from .._entry import named
from .._errors import ArgumentTypeError, ArgumentValueError
from .._paddle.layers import sublayer_at
from .._paddle.tensors import is_tensor
from .nn._conv_layers import ConvLayer

_OUR_NAMES = {"running_mean": "_mean", "running_var": "_variance", "weight": "_weight"}  # The last is PReLU's.
_COUNTERS = ("num_batches_tracked", "max_num_voxels_during_training")


def _as_array(key: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # NumPy has no bfloat16, and reads neither a GPU nor a tensor that needs a gradient.
        value = value.detach().cpu()
        value = (value.astype("float64") if is_tensor(value) else value.double()).numpy()
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind not in "fiu":
        raise ArgumentTypeError(f"state_dict[{key!r}] must be an array or tensor of numbers, got {value!r:.60}")
    return np.asarray(value)


def _our_key(key: str, ours: Mapping[str, Any]) -> str:
    path, dot, name = key.rpartition(".")
    return key if key in ours else path + dot + _OUR_NAMES.get(name, name)


def _in_our_layout(key: str, theirs: np.ndarray, owner: Layer, name: str, shape: list[int], version: int) -> np.ndarray:
    axes = list(range(len(shape)))  # Ours, in their order.
    if name == "weight" and (isinstance(owner, paddle.nn.Linear) or (isinstance(owner, ConvLayer) and version == 2)):
        axes = axes[-1:] + axes[:-1]
    wanted = [shape[axis] for axis in axes]
    if list(theirs.shape) != wanted:
        raise ArgumentValueError(
            f"state_dict[{key!r}] must have shape {wanted} to fit {type(owner).__name__}, got {list(theirs.shape)}"
        )
    # spconv runs a kernel of one tap as a matrix product, and reads that weight's memory as [in, out].
    if isinstance(owner, ConvLayer) and math.prod(shape[:-2]) == 1 and (owner._subm or set(owner._stride) == {1}):
        return theirs.reshape(shape)
    return theirs.transpose(np.argsort(axes))


@named("load_spconv")
def load_spconv(
    model: Layer, state_dict: Mapping[str, Any], *, prefix: str = "", strict: bool = True, version: int = 2
) -> tuple[list[str], list[str]]:
    """Fills a model from the `state_dict` of the same network in spconv, whose layers have the same names.

    It converts sparse convolutions, BatchNorms, Linears and PReLUs. Anything else is copied as it is, which suits
    dense convolutions and LayerNorms. A shape that does not fit is a ValueError, and nothing changes.

    Args:
        state_dict: NumPy arrays or torch tensors, by key.
        prefix: Reads only the keys under it, such as a detector's "backbone_3d".
        strict: Whether a missing or unused key is a ValueError.
        version: spconv's. In version 1 a weight is `[kD, kH, kW, in, out]`, and in 2 `[out, kD, kH, kW, in]`.

    Returns:
        The model's keys that `state_dict` lacks, and its keys under `prefix` that the model lacks.

    Examples:
        >>> model = paddle_ext.sparse.nn.Sequential(paddle_ext.sparse.nn.SubmConv3D(4, 16, 3, bias_attr=False))
        >>> paddle_ext.sparse.load_spconv(model, {"0.weight": np.ones((16, 3, 3, 3, 4))})
        ([], [])
        >>> model[0].weight.mean().item()
        1.0
    """
    if not isinstance(model, Layer):
        raise ArgumentTypeError(f"model must be a Layer, got {type(model).__name__}")
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
    if not isinstance(prefix, str):
        raise ArgumentTypeError(f"prefix must be a string, got {prefix!r}")
    strict, version = _checks.flag("strict", strict), _checks.integer("version", version, 1, 2)
    start = prefix.removesuffix(".") + "." if prefix else ""
    ours, their_keys = model.state_dict(), {}
    for key in state_dict:
        if str(key).startswith(start) and str(key).rpartition(".")[2] not in _COUNTERS:
            their_keys[_our_key(str(key).removeprefix(start), ours)] = key
    missing, unused = (
        [key for key in ours if key not in their_keys],
        [k for o, k in their_keys.items() if o not in ours],
    )
    if strict and (missing or unused):
        raise ArgumentValueError(f"state_dict lacks the model's {missing}, and the model lacks its {unused}")

    loaded = []
    for key, target in ours.items():
        if key in their_keys:
            *path, name = key.split(".")
            owner, theirs = sublayer_at(model, path), their_keys[key]
            array = _in_our_layout(
                theirs, _as_array(theirs, state_dict[theirs]), owner, name, list(target.shape), version
            )
            loaded.append(
                (key, paddle.to_tensor(np.array(array, order="C"), place=paddle.CPUPlace()).astype(target.dtype))
            )
    model.set_state_dict({**ours, **dict(loaded)})
    return missing, unused
