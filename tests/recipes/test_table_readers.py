"""The same rows give the same batches, however the file was saved."""

import csv
import io
import json
from itertools import islice
from random import Random

import numpy as np
import psutil
import pytest
import soundfile
from PIL import Image

from orchestrator.errors import InputError
from orchestrator.recipes.data import text, translation
from orchestrator.recipes.data.files import lines, tables

SENTENCES = [f'Și {number}, "da"; nu' for number in range(8)]
HEADERS = {
    "seq2seq": ["source", "target"],
    "wav2vec2": ["file_name", "transcription"],
    "clip": ["file_name", "caption"],
    "xlnet": ["id", "text"],
}


def delimited(rows, delimiter=",", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return buffer.getvalue()


def as_jsonl(rows):
    return "".join(
        json.dumps(dict(zip(rows[0], row, strict=True)), ensure_ascii=False) + "\n" for row in rows[1:]
    )


RESAVED = {
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "utf-16": lambda content: content.encode("utf-16"),
    "empty lines": lambda content: ("\n" + content.replace("\n", "\n \n")).encode(),
    "no last newline": lambda content: content.rstrip().encode(),
}
RETYPED = {
    "semicolons.csv": lambda rows: delimited(rows, ";"),
    "quoted.csv": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "capitals.csv": lambda rows: delimited([[name.upper() for name in rows[0]], *rows[1:]]),
    "empty rows.csv": lambda rows: delimited([*rows[:3], ["", ""], *rows[3:], ["", ""]]),
    "title.csv": lambda rows: "My data, second try\n\n" + delimited(rows),
    "other order.csv": lambda rows: delimited([row[::-1] for row in rows]),
    "spreadsheet.tsv": lambda rows: delimited(rows, "\t"),
    "unquoted.tsv": lambda rows: "".join("\t".join(row) + "\n" for row in rows),
    "capitals.jsonl": lambda rows: as_jsonl([[name.title() for name in rows[0]], *rows[1:]]),
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_table_gives_the_same_batches_in_every_form(recipe, same_batches, tmp_path, name):
    suffix = ".wav" if name == "wav2vec2" else ".png"
    for number in range(len(SENTENCES)):
        soundfile.write(tmp_path / f"{number}.wav", np.sin(np.arange(8000) * (number + 1) / 50), 16_000)
        Image.new("L", (8, 8), 30 * number).save(tmp_path / f"{number}.png")
    rows = [HEADERS[name], *([f"{number}{suffix}", sentence] for number, sentence in enumerate(SENTENCES))]
    files = {form: retype(rows).encode() for form, retype in RETYPED.items()}
    for form, resave in RESAVED.items():
        files |= {f"{form}.csv": resave(delimited(rows)), f"{form}.jsonl": resave(as_jsonl(rows))}

    def batches(file_name, content):
        (tmp_path / file_name).write_bytes(content)
        return list(
            recipe(name, data__path=tmp_path / file_name, train__batch_size=4, data__length=4).batches()
        )

    expected = batches("plain.csv", delimited(rows).encode())
    assert [
        form for form, content in files.items() if not same_batches(batches(form, content), expected)
    ] == []


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_plain_and_parallel_text_give_the_same_batches_in_every_form(recipe, same_batches, tmp_path, resave):
    content = "\n".join(SENTENCES) + "\n"
    (tmp_path / "plain.txt").write_bytes(content.encode())
    (tmp_path / "resaved.txt").write_bytes(resave(content))
    for name in ("xlnet", "seq2seq"):
        plain, resaved = (
            recipe(name, data__path=path, data__target_path=path, data__length=4).batches()
            for path in (tmp_path / "plain.txt", tmp_path / "resaved.txt")
        )
        assert same_batches(plain, resaved)


@pytest.fixture
def read_pairs(configure, tmp_path):
    def read(file_name, content, **settings):
        (tmp_path / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
        corpus = translation.pairs(configure(data__path=tmp_path / file_name, data__held_out=0, **settings))
        return sorted((pair.source, pair.target) for pair in corpus.training(Random(0)))

    return read


@pytest.mark.parametrize(
    ("file_name", "content", "settings"),
    [
        ("a.jsonl", '{"id": 1, "translation": {"en": "Go on.", "ro": "Hai, du-te."}}', {}),
        ("a.jsonl", '{"translation": {"ro": "Hai, du-te.", "en": "Go on."}}', {}),
        ("a.jsonl", '{"translation": {"en": "Go on.", "note": "checked", "ro": "Hai, du-te."}}', {}),
        ("a.csv", 'en,ro\n"Hai, du-te.",Go on.', {"data__source_column": "ro"}),
        ("a.csv", 'id,English,Romanian\n1,Go on.,"Hai, du-te."', {}),
        ("a.csv", "b;a\nHai, du-te.;Go on.", {"data__source_column": "A", "data__target_column": "b"}),
        ("a.csv", "Go on.;Hai, du-te.", {"data__delimiter": ";"}),
        ("a.jsonl", '{"source": "the web", "translation": {"en": "Go on.", "ro": "Hai, du-te."}}', {}),
        ("a.csv", 'source,en,ro\nhttps://example.org/1,Go on.,"Hai, du-te."', {}),
        ("a.csv", 'No,English,Romanian\n1.,Go on.,"Hai, du-te."', {}),
        ("a.csv", 'No,English\n"Hai, du-te.",Go on.', {}),
        ("a.csv", 'source,ro\nGo on.,"Hai, du-te."', {}),
        ("a.tsv", "1\tHai, du-te.\tGo on.", {"data__source_column": 3, "data__target_column": 2}),
        ("a.txt", "Go on.\tHai, du-te.\tCC-BY 2.0, tatoeba.org", {}),
    ],
)
def test_columns_are_found_by_usual_name_by_given_name_or_by_position(
    read_pairs, file_name, content, settings
):
    assert read_pairs(file_name, content, **settings) == [("Go on.", "Hai, du-te.")]


def test_a_column_of_provenance_gives_way_but_a_repeated_sentence_does_not(read_pairs):
    rows = [("source", "input", "output"), *(("wiki news", f"Row {n}.", "B.") for n in range(2))]
    assert read_pairs("a.csv", delimited(rows)) == [("Row 0.", "B."), ("Row 1.", "B.")]
    rows = [("source", "target", "note"), *(("Go.", f"Hai {n}.", f"by user {n}") for n in range(2))]
    assert read_pairs("b.csv", delimited(rows)) == [("Go.", "Hai 0."), ("Go.", "Hai 1.")]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_cell_may_hold_a_whole_document(read_pairs, delimiter):
    document = 'A line, with a "quote".\n' * 20_000 + "End."
    content = delimited([("source", "target"), ("a", document), ("b", "c")], delimiter)
    assert read_pairs("a.csv", content) == [("a", document), ("b", "c")]


def test_a_stray_quote_far_down_a_tsv_swallows_no_rows(read_pairs):
    rows = [('"Go on."', "Hai.")] * 200 + [('"Why', "De ce"), ("So.", "Deci."), ('he said"', "zise")]
    found = read_pairs("a.tsv", "".join(f"{source}\t{target}\t2\n" for source, target in rows))
    assert len(found) == len(rows) and ('"Why', "De ce") in found


def test_quotes_are_text_in_tsv_unless_they_enclose_cells_which_may_span_lines(read_pairs):
    assert read_pairs("a.tsv", '"Why?" he said.\t"De ce?\n') == [('"Why?" he said.', '"De ce?')]
    assert read_pairs("b.tsv", 'Go on.\t"Hai\nacum."\n') == [("Go on.", "Hai\nacum.")]
    assert read_pairs("a.csv", 'src,tgt\n"one\n\ntwo",5" nail\nb,c\n') == [
        ("b", "c"),
        ("one\n\ntwo", '5" nail'),
    ]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.tsv", "", "a.tsv is empty"),
        ("a.csv", "source,target\n", "no rows"),
        ("a.csv", "Go on.;Hai, du-te.", "data.delimiter"),
        ("a.tsv", "Go on.\tHai.\n\nNo tab here.\nYes.\tDa.\n", r"a.tsv:3: 1 column"),
        ("a.tsv", "My corpus\nGo on.\tHai.\nYes.\tDa.\n", r"a.tsv:1: .*title"),
        ("a.csv", "source,target\nYes,Da\nWell, yes,Da\n", r"a.csv:3: 3 column.*Quote"),
        ("a.csv", 'source,target\nYes,Da\n"Well,Da\nNo,Nu\n', r"a.csv:3: a quote"),
        ("a.csv", "source,target\nYes,\n", r"a.csv:2: the target is missing"),
        ("a.csv", "question,answer\nHow so?,Like this.\n", r"a.csv:1: .*data.source_column"),
        ("a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": "a",\n', r"a.jsonl:2: not JSON"),
        ("a.json", '[\n{"src": "a", "tgt": "b"},\n{"src": "a"}\n]', r"a.json:3: the target is missing"),
        ("a.json", '[\n{"src": "a", "tgt": "b"}\n{"src": "a"}\n]', r'a.json:3: .*expected ","'),
        ("a.json", '[{"src": "a", "tgt": "b"}', r"a.json:1: .*never closed"),
        ("a.json", '[{"src": "a", "tgt": "b"}]\n[]', r"a.json:2: .*more follows"),
        ("a.json", '[["a", "b"]]', r"a.json:1: a JSON list"),
        ("a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": "\\ud83d", "tgt": "b"}', r"a.jsonl:2: .*half of a"),
        ("a.jsonl.gz", '{"src": "a", "tgt": "b"}', r"a.jsonl.gz: cannot be unpacked"),
        ("a.parquet", "source,target", r"a.parquet cannot be read as a .parquet table"),
        ("a.arrow", "source,target", r"a.arrow cannot be read as a .arrow table"),
        ("a.csv", "source,target,Target\nYes,Da,Ja\n", r'a.csv:1: two columns are called "target"'),
        ("a.csv", "No,English\n1,Go on.\n2,Yes.\n", r'a.csv:1: column "No" .*numbers.*data.target_column'),
        ("a.tsv", "1\tGo on.\tHai acum.\n2\tI do.\tEu da.\n", r'column "1" .*data.source_column'),
        ("a.csv", "source,text,target\nweb,Go on.,Hai.\nweb,I do.,Da.\n", r'"web".*"text" holds sentences'),
        ("a.en", "Go on.\nYes, do.\nNo.\n", r"a.en:1: .*data.target_path"),
        ("a.jsonl", 'My corpus\n{"src": "a", "tgt": "b"}\n', r"a.jsonl:1: .*title"),
        ("a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": "a"}\n', r"a.jsonl:2: the target is missing"),
        ("a.csv", "source,target\nYes,Sí\n".encode("cp1252"), r"a.csv:2: .*data.encoding"),
    ],
)
def test_a_bad_file_is_reported_with_its_line_and_cause(read_pairs, file_name, content, message):
    with pytest.raises(InputError, match=message):
        read_pairs(file_name, content)


def test_the_first_batch_reports_the_first_bad_row_of_a_small_table(recipe, tmp_path):
    rows = [f"Row {number}.\t{'' if number in (4000, 4500) else 'B.'}\n" for number in range(1, 9001)]
    (tmp_path / "a.tsv").write_text("".join(rows))
    with pytest.raises(InputError, match=r"a.tsv:4000: the target is missing"):
        next(iter(recipe("seq2seq", data__path=tmp_path / "a.tsv").batches()))


def test_a_folder_gives_each_split_its_own_file(configure, tmp_path):
    for name in ("train", "test", "dev"):
        (tmp_path / f"{name}.tsv").write_text(f"A {name} row.\tB.\n")
    corpus = translation.pairs(configure(data__path=tmp_path, data__validation=tmp_path))
    assert [pair.source for pair in corpus.training(Random(0))] == ["A train row."]
    assert [pair.source for pair in corpus.held_out()] == ["A dev row."]


def test_a_folder_with_no_validation_split_is_not_validated_on_its_training_file(configure, tmp_path):
    (tmp_path / "train.tsv").write_text("A train row.\tB.\n")
    with pytest.raises(InputError, match="holds the training data"):
        translation.pairs(configure(data__path=tmp_path, data__validation=tmp_path))


def test_a_folder_with_no_splits_must_hold_one_file(configure, tmp_path):
    (tmp_path / "input.txt").write_text("To be.")
    assert [passage.text for passage in text.passages(configure(data__path=tmp_path)).sample(2)] == [
        "To be.\n"
    ]
    (tmp_path / "other.txt").write_text("Or not.")
    with pytest.raises(InputError, match=r"input.txt, other.txt"):
        text.passages(configure(data__path=tmp_path))


def test_another_encoding_can_be_named(read_pairs):
    assert read_pairs("a.csv", "source,target\nYes,Sí\n".encode("cp1252"), data__encoding="cp1252") == [
        ("Yes", "Sí")
    ]


def test_parallel_files_of_unequal_length_are_refused(read_pairs, tmp_path):
    (tmp_path / "a.ro").write_text("Da.\n")
    with pytest.raises(InputError, match=r"a.ro:2: this line is past the end"):
        read_pairs("a.en", "Yes.\nNo.\n", data__target_path=tmp_path / "a.ro")


def test_held_out_examples_are_never_trained_on_under_any_seed(configure):
    corpus = translation.pairs(configure())
    held_out = {pair.source for pair in corpus.held_out()}
    trained = {pair.source for seed in (1, 2) for pair in corpus.training(Random(seed))}
    assert not held_out & trained
    assert len(held_out) / len(held_out | trained) == pytest.approx(0.1, abs=0.02)


def test_a_validation_file_replaces_the_split(configure, tmp_path):
    (tmp_path / "train.tsv").write_text("".join(f"Row {number}.\tB.\n" for number in range(100)))
    (tmp_path / "other.tsv").write_text("Other row.\tB.\n")
    corpus = translation.pairs(
        configure(data__path=tmp_path / "train.tsv", data__validation=tmp_path / "other.tsv")
    )
    assert len(list(corpus.training(Random(0)))) == 100
    assert [pair.source for pair in corpus.held_out()] == ["Other row."]


@pytest.fixture
def low_limits(monkeypatch):
    """Makes a few thousand rows count as a large file."""
    monkeypatch.setattr(lines, "SMALL_ROWS", 100)
    monkeypatch.setattr(tables, "SCATTERED_WINDOW", 100)
    monkeypatch.setattr(text, "SMALL_PASSAGES", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_table_gives_every_row_once(low_limits, read_pairs, encoding):
    rows = [(f"ș{number}", "b" * (1 if number % 500 else 3000)) for number in range(3000)]
    content = "A title\r\n" + delimited([("source", "target"), *rows]).replace("\n", "\r\n")
    assert read_pairs("a.csv", content.encode(encoding)) == sorted(rows)


def test_a_large_sorted_table_is_sampled_from_end_to_end(low_limits, configure, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{number}\t{'b ' * 50}\n" for number in range(10_000)))
    first = islice(translation.pairs(configure(data__path=tmp_path / "a.tsv")).training(Random(0)), 100)
    assert {int(pair.source) // 2500 for pair in first} == {0, 1, 2, 3}


def test_a_bad_row_deep_in_a_large_table_has_its_true_line(low_limits, read_pairs):
    rows = [f"Row {number}.\tB.\n" for number in range(1, 9001)]
    rows[8765 - 1] = "No tab here.\n"
    with pytest.raises(InputError, match=r"a.tsv:8765: "):
        read_pairs("a.tsv", "".join(rows))


@pytest.mark.parametrize("separator", ["\n", " ", ""])
def test_a_large_text_is_read_whole_even_as_one_line(low_limits, configure, tmp_path, separator):
    content = separator.join(f"ș{number}" for number in range(5000))
    (tmp_path / "a.txt").write_text(content)
    corpus = text.passages(configure(data__path=tmp_path / "a.txt", data__held_out=0))
    read = "".join(passage.text for passage in corpus.training(Random(0)))
    assert sorted("".join(read.split())) == sorted("".join(content.split()))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes read")
@pytest.mark.parametrize(("name", "file_name"), [("seq2seq", "a.tsv"), ("xlnet", "a.txt")])
def test_twenty_batches_read_a_small_part_of_a_large_file(recipe, tmp_path, name, file_name):
    path = tmp_path / file_name
    path.write_text(
        "".join(f"This is row {number} of many.\tAnd its twin.\n" for number in range(1000)) * 1000
    )
    loaded, before = recipe(name, data__path=path), psutil.Process().io_counters().read_chars
    assert len(list(islice(loaded.batches(), 20))) == 20
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 4
