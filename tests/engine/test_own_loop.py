"""`Run`: a program's own loop, on real ranks."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ithaca.engine import Job, Run
from ithaca.engine.checkpoint.folder import find_checkpoints
from ithaca.engine.data import open_samples
from ithaca.engine.job.heartbeat import STOP_SIGNALS
from ithaca.engine.storage.checkpoints import step_of
from ithaca.parallel_state import Failure, Refusal
from tests.engine.runs import column, run, run_config, stored, write_corpus
from tests.oracle import GRADIENT_TOLERANCE, LOSS_TOLERANCE, MODEL, reference
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
SP2 = {"parallel": {"sp": 2}}


def saved_steps(config):
    return [step_of(path) for path in find_checkpoints(Path(config.run.dir))]


def rows(config):
    return list(map(json.loads, Path(config.run.dir, "metrics.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(folder, "unbroken", 2, **SP2)
    return folder / "unbroken"


def assert_same_run(config, expected):
    assert column(config.run.dir, "loss") == column(expected, "loss")
    torch.testing.assert_close(stored(config.run.dir)[0], stored(expected)[0], atol=0, rtol=0)


def break_stop_and_signal(config):
    """Four runs in a row, of which only the last reaches the end. Rank 1 alone ends the others."""
    seen, ends, alone = [], [], dist.get_rank() == 1
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: seen.append("own handler"))
    handlers = list(map(signal.getsignal, STOP_SIGNALS))
    for _ in range(4):
        with Run(config) as own, torch.no_grad():
            own.on_gradients(lambda figures: own.gradient(NORM))
            for metrics in own:
                seen.append(metrics)
                if alone and own.step == 1:
                    own.save()
                if alone and own.step == 2:
                    break
                if alone and own.step == 4:
                    own.stop()
                if alone and own.step == 6:
                    os.kill(os.getpid(), signal.SIGTERM)
        ends.append((own.step, own.finished))
        assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers
    return seen, ends


def test_one_rank_can_save_and_end_the_loop_and_the_resumed_run_is_that_of_train(tmp_path, unbroken):
    config = run_config(tmp_path, "run", checkpoint={"keep": 9}, **SP2)
    for seen, ends in run_ranks(2, break_stop_and_signal, config, timeout_s=100):
        assert seen == rows(config)
        assert ends == [(2, False), (4, False), (6, False), (9, True)]
    assert saved_steps(config) == [1, 2, 4, 6, 9]
    assert_same_run(config, unbroken)


def whole_tensors(config):
    def all_of(read, pieces):
        whole = {name: read(name) for name in own.shapes}
        assert all(torch.equal(piece.data, whole[name][piece.slices]) for name, piece in pieces.items())
        return whole

    with Run(config) as own:
        first, gradients = all_of(own.weight, own.weight_pieces()), []
        own.on_gradients(lambda _: gradients.append(all_of(own.gradient, own.gradient_pieces())))
        steps = [(metrics["loss"], all_of(own.weight, own.weight_pieces())) for metrics in own]
    return first, gradients, steps


@pytest.mark.parametrize(
    ("ranks", "parallel"), [(1, {}), (4, {"pp": 2, "tp": 2}), (4, {"sp": 2})], ids=["alone", "pp2 tp2", "sp2 dp2"]
)
def test_whole_weights_and_gradients_are_those_of_transformers_on_every_rank(tmp_path, ranks, parallel):
    model, optimizer = {"tie_word_embeddings": True}, {"eps": 1e-5, "warmup_steps": 0, "schedule": "constant"}
    config = run_config(tmp_path, "run", parallel=parallel, model=model, optimizer=optimizer, train={"steps": 2})
    results, samples = run_ranks(ranks, whole_tensors, config, timeout_s=200), open_samples(config)
    torch.testing.assert_close(results, results[:1] * ranks, atol=0, rtol=0)
    first, gradients, steps = results[0]
    expected = reference(config, first, [samples[i] for i in range(8)])
    for want, grads, (loss, weights) in zip(expected, gradients, steps, strict=True):
        assert loss == pytest.approx(want.loss, abs=LOSS_TOLERANCE)
        for got, wanted in (grads, want.grads), (weights, want.weights):
            assert got.keys() == wanted.keys()
            assert all((got[name] - x).norm() <= GRADIENT_TOLERANCE * x.norm() for name, x in wanted.items())


def change_things(config):
    own, events, gradients = Run(config, Job()), [], {}
    own.on_step(lambda metrics: events.append(("step", metrics["step"])))
    own.on_validation(lambda losses: events.append(("validation", own.step, losses["valid_loss"])))
    own.on_save(lambda path: events.append(("save", path.name, torch.equal(stored(path)[0][f"weights/{NORM}"], norm))))

    @own.on_gradients
    def keep_only_the_norms(figures):
        for name, piece in own.gradient_pieces().items():
            piece.data.mul_(name == NORM)
        gradients[figures["step"]] = own.gradient(NORM).norm().item()

    with own:
        embedding = own.weight(EMBEDDING)
        for metrics in own:
            assert metrics["grad_norm"] == pytest.approx(gradients[own.step])
            if own.step == 1:
                before = own.validate()["valid_loss"]
                assert metrics["valid_loss"] == before
            if own.step == 2:
                own.weight_pieces()[NORM].data.zero_()
            norm = own.weight(NORM)
        assert torch.equal(own.weight(EMBEDDING), embedding)
    return events


def test_hooks_come_in_order_and_what_they_change_counts(tmp_path):
    sections = {"data": {"valid": write_corpus(tmp_path / "valid", 8, 1)}, "optimizer": {"weight_decay": 0}}
    config = run_config(tmp_path, "run", train={"steps": 3}, checkpoint={"every": 2}, **sections, **SP2)
    events = run_ranks(2, change_things, config, timeout_s=100)
    valid = column(config.run.dir, "valid_loss")
    assert events == 2 * [
        [
            *[("step", 1), ("validation", 1, valid[0])],
            *[("step", 2), ("save", "step-000002", True)],
            *[("validation", 3, valid[2]), ("step", 3), ("save", "step-000003", True)],
        ]
    ]
    uniform = torch.tensor(float(MODEL["vocab_size"])).log().item()
    assert column(config.run.dir, "loss")[2] == pytest.approx(uniform), "a norm of 0 leaves no logits"


def fail_in_each_place(config):
    """Each run resumes the one before it. Rank 1 alone goes wrong."""
    outcomes, alone = [], dist.get_rank() == 1

    def fail(*_):
        if alone:
            for piece in own.gradient_pieces().values():
                piece.data.fill_(1)
            raise KeyError("mine")

    for place in "body", "step", "gradients", "save", "lone call", "other call", "after the loop", None:
        try:
            with Run(config) as own:
                if place in ("step", "save"):
                    getattr(own, f"on_{place}")(fail)
                for _ in own:
                    if place == "body":
                        fail()
                        own.weight(NORM)
                    elif place == "gradients":
                        own.on_gradients(fail)
                    elif place == "save":
                        own.save()
                    elif place == "lone call" and alone:
                        own.weight(NORM)
                    elif place == "other call":
                        own.weight(NORM if alone else EMBEDDING)
                    elif place == "after the loop":
                        own.stop()
                if place and alone:
                    own.weight(NORM)
        except (KeyError, Failure) as error:
            assert not (isinstance(error, KeyError) and error.__context__), "its traceback is its own"
            outcomes.append((type(error), "\n".join([str(error), *getattr(error, "__notes__", [])])))
    return outcomes


def test_one_ranks_mistake_saves_the_step_and_ends_the_run_on_all(tmp_path, unbroken):
    config = run_config(tmp_path, "run", checkpoint={"keep": 9}, **SP2)
    peer, own = run_ranks(2, fail_in_each_place, config, timeout_s=200)
    assert [kind for kind, _ in own] == [KeyError] * 4 + [Refusal] * 3
    assert [kind for kind, _ in peer] == [Failure] * 5 + [Refusal]
    for outcomes in peer, own:
        assert all(text.endswith(f"Step {step} is saved.") for step, (_, text) in enumerate(outcomes[:6], 1))
    assert all("KeyError('mine') on rank 1" in text for _, text in peer[:4])
    assert all("All ranks must call run.weight('model.norm.weight') together" in text for _, text in own[4:])
    assert saved_steps(config) == [1, 2, 3, 4, 5, 6, 7, 9]
    assert_same_run(config, unbroken)


def fail_before_a_collective(config):
    own_group = dist.new_group()
    with Run(config) as own:
        for _ in own:
            if own.step == 2 and dist.get_rank() == 1:
                raise KeyError("mine")
            dist.barrier(own_group)


def test_an_error_is_not_held_back_by_a_peer_that_waits_in_the_programs_own_collective(tmp_path):
    config = run_config(tmp_path, "run", checkpoint={"every": 1}, run={"timeout_s": 1})
    with pytest.raises(KeyError, match="mine"):
        run_ranks(2, fail_before_a_collective, config, timeout_s=50)
    assert saved_steps(config) == [1]


def misuse(config):
    def refused(text):
        return pytest.raises(Refusal, match=text)

    with refused("Use load_config"):
        Run("tiny")
    own = Run(config)
    with refused("inside `with Run"):
        next(own)
    with own:
        with refused(r"Did you mean model\.norm\.weight"):
            own.weight("model.norm")
        with refused("no gradients before"):
            own.gradient(NORM)
        with refused("data.valid"):
            own.validate()
        with refused(r"checkpoint\.every=0"):
            own.save()
    assert own.step == 0
    with refused("not open"):
        own.weight(NORM)
    with refused("entered once"), own:
        pass
    with refused("outside its hooks"), Run(config) as own:
        own.on_gradients(lambda _: next(own))
        next(own)


def test_misuse_is_refused_with_a_way_out(tmp_path):
    run_ranks(1, misuse, run_config(tmp_path, "run", checkpoint={"every": 0}), timeout_s=100)


def press_ctrl_c_twice(config):
    with contextlib.suppress(KeyboardInterrupt), Run(config) as own:
        next(own)
        for _ in range(2):
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)
        raise AssertionError("it went on")


def test_a_second_ctrl_c_ends_the_run_at_once(tmp_path):
    run_ranks(1, press_ctrl_c_twice, run_config(tmp_path, "run"), timeout_s=100)
    assert not list((tmp_path / "run/checkpoints").glob("step-*"))


def python(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_pages_example_runs_in_a_plain_process_and_resumes(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    python(tmp_path, "-c", code * 2)
    assert column(tmp_path / "runs/own", "step") == [1, 2, 3, 4, 5, 6]


def test_the_example_runs_on_ranks_that_torchruns_variables_describe(tmp_path):
    keys = ["parallel.sp=2", "data.valid_share=0.05", "train.steps=3", "eval.samples=2", "train.device=cpu"]
    output = python(tmp_path, ROOT / "examples/local.py", 2, ROOT / "examples/own_loop.py", "tiny", *keys)
    assert "by step 3, the final norm has moved" in output and "step-000003 is on disk" in output
