"""Which Paddle is installed. A library is only ever loaded into the Paddle that it was built against."""

from __future__ import annotations

import importlib.metadata
import os
import re

import paddle

_RELEASE = tuple(int(part) for part in re.findall(r"\d+", paddle.__version__)[:2])
# Paddle's development builds call themselves 0.0.0.
PADDLE_VERSION = _RELEASE if _RELEASE > (0, 0) else (9, 9)


def wants_cuda() -> bool:
    return os.environ.get("PADDLE_EXT_CUDA") == "1"


def library_name(cuda: bool) -> str:
    flavour = "gpu" if paddle.is_compiled_with_cuda() else "cpu"
    return f"ops-{paddle.__version__}-{paddle.version.commit[:8]}-{flavour}{'-cuda' if cuda else ''}.so"


def paddle_distributions() -> list[str]:
    """The installed distributions that provide `paddle`, the one that is imported first."""
    names = ["paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu", "paddlepaddle-dcu"]
    installed = [name for name in names if any(importlib.metadata.distributions(name=name))]
    return sorted(installed, key=lambda name: (name == "paddlepaddle-gpu") != paddle.is_compiled_with_cuda())
