"""What goes with the weights from one run to the next, and what a config may change."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from pytest import approx

from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.evaluation.evaluate import evaluate
from ithaca.engine.export.export import export
from ithaca.engine.weights.inheritance import inherit
from ithaca.parallel_state.errors import Refusal
from tests.engine.checkpoint.helpers import shard
from tests.engine.runs import column, rank_train
from tests.oracle import rank_job
from tests.ranks import run_ranks
from tests.tiny_hf import (
    BOS,
    CHATML,
    END_OF_TEXT,
    END_OF_TURN,
    SIZES,
    load_model,
    loss_of,
    make_model,
    make_tokenizer,
    write_records,
)

TEXT = "The ferry leaves at nine and is back before the tide turns."
BASE = """\
model: {hf: model, init: pretrained}
data: {train: text.jsonl, pack: true, seq_len: 64}
train: {steps: 1, global_batch: 1, dtype: fp32, device: cpu}
"""
LINEAR, YARN = {"rope_type": "linear", "factor": 4}, {"rope_type": "yarn", "factor": 8}
EXTENSION = ["model.rope_theta=5e6", f"model.rope_scaling={LINEAR}", "model.rms_norm_eps=1e-3"]
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At nine."}]


def train(run, *keys, ranks=1):
    return run_ranks(ranks, rank_train, load_config("base.yaml", [f"run.dir={run}", *keys]))[0]


def rank_evaluate(config):
    evaluate(config, rank_job(config))


def exported(run):
    export(Path(run), folder := Path(f"{run}-hf"), "hf", None, note=print)
    return load_model(folder), folder


def rope(config):
    scaling = config.model.rope_scaling
    return config.model.rope_theta, scaling and scaling.model_dump(exclude_none=True)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("extended"))
        make_model("model", max_position_embeddings=32)
        make_tokenizer("model", adds_bos=True, model_max_length=32)
        write_records("text.jsonl", {"text": TEXT})
        Path("base.yaml").write_text(BASE)
        assert "changed: model.rope_theta: 10000.0 -> 5000000.0" in train("long", *EXTENSION)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(extended, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(extended, tmp_path / "copy"))


def test_a_stage_an_evaluation_and_their_exports_compute_as_the_extended_run_did():
    model, folder = exported("long")
    ids = [*transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids, END_OF_TEXT]
    right = approx(loss_of(model, ids), abs=1e-5)
    assert ids[0] == BOS and loss_of(load_model("model"), ids) != right
    said = train("next", "model.init=long", "parallel.sp=2", ranks=2)
    assert column("next", "loss") == [right] and "kept: model.rope_theta: 5000000.0" in said
    assert exported("next")[0].config.rope_parameters == LINEAR | {"rope_theta": 5e6}
    run_ranks(1, rank_evaluate, load_config("base.yaml", ["eval.weights=long", "eval.tasks=loss", "eval.dir=results"]))
    assert json.loads(Path("results/results.json").read_text())["loss"] == right
    for weights in "next", shutil.copytree("next", "twin/next"), "next":
        run_ranks(1, rank_evaluate, load_config("base.yaml", [f"eval.weights={weights}", "eval.tasks=loss"]))
    assert sorted(path.name for path in Path("runs/base/eval").iterdir()) == ["next-step-000001", "next-step-000001-2"]


OWN = json.dumps({key: value for key, value in SIZES.items() if key != "eos_token_id"} | {"init": "long"})[1:-1]


@pytest.mark.parametrize(
    ("recipe", "typed", "expected"),
    [
        ("", ["model.init=long"], (5e6, LINEAR)),
        ("", ["run.dir=long"], (5e6, LINEAR)),
        ("", ["model.init=long", "data.seq_len=128"], (5e6, LINEAR)),
        ("", ["model.init=long/checkpoints/step-000001"], (5e6, LINEAR)),
        # A recipe extends, and does not undo.
        ("rope_theta: 1e7", ["model.init=long"], (1e7, LINEAR)),
        (f"rope_scaling: {YARN}", ["model.init=long"], (5e6, YARN)),
        ("rope_theta: 1e8, rope_scaling: null", ["model.init=long"], (1e8, None)),
        ("rope_theta: 1e6", ["model.init=long"], (5e6, LINEAR)),
        ("rope_scaling: {rope_type: yarn, factor: 4}", ["model.init=long"], (5e6, LINEAR)),
        (
            "rope_scaling: {rope_type: yarn, factor: 4}",
            ["model.init=long", "data.seq_len=128"],
            (5e6, YARN | {"factor": 4}),
        ),
        # So does a file that describes the whole model, even if it names the weights.
        (f"{OWN}, rope_theta: 1e4", [], (5e6, LINEAR)),
        (f"{OWN}, rope_theta: 1e7", [], (1e7, LINEAR)),
        # An explicit key does either.
        ("", ["model.init=long", "model.rope_theta=1e4", "model.rope_scaling=null"], (1e4, None)),
        ("", ["model.init=long", "model.rope_scaling=null"], (5e6, None)),
        ("init: long, rope_theta: 1e4", [], (1e4, LINEAR)),
        ("rope_theta: 1e4, override: [rope_theta]", ["model.init=long"], (1e4, LINEAR)),
    ],
)
def test_which_rope_holds_and_that_a_frozen_config_means_the_same(recipe, typed, expected):
    Path("recipe.yaml").write_text(f"extends: base.yaml\nmodel: {{{recipe}}}\n")
    given = load_config("recipe.yaml", typed)
    Path("frozen.yaml").write_text(dump_config(given))
    config, notes = inherit(given)
    assert rope(config) == rope(inherit(load_config("frozen.yaml")).config) == rope(inherit(config).config) == expected
    assert config.model.rms_norm_eps == 1e-3
    assert any(note.startswith("changed: model.rope") for note in notes) == (expected != (5e6, LINEAR))


def test_a_published_rope_does_not_come_back_to_weights_that_were_trained_without_it():
    make_model("model", rope_parameters=LINEAR | {"rope_theta": 1e4})
    train("plain", "model.rope_scaling=null")
    assert rope(inherit(load_config("base.yaml", ["model.init=plain", "data.seq_len=128"])).config) == (1e4, None)


def test_dynamic_rope_stays_at_the_length_that_was_trained():
    train("dynamic", "model.rope_scaling={rope_type: dynamic, factor: 2}", "data.seq_len=128", "optimizer.lr=0")
    train("short", "model.init=dynamic")
    assert column("short", "loss") == approx(column("dynamic", "loss"), abs=1e-5)
    own = inherit(load_config("dynamic/config.yaml", ["data.seq_len=64"]), weights="dynamic").config
    assert rope(own) == rope(load_config("short/config.yaml"))


@pytest.mark.parametrize("seq_len", [64, 128, 256])
def test_a_context_that_the_weights_have_left_behind_does_not_come_back(seq_len):
    """By its figures, the base config's RoPE reaches further than that of the stage."""
    make_model("model", "mistral", rope_parameters={"rope_type": "default", "rope_theta": 1e4}, sliding_window=None)
    Path("base.yaml").write_text(BASE.replace("pretrained", f"pretrained, rope_scaling: {LINEAR}, sliding_window: 8"))
    train("first")
    replaced = ["model.rope_theta=2e4", "model.rope_scaling=null", "model.sliding_window=null"]
    train("second", "model.init=first", "data.seq_len=128", *replaced)
    config = inherit(load_config("base.yaml", ["model.init=second", f"data.seq_len={seq_len}"])).config
    assert (*rope(config), config.model.sliding_window) == (2e4, None, None)


