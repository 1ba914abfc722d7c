"""Data sets as people have them: columnar, packed, in shards, and in well-known layouts."""

import bz2
import gzip
import io
import json
import sys
import tarfile
from itertools import islice
from random import Random

import numpy as np
import psutil
import pyarrow
import pytest
import soundfile
from PIL import Image
from pyarrow import feather, ipc, parquet

from orchestrator.errors import InputError
from orchestrator.recipes.data import images, speech, text, translation
from orchestrator.recipes.data.files import json_arrays, lines, tables

ROWS = [{"id": n, "translation": {"en": f'Row {n}, "a]".', "ro": f"Rândul {n}."}} for n in range(48)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows, **settings):
    buffer = io.BytesIO()
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    parquet.write_table(table, buffer, **{"row_group_size": 5} | settings)
    return buffer.getvalue()


def as_feather(rows):
    buffer = io.BytesIO()
    feather.write_feather(pyarrow.Table.from_pylist(rows), buffer, chunksize=5)
    return buffer.getvalue()


def as_stream(rows):
    buffer, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return buffer.getvalue()


def in_shards(pattern, write, rows=ROWS):
    return {pattern.format(index): write(rows[index * 4 : index * 4 + 4]) for index in range(12)}


def saved_to_disk(folder):
    shards = in_shards("data-{:05}-of-00012.arrow", as_stream)
    state = json.dumps({"_data_files": [{"filename": name} for name in shards]}).encode()
    files = shards | {"state.json": state, "dataset_info.json": b"{}", "cache-1f.arrow": as_stream(ROWS[:1])}
    return {folder + name: content for name, content in files.items()}


FORMS = {
    "parquet": {"a.parquet": as_parquet(ROWS)},
    "feather": {"a.feather": as_feather(ROWS)},
    "arrow stream": {"a.arrow": as_stream(ROWS)},
    "array": {"a.json": json.dumps(ROWS, indent=1).encode("utf-8-sig")},
    "array on a line": {"a.json.bz2": bz2.compress(json.dumps(ROWS).encode("utf-16"))},
    "gzip in members": {"a.JSONL.GZ": gzip.compress(jsonl(ROWS[:9])) + gzip.compress(jsonl(ROWS[9:]))},
    "plain beside packed": {"a.jsonl": jsonl(ROWS), "a.jsonl.gz": b"", "README.txt": b"About."},
    "shards": in_shards("part{}.jsonl", jsonl),
    "hub": in_shards("data/train-{:05}-of-00012.parquet", as_parquet)
    | {"data/test-00000-of-00001.parquet": b""},
    "folder for a split": in_shards("train/{:04}.parquet", as_parquet) | {"test/0000.parquet": b""},
    "save_to_disk": saved_to_disk(""),
    "save_to_disk with splits": saved_to_disk("train/")
    | {"dataset_dict.json": b"{}", "test/state.json": b""},
}


@pytest.fixture
def folder_of(tmp_path_factory):
    def written(files):
        folder = tmp_path_factory.mktemp("data")
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    return written


@pytest.fixture
def pairs_in(configure, folder_of):
    def read(files):
        corpus = translation.pairs(configure(data__path=folder_of(files), data__held_out=0))
        return [(pair.source, pair.target) for pair in corpus.training(Random(0))]

    return read


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(lines, "SMALL_ROWS", 3)
    monkeypatch.setattr(tables, "SMALL_ROWS", 3)
    monkeypatch.setattr(json_arrays, "CHUNK_CHARACTERS", 7)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_in_the_same_order(pairs_in, form):
    assert pairs_in(FORMS[form]) == pairs_in({"a.jsonl": jsonl(ROWS)})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_each_row_once_when_it_is_large(low_limits, pairs_in, form):
    assert sorted(pairs_in(FORMS[form])) == sorted(tuple(row["translation"].values()) for row in ROWS)


@pytest.mark.parametrize(("name", "write"), [("a.parquet", as_parquet), ("a.arrow", as_feather)])
def test_a_bad_row_of_a_large_columnar_table_has_its_true_number(low_limits, pairs_in, name, write):
    with pytest.raises(InputError, match=rf"{name}, row 33: the source is missing"):
        pairs_in({name: write([*ROWS[:32], {"id": 0, "translation": None}, *ROWS[33:]])})


