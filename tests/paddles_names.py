"""Compares every function and class attribute of Paddle's before and after. It does not import paddle_ext."""

import operator
import sys
from types import ModuleType

import paddle
import paddle.jit.sot.utils.paddle_api_config

_ABSENT = object()


def snapshot():
    """The attributes of each of Paddle's modules, and of each class in them."""
    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == "paddle"]
    values = [value for module in modules for value in vars(module).values()]
    classes = [value for value in values if isinstance(value, type) and "paddle" in repr(value)]
    return {owner: dict(vars(owner)) for owner in (*modules, *classes, paddle.Tensor)}


def _is_code(value):
    """Counters and flags change as Paddle runs, and importing a submodule adds its name."""
    kinds = (classmethod, staticmethod, property, set)
    return (callable(value) or isinstance(value, kinds)) and not isinstance(value, ModuleType)


def changed_since(before):
    """The owner and name of each attribute that was added, replaced or removed."""
    return {
        (owner, name)
        for owner, old in before.items()
        for name in {*old, *vars(owner)}
        if (pair := (old.get(name, _ABSENT), vars(owner).get(name, _ABSENT)))[0] is not pair[1]
        and any(map(_is_code, pair))
    }


def located(paths):
    """Dotted names within `paddle`, in the form that `changed_since` gives."""
    parts = [path.rpartition(".") for path in paths]
    return {(operator.attrgetter(owner)(paddle), name) for owner, _, name in parts}
