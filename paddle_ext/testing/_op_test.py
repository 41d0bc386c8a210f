"""OpTest: checks an op's outputs against arrays, and its gradients against central differences."""

from __future__ import annotations

import inspect
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._checks import HALF_PRECISION
from .._errors import ArgumentValueError
from .._paddle.tensors import dtype_of, gradient_of, height_of

# By dtype: check_output's tolerance, check_grad's, and the step of the differences.
_OUTPUT_TOLERANCE = {"float64": 1e-9, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
_GRAD_TOLERANCE = {"float64": 1e-6, "float32": 5e-3, "float16": 5e-3}
_STEP = {"float64": 1e-6, "float32": 5e-3, "float16": 5e-2}


def _to_array(value: Tensor) -> np.ndarray:
    if value.is_selected_rows():
        dense = np.zeros([height_of(value), *value.shape[1:]])
        np.add.at(dense, value.rows(), value.numpy())
        return dense
    return np.asarray((value.astype("float32") if dtype_of(value) in HALF_PRECISION else value).numpy())


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _assert_within(
    what: str, actual: np.ndarray, wanted: np.ndarray, errors: np.ndarray, limit: float, source: str
) -> None:
    errors = np.where(np.isnan(errors), np.inf, errors)
    if errors.size and errors.max() > limit:
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise AssertionError(
            f"{what} differs at index {index}: the op gives {actual[index]:.9g}, {source} {wanted[index]:.9g} "
            f"(error {errors[index]:.3g}, allowed {limit:.3g})"
        )


class OpTest(unittest.TestCase):
    """A test case for one operator. Set the attributes, then call `check_output` or `check_grad`.

    Attributes:
        python_api: The function under test. It returns a tensor or a sequence of them.
        inputs: Arrays by name. They are passed by keyword if the function has parameters of those names, and
            otherwise in order.
        attrs: Further keyword arguments.
        outputs: The expected arrays by name, in the order returned. A sparse output is compared by its values.

    Examples:
        >>> class TestSquare(paddle_ext.testing.OpTest):
        ...     def runTest(self):
        ...         x = np.linspace(-1, 1, 12)
        ...         self.python_api, self.inputs, self.outputs = paddle.square, {"x": x}, {"out": x * x}
        ...         self.check_output()
        ...         self.check_grad(["x"], "out")
        >>> TestSquare().run().wasSuccessful()
        True
    """

    python_api: Callable[..., Any]
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    attrs: Mapping[str, Any] = {}

    def _call(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # A plain function stored on the class would otherwise be bound as a method.
        function = inspect.getattr_static(self, "python_api")
        if not inspect.isfunction(function) or next(iter(inspect.signature(function).parameters), "") == "self":
            function = self.python_api
        try:
            inspect.signature(function).bind_partial(**tensors)
        except (TypeError, ValueError):
            results = function(*tensors.values(), **self.attrs)
        else:
            results = function(**tensors, **self.attrs)
        results = list(results) if isinstance(results, (list, tuple)) else [results]
        if len(results) < len(self.outputs):
            raise AssertionError(f"expected the outputs {list(self.outputs)}, but the op returned {len(results)}")
        return {name: out.values() if out.is_sparse() else out for name, out in zip(self.outputs, results)}

    def _tensors(self, arrays: Mapping[str, Any], differentiable: Sequence[str] = ()) -> dict[str, Tensor]:
        return {
            name: None if array is None else paddle.to_tensor(array, stop_gradient=name not in differentiable)
            for name, array in arrays.items()
        }

    def check_output(self, atol: float | None = None, rtol: float | None = None) -> None:
        """Compares the op's results with `outputs`. The default tolerances suit each result's dtype.

        Examples:
            >>> case = paddle_ext.testing.OpTest()
            >>> case.python_api, case.inputs, case.outputs = paddle.abs, {"x": np.array([-2.0])}, {"out": [2.0]}
            >>> case.check_output()
        """
        for name, result in self._call(self._tensors(self.inputs)).items():
            actual, wanted = _to_array(result).astype(np.float64), np.asarray(self.outputs[name], np.float64)
            if actual.shape != wanted.shape:
                raise AssertionError(f"output {name!r} has shape {actual.shape}, expected {wanted.shape}")
            absolute, relative = (_OUTPUT_TOLERANCE.get(dtype_of(result), 0) if t is None else t for t in (atol, rtol))
            with np.errstate(invalid="ignore"):
                excess = np.abs(actual - wanted) - relative * np.abs(wanted)
            equal = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
            _assert_within(f"output {name!r}", actual, wanted, np.where(equal, 0, excess), absolute, "expected")

    def check_grad(
        self,
        inputs_to_check: str | Sequence[str],
        output_names: str | Sequence[str],
        max_relative_error: float | None = None,
        user_defined_grad_outputs: Sequence[Any] | None = None,
    ) -> None:
        """Compares the gradient of Σ out·r with central differences, for a seeded random r.

        A plain sum would prove nothing about an op, such as BatchNorm, whose outputs' sum is constant.
        The differences are taken in float64 if the op accepts it. An error is relative to the numeric gradient's
        element, or to a tenth of its largest element if that is more.

        Args:
            max_relative_error: By default 1e-6 in float64 and 5e-3 otherwise.
            user_defined_grad_outputs: An r for each of `output_names`.

        Examples:
            >>> case = paddle_ext.testing.OpTest()
            >>> case.python_api, case.inputs, case.outputs = paddle.exp, {"x": np.zeros(3)}, {"out": np.ones(3)}
            >>> case.check_grad("x", "out")
        """
        checked, chosen = _names(inputs_to_check), _names(output_names)
        for names, known, kind in ((checked, self.inputs, "inputs"), (chosen, self.outputs, "outputs")):
            if not names or not set(names) <= set(known):
                raise ArgumentValueError(f"check_grad: {names} must be some of the {kind} {list(known)}")
        tensors = self._tensors(self.inputs, checked)
        results = self._call(tensors)
        generator = np.random.default_rng(0)
        given = user_defined_grad_outputs
        given = [given] if isinstance(given, np.ndarray) and len(chosen) == 1 else given
        if given is None:
            given = [generator.standard_normal(results[name].shape) for name in chosen]
        if len(given) != len(chosen):
            raise ArgumentValueError(
                f"check_grad: user_defined_grad_outputs has {len(given)} arrays for the outputs {chosen}"
            )
        seeds = [paddle.to_tensor(r).astype(results[n].dtype).reshape(results[n].shape) for n, r in zip(chosen, given)]
        live = [(results[name], seed) for name, seed in zip(chosen, seeds) if not results[name].stop_gradient]
        if live:
            paddle.autograd.backward(*map(list, zip(*live)))

        factors = {name: _to_array(seed).astype(np.float64) for name, seed in zip(chosen, seeds)}
        arrays = self._widest_inputs()
        for name in checked:
            numeric, gradient = self._differences(arrays, name, factors), gradient_of(tensors[name])
            analytic = np.zeros_like(numeric) if gradient is None else _to_array(gradient)
            if analytic.shape != numeric.shape:
                raise AssertionError(
                    f"the gradient of input {name!r} has shape {analytic.shape}, expected {numeric.shape}"
                )
            limit = _GRAD_TOLERANCE[dtype_of(tensors[name])] if max_relative_error is None else max_relative_error
            scale = np.maximum(np.abs(numeric), np.abs(numeric).max(initial=0) / 10 or 1)
            what = f"the gradient of input {name!r}"
            _assert_within(
                what, analytic, numeric, np.abs(analytic - numeric) / scale, limit, "central differences give"
            )

    def _widest_inputs(self) -> dict[str, Any]:
        arrays = {name: None if value is None else np.array(value) for name, value in self.inputs.items()}
        wide = {
            name: a.astype(np.float64) if a is not None and a.dtype.kind == "f" else a for name, a in arrays.items()
        }
        try:
            results = self._call(self._tensors(wide))
        except Exception:  # Paddle reports an unsupported dtype as any of several exceptions.
            return arrays
        narrowed = any(dtype_of(result) in ("float32", *HALF_PRECISION) for result in results.values())
        return arrays if narrowed else wide

    def _differences(self, arrays: dict[str, Any], name: str, factors: Mapping[str, np.ndarray]) -> np.ndarray:
        array = arrays[name]
        step, numeric = _STEP[array.dtype.name], np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            centre, sides = array[index], []
            for sign in (1, -1):
                array[index] = centre + sign * step
                results = self._call(self._tensors(arrays))
                sides.append((float(array[index]), {n: _to_array(results[n]).astype(np.float64) for n in factors}))
            array[index] = centre
            (high, above), (low, below) = sides
            change = sum(((above[n] - below[n]) * r).sum() for n, r in factors.items())
            numeric[index] = change / (high - low) if high != low else 0
        return numeric