def test_shards_with_other_columns_and_a_cut_download_are_refused(pairs_in):
    with pytest.raises(InputError, match=r'2.jsonl has its target in "de", and 1.jsonl in "ro"'):
        pairs_in({"1.jsonl": jsonl([{"en": "a", "ro": "b"}]), "2.jsonl": jsonl([{"en": "a", "de": "b"}])})
    with pytest.raises(InputError, match="cannot be unpacked"):
        pairs_in({"a.jsonl.gz": gzip.compress(jsonl(ROWS))[:-40]})


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes read")
def test_the_first_rows_of_a_large_parquet_file_read_little_of_it(low_limits, configure, folder_of):
    table = pyarrow.table({"text": pyarrow.array(np.arange(2_000_000)).cast("string")})
    content = as_parquet(table, row_group_size=2_000_000, compression="none", use_dictionary=False)
    config, before = configure(data__path=folder_of({"a.parquet": content})), psutil.Process().io_counters()
    assert len(list(islice(text.passages(config).training(Random(0)), 100))) == 100
    assert psutil.Process().io_counters().read_chars - before.read_chars < len(content) / 4


def test_packed_text_and_its_shards_read_like_plain_text(configure, folder_of):
    files = {f"wiki_{n}.txt.gz": gzip.compress(f"Part {n}.\r\n".encode()) for n in range(2)}
    found = text.passages(configure(data__path=folder_of(files), data__held_out=0)).sample(5)
    assert sorted(passage.text for passage in found) == ["Part 0.\n", "Part 1.\n"]


@pytest.mark.parametrize(
    ("name", "path", "library", "extra"),
    [
        ("seq2seq", "a.parquet", "pyarrow", "tables"),
        ("xlnet", "a.txt.zst", "pyarrow", "tables"),
        ("wav2vec2", "a.csv", "soundfile", "audio"),
        ("speaker", "a.csv", "scipy", "audio"),
    ],
)
def test_a_missing_extra_is_named_before_any_trial(
    recipe, folder_of, monkeypatch, name, path, library, extra
):
    loaded = recipe(name, data__path=folder_of({path: b""}) / path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"needs {library}\. In your clone.* pip install '\.\[{extra}\]'"):
        loaded.warm_up()


def test_gzip_needs_no_extra_and_zstd_reads_with_one(pairs_in, monkeypatch):
    expected = pairs_in({"a.jsonl": jsonl(ROWS)})
    assert pairs_in({"a.jsonl.zst": pyarrow.compress(jsonl(ROWS), "zstd", asbytes=True)}) == expected
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert pairs_in({"a.jsonl.gz": gzip.compress(jsonl(ROWS))}) == expected


def tar_of_text():
    buffer, content = io.BytesIO(), b"To be, or not to be.\n" * 5000
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


IDS = np.random.default_rng(0).zipf(1.2, 5000) % 50_000
BINARY = {
    "a.tar": tar_of_text(),
    "a.tar.gz": gzip.compress(tar_of_text()),
    "small ids.bin": (IDS % 65).astype(np.uint16).tobytes(),
    "ids.txt": IDS.astype(np.uint16).tobytes(),
    "wide ids.bin": IDS.astype(np.uint32).tobytes(),
    "noise.csv": Random(0).randbytes(5000),
}


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_file_is_refused(configure, folder_of, name):
    with pytest.raises(InputError, match="is not text"):
        text.passages(configure(data__path=folder_of({name: BINARY[name]}) / name))


def png(shade):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), shade).save(buffer, "png")
    return buffer.getvalue()


def wav(samples):
    buffer = io.BytesIO()
    soundfile.write(buffer, np.full(samples, 0.1), 16_000, format="wav")
    return buffer.getvalue()


@pytest.fixture
def captions_in(configure, folder_of):
    def read(files, **settings):
        found = images.pictures(configure(data__path=folder_of(files), **settings)).sample(5)
        return {int(picture.square(1)[0, 0, 0]): picture.caption for picture in found}

    return read


