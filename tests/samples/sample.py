"""What the common tests know of an op."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Sample:
    op: str
    variant: str
    draw: Callable
    """(rng, large) -> arrays by name. Large inputs are ragged, and big enough for several tasks."""
    call: Callable
    """Tensors by name -> a dense tensor, or a sparse one whose values are checked. If default to_static runs it
    eagerly it must not be a closure, in which tracing cannot resume."""
    oracle: Callable
    differentiable: tuple[str, ...]
    half_precision: bool = True
    captured: bool = False
    """Whether default to_static puts it in a graph."""

    def __str__(self):
        return f"{self.op}-{self.variant}"


def holding(layer, **tensors):
    """Makes a layer compute with these tensors in place of its own."""
    for name, value in tensors.items():
        layer._parameters[name] = value
    return layer
