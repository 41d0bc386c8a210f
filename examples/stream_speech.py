"""A small DeepSpeech2-style recogniser (a one-way GRU, RowConv, CTC) that then decodes a WAV file chunk by chunk.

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

import paddle_ext

SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
ALPHABET = "_ 'abcdefghijklmnopqrstuvwxyz"  # The first is CTC's blank.
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WIDTH, LOOKAHEAD, BATCH = 160, 6, 8
CHUNK = audio.RATE // 5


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
            frames = audio.to_frames(audio.read_wav(path))[0]
            if 0 < len(text) < 0.8 * len(frames) and len(frames) < 400:
                clips.append(Clip(path, frames, text))
    return clips


def spell(best: list[int]) -> str:
    return "".join(ALPHABET[letter] for letter, _ in itertools.groupby(best) if letter)


class Recogniser(nn.Layer):
    def __init__(self, lookahead: int) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Linear(audio.FRAME_WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(), nn.Dropout(0.1))
        self.rnn = nn.GRU(WIDTH, WIDTH)
        self.lookahead = paddle_ext.nn.RowConv(WIDTH, lookahead, "relu")
        self.head = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, len(ALPHABET))
        )

    def forward(self, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.head(self.lookahead(self.rnn(self.front(frames))[0], lengths))

    def letters(self, hidden: Tensor) -> list[int]:
        return self.head(hidden)[0].argmax(-1).tolist() if hidden.shape[1] else []

    def decode(self, frames: np.ndarray) -> str:
        return spell(self(paddle.to_tensor(frames[None]))[0].argmax(-1).tolist())

    def decode_stream(self, samples: np.ndarray) -> Iterator[str]:
        """The text so far, after each chunk and after the end."""
        pending, memory, state, best = samples[:0], None, self.lookahead.initial_state(1), []
        for start in range(0, len(samples), CHUNK):
            frames, pending = audio.to_frames(np.concatenate([pending, samples[start : start + CHUNK]]))
            if len(frames):
                hidden, memory = self.rnn(self.front(paddle.to_tensor(frames[None])), memory)
                ready, state = self.lookahead.step(hidden, state)
                best += self.letters(ready)
            yield spell(best)
        yield spell(best + self.letters(self.lookahead.flush(state)))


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
    parser.add_argument("wav", nargs="?", type=Path, help="the file to decode; by default, a held-out prompt")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--plot", type=Path, default=Path("output/stream_speech.png"))
    options = parser.parse_args()
    own = audio.read_wav(options.wav) if options.wav else None  # Before training, so that a bad file fails at once.
    clips = prompts()
    held_out, known = clips[::10], [clip for place, clip in enumerate(clips) if place % 10]
    print(f"{len(known)} prompts to train on and {len(held_out)} held out")

    figure = common.new_figure()
    axes = figure.subplots()
    for lookahead in (0, LOOKAHEAD):
        title, model = f"{30 * lookahead} ms of lookahead", Recogniser(lookahead)
        losses = fit(title, model, known, options.steps)
        errors = sum(edit_distance(model.decode(clip.frames), clip.text) for clip in held_out) / sum(
            len(clip.text) for clip in held_out
        )
        print(f"{title}: held-out character error {errors:.1%} (saying nothing scores 100%)")
        axes.plot(np.convolve(losses, np.ones(50) / 50, "valid"), label=f"{title}: {errors:.0%} held-out error")
    axes.set(xlabel="step", ylabel="CTC loss per letter", yscale="log")
    axes.legend()
    common.save_figure(figure, options.plot)

    shown = min(held_out, key=lambda clip: abs(len(clip.text) - 50))
    samples = audio.read_wav(shown.path) if own is None else own
    print(f"\nDecoding {options.wav or repr(shown.text)} in chunks of 200 ms")
    streamed = ""
    with paddle.no_grad():
        for chunk, text in enumerate(model.decode_stream(samples), 1):
            if text != streamed:
                print(f"  {chunk * 0.2:5.1f} s  {text[-100:]}")
            streamed = text
        offline = model.decode(audio.to_frames(samples)[0])
    print(f"streamed: {streamed!r}\noffline:  {offline!r}")
    print("The same text" if streamed == offline else "The texts differ")


if __name__ == "__main__":
    common.run(main)
