import copy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.difference import differences
from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.keys import all_keys
from ithaca.engine.config.load import config_from_dict, load_config
from ithaca.parallel_state.errors import Refusal

FULL, SLIDING = "full_attention", "sliding_attention"
_AWKWARD = "a1 #:-'\"\\\t\r\n\0\x85\xa0\u2028\ufeffé😀"


def refusal(source, *overrides):
    with pytest.raises(Refusal) as caught:
        load_config(source, overrides)
    return str(caught.value)


def value_of(config, key):
    for name in key.split("."):
        config = getattr(config, name)
    return config


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.lr", "3e-4", 3e-4),
        ("optimizer.lr", "0", 0.0),
        ("optimizer.betas", "[.8, 9e-1]", (0.8, 0.9)),
        ("optimizer.clip_grad", "null", None),
        ("optimizer.clip_grad", "None", None),
        ("optimizer.warmup_steps", "1M", 10**6),
        ("data.seq_len", "128K", 131072),
        ("data.seq_len", "1M", 2**20),
        ("data.shuffle", "No", False),
        ("data.tokenizer", "Bytes", "bytes"),
        ("data.skip_samples", "[[1, 1_0]]", [(1, 10)]),
        ("model.max_position_embeddings", "128k", 131072),
        ("train.steps", "1_000", 1000),
        ("train.steps", "010", 10),
        ("train.steps", "1.5e3", 1500),
        ("train.seed", "9007199254740993", 2**53 + 1),
        ("train.device", "CPU", "cpu"),
        ("train.dtype", "BF16", "bf16"),
        ("train.dtype", "bfloat16", "bf16"),
        ("train.compile", "off", False),
        ("memory.recompute_layers", "ALL", "all"),
        ("memory.tile_tokens", "0", 0),
        ("checkpoint.milestones", "5", [5]),
        ("log.wandb.name", "007", "007"),
        *[("run.dir", text, text) for text in ("2024", "1e3", "010", "1.10", "no", "12:00:00", "2024-01-02", "a=b")],
    ],
)
def test_values_mean_the_same_in_a_file_and_in_an_override(write, key, text, expected):
    lines = "".join(f"\n{'  ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    for config in load_config(write(f"extends: tiny{lines} {text}")), load_config("tiny", [f"{key}={text}"]):
        assert value_of(config, key) == expected
        assert type(value_of(config, key)) is type(expected)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.lr=1", "unknown key 'train.lr'; did you mean optimizer.lr?"),
        ("lr=1", "did you mean optimizer.lr?"),
        ("optimizer.learning_rate=1", "did you mean optimizer.lr?"),
        ("paralel.tp=2", "did you mean parallel.tp?"),
        ("parallel.TP=2", "did you mean parallel.tp?"),
        ("train.seq_len=2", "did you mean data.seq_len?"),
        ("checkpoint.evry=2", "did you mean checkpoint.every?"),
        ("data.train=[{path: a, wieght: 1}]", "did you mean data.train.weight?"),
        ("parallel.dp=2", "what remains"),
        ("parallel.xyzzy=2", "the keys here are tp, sp"),
        ("parallel={tp:2}", "a space after the colon"),
        ("parallel.tp=true", "parallel.tp must be a whole number, not 'true'"),
        ("parallel.tp=0", "parallel.tp must be greater than 0, not 0"),
        ("parallel.tp=1.5", "parallel.tp must be a whole number, not 1.5"),
        ("parallel.tp.size=1", "parallel.tp takes a value"),
        ("parallel=2", "parallel is a section"),
        ("train.steps=12:00:00", "train.steps must be a whole number, not '12:00:00'"),
        ("train.dtype=fp16", "train.dtype must be 'auto', 'fp32' or 'bf16', not 'fp16'"),
        ("train.compile=maybe", "train.compile must be true or false or 'auto', not 'maybe'"),
        ("memory.recompute_layers=some", "memory.recompute_layers must be a whole number or 'all', not 'some'"),
        ("optimizer.lr=nan", "optimizer.lr must be a finite number"),
        ("optimizer.betas=[0.9]", "needs two entries"),
        ("optimizer.betas=[0.9, 1]", "optimizer.betas[1] must be less than 1"),
        ("data.seq_len=1G", "unknown suffix"),
        ("train.global_batch_tokens=1001", "not a multiple of data.seq_len"),
        ("model.num_key_value_heads=3", "num_key_value_heads=3"),
        ("model.rope_scaling.factor=2", "needs rope_type"),
        ("model.hf=/no/such/folder", "model.hf: there is no file or folder '/no/such/folder'"),
        ("model.init=pretrained", "model.hf, which is not set"),
        ("model.init_keep=[data]", "no effect with model.init='random'"),
        ("optimizer.spike_window=9", "no effect with optimizer.spike_factor=null"),
        ("lora.quantize=nf4", "has no effect with lora.rank=0"),
        ("slurm.mounts=/data", "no effect with slurm.container=null"),
        ("run.dir=''", "is not a path"),
        ("run.dir=", "has no value"),
        ("optimizer.lr", "key=value"),
        ("--optimizer.lr=1", "key=value"),
        ("optimizer..lr=1", "key=value"),
        ("optimizer.betas=[1,", "not valid YAML"),
        ("extends=tiny", "belongs in a file"),
    ],
)
def test_a_bad_override_is_named_in_one_line(override, words):
    message = refusal("tiny", override)
    assert message.startswith(f"override {override!r}")
    assert words in message
    assert "\n" not in message


