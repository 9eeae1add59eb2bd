"""Saves, failures and GPU-hours, against a simulation of a run that fails at random."""

import json
import math
import random
from itertools import cycle, repeat

import pytest

from benchmarks.planner import planned
from ithaca.engine.plan.booking import Booking
from ithaca.engine.plan.flops import checkpoint_bytes
from ithaca.engine.plan.goodput import Interruptions, training_share
from ithaca.engine.plan.peak import checkpoint_share_bytes
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.plan import plan


def simulated_share(intervals, times, failures, seed):
    """Plays a job's clock from each start to its failure, and counts the training that a whole save has kept."""
    draw, elapsed, kept, redone = random.Random(seed), 0.0, 0.0, None
    for _ in range(failures):
        fails_at = draw.expovariate(1 / times.between_failures)
        now, writer_is_free = times.restart, 0.0
        while True:
            interval = redone or next(intervals)
            now = max(now + interval, writer_is_free) + times.pause
            writer_is_free = now + times.write
            if writer_is_free > fails_at:
                redone = interval
                break
            kept, redone = kept + interval, None
            now = now if times.background else writer_is_free
        elapsed += fails_at
    return kept / elapsed


@pytest.mark.parametrize(
    ("interval", "times"),
    [
        (600, Interruptions(pause=20, write=200, background=True, restart=400, between_failures=5000)),
        (600, Interruptions(pause=20, write=200, background=False, restart=400, between_failures=5000)),
        (100, Interruptions(pause=30, write=400, background=True, restart=100, between_failures=3000)),
        (2000, Interruptions(pause=0, write=0, background=True, restart=1000, between_failures=2500)),
    ],
)
def test_the_share_of_training_is_that_of_a_simulation(interval, times):
    assert training_share(interval, times) == pytest.approx(
        simulated_share(repeat(interval), times, 100_000, 0), abs=0.003
    )


@pytest.fixture
def answer(capsys):
    def ask(config, keys="", as_json=True, **options):
        plan(config, keys.split(), options.pop("ranks", None), as_json=as_json, **options)
        printed = capsys.readouterr().out
        return json.loads(printed, parse_constant=pytest.fail) if as_json else printed

    return ask


def test_the_best_interval_is_youngs_and_its_overrides_give_its_figures(answer):
    keys, options = "checkpoint.background=false", {"storage_gb_per_s": 100, "gpu_mtbf_hours": 500_000}
    found = answer("llama3.1-405b-8k", keys, **options)
    best, saving = found["at_best"], found["saving"]
    young_s = math.sqrt(2 * (saving["pause_s"] + saving["write_s"]) * 3600 * 500_000 / 16384)
    assert best["interval_s"] == pytest.approx(young_s, rel=0.05)
    assert best["training_share"] > found["as_configured"]["training_share"]
    assert [key.partition("=")[0] for key in best["overrides"]] == ["checkpoint.every", "checkpoint.every_minutes"]
    pasted = answer("llama3.1-405b-8k", " ".join([keys, *best["overrides"]]), **options)
    assert pasted["as_configured"] == {key: best[key] for key in pasted["as_configured"]}
    assert pasted["at_best"]["overrides"] == []


def test_a_slow_disk_sets_the_interval_since_a_save_waits_for_the_last(answer):
    found = answer("llama3.1-405b-8k", "checkpoint.every=100000 checkpoint.every_minutes=1", storage_gb_per_s=5)
    write_s = 12 * 405_853_388_800 / 5e9
    assert (found["saving"]["write_s"], found["saving"]["resume_s"]) == pytest.approx((write_s, 2 * write_s))
    assert found["as_configured"]["training_share"] < 70 / write_s
    assert found["at_best"]["interval_s"] == pytest.approx(write_s, rel=0.07)


def test_the_default_failures_are_llama_3s_and_the_hours_follow_from_the_days(answer):
    found = answer("llama3.1-405b-8k")
    assert 54 * 24 / found["failures"]["job_mtbf_hours"] == pytest.approx(419, rel=1e-4)
    assert found["gpu_hours"] == pytest.approx(16384 * 15.6e12 / found["tokens_per_s"] / 3600, rel=1e-5)
    booked = found["as_configured"]
    assert booked["days"] * booked["training_share"] == pytest.approx(found["days"])
    assert booked["gpu_hours"] == pytest.approx(16384 * 24 * booked["days"])
    text = answer("llama3.1-405b-8k", as_json=False)
    for words in f"{booked['gpu_hours']:,.0f} GPU-hours", *found["at_best"]["overrides"], "leaves its node":
        assert words in text


