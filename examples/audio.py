"""Reads a WAV file, and turns samples into frames."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import soundfile
from common import InputError
from paddle.audio.functional import compute_fbank_matrix
from scipy.signal import resample_poly

RATE = 8000
WINDOW, HOP, BANDS, STACK = 200, 80, 32, 3
FRAME_WIDTH = BANDS * STACK
_MEL = compute_fbank_matrix(RATE, 256, BANDS, f_min=60).numpy().T


def read_wav(path: Path) -> np.ndarray:
    """Mono samples at RATE, with a peak of 1."""
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            samples, rate, log = sound.read(dtype="float32", always_2d=True), sound.samplerate, sound.extra_info
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is not a readable WAV file: {error.error_string}") from None
    # libsndfile reads what there is, and only logs the rest. A recorder that streams leaves a huge size on purpose.
    if (sizes := re.search(r"data : (\d+) \(should be (\d+)\)", log)) and int(sizes[2]) < int(sizes[1]) < 0x7FFF0000:
        raise InputError(f"{path} is truncated: it has {sizes[2]} of its {sizes[1]} bytes of sound")
    if len(samples) < rate / 20 or not np.isfinite(samples).all():
        raise InputError(f"{path} holds {len(samples)} samples, which are too few or not all finite")
    mono: np.ndarray = resample_poly((samples - samples.mean(0)).mean(1), RATE, rate)
    return mono / max(1e-4, np.abs(mono).max())


def to_frames(samples: np.ndarray) -> np.ndarray:
    """Log-mel frames of 30 ms."""
    count = max(0, (len(samples) - WINDOW) // HOP + 1) // STACK * STACK
    windows = samples[np.arange(count)[:, None] * HOP + np.arange(WINDOW)] * np.hanning(WINDOW)
    energies = np.log(np.abs(np.fft.rfft(windows, 256)) ** 2 @ _MEL + 1e-5)
    return ((energies + 5) / 4).reshape(-1, FRAME_WIDTH).astype("float32")
