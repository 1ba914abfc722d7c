"""`hf:` picks its task from the checkpoint, and its first loss is that of transformers or plain PyTorch."""

import json
import sys

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from orchestrator.errors import InputError
from orchestrator.workers.wrapping.skeleton import build_skeleton

WORDS = ["<pad>", "<unk>", "<end>", "<mask>", "user", "assistant", *"abcdefgh"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture
def save(tmp_path_factory):
    """Saves a tiny model of the class, with a tokenizer of a few words, and gives its folder."""

    def saved(class_name, dtype=torch.float32, chat_template=None, **fields):
        folder, model_class = tmp_path_factory.mktemp("model"), getattr(transformers, class_name)
        torch.manual_seed(0)
        config = model_class.config_class(**SHAPE, vocab_size=len(WORDS), initializer_range=0.3, **fields)
        model_class(config).to(dtype).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        marks = {"eos_token": "<end>", "mask_token": "<mask>", "chat_template": chat_template}
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **marks).save_pretrained(folder)
        return folder

    return saved


@pytest.fixture
def table(tmp_path):
    def written(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return {"data__path": tmp_path / "rows.jsonl", "train__batch_size": len(rows), "model__dropout": 0}

    return written


def encoded(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(*texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("class_name", "claims", "task"),
    [
        ("BertForMaskedLM", None, "masked"),
        ("BertForPreTraining", None, "masked"),
        ("BertModel", None, "embedding"),
        ("BertModel", "BertForMaskedLM", "embedding"),
        ("BertForSequenceClassification", None, "text-classification"),
        ("GPT2Model", None, "causal"),
        ("LlamaModel", None, "embedding"),
        ("LlamaForSequenceClassification", None, "text-classification"),
    ],
)
def test_the_task_is_one_whose_head_the_checkpoint_holds(recipe, save, class_name, claims, task):
    folder = save(class_name)
    if claims:
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | {"architectures": [claims]}))
    notes = recipe(f"hf:{folder}").notes()
    assert notes[0].startswith(f"Task: {task} (") and "random" not in " ".join(notes)


def test_a_new_head_is_trained_only_when_asked_for_and_is_named(recipe, save):
    name = f"hf:{save('BertForTokenClassification')}"
    with pytest.raises(InputError, match=r"saved as BertForTokenClassification.*model.task"):
        recipe(name).notes()
    assert "lacks: cls.predictions" in recipe(name, model__task="masked").notes()[1]
    with pytest.raises(InputError, match="no such head for a bert model"):
        recipe(name, model__task="image-classification").notes()