@pytest.mark.parametrize(("every", "minutes"), [(500, 25), (100, 25), (500, 0), (30, 1)])
def test_the_interval_is_the_mean_that_the_two_keys_give(every, minutes):
    plan = planned("llama3.1-8b-8k", f"train.steps=3000 checkpoint.every={every} checkpoint.every_minutes={minutes}")
    saves = last = 0
    for step in range(1, 3001):
        if step % every == 0 or 0 < 60 * minutes <= (step - last) * plan.step_s:
            saves, last = saves + 1, step
    booking = Booking(plan)
    assert booking.outcome(booking.configured).interval_s == pytest.approx(3000 * plan.step_s / saves)


def test_intervals_of_two_lengths_each_count_by_themselves():
    plan = planned("llama3.1-405b-8k", "checkpoint.every=500 checkpoint.every_minutes=40")
    long, booking = math.ceil(40 * 60 / plan.step_s), Booking(plan)
    simulated = simulated_share(cycle([long * plan.step_s, (500 - long) * plan.step_s]), booking.times, 50_000, 0)
    assert booking.outcome(booking.configured).training_share == pytest.approx(simulated, abs=0.003)


def test_each_time_limit_costs_a_restart(answer):
    options = {"gpu_mtbf_hours": 1e12, "restart_minutes": 30, "storage_gb_per_s": 1e6}
    found = answer("llama3.1-8b-8k", "slurm.time=4:10:00", **options)
    assert found["as_configured"]["training_share"] == pytest.approx(3.5 / 4, abs=0.002)


def test_a_large_run_without_saves_never_ends(answer):
    found = answer("llama3.1-405b-8k", "checkpoint.every=0")
    assert (found["as_configured"]["days"], found["as_configured"]["training_share"]) == (None, 0)
    assert found["at_best"]["training_share"] > 0.9
    assert "would never end" in answer("llama3.1-405b-8k", "checkpoint.every=0", as_json=False)


@pytest.mark.parametrize(
    ("preset", "keys"),
    [("llama3.1-8b", "parallel.pp=2 parallel.tp=2"), ("qwen3-30b-a3b", "parallel.ep=8 parallel.pp=2")],
)
def test_the_ranks_shares_add_up_to_one_checkpoint_and_each_replica_reads_it(preset, keys):
    plan = planned(preset, f"{keys} parallel.replicas=4 train.global_batch=64", 64)
    size, booking = checkpoint_bytes(plan.config), Booking(plan)
    shares = [checkpoint_share_bytes(plan.work, rank) for rank in range(2)]
    assert 32 * sum(shares) == pytest.approx(size, rel=1e-3)
    assert plan.peak.host_parts["checkpoint copy"] in shares
    assert booking.times.pause == pytest.approx(1 + max(shares) / 24e9)
    assert booking.resume_s == pytest.approx(5 * size / 8e9)


def test_a_ramp_and_a_recipes_stages_add_up(answer, tmp_path):
    small, large = (
        answer("llama3.1-70b-8k", f"train.global_batch_tokens={batch}M train.tokens={2**30} memory.mode=lean")
        for batch in (1, 4)
    )
    (tmp_path / "two.yaml").write_text(
        f"extends: llama3.1-70b-8k\nmemory: {{mode: lean}}\nstages:\n"
        f"- {{name: ramp, train: {{tokens: {2**31}, batch_schedule: {{0: 1M, {2**30}: 4M}}}}}}\n"
        f"- {{name: more, train: {{tokens: {2**30}, global_batch_tokens: 4M}}}}\n"
    )
    found = answer(str(tmp_path / "two.yaml"))
    assert found["stages"][0]["gpu_hours"] == pytest.approx(small["gpu_hours"] + large["gpu_hours"])
    assert found["gpu_hours"] == pytest.approx(small["gpu_hours"] + 2 * large["gpu_hours"])
    booked = [stage["as_configured"]["gpu_hours"] for stage in found["stages"]]
    assert found["as_configured"]["gpu_hours"] == pytest.approx(sum(booked)) and sum(booked) > found["gpu_hours"]


def test_a_hardware_file_states_the_site_and_an_option_replaces_it(answer, tmp_path):
    (site := tmp_path / "site.yaml").write_text("extends: h100\nstorage_gb_per_s: 3\ngpu_mtbf_hours: 80")
    found = answer("tiny", hardware=str(site), gpu_mtbf_hours=800, restart_minutes=0)
    assert (found["saving"]["storage_gb_per_s"], found["failures"]["job_mtbf_hours"]) == (3, 100)
    assert found["failures"]["restart_s"] == found["saving"]["resume_s"]
    for bad in 0, -1, math.nan, math.inf:
        with pytest.raises(Refusal, match="--storage-gb-per-s"):
            answer("tiny", storage_gb_per_s=bad)