def test_each_fault_names_the_file_and_line_that_it_came_from(write):
    base = write("extends: tiny\nparallel:\n  tp: 1\n  sp: two\n", "base.yaml")
    run = write("extends: base.yaml\n\ntrain: {steps: 0}\n")
    assert refusal(run).splitlines() == [
        f"{base}, line 4: parallel.sp must be a whole number, not 'two'",
        f"{run}, line 3: train.steps must be greater than 0, not 0",
    ]
    assert "model.vocab_size, model.intermediate_size" in refusal(write("model: {hidden_size: 8}"))
    assert "model must be given" in refusal(write("train: {steps: 1}"))
    assert "extends: NAME" in refusal(write("model: tiny"))
    assert "did you mean extends?" in refusal(write("extend: tiny"))
    assert "a line of its own" in refusal(write("optimizer.lr: 1"))


def test_a_config_that_is_not_a_file(write, tmp_path):
    write("extends: tiny", "mine.yaml")
    assert "did you mean mine.yaml?" in refusal("mine")
    assert "did you mean qwen3-4b?" in refusal("qwen3-4")
    assert "is a folder" in refusal(tmp_path)
    assert "is empty" in refusal(write("# nothing\n"))
    assert "pairs" in refusal(write("- a"))
    (tmp_path / "tiny").mkdir()
    assert load_config("tiny").model.vocab_size == 257


