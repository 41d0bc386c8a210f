"""A small DeepSpeech2-style recogniser (a one-way GRU, two RowConvs, CTC) that then serves several WAVs at once.

It trains on Asterisk's English prompts (Allison Smith, CC BY-SA 3.0), which `make example-data` installs. They are
25 minutes of one voice, so expect it to spell by ear, and to do worse on yours.
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import audio
import common
import numpy as np
import paddle
from common import InputError
from paddle import Tensor, nn
from paddle.static import InputSpec

import paddle_ext

SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
ALPHABET = "_ 'abcdefghijklmnopqrstuvwxyz"  # The first is CTC's blank.
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WIDTH, STAGES, BATCH = 160, 2, 8
CHUNK, FUTURE = 7, 3  # Frames. Each stage looks that far ahead.


class Clip(NamedTuple):
    path: Path
    frames: np.ndarray
    text: str


def prompts() -> list[Clip]:
    if not (SOUNDS.exists() and TRANSCRIPTS.exists()):
        raise InputError(f"{SOUNDS} or its transcripts are missing: run `make example-data`")
    clips = []
    for name, said in re.findall(
        r"^([\w/-]+): (.*)$", gzip.decompress(TRANSCRIPTS.read_bytes()).decode(), re.MULTILINE
    ):
        path = SOUNDS / f"{name}.wav"
        if path.exists() and not re.search(r"[\[(<]|\d\d", said):  # Notes and long numbers are not what is heard.
            text = " ".join(
                re.findall(r"[a-z']+", re.sub(r"\d", lambda digit: f" {DIGITS[int(digit[0])]} ", said.lower()))
            )
            frames = audio.to_frames(audio.read_wav(path))
            if 0 < len(text) < 0.8 * len(frames) and len(frames) < 400:
                clips.append(Clip(path, frames, text))
    return clips


def spell(best: list[int]) -> str:
    return "".join(ALPHABET[letter] for letter, _ in itertools.groupby(best) if letter)


class Stage(nn.Layer):
    def __init__(self, future: int) -> None:
        super().__init__()
        self.conv = paddle_ext.nn.RowConv(WIDTH, future, bias_attr=True)
        self.then = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH), nn.ReLU())


class Recogniser(nn.Layer):
    def __init__(self, future: int) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Linear(audio.FRAME_WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(), nn.Dropout(0.1))
        self.rnn, self.future = nn.GRU(WIDTH, WIDTH), future
        self.stages = nn.LayerList([Stage(future) for _ in range(STAGES)])
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        hidden = self.rnn(self.front(frames))[0]
        for stage in self.stages:
            hidden = stage.then(stage.conv(hidden, lengths))
        return self.head(hidden)

    def decode(self, frames: np.ndarray) -> str:
        return spell(self(paddle.to_tensor(frames[None]))[0].argmax(-1).tolist())


class Step(nn.Layer):
    """One chunk of each of any number of streams. A new stream's memory and histories are zeros."""

    def __init__(self, model: Recogniser) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, frames: Tensor, start: Tensor, end: Tensor, memory: Tensor, histories: list[Tensor]
    ) -> list[Tensor]:
        """`start` is the chunk's place in its stream. `end` is the stream's length, or more while that is unknown."""
        hidden, memory = self.model.rnn(self.model.front(frames), memory.unsqueeze(0))
        times, state = start + paddle.arange(CHUNK), [memory.squeeze(0)]
        for stage, history in zip(self.model.stages, histories):
            is_real = ((times >= 0) & (times < end)).unsqueeze(2)
            hidden, history = stage.conv.push(paddle.where(is_real, hidden, paddle.zeros_like(hidden)), history)
            hidden, times = stage.then(hidden), times - self.model.future
            state.append(history)
        return [self.model.head(hidden).argmax(-1), *state]


class Stream:
    def __init__(self, samples: np.ndarray, future: int) -> None:
        self.frames, self.delay = audio.to_frames(samples), STAGES * future
        self.state = [np.zeros(WIDTH, "float32"), *np.zeros((STAGES, future, WIDTH), "float32")]
        self.letters: list[int] = []

    def next_inputs(self) -> list[np.ndarray]:
        chunk, bounds = self.frames[len(self.letters) :][:CHUNK], np.array([[len(self.letters)], [len(self.frames)]])
        return [np.pad(chunk, [(0, CHUNK - len(chunk)), (0, 0)]), *bounds, *self.state]

    def is_open(self) -> bool:
        return len(self.letters) < len(self.frames) + self.delay

    def text(self) -> str:
        return spell(self.letters[self.delay :][: len(self.frames)])


