"""Blame from flight records that are built as ProcessGroupNCCL writes them. test_launch.py has gloo's real ones."""

import json
import os

from ithaca.engine.job.flight_record import summarise
from ithaca.engine.job.placement import Placement
from ithaca.engine.job.process import _environment
from ithaca.engine.job.watchdog import Watchdog
from tests.engine.job.test_watchdog import IN_COLLECTIVE, IN_LOADER, run, verdict

IN_LAUNCH = [("/block.py", 7, "forward")]  # a host that is far ahead of its GPU blocks in any launch


def entry(name, number, state, group="tp", sends=0):
    return {
        "process_group": [group, f"mesh_{group}"],
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": sends,
        "is_p2p": name.startswith(("send", "recv")),
        "state": "completed" if state == "retired" else state,
        "retired": state == "retired",
        "time_discovered_started_ns": int(state != "scheduled"),
    }


def explain(records, stacks, beats=None, stopped=()):
    watchdog = Watchdog(range(len(stacks)), 1, 1)
    run(watchdog, 3, {n: {"beats": beats[n] if beats else 1, "stopped": n in stopped} for n in range(len(stacks))})
    for rank, progress in records.items():
        watchdog.hear(json.loads(json.dumps({"kind": "flight record", "rank": rank, "progress": progress})))
    return verdict(watchdog, {rank: [stack] for rank, stack in enumerate(stacks)})


def of_one_group(*by_rank, group="tp"):
    members = {group: list(range(len(by_rank)))}
    before = entry("all_reduce", 6, "retired", group)
    return {rank: summarise([[before, *own]], members) for rank, own in enumerate(by_rank) if own is not None}


def test_a_hung_gpu_is_blamed_although_its_host_has_launched_the_most():
    waits = [entry("_all_gather_base", 7, "started"), entry("all_reduce", 8, "scheduled")]
    hangs = [entry("_all_gather_base", 7, "scheduled"), entry("all_reduce", 8, "scheduled")]
    stacks, beats = [IN_LAUNCH, IN_COLLECTIVE, IN_LAUNCH], [5, 9, 4]
    assert explain({}, stacks, beats).startswith("rank 2 stalled")
    for third in (waits, None):  # a rank that holds the GIL gives no record
        message = explain(of_one_group(waits, hangs, third), stacks, beats)
        assert message.startswith("rank 1 stalled")
        assert "Waiting in all_gather number 7 of the tp group: rank" in message
        assert "; rank 1 did not join it.\nThe GPU of rank 1 has not reached" in message


def test_a_rank_starts_with_a_record_that_has_start_events_unless_the_user_has_set_otherwise(monkeypatch):
    place, names = (
        Placement(rank=0, world_size=1, local_rank=0, local_world_size=1),
        ("FR_BUFFER_SIZE", "NCCL_ENABLE_TIMING"),
    )
    monkeypatch.setattr(os, "environ", {})
    assert [_environment(place)[f"TORCH_{name}"] for name in names] == ["2000", "1"]
    os.environ.update(TORCH_NCCL_TRACE_BUFFER_SIZE="9", TORCH_NCCL_ENABLE_TIMING="0")
    assert [_environment(place)[f"TORCH_{name}"] for name in names] == ["9", "0"]


def test_a_launch_that_has_not_returned_does_not_count_as_joined():
    records = of_one_group([entry("all_reduce", 7, "started")], [entry("all_reduce", 7, "completed")])
    assert explain(records, [IN_LAUNCH, IN_COLLECTIVE]).startswith("rank 1 stalled")


def test_a_stopped_rank_is_blamed_whatever_it_did_when_it_was_woken():
    records = of_one_group([entry("all_reduce", 7, "started")], [])
    message = explain(records, [IN_COLLECTIVE, IN_LOADER], stopped=[0])
    assert message.startswith("rank 0 stalled") and "did not join" not in message


def test_a_pipeline_is_followed_through_single_and_batched_sends():
    def batch(number, state, *names):
        return [
            *(entry(name, 6, "scheduled", "pp", number) for name in names),
            entry("coalesced", 6, state, "pp", number),
        ]

    first = [entry("recv 0<-1", 6, "started", "pp", 1)]
    middle = [*batch(1, "retired", "send 1->0", "recv 1<-0"), *batch(2, "started", "send 1->2", "recv 1<-2")]
    records = of_one_group(first, middle, batch(1, "retired", "recv 2<-1"), group="pp")
    assert [progress["device_is_behind"] for progress in records.values()] == [False] * 3
    assert explain(records, [IN_LAUNCH] * 3, beats=[1, 2, 3]).splitlines()[:4] == [
        "rank 2 stalled: no progress for 1 s (run.timeout_s).",
        "Waiting in send of the pp group: rank 1; rank 2 did not join it.",
        "Waiting in recv of the pp group: rank 1; rank 2 did not join it.",
        "Waiting in recv of the pp group: rank 0; rank 1 did not join it.",
    ]


def test_a_collective_that_all_have_joined_points_to_the_network():
    records = of_one_group(*[[entry("all_to_all", 7, "started")]] * 2)
    assert "tp group: ranks 0, 1; no rank is missing, so suspect the network" in explain(records, [IN_LAUNCH] * 2)