def test_an_evaluation_extends_only_for_longer_samples():
    Path("recipe.yaml").write_text("extends: base.yaml\nmodel: {rope_theta: 1e7}\n")
    for seq_len, theta in (64, 5e6), (128, 1e7):
        config = load_config("recipe.yaml", [f"data.seq_len={seq_len}"])
        assert rope(inherit(config, weights="long").config) == (theta, LINEAR)


def test_the_family_goes_with_the_weights_and_a_resume_need_not_name_them():
    make_model("model", "mistral", sliding_window=8)
    train("first")
    Path("base.yaml").write_text(BASE.replace("hf: model, init: pretrained", OWN.replace(', "init": "long"', "")))
    for steps, keys in (1, ["model.init=first"]), (2, []), (3, ["model.init=first"]):
        train("second", f"train.steps={steps}", *keys)
    model = load_config("second/config.yaml").model
    assert (model.model_type, model.sliding_window, model.init) == ("mistral", 8, "first")


def test_weights_that_nobody_chose_are_not_tuned_or_evaluated():
    Path("base.yaml").write_text(BASE.replace(", init: pretrained", ""))
    with pytest.raises(Refusal, match=r"To tune model, set model\.init=pretrained"):
        train("adapters", "lora.rank=2")
    with pytest.raises(Refusal, match=r"To use model, set model\.init=pretrained"):
        run_ranks(1, rank_evaluate, load_config("base.yaml"))