def serve(model: Recogniser, recordings: list[np.ndarray], prefix: Path) -> Iterator[list[str]]:
    """Each stream's text so far, after each call of the exported step. A new stream joins at every second call."""
    specs = [InputSpec([None, *a.shape], str(a.dtype)) for a in Stream(recordings[0], model.future).next_inputs()]
    paddle.jit.save(Step(model), str(prefix), [*specs[:-STAGES], specs[-STAGES:]])
    predict, streams = common.predictor(prefix), [Stream(samples, model.future) for samples in recordings]
    for call in itertools.count():
        if not any(stream.is_open() for stream in streams):
            return
        if active := [stream for stream in streams[: call // 2 + 1] if stream.is_open()]:
            outputs = predict(*map(np.stack, zip(*(stream.next_inputs() for stream in active))))
            for stream, letters, *state in zip(active, *outputs):
                stream.letters, stream.state = stream.letters + letters.tolist(), state
        yield [stream.text() for stream in streams]


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, letter in enumerate(a, 1):
        above, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (letter != other)))
    return row[-1]


def fit(title: str, model: Recogniser, clips: list[Clip], steps: int) -> list[float]:
    rng, by_length = np.random.default_rng(0), sorted(clips, key=lambda clip: len(clip.frames))

    def loss() -> Tensor:
        first = int(rng.integers(1 - BATCH, len(clips)))
        batch = by_length[max(0, first) : first + BATCH]
        frames = np.zeros((len(batch), len(batch[-1].frames), audio.FRAME_WIDTH), "float32")
        letters = np.zeros((len(batch), max(len(clip.text) for clip in batch)), "int32")
        for row, clip in enumerate(batch):
            frames[row, : len(clip.frames)] = (
                clip.frames + 0.15 * rng.standard_normal(clip.frames.shape) + 0.2 * rng.normal()
            )
            letters[row, : len(clip.text)] = list(map(ALPHABET.index, clip.text))
        lengths, counts = (
            paddle.to_tensor(sizes) for sizes in zip(*((len(clip.frames), len(clip.text)) for clip in batch))
        )
        logits = model(paddle.to_tensor(frames), lengths).transpose([1, 0, 2])
        return nn.functional.ctc_loss(logits, paddle.to_tensor(letters), lengths, counts)

    losses = common.train(title, common.adam(model, 3e-3, steps, grad_clip=nn.ClipGradByGlobalNorm(2.0)), steps, loss)
    model.eval()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wavs", nargs="*", type=Path, help="the files to decode; by default, held-out prompts")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture and the model")
    options = parser.parse_args()
    own = list(map(audio.read_wav, options.wavs))  # Before training, so that a bad file fails at once.
    clips = prompts()
    held_out, known = clips[::10], [clip for place, clip in enumerate(clips) if place % 10]
    print(f"{len(known)} prompts to train on and {len(held_out)} held out")

    figure = common.new_figure()
    axes = figure.subplots()
    for future in (0, FUTURE):
        title, model = f"{30 * STAGES * future} ms of lookahead", Recogniser(future)
        losses = fit(title, model, known, options.steps)
        errors = sum(edit_distance(model.decode(clip.frames), clip.text) for clip in held_out) / sum(
            len(clip.text) for clip in held_out
        )
        print(f"{title}: held-out character error {errors:.1%} (saying nothing scores 100%)")
        axes.plot(np.convolve(losses, np.ones(50) / 50, "valid"), label=f"{title}: {errors:.0%} held-out error")
    axes.set(xlabel="step", ylabel="CTC loss per letter", yscale="log")
    axes.legend()
    common.save_figure(figure, options.output / "stream_speech.png")

    shown = sorted(held_out, key=lambda clip: abs(len(clip.text) - 30))[:3]
    names = options.wavs or [repr(clip.text) for clip in shown]
    recordings = own or [audio.read_wav(clip.path) for clip in shown]
    print("\nServing", *names, f"in chunks of {30 * CHUNK} ms", sep="\n  ")
    for call, texts in enumerate(serve(model, recordings, options.output / "stream_speech"), 1):
        print(f"  {call * CHUNK * 0.03:5.1f} s", *(f"{text[-32:]:32}" for text in texts), sep=" | ")
    offline = [model.decode(audio.to_frames(samples)) for samples in recordings]
    print("Decoding each file whole gives", "the same texts" if texts == offline else f"other texts: {offline}")


if __name__ == "__main__":
    common.run(main)
