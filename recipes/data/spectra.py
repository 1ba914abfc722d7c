"""Log-mel features."""

from functools import cache

import numpy as np
from transformers.audio_utils import mel_filter_bank

from .speech import RATE, Utterance

WINDOW = 400
HOP = 160


def log_mel(utterance: Utterance, bins: int, hop: int = HOP) -> np.ndarray:
    """Frames x bins, with zero mean and unit variance over the whole utterance."""
    signal = np.pad(utterance.waveform(RATE), WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(signal, WINDOW)[::hop]
    spectrum = np.fft.rfft(frames * np.hanning(WINDOW).astype(np.float32))
    features = np.log((spectrum.real**2 + spectrum.imag**2).astype(np.float32) @ _filters(bins) + 1e-8)
    return (features - features.mean()) / (features.std() + 1e-5)


@cache
def _filters(bins: int) -> np.ndarray:
    return mel_filter_bank(WINDOW // 2 + 1, bins, 0, RATE / 2, RATE, "slaney", "slaney").astype(np.float32)
