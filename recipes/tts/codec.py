"""A stand-in for a neural audio codec: residual k-means over log-mel frames. It cannot make sound again."""

from collections.abc import Sequence

import numpy as np

from ..data.spectra import log_mel
from ..data.speech import Utterance

MEL_BINS = 40
HOP = 640
ITERATIONS = 4


class FrameQuantizer:
    def __init__(self, utterances: Sequence[Utterance], codebooks: int, size: int) -> None:
        residuals = np.concatenate([log_mel(utterance, MEL_BINS, HOP) for utterance in utterances])
        random = np.random.default_rng(0)
        self._codebooks = []
        for _ in range(codebooks):
            centres = residuals[random.choice(len(residuals), size, replace=size > len(residuals))]
            for _ in range(ITERATIONS):
                members = (_nearest(residuals, centres) == np.arange(size)[:, None]).astype(np.float32)
                counts = members.sum(axis=1, keepdims=True)
                centres = np.where(counts > 0, members @ residuals / counts.clip(min=1), centres)
            self._codebooks.append(centres)
            residuals = residuals - centres[_nearest(residuals, centres)]

    def encode(self, utterance: Utterance) -> np.ndarray:
        """Frames x codebooks."""
        residuals, codes = log_mel(utterance, MEL_BINS, HOP), []
        for centres in self._codebooks:
            codes.append(_nearest(residuals, centres))
            residuals = residuals - centres[codes[-1]]
        return np.stack(codes, axis=1)


def _nearest(frames: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return ((centres**2).sum(axis=1) - 2 * frames @ centres.T).argmin(axis=1)
