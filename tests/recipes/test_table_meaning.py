"""A table is read as its author meant it, or refused with the key that settles the doubt."""

import csv
import gzip
import json
from random import Random

import pyarrow
import pytest
from pyarrow import parquet

from orchestrator.errors import InputError
from orchestrator.recipes.data import images, sentences, speech, text, translation
from orchestrator.recipes.data.files import lines

ROWS = 12
# What a column may hold in row n.
HOLDS = {
    "english": lambda n: f"I saw {n} birds there.",
    "shouted": lambda n: f"I SAW {n} BIRDS THERE",
    "romanian": lambda n: f"Am văzut {n} păsări acolo.",
    "german": lambda n: f"Ich sah dort {n} Vögel.",
    "word": lambda n: "bird" + "s" * n,
    "cuvânt": lambda n: "pasare" + "a" * n,
    "count": lambda n: n + 1,
    "id": lambda n: f"example_{n * 7}",
    "id with a gap": lambda n: f"r{n}" if n else "n/a",
    "hash": lambda n: f"{(n + 1) * 0x9E3779B97F4A7C15:x}",
    "score": lambda n: n / 7 - 1,
    "price": lambda n: 100 + n * n,
    "bit": lambda n: n % 2,
    "mood": lambda n: ("good", "bad")[n % 2],
    "topic": lambda n: ("sport", "art", "law")[n % 3],
    "same": lambda n: "Translate this, please.",
    "person": lambda n: f"Ann Le{'e' * n}",
    "url": lambda n: f"https://example.org/{n}.png",
    "file": lambda n: f"a{n}.png",
    "path": lambda n: f"/data/a{n}.png",
    "mask": lambda n: f"mask{n}.png",
    "chat": lambda n: [{"role": "user", "content": HOLDS[side](n)} for side in ("english", "romanian")],
    "written chat": lambda n: f"<user>{HOLDS['english'](n)}<user>{HOLDS['romanian'](n)}",
}
READERS = {
    "pairs": translation.pairs,
    "classes": sentences.labelled,
    "matches": sentences.matches,
    "text": lambda config: text.passages(config, lambda messages, row: messages[0]["content"]),
    "speech": speech.utterances,
    "speakers": lambda config: speech.utterances(config, "speaker"),
    "captions": images.pictures,
    "pictures": lambda config: images.pictures(config, classes=True),
}


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def table(request, configure, tmp_path):
    """Reads columns given as `name=what it holds`."""

    def read(reader, columns, **settings):
        held = dict(column.split("=") for column in columns.split(","))
        rows = [{name: HOLDS[kind](n) for name, kind in held.items()} for n in range(ROWS)]
        path = tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            cells = [
                [json.dumps(c, ensure_ascii=False) if isinstance(c, list) else c for c in row.values()]
                for row in rows
            ]
            with path.open("w") as stream:
                csv.writer(stream).writerows([held, *cells])
        corpus = READERS[reader](configure(data__path=path, **settings))
        return {role: name.lower() for role, name in corpus.headings.items()}

    return read


