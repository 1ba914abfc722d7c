import json
from random import Random

import numpy as np
import pytest
import soundfile
from PIL import Image

from orchestrator.errors import InputError
from orchestrator.recipes.data import cache, images, speech
from orchestrator.recipes.data.files import folders
from orchestrator.recipes.data.spectra import log_mel


def tone(rate, seconds=1.0, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def manifest(configure, tmp_path):
    def read(*rows, **settings):
        (tmp_path / "metadata.jsonl").write_text("\n".join(json.dumps({"text": "la", **row}) for row in rows))
        return speech.utterances(configure(data__path=tmp_path, **settings))

    return read


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 44_100, 2), ("a.wav", 48_000, 2)]
)
def test_audio_of_any_rate_and_width_becomes_the_same_mono_signal(manifest, tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.outer(tone(rate), [1] if channels == 1 else [1.5, 0.5]), rate)
    [utterance] = manifest({"file_name": name}).sample(1)
    np.testing.assert_allclose(utterance.waveform(16_000)[200:-200], tone(16_000)[200:-200], atol=5e-3)


def test_an_offset_cuts_a_segment_but_a_duration_alone_does_not(manifest, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16_000, hertz=3), 16_000)
    [segment] = manifest({"audio_filepath": "a.wav", "offset": 0.25, "duration": 0.5}).sample(1)
    np.testing.assert_allclose(segment.waveform(16_000), tone(16_000, hertz=3)[4000:12_000], atol=1e-4)
    assert len(manifest({"audio_filepath": "a.wav", "duration": 0.9}).sample(1)[0].waveform(16_000)) == 16_000


def test_an_offset_counts_although_the_first_row_has_none(manifest, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16_000), 16_000)
    found = manifest({"file_name": "a.wav"}, {"file_name": "a.wav", "offset": 0.75}).sample(2)
    assert sorted(len(utterance.waveform(16_000)) for utterance in found) == [4000, 16_000]


@pytest.mark.parametrize("offset", [float("nan"), float("inf"), -1, "0,5", 2])
def test_an_impossible_offset_is_reported_with_its_line(manifest, tmp_path, offset):
    soundfile.write(tmp_path / "a.wav", tone(16_000), 16_000)
    with pytest.raises(InputError, match=r"metadata.jsonl:1: .*(offset must be|no samples after 2 s)"):
        speech.check(manifest({"file_name": "a.wav", "offset": offset}))


def test_transcripts_too_long_for_their_audio_are_refused_for_ctc(manifest, recipe, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16_000), 16_000)
    manifest({"file_name": "a.wav", "text": "far too many words " * 5})
    with pytest.raises(InputError, match="more symbols than"):
        recipe("wav2vec2", data__path=tmp_path).warm_up()


def test_a_librispeech_tree_gives_transcripts_and_speakers(configure, tmp_path):
    for speaker in ("19", "26"):
        chapter = tmp_path / "dev-clean" / speaker / "198"
        chapter.mkdir(parents=True)
        soundfile.write(chapter / f"{speaker}-198-0000.flac", tone(16_000), 16_000)
        (chapter / f"{speaker}-198.trans.txt").write_text(
            f"{speaker}-198-0000 CHAPTER {speaker}\r\n\r\n", "utf-16"
        )
    for label, expected in [("text", ["CHAPTER 19", "CHAPTER 26"]), ("speaker", ["19", "26"])]:
        found = speech.utterances(configure(data__path=tmp_path), label).sample(5)
        assert sorted(utterance.label for utterance in found) == expected
        assert len(found[0].waveform(16_000)) == 16_000


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.wav", "does not exist"),
        ("text.wav", "cannot be read"),
        ("empty.wav", "no samples"),
        ("long.wav", "lasts 3.0 s"),
    ],
)
def test_bad_audio_is_reported_with_the_manifests_line(manifest, tmp_path, name, cause):
    (tmp_path / "text.wav").write_text("not audio")
    for file_name, seconds in [("good.wav", 1), ("empty.wav", 0), ("long.wav", 3)]:
        soundfile.write(tmp_path / file_name, tone(8000, seconds), 8000)
    corpus = manifest({"file_name": "good.wav"}, {"file_name": name}, data__max_seconds=2)
    with pytest.raises(InputError, match=rf"metadata.jsonl:2: .*{cause}"):
        speech.check(corpus)


@pytest.mark.parametrize("name", ["wav2vec2", "conformer", "speech2text", "tts"])
def test_a_clip_of_a_few_silent_samples_still_gives_a_finite_loss(manifest, start, tmp_path, name):
    soundfile.write(tmp_path / "a.wav", np.zeros(10), 16_000)
    manifest({"file_name": "a.wav"})
    recipe, model, batch = start(name, data__path=tmp_path)
    assert recipe.loss(model, batch).isfinite()


