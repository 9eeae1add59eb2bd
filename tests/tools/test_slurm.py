"""Real jobs on a real Slurm. A start and a requeue cost many seconds each, so each job meets several fates."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.data import open_samples
from ithaca.engine.job.job import Job
from ithaca.engine.training.loop import train
from ithaca.engine.watch.scores import read_scores
from tests.engine.evaluation.harness_tasks import offline_variables, write_tasks
from tests.local_cluster import local_cluster, obstacle, until
from tests.ranks import run_ranks

FAULTS = str(Path(__file__).parents[1] / "faults")
BIN = Path(sys.executable).parent
SMALL = """\
extends: tiny
model: {hidden_size: 32, intermediate_size: 64}
data: {train: [text.txt], seq_len: 32}
train: {steps: 10, global_batch: 2}
checkpoint: {every: 2}
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := obstacle():
        pytest.skip(reason)
    with local_cluster() as cluster:
        cluster.env["PATH"] = f"{BIN}:{cluster.env['PATH']}"
        yield cluster


@pytest.fixture(autouse=True)
def workplace(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    Path("small.yaml").write_text(SMALL)
    yield
    cluster.cancel_all()


class Batch:
    def __init__(self, cluster, job, run_dir, log):
        self.cluster, self.id, self.run_dir, self._log = cluster, job, Path(run_dir), Path(log)

    @classmethod
    def submit(cls, cluster, run_dir, *arguments):
        job = cluster.run("ithaca", "submit", "small.yaml", f"run.dir={run_dir}", *arguments).splitlines()[-1]
        return cls(cluster, job, run_dir, f"{run_dir}/slurm/{job}.log")

    @classmethod
    def by_hand(cls, cluster, template, *overrides, options=()):
        Path("copy.sbatch").write_text((resources.files("ithaca.slurm") / f"{template}.sbatch").read_text())
        script = ["copy.sbatch", "small.yaml", "run.dir=by hand", *overrides]
        job = cluster.run("sbatch", "--parsable", "--ntasks-per-node=1", *options, *script)
        return cls(cluster, job, "by hand", f"ithaca-{job}.log")

    def __getitem__(self, field):
        return self.cluster.show(self.id, field)

    def log(self):
        return self._log.read_text() if self._log.exists() else self.cluster.logs()

    def is_over(self):
        return self["State"] in ("COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "TIMEOUT")

    def held(self, start, ranks=1):
        """The ranks' pids, once all of this start wait at their step."""

        def marks():
            return sorted(self.run_dir.glob(f"held-{start}-*"))

        until(lambda: len(marks()) == ranks or self.is_over(), self.log)
        assert len(marks()) == ranks, self.log()
        return [int(mark.name.rpartition("-")[2]) for mark in marks()]

    def end(self):
        until(self.is_over, self.log)
        print(self.log())
        return self["State"], int(self["exit_code"]) >> 8, int(self["RestartCnt"])


def losses(run_dir):
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"], row["grad_norm"]) for row in rows]


def train_unbroken(config):
    train(config, Job())


@pytest.mark.slow
def test_a_signal_and_a_killed_rank_leave_the_losses_of_an_unbroken_run(cluster):
    layout = ["parallel.tp=2", "parallel.sp=2", "slurm.nodes=2", "slurm.ranks_per_node=2"]
    unbroken = load_config("small.yaml", [*layout, "run.dir=unbroken"])
    faults = [f"slurm.environment.PYTHONPATH={FAULTS}", "slurm.environment.TEST_HOLD_AT=2 7"]
    run_dir = """a "b" c's 100%j #$HOME `id`"""
    job = Batch.submit(cluster, run_dir, *layout, *faults, "slurm.time=1:00:00")
    export = Batch.submit(cluster, run_dir, "--run", "export 'out dir'", "--after", job.id)
    Path("small.yaml").write_text("no longer a config")

    job.held(0, ranks=4)
    assert (job["Name"], job["NodeList"], job["TimeLimit"]) == (run_dir, "n[1-2]", "1:00:00")
    cluster.run("scancel", "--signal=USR1", job.id)
    until(lambda: job["RestartCnt"] == "1", job.log)
    run_ranks(4, train_unbroken, unbroken)  # while the job waits
    os.kill(job.held(1, ranks=4)[3], signal.SIGKILL)
    until(lambda: job["RestartCnt"] == "2", job.log)
    assert (export["State"], export["Reason"]) == ("PENDING", "Dependency")

    assert job.end() == ("COMPLETED", 0, 2)
    assert losses(run_dir) == losses("unbroken")
    assert [row[0] for row in losses(run_dir)] == list(range(1, 11))
    assert job.log().count("passed their check") == 3
    for line in ("Saved and stopped after step 3", "step-000003", "rank 3 on", "killed by SIGKILL", "step-000006"):
        assert line in job.log()
    assert export.end() == ("COMPLETED", 0, 0)
    assert "Exported step 10" in export.log()
    assert Path("out dir/config.json").exists()


@pytest.mark.slow
def test_a_broken_node_is_excluded_preemption_requeues_and_scancel_stays_cancelled(cluster):
    faults = {"PYTHONPATH": FAULTS, "TEST_BROKEN_NODE": "n1", "TEST_HOLD_AT": "0 2 5"}
    site = f"slurm.environment={json.dumps(faults)}"
    job = Batch.submit(cluster, "run", "slurm.ranks_per_node=1", "train.device=cpu", site)
    chained = Batch.submit(cluster, "run", "--run", "checkpoints --verify", "--after", job.id)
    job.held(1)
    assert (job["NodeList"], cluster.run("squeue", "-h", f"-j{job.id}", "-o%x")) == ("n2", "n1")
    assert "rank 0 on n1 failed the start-up check of its device: a matmul" in job.log()

    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    job.held(2)
    assert "Saved and stopped after step 3" in job.log()

    cluster.run("scancel", job.id)
    state, _, restarts = job.end()
    assert (state, restarts) == ("CANCELLED", 2)
    assert chained.end()[0] == "CANCELLED"


@pytest.mark.slow
def test_a_template_by_hand_restarts_a_stalled_job_a_bounded_number_of_times(cluster):
    limits = ["slurm.max_restarts=1", "run.timeout_s=2", "checkpoint.every=100"]
    job = Batch.by_hand(cluster, "one-node", *limits, options=[f"--export=ALL,PYTHONPATH={FAULTS},TEST_HOLD_AT=2 2 2"])
    assert job.end() == ("FAILED", 1, 1)
    assert job.log().count("rank 0 stalled") == 2
    assert "after 1 restarts without a new checkpoint" in job.log()


@pytest.mark.slow
def test_chained_jobs_score_a_stages_milestones_while_it_trains_and_at_its_end(cluster, monkeypatch):
    write_tasks("tasks")
    for name, value in offline_variables(Path.cwd()).items():
        monkeypatch.setitem(cluster.env, name, value)
    scoring = {"tasks": ["rolling", "loss"], "task_dir": "tasks", "milestones": "chained", "nodes": 1, "samples": 4}
    stage = {"name": "base", "eval": scoring, "checkpoint": {"milestones": [2]}, "data": {"valid": "text.txt"}}
    Path("small.yaml").write_text(f"{SMALL}stages: [{json.dumps(stage)}]\n")
    path = os.pathsep.join(filter(None, [FAULTS, os.environ.get("PYTHONPATH")]))
    faults = f"slurm.environment={json.dumps({'PYTHONPATH': path, 'TEST_HOLD_AT': '4'})}"
    job = Batch.submit(cluster, "run", "slurm.nodes=2", "slurm.ranks_per_node=1", "train.device=cpu", faults)
    job.run_dir = run = Path("run/base")

    def logs():
        return "".join(log.read_text() for log in Path("run/slurm").glob("*.log"))

    job.held(0, ranks=2)
    before = (run / "metrics.jsonl").read_bytes()
    until(lambda: read_scores(run) or "error" in logs(), logs)
    assert [row["step"] for row in read_scores(run)] == [2], logs()
    assert job["State"] == "RUNNING" and (run / "metrics.jsonl").read_bytes() == before
    cluster.run("scancel", "--signal=USR1", job.id)
    assert job.end() == ("COMPLETED", 0, 1)
    until(lambda: not cluster.run("squeue", "-h"), logs)
    queued = re.findall(r"job (\d+) scores step (\d+)", job.log())
    assert [(cluster.show(each, "NumNodes"), step) for each, step in queued] == [("1", "2"), ("1", "10")]
    first, last = read_scores(run)
    valid_loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    assert (last["step"], last["eval/loss/loss"]) == (10, pytest.approx(valid_loss, abs=1e-5))
    assert last["eval/rolling/bits_per_byte"] < first["eval/rolling/bits_per_byte"]


@pytest.mark.slow
def test_a_job_on_two_nodes_writes_what_one_rank_writes(cluster):
    prompt = """1 8 27 "$(touch ran)" it's 64"""
    options = ["--prompt", prompt, "--max-tokens", "20", "--temperature", "1", "--json"]
    keys = "slurm.nodes=2", "slurm.ranks_per_node=1", "train.device=cpu", "train.dtype=fp32"
    job = Batch.submit(cluster, "run", "--run", shlex.join(["generate", *options]), *keys)
    alone = json.loads(cluster.run("ithaca", "generate", "small.yaml", *options, *keys).splitlines()[-1])
    assert job.end() == ("COMPLETED", 0, 0) and "Layout: sp2" in job.log() and not Path("ran").exists()
    [answer] = (json.loads(line) for line in job.log().splitlines() if line.startswith("{"))
    assert (answer["token_ids"], answer["prompt_tokens"]) == (alone["token_ids"], len(prompt))


def test_ranks_with_gpus_get_all_of_the_jobs_cpus_unbound_and_the_others_their_own(cluster, monkeypatch):
    """The nodes' CPUs are made up, so this shows what Slurm gives the step, and not a real mask."""
    Path("ithaca").write_text(
        '#!/bin/bash\nif [[ $1 == keep ]]; then exec "${@:5}"; fi\n'
        'echo "$(scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -o " CPUs=[0-9]*") $SLURM_CPU_BIND_TYPE"\n'
    )
    Path("ithaca").chmod(0o755)
    monkeypatch.setitem(cluster.env, "PATH", f"{Path.cwd()}:{cluster.env['PATH']}")
    for gpus, expected in ((8, "CPUs=64 none"), (0, "CPUs=8 cores")):
        job = Batch.by_hand(cluster, "one-node", options=["--exclusive"] * bool(gpus) + [f"--gpus-per-node={gpus}"])
        assert job.end() == ("COMPLETED", 0, 0)
        assert job.log().splitlines()[-1].strip() == expected


def test_tasks_with_a_gpu_each_are_not_bound_to_it(cluster, monkeypatch):
    Path("ithaca").write_text('#!/bin/bash\nif [[ $1 == keep ]]; then exec "${@:5}"; fi\necho "$SLURMD_TRES_BIND"\n')
    Path("ithaca").chmod(0o755)
    monkeypatch.setitem(cluster.env, "PATH", f"{Path.cwd()}:{cluster.env['PATH']}")
    script = (resources.files("ithaca.slurm") / "one-node.sbatch").read_text()
    Path("copy.sbatch").write_text(script.replace("--gpus-per-node=8", "--gpus-per-task=1"))
    cluster.run("sbatch", "--parsable", "--output=log", "copy.sbatch", "small.yaml", "run.dir=run")
    until(lambda: not cluster.run("squeue", "-h"), cluster.logs)
    assert [line.rpartition("gpu:")[2] for line in Path("log").read_text().splitlines()[-8:]] == ["none"] * 8


def test_a_plain_srun_starts_although_rank_0_is_not_on_the_first_node(cluster):
    Path("hosts").write_text("n2\nn1\n")
    env = ["SLURM_HOSTFILE=hosts", f"PYTHONPATH={FAULTS}", "TEST_OWN_ADDRESSES_ONLY=1"]
    srun = ["srun", "--ntasks=2", "--distribution=arbitrary", "--kill-on-bad-exit=1"]
    show = 'echo "rank $SLURM_PROCID on $SLURMD_NODENAME of $SLURM_STEP_NODELIST"; exec "$@"'
    command = ["ithaca", "train", "small.yaml", "run.dir=run", "train.steps=2"]
    assert "rank 0 on n2 of n[1-2]" in cluster.run("env", *env, *srun, "bash", "-c", show, "-", *command)
    assert [row[0] for row in losses("run")] == [1, 2]
    assert not list(Path("run").glob(".ithaca-job-*"))


def test_what_the_ranks_refuse_is_not_retried(cluster):
    job = Batch.by_hand(cluster, "multi-node", "data.train=missing")
    assert job.end() == ("FAILED", 2, 0)
    assert job.log().count("missing matches no file") == 1


def test_a_diverged_run_in_a_container_is_not_retried(cluster, monkeypatch):
    Path("apptainer").write_text('#!/bin/bash\necho "apptainer $*"\nexec "${@:8}"\n')  # it has seven words of its own
    Path("apptainer").chmod(0o755)
    monkeypatch.setitem(cluster.env, "PATH", f"{Path.cwd()}:{cluster.env['PATH']}")
    diverge = ["optimizer.lr=1e30", "optimizer.max_skipped_steps=1"]
    job = Batch.submit(cluster, "run", "slurm.ranks_per_node=1", "slurm.container=/images/a.sif", *diverge)
    assert job.end() == ("FAILED", 1, 0)
    assert f"--pwd {Path.cwd()} /images/a.sif ithaca train" in job.log()
    assert "the gradient guard stopped the run" in job.log()


@pytest.mark.parametrize("interactive", ["salloc", "srun"])
def test_an_interactive_job_is_never_requeued(cluster, interactive):
    command = shlex.split(f"{interactive} ithaca keep small.yaml -- false")
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 1
    assert "an interactive job, or one with --no-requeue, is not requeued" in done.stderr


def test_what_sbatch_refuses_is_a_refusal(cluster):
    command = ["ithaca", "submit", "small.yaml", "slurm.partition=nowhere", "--run", "checkpoints"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "invalid partition specified: nowhere" in done.stderr


def test_the_array_template_prepares_shards_that_train_under_one_name(cluster):
    texts = [f"document {number} " * number for number in range(1, 30)]
    Path("my data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Path("copy.sbatch").write_text((resources.files("ithaca.slurm") / "prepare.sbatch").read_text())

    def array(tasks, *environment):
        script = ["copy.sbatch", "my data.jsonl", "--tokenizer=bytes", "--output=out/c"]
        job = cluster.run("env", *environment, "sbatch", "--parsable", f"--array={tasks}", "-c1", *script)
        until(lambda: not cluster.run("squeue", "-h"), cluster.logs)
        return "".join(log.read_text() for log in sorted(Path().glob(f"ithaca-prepare-{job}_*.log")))

    assert "Set SHARDS" in array("1")
    assert "out/c-00001-of-00002: " in array("1", "SHARDS=2")
    assert "out/c-00001-of-00002 is already finished" in array("0-1")
    tokens = [token for text in texts for token in (*text.encode(), 256)]
    config = load_config("small.yaml", ["data.train=out/c", f"data.seq_len={len(tokens) - 1}", "data.shuffle=false"])
    assert open_samples(config)[0].tokens.tolist() == tokens