@pytest.mark.parametrize(
    ("reader", "columns", "role", "meant"),
    [
        *(
            ("pairs", f"ID=count,Target={kind},en=english,ro=romanian", "target", "ro")
            for kind in ("mood", "count", "score", "same", "hash", "german")
        ),
        ("pairs", "Target=bit,en=word,ro=cuvânt", "target", "ro"),
        ("pairs", "source=english,target=id,reference=romanian", "target", "reference"),
        ("pairs", "input=same,output=romanian,sentence=english", "source", "sentence"),
        ("pairs", "source=english,target=romanian,output=german", "target", "output"),
        ("pairs", "en=english,ro=romanian,de=german", "target", "ro"),
        ("classes", "text=id with a gap,tweet=english,label=mood", "text", "tweet"),
        ("classes", "text=id,tweet=english,label=mood", "text", "tweet"),
        ("classes", "text=english,label=count,feeling=mood", "label", "feeling"),
        ("classes", "text=english,target=romanian,feeling=mood", "label", "feeling"),
        ("classes", "text=english,category=topic,sentiment=mood", "label", "sentiment"),
        ("classes", "text=english,review=romanian,label=mood", "text", "review"),
        ("matches", "query=english,answer=id,reply=romanian", "positive", "reply"),
        ("matches", "question=english,passage=german,answer=romanian", "positive", "answer"),
        ("text", "text=hash,article=english", "text", "article"),
        ("text", "text=file,dialogue=chat", "text", "dialogue"),
        ("text", "text=english,messages=chat", "text", "messages"),
        ("speech", "path=file,text=topic,words=english", "text", "words"),
        ("speech", "audio=count,clip=file,text=english", "audio", "clip"),
        ("speakers", "path=file,label=english,who=topic", "speaker", "who"),
        ("captions", "image=file,title=file,description=english", "text", "description"),
        ("captions", "image=file,label=bit,alt=english", "text", "alt"),
        ("captions", "file_name=mask,image=file,text=english", "image", "image"),
        ("captions", "image=url,saved=file,text=english", "image", "saved"),
        ("pictures", "image=file,label=id,breed=topic", "label", "breed"),
    ],
)
def test_a_doubtful_column_is_refused_with_the_key_that_settles_it(table, reader, columns, role, meant):
    with pytest.raises(InputError, match=rf"in data\.{role}_column"):
        table(reader, columns)
    assert table(reader, columns, **{f"data__{role}_column": meant})[role] == meant


@pytest.mark.parametrize(
    ("reader", "columns", "expected"),
    [
        ("pairs", "ID=count,Target=romanian,en=english", "en target"),
        ("pairs", "id=hash,en=english,ro=romanian,author=person,note=german", "en ro"),
        ("pairs", "source=english,target=mood,author=person", "source target"),
        ("pairs", "source=english,target=romanian,de=german", "source target"),
        ("pairs", "source=english,target=romanian,en=english,ro=romanian", "source target"),
        ("pairs", "no=count,source=topic,en=english,ro=romanian", "en ro"),
        ("classes", "text=english,label=bit,category=topic,score=score", "text label"),
        ("classes", "text=english,class=bit,sentiment=mood", "text class"),
        ("classes", "text=english,target=price,city=topic", "text target"),
        ("classes", "question=english,sentence=romanian,label=bit", "question label sentence"),
        ("matches", "query=english,pos=romanian,neg=german,source=topic", "query pos neg"),
        ("text", "id=id,text=english,title=german,content=url", "text"),
        ("text", "text=written chat,messages=chat", "text"),
        ("text", "prompt=english,messages=chat", "messages"),
        ("speech", "file=path,audio=file,text=english,sentence=shouted", "audio text"),
        ("speech", "path=file,text=mood,speaker=person", "path text"),
        ("speakers", "client_id=hash,path=file,sentence=english,gender=mood", "path client_id"),
        ("captions", "image=file,caption=english,title=german,label=topic", "image caption"),
        ("captions", "image=file,label=topic,artist=person,url=url", "image label"),
    ],
)
def test_a_healthy_look_alike_is_read_with_no_question(table, reader, columns, expected):
    assert sorted(table(reader, columns).values()) == sorted(expected.split())


def test_swapped_columns_are_refused(table):
    with pytest.raises(InputError, match=r'"label" holds sentences.*data.text_column'):
        table("classes", "text=mood,label=english")


def test_an_answer_that_gives_the_label_away_is_not_taken_for_a_second_text(table):
    columns = "question=english,answer=mood,label=bit"
    with pytest.raises(InputError, match=r"data.text_pair_column=none"):
        table("classes", columns)
    assert table("classes", columns, data__text_pair_column="none") == {"text": "question", "label": "label"}


MOODS = "text,label\nFine work.,good\nNo use.,bad\n"
BITS = "text,label\nFine work.,1\nNo use.,0\nWell made.,1\n"
NUMBERED = "id,text,label\n1,Fine work.,1\n2,No use.,0\n3,Well made.,1\n"
SCORES = "text,score\nFine work.,0.9\nNo use.,0.2\n"


