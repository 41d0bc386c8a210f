"""Numeric checks for operators, ours or your own."""

from ._op_test import OpTest

__all__ = ["OpTest"]
