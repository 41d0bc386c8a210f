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


def one_frame(contender: str, channels: int, taps: int) -> Step:
    framework = Framework(contender)
    state, chunk, weight = (
        framework.tensor(noise(*shape)) for shape in ((1, taps - 1, channels), (1, 1, channels), (taps, channels))
    )
    if contender == "ours":
        import paddle_ext

        layer = paddle_ext.nn.RowConv(channels, taps - 1)
        layer.weight.set_value(weight)
        layer.weight.trainable = False
        return lambda: layer.step(chunk, state)

    def step() -> list[Any]:
        frames = framework.module.concat([state, chunk], 1)
        return [(frames * weight).sum(1, keepdim=True), frames[:, 1:]]

    return step


PEERS = ("paddle", "torch")
CASES = [
    *(
        case(f"row_conv.{task}.{shape[2]}", f"{list(shape)}, {taps} taps", offline, PEERS, shape, taps, task == "train")
        for task in ("forward", "train")
        for shape, taps in (((16, 300, 1024), 20), ((32, 500, 161), 41), ((16, 300, 800), 3))
    ),
    case("row_conv.step", "one frame of 1024, 20 taps", one_frame, PEERS, 1024, 20),
]