@pytest.mark.parametrize("folder", ["", "00000/", "train/"])
def test_a_caption_lies_beside_its_image(captions_in, folder):
    files = {"a.png": png(1), "a.txt": "A café.\r\n".encode("utf-8-sig"), "b.PNG": png(2), "b.TXT": b"A dog."}
    assert captions_in({folder + name: content for name, content in files.items()}) == {
        1: "A café.",
        2: "A dog.",
    }


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"cat/a.txt": b"A cat.", "dog/b.png": png(1)}, "b.png has no .txt"),
        ({"cat/a.txt": b"0 .5 .5 1 1"}, "numbers"),
    ],
)
def test_text_files_that_may_not_be_captions_are_asked_about(captions_in, others, message):
    files = {"cat/a.png": png(0), **others}
    with pytest.raises(InputError, match=rf"{message}.*data.captions=folders"):
        captions_in(files)
    assert captions_in(files, data__captions="folders")[0] == "cat"


def test_a_table_may_hold_its_images_and_name_its_classes(captions_in):
    rows = [{"image": {"bytes": png(shade), "path": None}, "label": shade} for shade in (0, 1)]
    features = {"label": {"_type": "ClassLabel", "names": ["night", "dusk"]}}
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(described)
    assert captions_in({"data/train-00000-of-00001.parquet": as_parquet(table)}) == {0: "night", 1: "dusk"}


SAID = {100: '"Two, he said', 200: "yes; no"}
CLIPS = {f"wavs/LJ-{samples}.wav": wav(samples) for samples in SAID}


def listing(form):
    return "".join(form.format(samples, said) + "\n" for samples, said in SAID.items()).encode()


SPEECH = {
    "common voice": {
        "train.tsv": b"client_id\tpath\tsentence_id\tsentence\tup_votes\n" + listing("me\t{}.wav\tf0\t{}\t2"),
        "dev.tsv": b"",
        **{f"clips/{samples}.wav": wav(samples) for samples in SAID},
    },
    "ljspeech": {"metadata.csv": listing("LJ-{0}|2, as written|{1}"), **CLIPS},
    "ljspeech from a spreadsheet": {
        "metadata.csv": b'"LJ-100"|"""Two, he said"\n"LJ-200"|yes; no\n',
        **CLIPS,
    },
    "ljspeech with tabs": {"metadata.csv": listing("LJ-{0}\t2, as written\t{1}\t"), **CLIPS},
    "ljspeech in two columns": {"metadata.csv": listing("LJ-{}|{}"), **CLIPS},
    "ljspeech with speakers last": {"metadata.csv": listing("LJ-{}|{}|al"), **CLIPS},
    "ljspeech with speakers first": {"metadata.csv": listing("LJ-{}|al|{}"), **CLIPS},
    "parquet": {
        "a.parquet": as_parquet([{"audio": {"bytes": wav(n), "path": "a"}, "text": SAID[n]} for n in SAID])
    },
}


@pytest.mark.parametrize("layout", SPEECH)
def test_each_clip_of_a_speech_corpus_has_its_own_words(configure, folder_of, layout):
    found = speech.utterances(configure(data__path=folder_of(SPEECH[layout]))).sample(5)
    assert {len(utterance.waveform(16_000)): utterance.label for utterance in found} == SAID


def test_ljspeech_has_no_speakers_to_tell_apart(configure, folder_of):
    with pytest.raises(InputError, match="found no speaker column"):
        speech.utterances(configure(data__path=folder_of(SPEECH["ljspeech"])), "speaker")


def test_the_notes_name_the_columns_and_show_an_example_on_one_line(recipe, folder_of):
    path = folder_of({"a.jsonl": jsonl([{"translation": {"en": "Go\non.", "ro": "Hai."}}])})
    assert recipe("seq2seq", data__path=path).notes() == [
        'Data: a.jsonl, 1 example(s): source from column "translation.en", '
        'target from column "translation.ro"',
        'Example: source "Go\\non.", target "Hai."',
    ]


@pytest.mark.parametrize(
    "name", ["provenance.jsonl", "numbered.csv", "pairs.parquet", "pairs.jsonl.gz", "array.json", "shards"]
)
def test_real_pairs_give_the_same_batches_in_every_form(recipe, same_batches, shared_data, name):
    folder = shared_data.parent / "odd-files"
    assert same_batches(
        *(recipe("seq2seq", data__path=folder / file).batches() for file in (name, "clean.jsonl"))
    )
