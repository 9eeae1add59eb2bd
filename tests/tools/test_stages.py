"""A recipe through the verbs, against the same stages started by hand."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from ithaca.engine.checkpoint import CheckpointStore
from ithaca.engine.cluster.stages import check_starts_at_an_end
from ithaca.engine.config.load import load_config, load_recipe
from ithaca.engine.config.run import CheckpointConfig
from ithaca.engine.training.recipe_folder import write_recipe
from ithaca.parallel_state import Refusal
from ithaca.tools import cli, evaluate
from ithaca.tools.weights import resolved
from tests.engine.runs import column, rank_train, stored
from tests.local_cluster import local_cluster, obstacle, until
from tests.ports import reserved_port, torchrun
from tests.ranks import run_ranks
from tests.tools.test_slurm import BIN, FAULTS, Batch
from tests.tools.test_submit import directives, program

ITHACA = [sys.executable, "-m", "ithaca.tools"]
NAMES = ("base", "long", "cool")
BASE = """\
extends: tiny
model: {hidden_size: 32, intermediate_size: 64}
data: {train: [a.txt], seq_len: 32}
train: {steps: 6, global_batch: 2, device: cpu}
optimizer: {schedule: constant, warmup_steps: 2}
checkpoint: {every: 2}
slurm: {ranks_per_node: 1}
"""
BLEND = "[{path: a.txt, weight: 1}, {path: b.txt, weight: 3}]"
RECIPE = f"""\
extends: base.yaml
stages:
  - name: base
  - name: long
    model: {{rope_theta: 5e3}}
    data: {{seq_len: 64, train: {BLEND}}}
    optimizer: {{warmup_steps: 0}}
    train: {{steps: 5}}
  - {{name: cool, optimizer: {{schedule: linear}}, train: {{steps: 4}}}}
