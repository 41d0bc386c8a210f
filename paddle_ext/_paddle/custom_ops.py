"""Loading and calling custom ops."""

from __future__ import annotations

import paddle
from paddle.base import core
from paddle.utils.cpp_extension import extension_utils

from .version import PADDLE_VERSION

register_ops = extension_utils.load_op_meta_info_and_register_op
# Takes the op's name, its inputs and then its attributes. A missing one crashes the process.
run_custom_op = paddle._C_ops._run_custom_op if PADDLE_VERSION >= (3, 0) else core.eager._run_custom_op
# Paddle 2.6 corrupts memory when a custom op meets a sparse tensor, and only 3.3 is known not to.
CUSTOM_OPS_TAKE_SPARSE = PADDLE_VERSION >= (3, 3)