def test_layers_merge_and_paths_stay_as_given(write, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    write("data: {train: [a, b], seq_len: 64}\nlog: {wandb: {project: p}}\nparallel:\n", "site/site.yaml")
    run = write("extends: [tiny, ../site/site.yaml]\ndata: {train: [c, {path: ~/d, weight: 1}]}", "mine/v1.2.yaml")
    config = load_config(run, ["log.wandb=true", "train.seed=1", "train.seed=2"])
    assert [source.path for source in config.data.train] == ["c", "/home/me/d"]
    assert (config.data.seq_len, config.data.tokenizer, config.train.seed) == (64, "bytes", 2)
    assert (config.log.wandb.project, config.run.dir) == ("p", "runs/v1.2")
    assert load_config("llama3.1-8b").run.dir == "runs/llama3.1-8b"
    assert load_config("tiny", ["data.train=*.txt", "run.dir=a #1"]).run.dir == "a #1"


def test_a_shared_base_counts_once(write):
    write("extends: tiny\ntrain: {steps: 7}", "a0.yaml")
    write("extends: tiny\noptimizer: {lr: 0.5}", "b0.yaml")
    for level in range(1, 30):  # 2**29 paths lead to the base
        for side in "ab":
            top = write(f"extends: [a{level - 1}.yaml, b{level - 1}.yaml]", f"{side}{level}.yaml")
    config = load_config(top)
    assert (config.train.steps, config.optimizer.lr) == (7, 0.5)


def test_extends_has_limits(write):
    write("extends: ./sub/../a.yaml", "b.yaml")
    write("", "sub/empty.yaml")
    assert "cycle" in refusal(write("extends: b.yaml", "a.yaml"))
    assert "extends: 'gone.yaml' is neither a file" in refusal(write("extends: gone.yaml"))
    assert "extends takes" in refusal(write("extends: {a: b}"))
    chain = [write(f"extends: {level + 1}.yaml", f"{level}.yaml") for level in range(40)]
    assert "32 levels" in refusal(chain[0])
    many = [write("", f"part{number}.yaml").name for number in range(300)]
    assert "256 files" in refusal(write(f"extends: {many}"))


def test_tokens_and_their_twins_replace_each_other(write):
    run = write(
        "extends: tiny\ndata: {seq_len: 100}\ntrain: {tokens: 4001, global_batch_tokens: 400}\n"
        "optimizer: {warmup_tokens: 800}"
    )

    def counts(*overrides):
        config = load_config(run, overrides)
        return config.train.steps, config.train.global_batch, config.optimizer.warmup_steps

    assert counts() == (11, 4, 2)
    assert counts("train.global_batch=2") == (21, 2, 4)
    assert counts("train.steps=3", "optimizer.warmup_steps=0") == (3, 4, 0)
    assert "train.tokens='1M' and train.steps=3" in refusal(run, "train.steps=3", "train.tokens=1M")


def test_hf_replaces_the_earlier_architecture_and_yields_to_later_keys(write, hf_folder):
    folder = hf_folder()
    model = load_config("llama3.1-8b", ["model.vocab_size=400", f"model.hf={folder}"]).model
    assert (model.model_type, model.vocab_size, model.hidden_size) == ("qwen2", 400, 64)
    assert (model.rope_scaling, model.eos_token_id) == (None, None)
    model = load_config(write("model: {hf: hf, rope_theta: 5e5}"), ["model.num_hidden_layers=2"]).model
    assert (model.rope_theta, model.num_hidden_layers, model.hidden_size) == (5e5, 2, 64)
    assert load_config("qwen3-4b", ["model.hf=null"]).model.hidden_size == 2560


def test_a_recipes_context_outlasts_several_copies_but_not_another_preset(write, hf_folder):
    local = [f"model.hf={hf_folder()}"]
    copied = load_config(write("{extends: qwen3-4b-128k, model: {hf: hf}}"), local).model
    assert copied.rope_scaling == load_config("qwen3-4b-128k").model.rope_scaling is not None
    assert load_config(write("extends: [qwen3-4b-128k, llama3.1-8b]"), local).model.rope_scaling is None


def test_a_recipe_keeps_its_longer_context_on_a_local_model(hf_folder):
    local = [f"model.hf={hf_folder(rope_theta=7.0)}"]
    model = load_config("qwen3-4b-128k", local).model
    assert (model.rope_scaling, model.max_position_embeddings) == (
        load_config("qwen3-4b-128k").model.rope_scaling,
        2**17,
    )
    assert (model.hidden_size, model.rope_theta) == (64, 7.0)
    assert load_config("qwen3-4b-128k", [*local, "model.rope_scaling=null"]).model.rope_scaling is None


@pytest.mark.parametrize(
    ("fields", "override", "windows"),
    [
        ({"layer_types": [FULL] * 4}, "num_hidden_layers=6", [None] * 6),
        ({"layer_types": [FULL] * 4}, "sliding_window=3", [3] * 4),
        ({"max_window_layers": 2}, "num_hidden_layers=2", [None, None]),
        ({"max_window_layers": 2}, "num_hidden_layers=5", [None, None, 8, 8, 8]),
        ({"max_window_layers": 2}, "sliding_window=3", [None, None, 3, 3]),
        ({"max_window_layers": 2}, "sliding_window=null", [None] * 4),
        ({"layer_types": [SLIDING, FULL] * 2}, "num_hidden_layers=3", [8, None, 8]),
    ],
)
def test_layer_types_follow_the_keys_that_they_depend_on(hf_folder, fields, override, windows):
    folder = hf_folder(use_sliding_window=True, sliding_window=8, **fields)
    model = load_config("tiny", [f"model.hf={folder}", f"model.{override}"]).model
    assert [model.window(layer) for layer in range(model.num_hidden_layers)] == windows


def test_alternating_layers_are_not_guessed_further(hf_folder):
    folder = hf_folder(use_sliding_window=True, layer_types=[SLIDING, FULL] * 2)
    assert "layer_types has 4 entries" in refusal("tiny", f"model.hf={folder}", "model.num_hidden_layers=6")


def test_rope_scaling_merges_only_within_its_type():
    def scaling(*overrides):
        return load_config("llama3.1-8b", overrides).model.rope_scaling.model_dump(exclude_none=True)

    assert scaling("model.rope_scaling.factor=16") == scaling() | {"factor": 16}
    yarn = {"rope_type": "yarn", "factor": 4}
    assert scaling("model.rope_scaling={type: yarn, factor: 4}") == yarn
    assert scaling("model.rope_scaling.factor=4", "model.rope_scaling.rope_type=yarn") == yarn


def test_a_later_switch_resets_the_keys_that_it_leaves_idle(write):
    run = write("extends: tiny\ncheckpoint: {milestones: [5]}\noptimizer: {schedule: wsd, decay_share: 0.5}")
    assert load_config(run).checkpoint.milestones == [5]
    config = load_config(run, ["checkpoint.every=0", "optimizer.schedule=linear"])
    assert config.checkpoint.milestones == []
    assert load_config(write(dump_config(config), "dump.yaml")) == config
    assert "no effect with checkpoint.every=0" in refusal(run, "checkpoint.every=0", "checkpoint.every_minutes=5")


def test_odd_but_valid_settings_and_idle_reserved_sections(write):
    run = write(
        "extends: tiny\nlora: {rank: 0, alpha: 16, quantize: none}\nslurm: {nodes: 1, ranks_per_node: 8}\n"
        "data: {valid: [], seq_len: 1M}\nmodel: {vocab_size: 1000}\noptimizer: {lr: 0, warmup_steps: 99}\n"
        "train: {steps: 3, global_batch: 7}"
    )
    config = load_config(run)
    assert (config.optimizer.lr, config.optimizer.warmup_steps, config.train.global_batch) == (0, 99, 7)
    assert config.lora.rank == 0


def test_a_dump_stands_alone_and_can_be_edited(write, hf_folder):
    folder = hf_folder(use_sliding_window=True, max_window_layers=1, rope_scaling={"type": "yarn", "factor": 2})
    overrides = ["train.tokens=1M", "data.train=[{path: a, weight: 0.5}, b]", "log.wandb=true", "train.seed=5"]
    config = load_config("tiny", [f"model.hf={folder}", "model.init=pretrained", *overrides])
    text = dump_config(config)
    shutil.rmtree(folder)
    assert dump_config(load_config(write(text))) == text
    assert dump_config(config_from_dict(yaml.safe_load(text))) == text
    edited = load_config(write(text.replace("seed: 5", "seed: 6")), ["model.num_hidden_layers=2"])
    assert differences(config.model_dump(mode="json"), edited.model_dump(mode="json")) == [
        ("model.num_hidden_layers", 4, 2),
        ("model.layer_types", [FULL, SLIDING, SLIDING, SLIDING], [FULL, SLIDING]),
        ("train.seed", 5, 6),
    ]


@settings(max_examples=40)
@given(
    st.text(_AWKWARD)
    | st.sampled_from(["None", "null", "~", "1e3", "no", " a", "a\tb", "a\n\tb", "\x85", "<<", "a: b"])
)
def test_any_text_survives_a_dump(write, name):
    config = config_from_dict({"extends": "tiny", "log": {"wandb": {"name": name}}})
    assert load_config(write(dump_config(config))).log.wandb.name == name


_FRAGMENTS = ["null", "true", "-1", "0", "2", "1e999", "9" * 5000, "a", "''", "[]", "{}", "\0", "\udcff", "4K", "yarn"]
_VALUES = st.recursive(
    st.sampled_from(_FRAGMENTS),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{{}: {}}}".format, st.sampled_from(["path", "rope_type", "type", "tp", "[]", "<<"]), inner)
    ),
    max_leaves=4,
)


