import pytest

from orchestrator.config.files import SHIPPED
from orchestrator.config.loading import load_check, load_sweep
from orchestrator.config.overrides import parse_override
from orchestrator.errors import InputError
from orchestrator.reports.wording import override
from orchestrator.workers.schema.spec import Wrap


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(tmp_path):
    def loaded(text, *overrides, name="sweep.yaml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_sweep(name, overrides).trials

    return loaded


@pytest.mark.parametrize("config", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_loads_from_anywhere(config):
    assert len(load_sweep(f"conf/{config.name}", []).trials) > 1


def test_the_presets_are_those_of_the_manual():
    expected = {
        "none": Wrap(),
        "checkpoint": Wrap(checkpoint=1),
        "selective": Wrap(checkpoint="selective"),
        "offload": Wrap(checkpoint=1, offload_activations=True),
        "ddp": Wrap(shard="ddp"),
        "fsdp": Wrap(shard="fsdp"),
        "fsdp-checkpoint": Wrap(shard="fsdp", checkpoint=1),
        "fsdp-half": Wrap(shard="fsdp", param_dtype="compute"),
        "fsdp-half-checkpoint": Wrap(shard="fsdp", checkpoint=1, param_dtype="compute"),
        "fsdp-offload": Wrap(shard="fsdp", offload_params=True),
        "fairscale-checkpoint": Wrap("fairscale", checkpoint=1),
        "fairscale-offload": Wrap("fairscale", checkpoint=1, offload_activations=True),
        "fairscale-oss": Wrap("fairscale", shard="oss"),
        "fairscale-fsdp": Wrap("fairscale", shard="fsdp"),
        "fairscale-fsdp-checkpoint": Wrap("fairscale", shard="fsdp", checkpoint=1),
    }
    names = ",".join(path.stem for path in SHIPPED.glob("wrap/*.yaml"))
    trials = load_check("clip", ["precision=bf16-mixed", f"wrap={names}"]).trials
    assert {trial.wrap: trial.spec.wrap for trial in trials} == expected
    assert all(trial.spec.world_size == (1 if trial.spec.wrap.shard == "none" else 2) for trial in trials)


def test_lists_commas_and_ranges_are_axes(load):
    trials = load(
        "sweep: {recipe: [clip, xlnet], train: {lr: [1e-3, 1e-2]}}",
        "seed=range(0,3)",
        "precision=16-mixed,32-true",
    )
    assert len(trials) == 2 * 2 * 3 * 2
    assert {trial.spec.precision for trial in trials} == {"fp16-mixed", "fp32"}
    assert (
        {trial.settings["train.lr"] for trial in trials}
        == {trial.spec.train.lr for trial in trials}
        == {1e-3, 1e-2}
    )


@pytest.mark.parametrize(
    ("axes", "rule", "left"),
    [
        ("", "world_size: 2", ["none", "offload"]),
        ("", "world_size: 1", ["fsdp"]),
        ("", "wrap.shard: fsdp", ["none", "offload"]),
        ("", "wrap.checkpoint: 1", ["none", "fsdp"]),
        ("", "wrap.policy: block", ["none", "offload"]),
        ("", "wrap: fsdp, train.accumulate: 1, train.steps: 60, train.lr: 0.001", ["none", "offload"]),
        ("world_size: [2],", "wrap.shard: ddp", ["fsdp"]),
        ("world_size: [2],", "wrap: none, world_size: 2", ["offload", "fsdp"]),
        ("wrap.shard_size: [4],", "world_size: 2, wrap.shard_size: 4", ["none", "offload"]),
        ("train.batch_size: [3],", "world_size: 2", ["none", "offload"]),
    ],
)
def test_exclude_sees_defaults_and_what_a_preset_implies(load, axes, rule, left):
    trials = load(f"sweep: {{recipe: [clip], wrap: [none, offload, fsdp], {axes} exclude: [{{{rule}}}]}}")
    assert [trial.wrap for trial in trials] == left


@pytest.mark.parametrize("key", ["train.batch_size", "model.width"])
def test_exclude_refuses_a_key_whose_default_only_the_recipe_knows(load, key):
    with pytest.raises(InputError, match=f"{key} is not set"):
        load(f"sweep: {{recipe: [clip], exclude: [{{{key}: 8}}]}}")


def test_exclude_reads_a_preset_beside_the_config(load, tmp_path):
    (tmp_path / "conf/wrap").mkdir(parents=True)
    (tmp_path / "conf/wrap/four.yaml").write_text("{shard: fsdp, world_size: 4}")
    text = "sweep: {recipe: [clip], wrap: [fsdp, four], exclude: [{world_size: 4}]}"
    assert [trial.wrap for trial in load(text, name="conf/mine.yaml")] == ["fsdp"]


def test_exclude_include_and_zip_shape_the_grid(load):
    trials = load(
        """
        sweep:
          recipe: [clip, xlnet]
          wrap: [none, checkpoint]
          train.lr: [0.1, 0.2]
          train.steps: [1, 2]
          zip: [[train.lr, train.steps]]
          exclude: [{recipe: xlnet}, {wrap: checkpoint, train.steps: 2}]
          include: [{recipe: tts, wrap: ddp}]
        """
    )
    assert {(t.recipe, t.wrap, t.spec.train.lr, t.spec.train.steps) for t in trials} == {
        ("clip", "none", 0.1, 1),
        ("clip", "none", 0.2, 2),
        ("clip", "checkpoint", 0.1, 1),
        ("tts", "ddp", 0.1, 1),
        ("tts", "ddp", 0.2, 2),
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("fp32_modules=[a.*,b]", [["a.*", "b"]]),
        ("fp32_modules=[[a],[b,c]]", [["a"], ["b", "c"]]),
        ("fp32_modules=[a],[]", [["a"], []]),
        ("fp32_modules=a", [["a"]]),
    ],
)
def test_a_list_valued_key_is_an_axis_only_as_a_list_of_lists(given, expected):
    assert [
        t.spec.fp32_modules for t in load_check("clip", ["precision=bf16-true", given]).trials
    ] == expected


def test_a_list_for_a_models_field_is_one_value():
    (trial,) = load_check("clip", ["precision=fp32", "model.conv.dims=[8,8]"]).trials
    assert trial.spec.model == {"conv": {"dims": [8, 8]}}


def test_a_recipes_own_rate_gives_way_only_to_an_override_or_an_axis(load, tmp_path):
    (tmp_path / "m.py").touch()
    assert not load("recipe: m.py\ntrain: {lr: 0.1}")[0].spec.force_lr
    assert load("recipe: m.py", "train.lr=0.1")[0].spec.force_lr
    assert load("sweep: {recipe: [m.py], train.lr: [0.1]}")[0].spec.force_lr


def test_several_ranks_are_replicated_unless_sharding_is_asked_for():
    (trial,) = load_check("clip", ["precision=fp32", "wrap=checkpoint", "world_size=2"]).trials
    assert trial.spec.wrap == Wrap(checkpoint=1, shard="ddp")


def test_a_preset_of_ones_own_is_found_beside_the_config_and_can_be_overridden(load, tmp_path):
    (tmp_path / "exp/wrap").mkdir(parents=True)
    (tmp_path / "exp/wrap/mine.yaml").write_text("shard: fsdp\ncheckpoint: 2\nworld_size: 4\nmin_params: 10")
    (trial,) = load("sweep: {recipe: [clip], wrap: [mine]}", "wrap.order=outside", name="exp/a.yml")
    assert trial.spec.wrap == Wrap(shard="fsdp", checkpoint=2, policy="size", min_params=10, order="outside")
    assert trial.spec.world_size == 4


def test_a_config_named_like_ours_can_build_on_ours(load):
    trials = load("defaults: [amp]\nsweep: {recipe: [clip]}\ntrain: {steps: 7}", name="amp.yaml")
    assert len(trials) == 4
    assert (trials[0].spec.train.steps, trials[0].spec.train.clip_norm) == (7, 1.0)


def test_a_number_may_come_as_text(load, monkeypatch):
    monkeypatch.setenv("RATE", "3e-4")
    (trial,) = load("recipe: clip\ntrain:\n  steps: '7'\n  lr: ${oc.env:RATE}")
    assert (trial.spec.train.steps, trial.spec.train.lr) == (7, 3e-4)


def test_interpolation_sees_the_overrides(load):
    (trial,) = load("recipe: clip\ntrain:\n  steps: 5\n  warmup_steps: ${train.steps}", "train.steps=9")
    assert trial.spec.train.warmup_steps == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(load, encoding):
    clean = "sweep:\n  recipe: [clip]\n  precision: [bf16-true]\nwandb: {mode: disabled}\n"
    saved = (
        clean.replace("\n", "\r\n").replace("clip", "CLIP").replace("bf16", "BF16").replace("disabled", "off")
    )
    assert load(saved, encoding=encoding) == load(clean)


@pytest.mark.parametrize(
    "text", ["a b", "$(touch x)", "é~(1)=2", "it's", 'say "x", y', "true", "1e3", "a\\b", 'a\\"b\\']
)
def test_text_survives_being_written_as_an_override_and_read_back(text):
    assert parse_override(override("data.note", text)).values == [text]
    assert parse_override(override("data.note", [text])).values == [[text]]


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ("sweep: {recipe: [clip], precision: [fp16]}", [], 'sweep.yaml: sweep.precision: "fp16" could mean'),
        ("recipe: clip", ["precision=bf16-mixd"], 'Did you mean "bf16-mixed"'),
        ("recipe: clip", ["train.step=3"], 'Did you mean "train.steps"'),
        ("recipe: clip", ["lr=3"], 'Did you mean "train.lr"'),
        (
            "recipe: clip\ntrian: {steps: 3}",
            [],
            'trian.steps: nothing reads this key. Did you mean "train.steps"',
        ),
        ("recipe: xlnett", [], 'Did you mean "xlnet"'),
        ("recipe: clip", ["wrap=fdsp"], 'Did you mean "fsdp"'),
        ("sweep: {recipe: [clip], precision: []}", [], "sweep.precision: the axis is empty"),
        ("recipe: clip", ["seed=range(3,3)"], "empty"),
        ("recipe: clip", ["precision="], "empty"),
        ("recipe: clip", ["data.path=nowhere.tsv"], "nowhere.tsv: no such file"),
        ("recipe: clip", ["seed=range(0,1000000000)"], "10,000"),
        ("recipe: clip", ["seed=range(0,9000)", "train.steps=range(1,9001)"], "81,000,000 trials"),
        ("recipe: clip", ["train.batch_size=5", "wrap=ddp"], "does not divide by world_size=2"),
        ("recipe: clip", ["wrap.policy=size"], "wrap.policy: no trial reads this key"),
        ("recipe: clip", ["train.steps=0"], "at least 1"),
        ("recipe: clip", ["train.lr=nan"], "not a number"),
        ("recipe: clip", ["device=cpu,cuda"], "cannot be an axis"),
        ("recipe: clip", ["memory=80"], "80GB"),
        ("recipe: clip", ["steps"], "KEY=VALUE"),
        ("recipe: [clip", [], "sweep.yaml:1: not valid YAML"),
        ("recipe: clip\nrecipe: tts", [], "duplicate key"),
        ("- clip", [], "must hold keys"),
        ("", [], "names no recipe"),
        ("sweep: {recipe: [clip], exclude: [{recipe: clip}]}", [], "leaves no trial"),
        ("sweep: {recipe: [clip], exclude: [{recipie: clip}]}", [], 'Did you mean "recipe"'),
        ("sweep: {recipe: [clip], seed: [0, 1], zip: [recipe, seed]}", [], "recipe has 1, seed has 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(load, config, overrides, words):
    with pytest.raises(InputError) as refusal:
        load(config, *overrides)
    assert words in str(refusal.value)