@pytest.mark.parametrize("moved", [False, True])
def test_a_resolved_config_keeps_its_extension_on_a_copy_of_its_model_alone(moved):
    (shutil.move if moved else shutil.copytree)("model", "twin")
    make_model("other", hidden_size=16)
    assert rope(load_config("long/config.yaml", ["model.hf=twin"])) == (5e6, LINEAR)
    assert rope(load_config("long/config.yaml", ["model.hf=other"])) == (1e4, None)


def test_a_resolved_configs_overrides_are_not_for_other_weights():
    train("longer", "model.init=long", "model.rope_theta=1e7")
    config = load_config("long/config.yaml", ["model.init=longer", "run.dir=next"])
    assert rope(inherit(config).config) == (1e7, LINEAR)


def test_a_megatron_checkpoint_brings_its_mathematics_and_is_cut_only_on_purpose():
    make_model("model", num_hidden_layers=2)
    train("deep", *EXTENSION, "optimizer.lr=0")
    export(Path("deep"), Path("megatron"), "megatron", None, note=print)
    train("next", "model.init=megatron")
    assert column("next", "loss") == approx(column("deep", "loss"), abs=1e-5)
    make_model("model", num_hidden_layers=1)
    with pytest.raises(Refusal, match=r"num_hidden_layers is 1, but megatron was trained with 2"):
        inherit(load_config("base.yaml", ["model.init=megatron"]))
    cut = inherit(load_config("base.yaml", ["model.init=megatron", "model.num_hidden_layers=1"]))
    assert "changed: model.num_hidden_layers: 2 -> 1" in cut.notes


@pytest.mark.parametrize("format", ["megatron", "hf"])
def test_an_export_brings_its_tokenizer(format):
    export(Path("long"), Path("out"), format, None, note=print)
    train("bytes", "data.tokenizer=bytes")
    export(Path("bytes"), Path("of-bytes"), format, None, note=print)
    shuffled_tokenizer("other")
    for folder, named, used in ("out", "other", "out"), ("of-bytes", "bytes", "bytes"):
        Path("base.yaml").write_text(BASE.replace("pack: true", f"pack: true, tokenizer: {named}"))
        key = "model.init" if format == "megatron" else "model.hf"
        config, notes = inherit(load_config("base.yaml", [f"{key}={folder}"]))
        assert config.tokenizer.name == used and any("kept: the tokenizer" in note for note in notes) == (used != named)


def test_an_export_has_every_named_template():
    templates = {"default": CHATML, "tool_use": f"Tools first. {CHATML}"}
    make_tokenizer("model", adds_bos=True, template=templates)
    train("named")
    assert transformers.AutoTokenizer.from_pretrained(exported("named")[1]).chat_template == templates


