"""The keeper against a stand-in for Slurm, for the states that a real one takes minutes to reach."""

import signal
from dataclasses import replace

import pytest

from ithaca.engine.cluster import commands, keeper
from ithaca.engine.cluster.commands import JobRecord
from ithaca.engine.config.load import load_recipe
from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.tools.keep import keep

RUNNING = JobRecord("RUNNING", "None", True, "gpu", 2)


class Slurm:
    def __init__(self, folder, monkeypatch):
        self.records, self.calls, self.nodes, self.monkeypatch = [RUNNING], [], "a b c d", monkeypatch
        self.folder, self.settings = str(folder), {"max_restarts": 2, "saves": True}
        monkeypatch.setattr(JobRecord, "of", self.record)
        monkeypatch.setattr(commands, "requeue", lambda job: self.calls.append("requeue"))
        monkeypatch.setattr(commands, "exclude", lambda job, nodes: self.calls.append(nodes))
        monkeypatch.setattr(commands, "excluded_nodes", lambda job: {"d"})
        monkeypatch.setattr(commands, "partition_nodes", lambda partition: dict.fromkeys(self.nodes.split()))
        monkeypatch.setattr(keeper, "RETRY_WAITS_S", (0, 0))

    def record(self, job):
        record = self.records.pop(0) if len(self.records) > 1 else self.records[0]
        if record is None:
            raise Failure("the controller is busy")
        return record

    def start(self, script, restart_count=0):
        self.monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
        self.calls.clear()
        command = ["bash", "-c", f'cd "$ITHACA_KEEPER"; {script}']
        return keeper.Keeper("7", self.folder, **self.settings).run(command), self.calls


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    handlers = {number: signal.getsignal(number) for number in keeper.SIGNALS}
    yield Slurm(tmp_path, monkeypatch)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_only_a_new_checkpoint_renews_the_restarts(slurm):
    save = "mkdir -p ../../checkpoints/step-000004; "
    scripts = ["", "", save, save, ""]
    requeued = [bool(slurm.start(f"{script}exit 1", count)[1]) for count, script in enumerate(scripts)]
    assert requeued == [True, True, True, True, False]


def test_a_new_job_with_an_old_id_starts_afresh(slurm):
    assert [bool(slurm.start("exit 1", count)[1]) for count in (0, 1, 0, 1)] == [True] * 4


@pytest.mark.parametrize("records", [["COMPLETING"], ["CANCELLED"], ["PENDING"], ["RUNNING", "COMPLETING"]])
def test_a_job_that_is_no_longer_running_is_left_alone(slurm, records):
    slurm.records = [replace(RUNNING, state=state) for state in records]
    assert slurm.start("touch paused.a") == (1, [])


def test_a_signal_to_the_batch_script_reaches_the_ranks_as_a_request_to_save(slurm):
    script = "trap 'touch paused.a; exit 0' USR1; kill -TERM $PPID; while true; do sleep 0.05; done"
    assert slurm.start(script) == (1, ["requeue"])


def test_at_the_time_limit_the_requeue_does_not_wait_for_the_ranks(slurm):
    slurm.records = [replace(RUNNING, state="COMPLETING", reason="TimeLimit")]
    script = "trap '' USR1; kill -TERM $PPID; while [[ -d $ITHACA_KEEPER ]]; do sleep 0.05; done"
    assert slurm.start(script) == (1, ["requeue"])


def test_a_busy_controller_is_asked_again(slurm):
    slurm.records = [None, None, RUNNING, None, RUNNING]
    assert slurm.start("touch paused.a") == (1, ["requeue"])


def test_a_finished_run_succeeds_without_the_controller(slurm):
    slurm.records = [None]
    assert slurm.start("touch finished.a") == (0, [])


def test_exclusion_adds_to_the_earlier_ones_unless_the_job_could_then_never_start(slurm, capsys):
    assert slurm.start("touch unfit.a; exit 1") == (1, ["requeue", {"a", "d"}])
    slurm.nodes = "a b d"
    assert slurm.start("touch unfit.a; exit 1") == (1, ["requeue"])
    assert "a stays in" in capsys.readouterr().err


def test_keep_needs_a_command_and_a_job(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(Refusal, match="the command is missing"):
        keep(["tiny", "srun", "--"], None)
    with pytest.raises(Refusal, match="SLURM_JOB_ID is not set"):
        keep(["tiny", "--", "srun"], None)


def test_a_recipe_counts_any_stages_checkpoint_and_is_requeued_until_a_last_stage_without_any_has_begun(slurm):
    stages = "stages=[{name: a, train.steps: 4}, {name: b, checkpoint.every: 0}]"
    recipe = load_recipe("tiny", [f"run.dir={slurm.folder}", stages])
    slurm.settings = {"max_restarts": 1, "saves": False, "recipe": recipe}
    save = "mkdir -p ../../a/checkpoints/step-00000{}; "
    pause = "touch paused.a"
    scripts = [pause, "exit 1", f"{save.format(2)}exit 1", save.format(4) + pause, pause]
    assert [bool(slurm.start(script, count)[1]) for count, script in enumerate(scripts)] == [True] * 4 + [False]
