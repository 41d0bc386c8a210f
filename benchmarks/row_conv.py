"""RowConv. The peers run it as a depthwise convolution, PyTorch in its faster channels-last layout."""

from __future__ import annotations

from typing import Any

from case import Framework, Step, case, noise


def convolve(contender: str, framework: Framework, x: Any, weight: Any, complete_only: bool = False) -> Any:
    F, (taps, channels) = framework.functional, weight.shape
    padding = 0 if complete_only else taps - 1
    if contender == "ours":
        return F.row_conv(x, weight)
    if contender == "paddle":
        return F.conv1d(x.transpose([0, 2, 1]), weight.T.unsqueeze(1), padding=[0, padding], groups=channels).transpose(
            [0, 2, 1]
        )
    frames = F.pad(x, (0, 0, 0, padding)).transpose(1, 2).unsqueeze(2)
    return F.conv2d(frames, weight.T[:, None, None], groups=channels).squeeze(2).transpose(1, 2)


def offline(contender: str, shape: tuple[int, int, int], taps: int, train: bool) -> Step:
    framework = Framework(contender)
    x, weight = framework.tensor(noise(*shape), train), framework.tensor(noise(taps, shape[2]), train)
    upstream = framework.tensor(noise(*shape, seed=1))
    if train:
        return lambda: framework.gradients(
            framework.loss(convolve(contender, framework, x, weight), upstream), [x, weight]
        )
    return lambda: [convolve(contender, framework, x, weight)]


def push(contender: str, streams: int, frames: int, channels: int, taps: int) -> Step:
    framework = Framework(contender)
    shapes = (streams, taps - 1, channels), (streams, frames, channels), (taps, channels)
    history, chunk, weight = (framework.tensor(noise(*shape)) for shape in shapes)
    if contender == "ours":
        import paddle_ext

        layer = paddle_ext.nn.RowConv(channels, taps - 1)
        layer.weight.set_value(weight)
        layer.weight.trainable = False
        return lambda: layer.push(chunk, history)

    def step() -> list[Any]:
        joined = framework.module.concat([history, chunk], 1)
        if frames == 1:
            return [(joined * weight).sum(1, keepdim=True), joined[:, 1:]]
        return [convolve(contender, framework, joined, weight, complete_only=True), joined[:, frames:]]

    return step


PEERS = ("paddle", "torch")
CASES = [
    *(
        case(f"row_conv.{task}.{shape[2]}", f"{list(shape)}, {taps} taps", offline, PEERS, shape, taps, task == "train")
        for task in ("forward", "train")
        for shape, taps in (((16, 300, 1024), 20), ((32, 500, 161), 41), ((16, 300, 800), 3), ((32, 500, 165), 4))
    ),
    case("row_conv.small", "[1, 32, 1024], 20 taps", offline, PEERS, (1, 32, 1024), 20, False),
    case("row_conv.push.frame", "one frame of 1024, 20 taps", push, PEERS, 1, 1, 1024, 20),
    case("row_conv.push.streams", "128 streams of 4 such frames", push, PEERS, 128, 4, 1024, 20),
]
