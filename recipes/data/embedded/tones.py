"""Generated speech: each letter is two formants, and each speaker a pitch that hums beneath them."""

from functools import cache
from random import Random

import numpy as np

DESCRIPTION = "generated tones that spell words"
UTTERANCES = 2000
SPEAKERS = 12
WORDS = ("no", "one", "ten", "tea", "sit", "rain", "nose", "star", "east", "iron", "note", "air")
LETTERS = sorted(set("".join(WORDS)))
LETTER_SECONDS = (0.085, 0.1, 0.115)


def transcript(index: int) -> str:
    return " ".join(Random(index).choices(WORDS, k=2))


def speaker(index: int) -> int:
    return index % SPEAKERS


def waveform(index: int, rate: int) -> np.ndarray:
    random = np.random.default_rng(index)
    letters = f" {transcript(index)} "
    signal = np.concatenate(
        [
            _sound(letter, speaker(index), int(rate * seconds), rate)
            for letter, seconds in zip(letters, random.choice(LETTER_SECONDS, len(letters)), strict=True)
        ]
    )
    return signal + 0.02 * (random.random(len(signal), dtype=np.float32) - 0.5)


@cache
def _sound(letter: str, voice: int, samples: int, rate: int) -> np.ndarray:
    phase = np.arange(samples, dtype=np.float32) * np.float32(2 * np.pi / rate)
    hum = 0.1 * np.sin(90 * 1.12**voice * phase)
    if letter == " ":
        return hum
    rank = LETTERS.index(letter)
    formants = np.sin((500 + 170 * rank) * phase) + 0.5 * np.sin((3600 - 190 * rank) * phase)
    return hum + 0.3 * formants * np.sin(np.linspace(0, np.pi, samples, dtype=np.float32))