@pytest.fixture
def labelled(configure, tmp_path):
    def read(content, name="a.csv", **settings):
        if content is not None:
            (tmp_path / name).write_bytes(
                gzip.compress(content.encode()) if ".gz" in name else content.encode()
            )
        corpus = sentences.labelled(configure(data__path=tmp_path / name, data__held_out=0, **settings))
        return sorted((example.text, example.label) for example in corpus.training(Random(0)))

    return read


@pytest.mark.parametrize(
    ("rows", "closing"),
    [
        *((MOODS, row) for row in ("Total,2", "Grand Total,", "TOTAL:,2", "sum", ",total", "2,Total")),
        *((MOODS, row) for row in ("Total: 2,", "Total,2 rows", "Total,=COUNTA(B2:B3)", ",\nTotal,2\n,\n")),
        *((BITS, row) for row in ("Total,2", "Total,3", "Sum,2\nAverage,0.67", "3,Total")),
        *((NUMBERED, row) for row in ("Total,3,1", "Total,,", ",Total,1", "3,Total,2")),
        (SCORES, "Total,1.1"),
        (BITS, "Total,2E+00"),
        ("by,text,label\nAnn,Fine work.,1\nBo,No use.,0\n", "checked by Ann,Total,2"),
    ],
)
def test_a_closing_total_is_no_example(labelled, rows, closing):
    assert labelled(rows + closing) == sorted(tuple(row.split(",")[-2:]) for row in rows.splitlines()[1:])


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        *((MOODS, row) for row in ("Total,good", "Total waste.,bad", "Add them all up.,total", "Sum,fair")),
        *((BITS, row) for row in ("Total,1", "Total,0", "Total recall,2")),
        (NUMBERED, "4,Total,1"),
        (SCORES, "Total,0.4"),
        ("task,text,label\nsum,1 1,2\nmean,1 3,2\n", "sum,1 3,4"),
    ],
)
def test_a_last_example_that_says_total_stays(labelled, rows, last):
    assert tuple(last.split(",")[-2:]) in labelled(rows + last)


@pytest.mark.parametrize(("rows", "label"), [("text,label\nFine work.,1\nNo use.,0\n", "1"), (BITS, "7")])
def test_a_row_that_may_be_either_is_asked_about(labelled, rows, label):
    content = f"{rows}Total,{label}\n"
    with pytest.raises(InputError, match=rf'a.csv:{len(content.splitlines())}: "Total".*data.total_row'):
        labelled(content)
    assert labelled(content, data__total_row=True) == labelled(rows, "b.csv")
    assert labelled(content, data__total_row=False) == sorted([*labelled(rows, "b.csv"), ("Total", label)])


@pytest.mark.parametrize("small_rows", [10, 1000])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.parquet"])
def test_a_total_is_left_out_at_any_size_in_any_format(labelled, monkeypatch, tmp_path, name, small_rows):
    monkeypatch.setattr(lines, "SMALL_ROWS", small_rows)
    examples = [("Total", 1), *((f"Row {n}.", n % 2) for n in range(300))]
    rows = [{"text": words, "label": label} for words, label in [*examples, ("Total", 151)]]
    content = "text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in rows)
    if name == "a.jsonl":
        content = "\n".join(map(json.dumps, rows))
    if name == "a.parquet":
        content = parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name, row_group_size=50)
    assert labelled(content, name) == sorted((words, str(label)) for words, label in examples)


def test_a_total_misleads_no_choice_of_columns_and_is_mentioned(configure, tmp_path):
    def corpus(last):
        (tmp_path / "a.csv").write_text(f"No,English,Romanian\n1,Go on.,Hai.\n2,I do.,Da.\n{last}\n")
        return translation.pairs(configure(data__path=tmp_path / "a.csv"))

    assert corpus("Total,2,2").notes()[0] == (
        'Data: a.csv, 2 example(s): source from column "English", target from column "Romanian"; '
        "closing totals left out"
    )
    assert translation.Pair("Total", "Total") in corpus("3,Total,Total").sample(3)
