"""Generated speech: each letter is two formants, and each speaker a pitch that hums beneath them."""

from random import Random

import numpy as np

DESCRIPTION = "generated tones that spell words"
UTTERANCES = 2000
SPEAKERS = 12
WORDS = ("no", "one", "ten", "tea", "sit", "rain", "nose", "star", "east", "iron", "note", "air")
LETTERS = sorted(set("".join(WORDS)))
LETTER_SECONDS = 0.1


def transcript(index: int) -> str:
    return " ".join(Random(index).choices(WORDS, k=2))


def speaker(index: int) -> int:
    return index % SPEAKERS


def waveform(index: int, rate: int) -> np.ndarray:
    random = np.random.default_rng(index)
    pitch = 90 * 1.12 ** speaker(index)
    sounds = []
    for letter in f" {transcript(index)} ":
        samples = int(rate * LETTER_SECONDS * random.uniform(0.85, 1.15))
        phase = np.arange(samples, dtype=np.float32) * np.float32(2 * np.pi / rate)
        sound = 0.1 * np.sin(pitch * phase)
        if letter != " ":
            rank = LETTERS.index(letter)
            formants = np.sin((500 + 170 * rank) * phase) + 0.5 * np.sin((3600 - 190 * rank) * phase)
            sound += 0.3 * formants * np.sin(np.linspace(0, np.pi, samples, dtype=np.float32))
        sounds.append(sound)
    signal = np.concatenate(sounds)
    return signal + 0.02 * (random.random(len(signal), dtype=np.float32) - 0.5)
