"""The watchdog's rules, on a clock that the test advances."""

from dataclasses import asdict

import pytest

from ithaca.engine.job.stalls import waits_for_peers
from ithaca.engine.job.watchdog import Blame, Fault, Watchdog

IN_COLLECTIVE = [("/lib/torch/distributed/distributed_c10d.py", 1, "all_reduce"), ("/loop.py", 5, "step")]
IN_LOADER = [("/lib/threading.py", 1, "wait"), ("/loader.py", 9, "next_batch")]
IN_FUTURE = [("/lib/threading.py", 1, "wait")]


def run(watchdog, seconds, ranks):
    """Half a second at a time, each rank repeats its status."""
    for _ in range(2 * seconds):
        for rank, status in ranks.items():
            watchdog.hear(
                {"kind": "status", "rank": rank, "changes": 1, "beats": 1, "phase": "", "stopped": False} | status
            )
        watchdog.advance(0.5)


def verdict(watchdog, stacks):
    assert watchdog.wants_stacks
    for rank, threads in stacks.items():
        watchdog.hear({"kind": "stack", "rank": rank, "threads": threads})
    watchdog.advance(2)
    assert watchdog.over
    assert watchdog.fault.exit_code == 1
    return watchdog.fault.message


def end(watchdog, rank, fault=None):
    watchdog.hear({"kind": "ended", "rank": rank, "fault": fault and asdict(fault)})
    watchdog.advance(0.1)


@pytest.mark.parametrize(
    ("stacks", "beats"),
    [
        ([[IN_COLLECTIVE], [IN_LOADER], [IN_COLLECTIVE]], [1, 2, 1]),
        ([[IN_COLLECTIVE], [IN_LOADER, IN_COLLECTIVE], [IN_COLLECTIVE]], [1, 1, 1]),
        ([[IN_FUTURE, IN_COLLECTIVE], [IN_FUTURE, IN_LOADER], [IN_FUTURE, IN_COLLECTIVE]], [1, 1, 1]),
        ([[IN_COLLECTIVE]] * 3, [2, 1, 2]),
        ([[IN_FUTURE], [IN_LOADER], [IN_FUTURE]], [1, 1, 1]),
        ([[IN_LOADER], [], [IN_COLLECTIVE]], [1, 2, 1]),
    ],
    ids=["not waiting", "only its helper waits", "its helper does not", "behind", "the odd one out", "mute"],
)
def test_the_rank_that_keeps_the_others_waiting_is_blamed(stacks, beats):
    watchdog = Watchdog(range(3), 10, 100)
    statuses = {rank: {"beats": count} for rank, count in enumerate(beats)}
    run(watchdog, 10, statuses)
    assert not watchdog.wants_stacks
    run(watchdog, 2, statuses)
    assert verdict(watchdog, dict(enumerate(stacks))).startswith("rank 1 stalled: no progress for 10 s (run.timeout_s)")


def test_waiting_for_a_peer_that_works_or_saves_is_no_stall():
    watchdog = Watchdog(range(2), 10, 100)
    for change in range(5):
        run(watchdog, 9, {0: {}, 1: {"changes": change}})
    run(watchdog, 99, {0: {}, 1: {"changes": 10, "phase": "saving"}})
    run(watchdog, 9, {0: {}, 1: {"changes": 11}})
    assert not watchdog.wants_stacks
    run(watchdog, 102, {0: {}, 1: {"changes": 12, "phase": "compiling"}})
    assert "100 s in compiling (run.long_timeout_s)" in verdict(watchdog, {0: [IN_COLLECTIVE], 1: [IN_LOADER]})


def test_a_long_phase_never_shortens_the_allowance():
    watchdog = Watchdog([0], 100, 10)
    run(watchdog, 100, {0: {"phase": "saving"}})
    assert not watchdog.wants_stacks


@pytest.mark.parametrize(("rank_1", "evidence"), [({1: {"stopped": True}}, "SIGSTOP"), ({}, "node may be down")])
def test_no_phase_excuses_a_stopped_rank_or_a_silent_node(rank_1, evidence):
    watchdog = Watchdog(range(2), 10, 100)
    run(watchdog, 1, {0: {}, 1: {"phase": "saving"}})
    run(watchdog, 11, {0: {"phase": "saving"}} | rank_1)
    message = verdict(watchdog, {0: [IN_LOADER]})
    assert message.startswith("rank 1 stalled: no progress for 10 s")
    assert evidence in message


def test_ranks_that_never_report_are_named_after_the_long_allowance():
    watchdog = Watchdog(range(4096), 10, 20)
    run(watchdog, 20, {0: {"phase": "start-up"}})
    assert not watchdog.wants_stacks
    run(watchdog, 2, {0: {"phase": "start-up"}})
    message = verdict(watchdog, {0: [IN_COLLECTIVE]})
    assert message.startswith("ranks 1, 2, 3, 4, 5, 6, 7, 8 and 4087 more stalled")
    assert "its node may be down" in message


def test_the_cause_is_shown_even_if_its_echo_arrives_first():
    watchdog = Watchdog(range(5), 10, 100)
    first = Fault("first", 2)
    for rank, fault in enumerate(
        [Fault("closed", 1, Blame.ECHO), Fault("abort", 1, Blame.ABORT), first, Fault("next")]
    ):
        end(watchdog, rank, fault)
    assert not watchdog.over
    run(watchdog, 3, {4: {}})
    assert (watchdog.over, watchdog.fault) == (True, first)


def test_the_job_succeeds_only_when_every_rank_has():
    watchdog = Watchdog(range(2), 10, 100)
    end(watchdog, 0)
    end(watchdog, 0, Fault("its connection closed later"))
    assert not watchdog.over
    end(watchdog, 1)
    assert (watchdog.over, watchdog.fault) == (True, None)


def test_a_launch_into_a_full_queue_counts_as_waiting():
    caller = ("/ithaca/models/block.py", 1, "forward")
    assert waits_for_peers([("/torch/_inductor/runtime/static_triton_launcher.py", 1, "run"), caller])
    assert not waits_for_peers([("/torch/_inductor/runtime/compile_tasks.py", 1, "compile"), caller])