"""


def write_inputs(folder):
    (folder / "a.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    (folder / "b.txt").write_text(" ".join(hex(number**3) for number in range(2000)))
    (folder / "base.yaml").write_text(BASE)
    (folder / "small.yaml").write_text(RECIPE)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)


@pytest.fixture
def ithaca(monkeypatch, capsys):
    """Runs a verb in this process, with stand-ins for Slurm. Jobs are numbered from 1, and leave their scripts."""
    monkeypatch.setenv("PATH", f"{Path.cwd()}/bin:{os.environ['PATH']}")
    Path("bin").mkdir()
    program(
        "sbatch", 'n=$(( $(ls job-* 2>/dev/null | wc -l) + 1 )); ! grep -q nowhere "$2" && cp "$2" job-$n && echo $n'
    )
    program("sinfo", "true")
    program("scancel", 'touch "cancelled-$1"')

    def ithaca(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["ithaca", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        assert stop.value.code == exit_code, output.err
        return output

    return ithaca


def train(*arguments, exit_code=0):
    done = subprocess.run([*ITHACA, "train", "small.yaml", "run.dir=run", *arguments], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stderr
    return done.stdout + done.stderr


def by_hand(ranks=(1, 1, 1), layouts=([], [], [])):
    """Runs the three commands of docs/stages.md."""
    long = ["model.init_keep=[optimizer, data]", "data.seq_len=64", f"data.train={BLEND}", "optimizer.warmup_steps=0"]
    commands = [
        [],
        [*long, "model.init=hand/base", "model.rope_theta=5e3", "train.steps=5"],
        [*long, "model.init=hand/long", "optimizer.schedule=linear", "train.steps=4"],
    ]
    for name, keys, count, layout in zip(NAMES, commands, ranks, layouts, strict=True):
        run_ranks(count, rank_train, load_config("base.yaml", [f"run.dir=hand/{name}", *keys, *layout]))


def assert_as_by_hand(run="run"):
    for name, steps in zip(NAMES, (6, 5, 4), strict=True):
        assert column(f"{run}/{name}", "step") == list(range(1, steps + 1))
        for key in "loss", "grad_norm", "lr":
            assert column(f"{run}/{name}", key) == column(f"hand/{name}", key)
    (tensors, state), (expected, expected_state) = stored(f"{run}/cool"), stored("hand/cool")
    assert tensors.keys() == expected.keys() and all(torch.equal(tensors[key], expected[key]) for key in expected)
    assert (state["data"], state["updates"]) == (expected_state["data"], 15)


@pytest.fixture(scope="module")
def _stopped_in_long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    write_inputs(folder)
    with contextlib.chdir(folder):
        write_recipe(recipe := load_recipe("small.yaml", ["run.dir=run", "stages.long.run.stop_at_step=3"]))
        for name in "base", "long":
            run_ranks(1, rank_train, recipe.stages[name])
    return folder / "run"


@pytest.fixture
def begun(_stopped_in_long):
    shutil.copytree(_stopped_in_long, "run")


def test_milestones_are_scored_in_every_stage_that_has_saved(begun, monkeypatch):
    launched = []
    monkeypatch.setattr(evaluate, "launch", lambda main, config, nproc: launched.append(config.run.dir))
    for keys in [], ["run.stage=base"]:
        evaluate.evaluate("run", ["eval.tasks=loss", *keys], None, milestones=True)
    assert launched == ["run/base", "run/long", "run/base"]


def test_the_same_command_goes_on_where_it_stopped_and_equals_three_by_hand(begun):
    output = train()
    assert "Stage 1" not in output and "resumed from run/long/checkpoints/step-000003" in output
    by_hand()
    assert_as_by_hand()


@pytest.mark.slow
def test_on_a_bucket_it_outlives_its_disk_and_the_verbs_find_its_stages_there(ithaca, bucket):
    place = f"checkpoint.dir={bucket}/r"
    train(place, "stages.long.run.stop_at_step=3")
    assert "give run.dir=" in train(place, "run.dir=other", "optimizer.lr=0.1", exit_code=2)
    shutil.move("run", "stale")
    assert "resumed from s3://" in train(place)
    by_hand()
    assert_as_by_hand()
    for number, source in enumerate([f"{bucket}/r", "stale"]):
        assert "r/cool/step-000004" in ithaca("export", source, f"out-{number}").out
        assert "has not started" not in ithaca("checkpoints", source).out
        assert load_config("base.yaml", [f"model.init={source}"]).model.init == f"{bucket}/r/cool"
    assert resolved(f"{bucket}/r", [], 1).eval.weights == f"{bucket}/r/cool"


def test_after_a_rollback_with_another_batch_the_next_stage_starts_from_the_true_end():
    keys = ["run.dir=run", "stages.base.train.tokens=512", "checkpoint.keep=9"]
    stopped = load_recipe("small.yaml", [*keys, "stages.base.run.stop_at_step=6"])
    run_ranks(1, rank_train, stopped.stages["base"])
    keys += ["stages.base.checkpoint.rollback_to=2", "stages.base.train.global_batch=1"]
    for _ in "before", "after":
        recipe = load_recipe("small.yaml", keys)
        assert recipe.stages["long"].model.init == "run/base/checkpoints/step-000014"  # 2 × 64 + 12 × 32 tokens
        run_ranks(1, rank_train, recipe.stages["base"])
    recipe.stages["long"].model.init = "run/base/checkpoints/step-000010"
    with pytest.raises(Refusal, match="the stage before has ended at step 14"):
        check_starts_at_an_end(recipe.stages["long"])


def test_a_signal_between_two_stages_stops_the_command_in_good_order_although_it_has_other_threads(begun):
    source = (
        "import os, signal, threading, time\n"
        "from ithaca.tools import train\n"
        "threading.Thread(target=time.sleep, args=(60,), daemon=True).start()\n"
        "def launch(main, config, *_):\n"
        "    print('launched', config.run.dir)\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "    time.sleep(0.5)\n"
        "train.launch = launch\n"
        "train.train('small.yaml', ['run.dir=run'], None)\n"
    )
    Path("statuses").mkdir()
    environment = os.environ | {"ITHACA_KEEPER": "statuses"}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "launched run/long\n"), done.stderr
    assert [path.name.partition(".")[0] for path in Path("statuses").iterdir()] == ["paused"]


def test_train_refuses_the_last_stage_before_the_first_starts():
    assert "error: stage cool: data.train: missing matches" in train("stages.cool.data.train=missing", exit_code=2)
    assert "error: stage cool: parallel" in train("stages.cool.parallel.sp=2", exit_code=2)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.train=missing", "missing matches no file"),
        ("parallel.sp=2", "slurm.nodes=1"),
        ("model.hidden_size=64", "but run/long/checkpoints/step-000005 was trained with 32"),
        ("data.shuffle=false", "leave `data` out of model.init_keep"),
        ("data.valid_share=0.1 data.eos=none", "data.eos|valid_share"),
        ("lora.rank=2 model.init_keep=[optimizer]", "this stage trains adapters"),
        ("lora.rank=2 model.vocab_size=300 model.grow_vocab=mean", "adapters leave the embedding and the head frozen"),
        (
            "slurm.hardware=h100 train.device=cuda data.seq_len=8K train.global_batch=100000 train.micro_batch=100000",
            "does not fit",
        ),
    ],
)
def test_submit_refuses_the_last_stage_by_name(ithaca, keys, message):
    overrides = [f"stages.cool.{key}" for key in keys.split()]
    error = ithaca("submit", "small.yaml", "run.dir=run", *overrides, exit_code=2).err.partition("error: ")[2]
    assert error.startswith("stage cool: ") and any(part in error for part in message.split("|"))
    assert not Path("run").exists()


def test_a_job_verifies_a_later_stage_before_any_has_trained(ithaca):
    submit = ["submit", "small.yaml", "run.dir=run", "--run", "verify"]
    assert "Name one, as in run.stage=cool" in ithaca(*submit, exit_code=2).err
    assert ithaca(*submit, "run.stage=long").out == "1\n"
    [frozen] = map(load_config, Path("run/long/slurm").glob("config-*.yaml"))
    assert (frozen.model.init, frozen.data) == ("random", load_config("small.yaml", ["run.stage=long"]).data)


def test_stages_that_ask_for_other_nodes_get_a_job_that_waits_for_the_one_before(ithaca):
    submit = ["submit", "small.yaml", "run.dir=run", "slurm.environment.TOKEN=hunter2", "stages.cool.slurm.nodes=2"]
    assert ithaca(*submit, "--after", "9").out == "2\n"
    first, second = (Path(f"job-{number}").read_text() for number in (1, 2))
    assert {"--nodes=1", "--dependency=afterok:9"} <= directives(first) and '["base", "long"]' in first
    assert {"--nodes=2", "--dependency=afterok:1"} <= directives(second) and '["cool"]' in second
    (secret,) = (path for path in Path("run").rglob("*.*") if "hunter2" in path.read_text())
    assert all(secret.name in script for script in (first, second))

    assert ithaca(*submit, "stages.long.run.stop_at_step=5").out == "3\n"
    ithaca(*submit, "stages.cool.slurm.partition=nowhere", exit_code=2)
    assert [path.name for path in Path().glob("cancelled-*")] == ["cancelled-4"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.lr=0.5"], "stage base: it is finished, so these would have no effect:\n  changed: optimizer.lr"),
        (["stages.base.train.steps=8"], "changed: train.steps: 6 -> 8"),
        (["stages.base.train.steps=8", "run.stage=base"], "changed: train.steps: 6 -> 8"),
        (["stages=[{name: first}, {name: long}]"], "stage long: it began with run/base/checkpoints/step-000006"),
        (["run.stage=cool"], "stage cool starts from long, which is not finished"),
        (["stages=[]"], "holds the stages of a recipe"),
        (["run.dir=run/base"], "holds a run without stages"),
    ],
)
def test_what_does_not_go_with_the_folder_is_refused(ithaca, begun, overrides, message):
    assert message in ithaca("submit", "small.yaml", "run.dir=run", *overrides, exit_code=2).err


def test_a_stage_can_be_ended_where_it_has_saved(ithaca, begun):
    def submit(steps, **options):
        return ithaca("submit", "small.yaml", "run.dir=run", f"stages.long.train.steps={steps}", "--dry-run", **options)

    assert 'run.stage=["cool"]' in submit(3).out
    assert "give stages.long.train.steps=3" in submit(2, exit_code=2).err


def test_the_way_back_from_a_bad_stage_stays_in_the_recipe(begun):
    assert "ithaca train run/config.yaml stages.long.checkpoint.rollback_to=step-000002" in run_ranks(1, way_back)[0]


def way_back():
    with CheckpointStore(CheckpointConfig(), Path("run/long"), print, timedelta(minutes=1)) as store:
        return store.way_back(sound_step=2)


def test_an_edit_of_a_finished_stages_model_is_not_hidden_by_its_weights(ithaca, begun):
    Path("base.yaml").write_text(BASE.replace("hidden_size: 32", "hidden_size: 32, rms_norm_eps: 0.1"))
    assert "changed: model.rms_norm_eps" in ithaca("submit", "small.yaml", "run.dir=run", exit_code=2).err


def test_a_copy_goes_on_with_other_later_stages_and_without_the_first_ones_checkpoints(ithaca, begun):
    shutil.copytree("run", "copy")
    changes = ["checkpoint.every=3", "run.stop_at_step=null", "stages.long.optimizer.lr=0.5"]
    assert '["long", "cool"]' in ithaca("submit", "copy/config.yaml", *changes, "--dry-run").out
    shutil.rmtree("copy/base")
    assert "base has no checkpoint, so" in ithaca("submit", "copy/config.yaml", *changes, "--dry-run").err


def test_the_verbs_that_read_a_run_take_the_newest_stage_or_a_named_one(ithaca, begun):
    for source in ["run"], ["small.yaml", "run.dir=run"]:
        assert resolved(source[0], source[1:], 1).run.dir == "run/long"
        assert resolved(source[0], [*source[1:], "run.stage=base"], 1).run.dir == "run/base"
        assert "b.txt" in ithaca("samples", *source, "--step", "1").out
        assert "b.txt" not in ithaca("samples", *source, "run.stage=base", "--step", "1").out
    exported = ithaca("export", "run", "out")
    assert "run/long/checkpoints/step-000003" in exported.out and "so this takes long" in exported.err
    listing = [line.split("  ")[0] for line in ithaca("checkpoints", "run").out.splitlines()]
    assert listing[-5:] == ["stage long", "checkpoint", "step-000002", "step-000003", "stage cool has not started"]
    waiting = ithaca("submit", "small.yaml", "run.dir=run", "--run", "export", "--after", "1", "--dry-run").out
    assert f"export {Path.cwd()}/run/cool " in waiting
    assert "Name one, as in run.stage=cool" in ithaca("doctor", "small.yaml", exit_code=2).err


def test_the_example_is_planned_stage_by_stage(ithaca):
    example = str(Path(__file__).parents[2] / "examples/llama3.1-8b-stages.yaml")
    plan = json.loads(ithaca("plan", example, "--json").out)
    assert [(stage["name"], stage["fits"]) for stage in plan["stages"]] == [
        (name, True) for name in ("base", "long", "cooldown")
    ]
    assert [config.data.seq_len for config in load_recipe(example).stages.values()] == [8192, 131072, 131072]
    assert "These do not fit: cooldown." in ithaca("plan", example, "stages.cooldown.memory.mode=fastest").out
    assert (
        "stage long: model.hidden_size" in ithaca("plan", example, "stages.long.model.hidden_size=64", exit_code=2).err
    )


@pytest.mark.slow
def test_verify_takes_each_stages_layout_before_any_has_trained():
    command = [*ITHACA, "verify", "small.yaml", "stages.long.parallel.sp=2", "run.stage=[base, long]", "--nproc=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    base, long = (done.stdout + done.stderr).split("Stage 2 of 3: long")
    assert "dp2" in base and "sp2" in long


@pytest.mark.slow
def test_after_a_stop_at_a_stages_end_or_a_divergence_the_next_stage_does_not_start():
    assert "Stopped before the stage long" in train("run.stop_at_step=6") and not Path("run/long").exists()
    output = train("stages.long.optimizer.lr=1e30", "stages.long.optimizer.max_skipped_steps=1", exit_code=1)
    assert "error: stage long: " in output and not Path("run/cool").exists()


@pytest.mark.slow
def test_under_torchrun_a_signal_to_one_rank_in_a_stages_last_step_stops_all_at_the_border(tmp_path):
    def start(**variables):
        meeting = Path(tempfile.mkdtemp(dir=tmp_path))  # Torchrun cannot meet twice in one file.
        arguments = ["-m", "ithaca.tools", "train", "small.yaml", "run.dir=run", "stages.long.parallel.sp=2"]
        command = [*torchrun(meeting, port), *arguments]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'ithaca.engine.job.rank' in sys.orig_argv and os.environ['RANK'] == '1':\n"
        "    from ithaca.engine.training.state import RunState\n"
        f"    RunState.record = lambda run, row: row['step'] == 6 and os.kill(os.getpid(), {signal.SIGTERM:d})\n"
    )
    with reserved_port() as port:
        job = start(PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
        assert "Stopped before the stage long" in job.communicate()[0]
        assert job.returncode == 0 and not Path("run/long").exists()
        job = start()
        assert "Finished 4 steps" in job.communicate()[0]
    by_hand((2, 2, 2), ([], ["parallel.sp=2"], ["parallel.sp=2"]))
    assert_as_by_hand()


@pytest.fixture
def cluster():
    if reason := obstacle():
        pytest.skip(reason)
    with local_cluster() as cluster:
        cluster.env["PATH"] = f"{BIN}:{cluster.env['PATH']}"
        yield cluster


@pytest.mark.slow
def test_on_slurm_a_recipe_that_is_requeued_in_each_stage_and_at_a_border_equals_three_by_hand(cluster):
    def held(start, stage):
        return Batch(cluster, job.id, f"run/{stage}", f"run/slurm/{job.id}.log").held(start, ranks=2)

    faults = [f"slurm.environment.PYTHONPATH={FAULTS}:{os.environ.get('PYTHONPATH', '')}"]
    faults += ["slurm.environment.TEST_HOLD_AT=2 2 5 3"]
    job = Batch.submit(cluster, "run", "slurm.nodes=2", "stages.long.parallel.sp=2", "slurm.max_restarts=1", *faults)
    export = Batch.submit(cluster, "run", "--run", "export out", "--after", job.id)
    Path("small.yaml").write_text("no longer a config")
    for start, stage in enumerate(["base", "long", "long"]):
        held(start, stage)
        cluster.run("scancel", "--signal=USR1", job.id)
    os.kill(held(3, "cool")[1], signal.SIGKILL)
    until(lambda: job["RestartCnt"] == "4", job.log)
    assert export["State"] == "PENDING"

    assert job.end() == ("COMPLETED", 0, 4)
    assert job.log().count("Saved and stopped after step 3") == 2
    assert "Stopped before the stage cool" in job.log()
    by_hand((2, 2, 2), ([], ["parallel.sp=2"], ["parallel.sp=2"]))
    assert_as_by_hand()
    until(export.is_over)
    assert json.loads(Path("out/config.json").read_text())["rope_theta"] == 5e3


@pytest.mark.slow
def test_on_slurm_a_stage_may_have_other_nodes(cluster):
    job = Batch.submit(cluster, "run", "stages.long.slurm.nodes=2", "stages.long.parallel.sp=2")
    assert (job.end(), job["NumNodes"]) == (("COMPLETED", 0, 0), "2")
    by_hand((1, 2, 2), ([], ["parallel.sp=2"], ["parallel.sp=2"]))
    assert_as_by_hand()