def shuffled_tokenizer(folder):
    make_tokenizer(folder)
    content = json.loads(Path(folder, "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    Path(folder, "tokenizer.json").write_text(json.dumps(content))


@pytest.mark.parametrize("fate", ["removed", "overwritten", "another in a file"])
def test_the_tokenizer_goes_with_the_weights(fate):
    model, _ = exported("long")
    ids = [*transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids, END_OF_TEXT]
    if fate == "removed":
        Path("model/tokenizer.json").unlink()
    elif fate == "overwritten":
        shuffled_tokenizer("model")
    else:
        shuffled_tokenizer("other")
        Path("base.yaml").write_text(BASE.replace("pack: true", "pack: true, tokenizer: other"))
    assert ("kept: the tokenizer" in train("next", "model.init=long")) == (fate != "removed")
    assert column("next", "loss") == [approx(loss_of(model, ids), abs=1e-5)]
    shutil.rmtree("long")
    assert transformers.AutoTokenizer.from_pretrained(exported("next")[1])(TEXT).input_ids == ids[:-1]


def test_a_tokenizer_that_is_typed_is_used_and_named():
    shuffled_tokenizer("other")
    make_tokenizer("larger", adds_bos=True, extra=["<tool>"])
    for name, start in ("other", "warning: changed: data.tokenizer"), ("larger", "changed: data.tokenizer"):
        config, notes = inherit(load_config("base.yaml", ["model.init=long", f"data.tokenizer={name}"]))
        assert config.tokenizer.name == name and any(note.startswith(start) for note in notes)


def test_a_resume_shows_a_moved_tokenizer_once():
    train("run", "data.tokenizer=model")
    shutil.copytree("model", "moved")
    assert train("run", "data.tokenizer=moved", "train.steps=2").count("changed: data.tokenizer") == 1


def test_an_export_minds_a_tokenizer_that_is_larger_than_its_model(capsys):
    make_tokenizer("larger", adds_bos=True, extra=[f"<tool{number}>" for number in range(20)])
    train("next", "model.init=long", "data.tokenizer=larger")
    exported("next")
    assert "the tokenizer has 280 tokens, and the model has embeddings for 272" in capsys.readouterr().out


def test_another_model_hf_brings_its_tokenizer_if_that_only_adds_tokens():
    shutil.copytree("model", "chat"), make_tokenizer("chat", adds_bos=True, template=CHATML)
    shutil.copytree("model", "other"), shuffled_tokenizer("other")
    config, notes = inherit(load_config("base.yaml", ["model.init=long", "model.hf=chat"]))
    assert config.tokenizer.name == "chat" and 'changed: data.tokenizer: "model" -> "chat"' in notes
    config, notes = inherit(load_config("base.yaml", ["model.init=long", "model.hf=other"]))
    assert config.tokenizer.name.startswith("long/") and any("kept: the tokenizer" in note for note in notes)


def test_a_presets_tokenizer_is_not_used_with_pretrained_weights_that_have_their_own():
    keys = ["model.hf=model", "model.init=pretrained"]
    assert inherit(load_config("tiny", keys)).config.tokenizer.name == "model"
    assert inherit(load_config("tiny", [*keys, "data.tokenizer=bytes"])).config.tokenizer.name == "bytes"
    Path("own.yaml").write_text("extends: base.yaml\ndata: {tokenizer: bytes}\n")
    assert inherit(load_config("own.yaml")).config.tokenizer.name == "bytes"


def test_boundary_tokens_go_with_the_weights_into_stages_and_exports():
    train("bare", "data.bos=none", "data.eos=<|im_end|>", "optimizer.lr=0")
    train("next", "model.init=bare")
    assert column("next", "loss") == approx(column("bare", "loss"), abs=1e-6)
    model, folder = exported("next")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert BOS not in tokenizer(TEXT).input_ids and model.generation_config.eos_token_id[0] == END_OF_TURN
    assert min(tokenizer.model_max_length, model.config.max_position_embeddings) >= 64


def test_the_template_and_its_variables_go_with_the_weights():
    write_records("chats.jsonl", {"messages": CHAT})
    Path("own.jinja").write_text("\n{{ greeting }}" + CHATML)
    chats = ["data.train=chats.jsonl", "data.seq_len=128", "optimizer.lr=0"]
    train("chat", *chats, "data.chat.template=own.jinja", "data.chat.variables={greeting: Καλημέρα}")
    Path("own.jinja").unlink()
    train("again", "model.init=chat", *chats)
    assert column("again", "loss") == approx(column("chat", "loss"), abs=1e-6)
    train("documents", "model.init=again")
    model, folder = exported("documents")
    text = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False)
    assert text.startswith("\nΚαλημέρα<|im_start|>user")
    assert model.generation_config.eos_token_id == [END_OF_TURN, END_OF_TEXT]


def test_a_damaged_newest_checkpoint_leaves_the_tokenizer_of_the_one_before():
    train("run", "train.steps=2", "checkpoint.every=1")
    Path("model/tokenizer.json").unlink()
    shard("run/checkpoints/step-000002").write_bytes(b"")
    assert "resuming step-000001" in train("run", "train.steps=2", "checkpoint.every=1")


def test_an_evaluation_names_weights_that_are_not_finite():
    model = load_model("model")
    model.model.norm.weight.data[3] = float("inf")
    model.save_pretrained("model")
    with pytest.raises(Refusal, match=r"not finite.*model\.norm\.weight"):
        run_ranks(2, rank_evaluate, load_config("base.yaml", ["parallel.tp=2", "eval.tasks=loss"]))


def test_a_damaged_copy_of_the_tokenizer_is_not_used():
    Path("long/checkpoints/step-000001/tokenizer/tokenizer_config.json").write_text("{}")
    with pytest.raises(Refusal, match=r"tokenizer_config\.json does not match its checksum"):
        inherit(load_config("base.yaml", ["model.init=long/checkpoints/step-000001"]))