@pytest.mark.parametrize(
    ("fields", "labels", "targets"),
    [
        ({"id2label": {0: "POSITIVE", 1: "NEGATIVE"}}, ["negative", "Positive"], [1, 0]),
        ({"num_labels": 3}, [2, "0.0"], [2, 0]),
        ({"num_labels": 2}, ["spam", "ham"], [1, 0]),
        ({"num_labels": 1}, [0.5, 3], [0.5, 3.0]),
        ({"num_labels": 2, "problem_type": "multi_label_classification"}, [1, 0], [[0.0, 1.0], [1.0, 0.0]]),
    ],
)
def test_a_text_classifiers_loss_is_that_of_transformers(start, save, table, fields, labels, targets):
    folder, texts = save("BertForSequenceClassification", **fields), (["a b c", "d"], ["e", "f g"])
    rows = [
        dict(zip(("premise", "hypothesis", "label"), row, strict=True))
        for row in zip(*texts, labels, strict=True)
    ]
    recipe, model, batch = start(f"hf:{folder}", **table(*rows))
    direct = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = direct(**encoded(folder, *texts), labels=torch.tensor(targets)).loss
    assert recipe.loss(model, batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_other_classes_get_a_new_head_which_the_notes_name(start, save, table):
    rows = [{"text": "a", "label": stars} for stars in (10, 9, 1)]
    recipe, model, _ = start(f"hf:{save('BertForSequenceClassification')}", **table(*rows))
    assert model.config.id2label == {0: "1", 1: "9", 2: "10"} and model.classifier.out_features == 3
    assert recipe.notes()[1].endswith("lacks: classifier")


def test_an_image_classifiers_loss_is_that_of_transformers(start, save, tmp_path):
    folder = save(
        "ViTForImageClassification", image_size=8, patch_size=4, id2label={0: "red", 1: "dark blue"}
    )
    (folder / "preprocessor_config.json").write_text(
        '{"size": 8, "image_processor_type": "ViTImageProcessor"}'
    )
    pictures = {"red": Image.new("RGB", (20, 9), "red"), "dark_blue": Image.new("RGB", (5, 5), "navy")}
    for name, picture in pictures.items():
        (tmp_path / name).mkdir()
        picture.save(tmp_path / name / "a.png")
    recipe, model, batch = start(f"hf:{folder}", data__path=tmp_path, train__batch_size=2, model__dropout=0)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(
        list(pictures.values()), return_tensors="pt"
    )
    direct = transformers.AutoModelForImageClassification.from_pretrained(folder)
    expected = direct(**inputs, labels=torch.tensor([0, 1])).loss
    assert recipe.loss(model, batch).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("class_name", "saved_pooling", "pool"),
    [
        ("BertModel", None, lambda states: states.mean(0)),
        (
            "BertModel",
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False},
            lambda states: states[0],
        ),
        ("BertForMaskedLM", {"pooling_mode": "max"}, lambda states: states.amax(0)),
        ("LlamaModel", None, lambda states: states[-1]),
    ],
)
def test_an_embedding_models_loss_is_in_batch_contrastive(
    start, save, table, class_name, saved_pooling, pool
):
    folder = save(class_name)
    if saved_pooling:
        (folder / "modules.json").write_text(
            '[{"path": "1", "type": "sentence_transformers.models.Pooling"}]'
        )
        (folder / "1").mkdir()
        (folder / "1" / "config.json").write_text(json.dumps(saved_pooling))
    rows = [
        {"query": "a b", "pos": ["c"], "neg": ["d e f"]},
        {"query": "g", "pos": ["h a", "b"], "neg": ["b"]},
    ]
    recipe, model, batch = start(f"hf:{folder}", **table(*rows))
    direct = transformers.AutoModel.from_pretrained(folder)
    texts = ["a b", "g", "c", "h a", "d e f", "b"]
    vectors = torch.stack([pool(direct(**encoded(folder, [text])).last_hidden_state[0]) for text in texts])
    scores = 20 * functional.cosine_similarity(vectors[:2, None], vectors[None, 2:], dim=-1)
    loss = recipe.loss(model, batch)
    assert loss.item() == pytest.approx(functional.cross_entropy(scores, torch.arange(2)).item(), rel=1e-4)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_the_dense_layers_of_an_embedding_model_are_loaded_trained_and_saved(start, save, table):
    folder, linear = save("BertModel"), torch.nn.Linear(16, 4)
    modules = [
        {"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in ("Pooling", "Dense")
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Dense").mkdir()
    (folder / "Dense/config.json").write_text(
        '{"in_features": 16, "out_features": 4, "activation_function": "torch.nn.modules.activation.Tanh"}'
    )
    safetensors.torch.save_file(linear.state_dict(prefix="linear."), folder / "Dense/model.safetensors")
    settings = table({"query": "a b", "pos": "c"}, {"query": "g", "pos": "h a"})
    direct = transformers.AutoModel.from_pretrained(folder)
    states = [direct(**encoded(folder, [text])).last_hidden_state[0] for text in ("a b", "g", "c", "h a")]
    vectors = linear(torch.stack([state.mean(0) for state in states])).tanh()
    scores = 20 * functional.cosine_similarity(vectors[:2, None], vectors[None, 2:], dim=-1)
    for rank in (0, 2):
        recipe, model, batch = start(f"hf:{folder}", **settings, model__lora=rank)
        loss = recipe.loss(model, batch)
        assert loss.item() == pytest.approx(
            functional.cross_entropy(scores, torch.arange(2)).item(), rel=1e-4
        )
        loss.backward()
        assert any(p.grad is not None for name, p in model.named_parameters() if "after_pooling" in name)
    recipe, model, batch = start(f"hf:{folder}", **settings, model__pooling="max")
    torch.nn.init.normal_(model.after_pooling[0].linear.weight)
    model.save_pretrained(folder / "trained")
    reloaded = start(f"hf:{folder / 'trained'}", **settings)[1]
    assert recipe.loss(reloaded.eval(), batch) == recipe.loss(model.eval(), batch)
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.LSTM"}]))
    with pytest.raises(InputError, match="LSTM module"):
        start(f"hf:{folder}", **settings)


def test_saved_weights_come_back_with_the_tokenizer_that_trained_them(start, save, table, tmp_path):
    settings = table({"text": "a b c d"}) | {"data__length": 4}
    name = f"hf:{save('GPT2LMHeadModel')}"
    for generation in ("first", "second"):
        start(name, **settings)[1].save_pretrained(tmp_path / generation)
        name = f"hf:{tmp_path / generation}"
        assert start(name, **settings)[2]["input_ids"].tolist() == [[WORDS.index(word) for word in "abcd"]]


def test_weights_meet_a_vocabulary_that_is_not_theirs_only_when_asked(start, save, table, tmp_path):
    foreign = save("GPT2LMHeadModel")
    for file in foreign.glob("tokenizer*"):
        file.unlink()
    start("xlnet")[1].save_pretrained(tmp_path / "own")
    settings = table({"text": "a b c d e f g h"}) | {"data__length": 4}
    for folder in (foreign, tmp_path / "own"):
        with pytest.raises(InputError, match=r"no tokenizer.*model.tokenizer=learnt"):
            start(f"hf:{folder}", **settings)
        assert start(f"hf:{folder}", **settings, model__tokenizer="learnt")[2]["input_ids"].shape == (1, 4)


def test_only_a_tokenizer_with_no_other_form_needs_sentencepiece(recipe, save, monkeypatch):
    folder = save("GPT2LMHeadModel")
    (folder / "spiece.model").touch()
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert recipe(f"hf:{folder}").notes()[0].startswith("Task: causal")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"pip install '\.\[sentencepiece\]'"):
        recipe(f"hf:{folder}").notes()


def test_scored_pairs_are_not_taken_for_matches(recipe, save, table):
    settings = table({"sentence1": "a", "sentence2": "b", "score": 0.1})
    with pytest.raises(InputError, match=r'rows.jsonl:1: column "score"'):
        recipe(f"hf:{save('BertModel')}", **settings, data__positive_column="sentence2").warm_up()
    notes = recipe(f"hf:{save('BertModel')}", **settings, data__score_column="none").notes()
    assert notes[-1] == 'Example: anchor "a", positive "b"'


def test_one_label_throughout_is_refused_although_the_model_knows_it(recipe, save, table):
    settings = table({"text": "a", "label": 0, "kind": "x"}, {"text": "b", "label": 0, "kind": "y"})
    with pytest.raises(InputError, match=r'the label "0".*data.label_column'):
        recipe(f"hf:{save('BertForSequenceClassification')}", **settings).warm_up()


CHATS = [
    {"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]},
    {"messages": [{"from": "human", "value": "d"}]},
]


def test_chat_messages_go_through_the_template_one_to_a_row(start, save, table):
    folder = save("LlamaForCausalLM", chat_template=TEMPLATE)
    recipe, model, batch = start(f"hf:{folder}", **table(*CHATS))
    inputs = encoded(folder, ["user a b <end> assistant c <end>", "user d <end>"])
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    assert recipe.loss(model, batch).item() == pytest.approx(
        model(**inputs, labels=labels).loss.item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("template", "rows", "message"),
    [
        ("start", [{"messages": [{"role": "bot", "content": "b"}]}], 'drops messages of the role "bot"'),
        (None, CHATS, "no chat template"),
        (TEMPLATE, [CHATS[0], {"messages": [{"role": "user"}]}], "rows.jsonl:2: message 1 needs"),
        ("{{ raise_exception('Roles must alternate') }}", CHATS[:1], "rows.jsonl:1: .*Roles must alternate"),
    ],
)
def test_messages_that_cannot_be_written_out_are_refused(recipe, save, table, template, rows, message):
    with pytest.raises(InputError, match=message):
        recipe(f"hf:{save('LlamaForCausalLM', chat_template=template)}", **table(*rows)).warm_up()


@pytest.mark.parametrize(
    ("class_name", "adapted_layers", "whole"),
    [
        ("LlamaForCausalLM", 7, set()),
        ("GPT2LMHeadModel", 4, set()),
        ("BertModel", 6, set()),
        ("DistilBertForSequenceClassification", 6, {"pre_classifier", "classifier"}),
    ],
)
def test_lora_starts_at_the_models_own_loss_and_trains_adapters_and_head(
    start, save, class_name, adapted_layers, whole
):
    pytest.importorskip("peft")
    name = f"hf:{save(class_name)}"
    plain, full, batch = start(name, model__dropout=0)
    recipe, model, _ = start(name, model__dropout=0, model__lora=2)
    loss = recipe.loss(model, batch)
    assert loss.item() == pytest.approx(plain.loss(full, batch).item(), rel=1e-6)
    loss.backward()
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    assert all(parameter.grad is not None for parameter in trained.values())
    assert [len(trained[key]) for key in trained if "lora_A" in key] == [2] * adapted_layers
    assert {key.split(".")[2] for key in trained if "lora_" not in key} == whole


def test_lora_takes_named_layers_and_says_what_it_lacks(start, save, monkeypatch):
    pytest.importorskip("peft")
    name = f"hf:{save('LlamaForCausalLM')}"
    model = start(name, model__lora=2, model__lora_targets=["q_proj"])[1]
    assert sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) == 2 * 2 * 16
    with pytest.raises(InputError, match='ends in "query"'):
        start(name, model__lora=2, model__lora_targets="query")
    with pytest.raises(InputError, match=r"model\.pretrained"):
        start("xlnet", model__lora=2)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"needs peft.*pip install '\.\[lora\]'"):
        start(name, model__lora=2)