def test_adapters_targets_as_people_type_them():
    def targets(text):
        return load_config("tiny", ["lora.rank=4", f"lora.targets={text}"]).lora.targets

    assert targets("q_proj,V_proj") == targets("[q_proj, v_proj]") == ["q_proj", "v_proj"]
    assert len(targets("all-linear")) == 7


_KEYS = [key for key, _ in all_keys() if key != "model.hf"] + ["slurm.environment.A"]


@settings(max_examples=200)
@given(st.lists(st.builds("{}={}".format, st.sampled_from(_KEYS), _VALUES), min_size=1, max_size=2))
def test_any_override_is_refused_or_gives_a_config_that_loads_again(write, overrides):
    text = None
    with suppress(Refusal):
        text = dump_config(load_config("tiny", overrides))
    assert text is None or dump_config(load_config(write(text))) == text


def test_a_dict_gets_the_same_checks_and_is_left_unchanged():
    data = {"extends": "tiny", "run": {"dir": Path("out")}, "data": {"train": [Path("a")]}, "train": {"tokens": "1M"}}
    before = copy.deepcopy(data)
    config = config_from_dict(data)
    assert (config.run.dir, config.data.train[0].path, data) == ("out", "a", before)
    with pytest.raises(Refusal, match=r"parallel\.tp must be a number, not true"):
        config_from_dict({"extends": "tiny", "parallel": {"tp": True}})


def test_differences_with_keys_on_one_side():
    old, new = {"a": {"gone": 1, "same": None, "b": None}}, {"a": {"new": 2, "b": {"c": 3}}}
    assert sorted(differences(old, new)) == [("a.b", None, {"c": 3}), ("a.gone", 1, None), ("a.new", None, 2)]


def test_loading_imports_nothing_heavy():
    code = (
        "import sys; from ithaca.engine.config.load import load_config; load_config('qwen3-4b');"
        "print(*{'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
