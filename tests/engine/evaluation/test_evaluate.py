"""`ithaca eval` against Transformers, and which weights it takes."""

import contextlib
import io
import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch

from ithaca.engine.checkpoint.lock import RunLock
from ithaca.engine.data import Sample
from ithaca.engine.data.tokenizer import ByteTokenizer
from ithaca.engine.evaluation.evaluate import evaluate
from ithaca.engine.evaluation.passkey import Prompts, Wording, passkey_prompts
from ithaca.engine.evaluation.scorer import Scorer, Tally
from ithaca.engine.evaluation.suite import Suite
from ithaca.engine.job.job import Job
from ithaca.engine.job.team import Team
from ithaca.engine.weights.source import ResumeSource
from ithaca.parallel_state import Failure, Refusal
from ithaca.tools.weights import resolved
from tests.engine.evaluation.references import losses_by_token, model_of, write_source
from tests.engine.runs import column, run, run_config
from tests.oracle import LOSS_TOLERANCE, loud_weights, make_config, reference_model, start_trainer
from tests.ranks import run_ranks

MODEL = {"vocab_size": 257}
LENGTHS = [70, 1, 9, 45, 100]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `run`, which has steps 1 and 2 and a layout of two ranks, and its validation data."""
    folder = tmp_path_factory.mktemp("eval")
    write_source(folder / "$a_{$", LENGTHS, 0)
    settings = {"train": {"steps": 2}, "checkpoint": {"every": 1}, "data": {"valid": str(folder / "$a_{$")}}
    run(folder, "run", 2, model=MODEL, parallel={"tp": 2}, eval={"every": 1}, **settings)
    return folder


def rank_evaluate(configs, plots=False):
    if not plots:
        sys.modules["matplotlib"] = None
    outcomes = []
    for config in configs:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                evaluate(config, Job())
            except Failure as failure:
                print(f"{type(failure).__name__}: {failure}")
        outcomes.append(output.getvalue())
    return outcomes


def results(folder):
    return json.loads((folder / "results.json").read_text())


def assert_losses(found, expected):
    assert found["targets"] == len(expected) == sum(row["targets"] for row in found["by_position"])
    assert found["loss"] == pytest.approx(expected[:, 1].mean(), abs=LOSS_TOLERANCE, rel=0)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    for row in found["by_position"]:
        inside = expected[(row["first"] <= expected[:, 0]) & (expected[:, 0] <= row["last"]), 1]
        assert (row["targets"], row["loss"]) == (len(inside), pytest.approx(inside.mean(), abs=LOSS_TOLERANCE, rel=0))


def test_loss_positions_and_passkey_equal_transformers_on_other_layouts(folder, tmp_path):
    passkey = ["data.tokenizer=bytes", "eval.passkey_lengths=[171,200]", "eval.passkey_depths=[0,1]"]
    passkey.append("eval.passkey_trials=2")
    cases = {
        "masked": [*passkey, "parallel.ring=2"],
        "unmasked": ["parallel.tp=1", "parallel.sp=2", "data.document_mask=false", "eval.samples=3"],
    }
    cases["unmasked"].append("data.balance=true")
    configs = [resolved(str(folder / "run"), [*cases[name], f"eval.dir={tmp_path / name}"], 4) for name in cases]
    said = run_ranks(4, rank_evaluate, configs)[0]
    assert "No plots, since matplotlib is not installed" in said[0] and "No passkey test" in said[1]
    assert "17 to 32" in (tmp_path / "masked/results.txt").read_text()

    model, documents = model_of(configs[0], folder / "run"), write_source(tmp_path / "again", LENGTHS, 0)
    assert_losses(results(tmp_path / "masked"), losses_by_token(model, documents, 32))
    assert_losses(results(tmp_path / "unmasked"), losses_by_token(model, documents, 32, False, [0, 2, 4]))
    rows = iter(results(tmp_path / "masked")["passkey"])
    for prompts in passkey_prompts(configs[0].eval, configs[0].model, configs[0].data, configs[0].tokenizer):
        tokens = torch.from_numpy(np.stack([prompts[i].tokens for i in range(4)]))
        logits = model(tokens[:, :-1]).logits[:, -5:].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, tokens[:, -5:], reduction="none").view(2, -1).mean(1)
        for depth, loss in enumerate(losses.tolist()):
            loss = pytest.approx(loss, abs=LOSS_TOLERANCE, rel=0)
            assert next(rows) == {"length": prompts.length, "depth": depth, "accuracy": 0, "loss": loss}


def test_a_prompt_has_its_length_its_depth_and_only_the_key_as_targets():
    prompts = Prompts(Wording(ByteTokenizer(), 2, None), [0, 0.5, 1], 1000)
    texts = [bytes(prompts[i].tokens.tolist()).decode() for i in range(6)]
    for i, text in enumerate(texts):
        key = bytes(prompts[i].tokens[prompts[i].learned].tolist()).decode()
        assert len(text) == 1001 and len(key) == 5 and text.endswith(f"is {key}") and text.count(key) == 3
        assert text.index(key) == pytest.approx([50, 475, 900][i // 2], abs=20)
    assert texts[0][-5:] != texts[1][-5:]


def hits_of(config, weights, samples):
    scorer = Scorer(start_trainer(config, weights), Job(), print)
    return scorer.tally(samples, 32, (32,), lambda _, offsets: offsets).sums[:, 2].tolist()


def test_the_hits_are_the_targets_that_transformers_finds_likeliest():
    """A random model never finds a passkey, so here two targets in three are its own predictions."""
    config = make_config(parallel={"tp": 2})
    weights, tokens, hit = loud_weights(config), [7], [i % 3 > 0 for i in range(32)]
    model = reference_model(config, weights)[0]
    for likeliest in hit:
        first, second = model(torch.tensor([tokens])).logits[0, -1].topk(2).indices.tolist()
        tokens.append(first if likeliest else second)
    assert run_ranks(2, hits_of, config, weights, [Sample(np.array(tokens), np.empty(0, np.int64))]) == [hit] * 2


def test_a_key_counts_only_if_every_token_is_right():
    class OneMiss:
        def tally(self, *_):
            return Tally(np.array([[[5, 1.0, 5], [5, 2.0, 4]]]))

    (row,) = Prompts(Wording(ByteTokenizer(), 2, None), [0.5], 200).measure(OneMiss())
    assert (row["accuracy"], row["loss"]) == (0.5, 0.3)


def test_which_weights_are_taken_beside_a_job_that_holds_the_run(folder, tmp_path):
    moved = shutil.copytree(folder / "run", tmp_path / "moved")
    first, as_file = str(moved / "checkpoints/step-000001"), [str(moved / "config.yaml"), f"run.dir={moved}"]
    model_of(run_config(folder, "x", model=MODEL), first).save_pretrained(tmp_path / "hf")
    commands = [
        (1, [first]),
        (2, [*as_file, "parallel.tp=1"]),
        (1, [str(moved), f"model.init={first}"]),
        (1, [*as_file, "parallel.tp=1", f"model.hf={tmp_path / 'hf'}", "model.init=pretrained"]),
    ]
    configs = [
        resolved(words[0], [*words[1:], f"eval.dir={tmp_path / str(i)}"], 1) for i, (_, words) in enumerate(commands)
    ]
    configs.append(resolved(str(moved), ["model.init=random"], 1))
    configs.append(resolved(str(moved), ["data.valid_share=0.1", "eval.samples=1"], 1))
    lock = RunLock(moved)
    before = {path: path.read_bytes() for path in moved.rglob("*") if path.is_file() and "lock" not in str(path)}
    said = run_ranks(1, rank_evaluate, configs)[0]
    lock.check()
    lock.release()
    for i, (step, _) in enumerate(commands):
        expected = column(moved, "valid_loss")[step - 1]
        assert results(tmp_path / str(i))["loss"] == pytest.approx(expected, abs=LOSS_TOLERANCE, rel=0)
    assert ["weights are random" in text for text in said] == [False] * 4 + [True, False]
    assert ["may have seen what is held out" in text for text in said] == [False] * 5 + [True]
    assert "RANDOM" in results(moved / "eval/random")["weights"]
    assert all(path.read_bytes() == content for path, content in before.items())


def evaluate_while_training_prunes(config, checkpoints):
    load = ResumeSource.load_weights

    def prune_and_load(resume_source, model):
        if (checkpoints / "step-000001").exists():
            (checkpoints / "step-000001").rename(checkpoints / ".old")
            (checkpoints / ".new").rename(checkpoints / "step-000002")
        load(resume_source, model)

    ResumeSource.load_weights = prune_and_load
    return rank_evaluate([config], plots=True)


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_next(folder, tmp_path):
    copy = shutil.copytree(folder / "run", tmp_path / "run")
    (copy / "checkpoints/step-000002").rename(copy / "checkpoints/.new")
    config = resolved(str(copy), ["data.tokenizer=bytes", "eval.passkey_lengths=200", "eval.passkey_trials=1"], 1)
    run_ranks(1, evaluate_while_training_prunes, config, copy / "checkpoints")
    assert results(copy / "eval/step-000002")["step"] == 2
    for plot in ("loss_by_position.png", "passkey.png"):
        assert (copy / "eval/step-000002" / plot).read_bytes().startswith(b"\x89PNG")


def test_a_second_evaluation_keeps_the_results_of_the_first(folder, tmp_path):
    counts = 1, 2, 3
    keys = ["eval.tasks=loss", f"eval.dir={tmp_path}"]
    run_ranks(1, rank_evaluate, [resolved(str(folder / "run"), [*keys, f"eval.samples={n}"], 1) for n in counts])
    assert tuple(results(tmp_path / name)["samples"] for name in ("earlier-1", "earlier-2", ".")) == counts


def test_validation_data_that_was_trained_on_is_pointed_out(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for train, warned in ("./$a_{$", True), (".", True), ("elsewhere", False):
        config, notes = resolved("run", [f"data.train='{train}'", "eval.tasks=loss"], 1), []
        Suite(config, Team(), notes.append)
        assert any("is in data.train too" in line for line in notes) == warned


def test_what_cannot_be_measured_is_refused(folder, tmp_path):
    shutil.copy(folder / "run/config.yaml", tmp_path)
    cases = {
        "passkey needs a tokenizer": ["eval.tasks=passkey"],
        "more than 32": ["eval.tasks=passkey", "data.tokenizer=bytes"],
        "there is no data": ["eval.tasks=loss", "data.train=[]", "data.valid=[]"],
        "model.hidden_size is 64, but": ["model.hidden_size=64"],
        "cannot write the results": [f"eval.dir={tmp_path / 'config.yaml'}"],
        "holds no checkpoint": [f"eval.weights={tmp_path}"],
    }
    said = run_ranks(1, rank_evaluate, [resolved(str(folder / "run"), case, 1) for case in cases.values()])[0]
    for message, text in zip(cases, said, strict=True):
        assert message in text.partition("Refusal: ")[2]
    assert f"run: ithaca eval {folder / 'run'}" in said[3]
    with pytest.raises(Refusal, match=r"is no checkpoint.* are step-0"):
        resolved(str(folder / "run/checkpoints/step-2"), [], 1)
    config = run_config(folder, "x", data={"tokenizer": "bytes"})
    with pytest.raises(Refusal, match=r"outside model.vocab_size=101"):
        passkey_prompts(config.eval, config.model, config.data, config.tokenizer)