@pytest.mark.parametrize("name", ["seq2seq", "wav2vec2", "clip", "xlnet", "speech2text"])
def test_lora_adapts_a_built_in_recipes_pretrained_model(start, tmp_path, name):
    pytest.importorskip("peft")
    start(name)[1].save_pretrained(tmp_path)
    recipe, model, batch = start(name, model__pretrained=tmp_path, model__lora=2, train__batch_size=2)
    recipe.loss(model, batch).backward()
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained and all("lora_" in key and trained[key].grad is not None for key in trained)


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_saved_dtype_is_what_from_pretrained_gives(configure, save, dtype, in_config):
    from orchestrator.recipes.hub import HubRecipe

    folder = save("LlamaForCausalLM", getattr(torch, dtype))
    if not in_config:
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | {"dtype": None}))
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == getattr(torch, dtype)
    assert HubRecipe(str(folder)).saved_dtype(configure()) == (None if dtype == "float32" else dtype)


@pytest.mark.parametrize(
    "class_name",
    ["LlamaForCausalLM", "BertForMaskedLM", "BartForConditionalGeneration", "LlamaForSequenceClassification"],
)
def test_a_config_alone_gives_random_weights_and_ids_of_the_shape_asked_for(start, tmp_path, class_name):
    config_class = getattr(transformers, class_name).config_class
    fields = {"decoder_layers": 1, "decoder_attention_heads": 2} if "Bart" in class_name else {}
    config_class(
        **SHAPE, **fields, vocab_size=500, architectures=[class_name], dtype="bfloat16"
    ).save_pretrained(tmp_path)
    recipe, model, batch = start(
        f"hf:{tmp_path}", model__weights="random", data__length=40, train__batch_size=3
    )
    assert type(model).__name__ == class_name and model.dtype is torch.float32
    assert batch["input_ids"].shape == (3, 40) and len(batch["input_ids"].unique()) > 60
    assert recipe.loss(model, batch).isfinite()
    assert "all random" in recipe.notes()[1] and "generated token ids" in recipe.notes()[2]


def test_a_folder_with_no_weights_can_be_planned_but_not_trained_unasked(recipe, tmp_path):
    transformers.LlamaConfig(**SHAPE, vocab_size=500).save_pretrained(tmp_path)
    assert type(build_skeleton(recipe(f"hf:{tmp_path}"))) is transformers.LlamaForCausalLM
    with pytest.raises(InputError, match=r"model\.weights=random"):
        recipe(f"hf:{tmp_path}").build()
