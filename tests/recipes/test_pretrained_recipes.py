"""Pretrained models give the same first loss through a recipe as through transformers alone."""

import json

import pytest
import soundfile
import torch
import transformers

from orchestrator.errors import InputError
from orchestrator.recipes.config import keys_read

PAIRS = {"Where is the station?": "Unde este gara?", "I am cold.": "Mi-e frig."}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def two_clips(shared_data, tmp_path):
    rows = [json.loads(line) for line in (shared_data / "an4/train.jsonl").read_text().splitlines()[:2]]
    paths = [shared_data / "an4" / row["audio_filepath"] for row in rows]
    lines = [
        json.dumps({"audio": str(path), "text": row["text"]}) for path, row in zip(paths, rows, strict=True)
    ]
    (tmp_path / "clips.jsonl").write_text("\n".join(lines))
    return (
        tmp_path / "clips.jsonl",
        [soundfile.read(path)[0] for path in paths],
        [row["text"] for row in rows],
    )


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(start, from_hub, tmp_path, name):
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS.items()))
    recipe, model, batch = start(
        "seq2seq", model__pretrained=from_hub(name), model__dropout=0, data__path=path, train__batch_size=2
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    direct = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)(**inputs).loss
    assert recipe.loss(model, batch).item() == pytest.approx(direct.item(), rel=1e-5)


def test_wav2vec2(start, recipe, from_hub, two_clips):
    name, (manifest, signals, texts) = from_hub("facebook/wav2vec2-base-960h"), two_clips
    settings = {"model__dropout": 0, "data__path": manifest, "train__batch_size": 2}
    built_in, model, batch = start("wav2vec2", model__pretrained=name, **settings)
    by_name = recipe(f"hf:{name}", **settings)

    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor.feature_extractor(signals, sampling_rate=16_000, padding=True, return_tensors="pt")
    letters = processor.tokenizer([text.upper() for text in texts], padding=True, return_tensors="pt")
    labels = letters.input_ids.masked_fill(letters.attention_mask == 0, -100)
    direct = transformers.AutoModelForCTC.from_pretrained(name)(**inputs, labels=labels).loss.item()
    assert built_in.loss(model, batch).item() == pytest.approx(direct, rel=1e-4)
    assert by_name.loss(model, next(iter(by_name.batches()))).item() == pytest.approx(direct, rel=1e-4)


def test_whisper(start, from_hub, two_clips):
    recipe, model, batch = start(
        f"hf:{from_hub('openai/whisper-tiny')}", data__path=two_clips[0], train__batch_size=1
    )
    direct = model(batch["input_features"], labels=batch["labels"]).loss
    assert batch["labels"][0, 0] != model.config.decoder_start_token_id
    assert recipe.loss(model, batch).item() == pytest.approx(direct.item(), rel=1e-5)


def save(folder, model_type, auto_class, **fields):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 100}
    config = transformers.AutoConfig.for_model(model_type, **shape, **fields)
    config.orchestrate_tokenizer = "learnt from the embedded data"
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return f"hf:{folder}"


def test_a_causal_model_in_a_folder(start, tmp_path):
    recipe, model, batch = start(
        save(tmp_path, "gpt2", "AutoModelForCausalLM"), model__dropout=0, model__typo=1
    )
    assert type(model) is transformers.GPT2LMHeadModel
    direct = model(batch["input_ids"], labels=batch["input_ids"]).loss
    assert recipe.loss(model, batch).item() == pytest.approx(direct.item(), rel=1e-6)
    assert "model.dropout" in keys_read(recipe.config) and "model.typo" not in keys_read(recipe.config)


def test_a_masked_model_in_a_folder(start, tmp_path):
    recipe, model, batch = start(save(tmp_path, "bert", "AutoModelForMaskedLM", intermediate_size=32))
    assert recipe.loss(model.eval(), batch).item() == pytest.approx(model(**batch).loss.item(), rel=1e-6)
    chosen = batch["labels"] != -100
    assert chosen.float().mean() == pytest.approx(0.15, abs=0.02)
    assert (batch["input_ids"][chosen] != batch["labels"][chosen]).float().mean() > 0.7


@pytest.mark.parametrize(
    ("model_type", "auto_class", "fields"),
    [
        ("mt5", "AutoModelForSeq2SeqLM", {"d_ff": 32}),
        ("hubert", "AutoModelForCTC", {"conv_dim": [8] * 7, "intermediate_size": 32}),
    ],
)
def test_other_families_find_their_task(start, tmp_path, model_type, auto_class, fields):
    recipe, model, batch = start(save(tmp_path, model_type, auto_class, **fields))
    assert model.config.model_type == model_type and recipe.loss(model, batch).isfinite()


def test_a_model_of_another_kind_is_refused(start, tmp_path):
    transformers.ViTMAEConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a vit_mae model"):
        start(f"hf:{tmp_path}")


OWN_CODE = """
import transformers

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_when_asked(start, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tmp_path / "model"
    name = save(folder, "gpt2", "AutoModelForCausalLM")
    (folder / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    stored = json.loads((folder / "config.json").read_text()) | {"auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(stored))
    assert type(start(name)[1]) is transformers.GPT2LMHeadModel
    (folder / "config.json").write_text(json.dumps(stored | {"model_type": "own"}))
    recipe, model, batch = start(name, model__trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and recipe.loss(model, batch).isfinite()


def test_a_models_own_code_does_not_run_unasked(start, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "own.New"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        start(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_whisper_takes_no_clip_that_it_would_hear_only_in_part(recipe, from_hub, tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.0] * 35 * 8000, 8000)
    (tmp_path / "metadata.csv").write_text("file_name,text\na.wav,a long tale\n")
    name = f"hf:{from_hub('openai/whisper-tiny')}"
    with pytest.raises(InputError, match=r"lasts 35\.0 s"):
        recipe(name, data__path=tmp_path).warm_up()
    with pytest.raises(InputError, match="more than the 30 that the model hears"):
        recipe(name, data__path=tmp_path, data__max_seconds=40).warm_up()