def test_the_rarest_speakers_and_letters_are_learnt_too(manifest, recipe, tmp_path):
    rows = [{"file_name": f"{n}.wav", "speaker": n, "text": chr(0x4E00 + n)} for n in range(10_100)]
    manifest(*rows)
    settings = {"data__path": tmp_path, "data__held_out": 0}
    assert recipe("speaker", **settings).build().config.num_speakers == len(rows)
    # With the blank, the unknown symbol and the space.
    assert recipe("wav2vec2", **settings).build().config.vocab_size == len(rows) + 3


def test_a_tone_lights_the_mel_bin_of_its_pitch():
    features = log_mel(speech.Utterance("", "", lambda rate: tone(rate, hertz=1000).astype(np.float32)), 44)
    # On Slaney's scale 1 kHz is 15 mels and 8 kHz is 45.2, so 44 bins lie about one mel apart.
    assert features.shape == (101, 44) and features[50].argmax() == 14


GREY = (128, 128, 128)
PICTURES = {
    "grey.png": (Image.new("L", (5, 9), 128), GREY),
    "deep.png": (Image.new("I;16", (9, 5), 128 * 257), GREY),
    "float.tiff": (Image.new("F", (4, 4), 0.502), GREY),
    "bits.png": (Image.new("1", (1, 1), 1), (255, 255, 255)),
    "palette.gif": (Image.new("RGB", (300, 200), "red").convert("P"), (255, 0, 0)),
    "print.jpg": (Image.new("CMYK", (16, 16), (0, 255, 255, 0)), (255, 0, 0)),
    "clear.png": (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
    "veiled.png": (Image.new("LA", (4, 4), (0, 127)), GREY),
}


@pytest.mark.parametrize("name", PICTURES)
def test_an_image_of_any_mode_and_size_keeps_its_colour(configure, tmp_path, name):
    (tmp_path / "tabby_cat").mkdir()
    PICTURES[name][0].save(tmp_path / "tabby_cat" / name)
    [picture] = images.pictures(configure(data__path=tmp_path)).sample(1)
    assert picture.caption == "tabby cat"
    np.testing.assert_allclose(picture.square(8), np.broadcast_to(PICTURES[name][1], (8, 8, 3)), atol=2)


def test_a_large_tree_gives_every_image_once_with_its_classes_mixed(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SMALL_TREE", 10)
    names = [f"{kind}/{number}.png" for kind in "abc" for number in range(30)]
    for name in [*names, "a/.hidden.png", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = list(images.pictures(configure(data__path=tmp_path, data__held_out=0)).training(Random(0)))
    assert sorted(picture.key for picture in found) == sorted(names)
    assert {picture.caption for picture in found[:20]} == set("abc")


@pytest.mark.parametrize(
    ("names", "captions"),
    [
        (["train/cat/a.png", "train/dog/a.png", "test/fox/a.png"], ["cat", "dog"]),
        (["train/a.png", "tram/a.png"], ["train", "tram"]),
    ],
)
def test_a_train_folder_is_a_split_unless_it_is_a_class(configure, tmp_path, names, captions):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    found = images.pictures(configure(data__path=tmp_path)).sample(5)
    assert sorted(picture.caption for picture in found) == captions


def test_a_damaged_image_and_an_empty_folder_are_reported(start, tmp_path):
    with pytest.raises(InputError, match="found no metadata"):
        start("clip", data__path=tmp_path)
    (tmp_path / "a.png").write_text("not an image")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,a cat\n")
    with pytest.raises(InputError, match=r"metadata.csv:2: .*cannot be read as an image"):
        start("clip", data__path=tmp_path)


def test_the_cache_is_reused_and_survives_damage_and_a_folder_it_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [cache.cached("kind", 1, make) for make in (lambda: b"first", lambda: b"second")] == [b"first"] * 2
    [entry] = (tmp_path / "orchestrate").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("kind", 1, lambda: b"third") == b"third"
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert cache.cached("kind", 1, lambda: b"fourth") == b"fourth"


def test_the_cache_leaves_other_files_in_its_folder_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "orchestrate").mkdir()
    theirs = [tmp_path / "orchestrate" / name for name in ("kind", "kind-1", "kind.1")]
    for file in theirs:
        file.write_text("mine")
    assert cache.cached("kind", 1, lambda: b"made") == b"made"
    assert [file.read_text() for file in theirs] == ["mine"] * 3
