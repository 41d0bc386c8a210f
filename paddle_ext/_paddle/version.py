"""Which Paddle is installed."""

from __future__ import annotations

import importlib.metadata
import re

import paddle

_RELEASE = tuple(int(part) for part in re.findall(r"\d+", paddle.__version__)[:2])
# Paddle's development builds call themselves 0.0.0.
PADDLE_VERSION = _RELEASE if _RELEASE > (0, 0) else (9, 9)
# For the branches in custom_ops/bridge.
VERSION_FLAG = f"-DPADDLE_EXT_PADDLE_VERSION={100 * PADDLE_VERSION[0] + PADDLE_VERSION[1]}"


def build_name() -> str:
    """Differs between any two builds of Paddle."""
    return f"{paddle.__version__}-{paddle.version.commit[:8]}-{'gpu' if paddle.is_compiled_with_cuda() else 'cpu'}"


def paddle_architectures() -> list[int]:
    """The CUDA architectures that this Paddle has code for, as in 86, or [] if it does not say."""
    listed: object = getattr(paddle.version, "cuda_archs", list)()
    return [int(architecture) for architecture in listed] if isinstance(listed, list) else []


def distributions() -> list[str]:
    """The installed distributions that provide `paddle`, the one that is imported first."""
    names = ["paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu", "paddlepaddle-dcu"]
    installed = [name for name in names if any(importlib.metadata.distributions(name=name))]
    return sorted(installed, key=lambda name: (name == "paddlepaddle-gpu") != paddle.is_compiled_with_cuda())
