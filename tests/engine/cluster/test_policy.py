import pytest
from hypothesis import given
from hypothesis import strategies as st

from ithaca.engine.cluster.policy import Ending, History, decide
from ithaca.engine.job.status import Status


def said(*words, unfit=""):
    return {word: {"n1"} for word in words} | ({Status.UNFIT: set(unfit.split())} if unfit else {})


@pytest.mark.parametrize(
    ("ending", "history", "exit_code", "restarts", "excluded"),
    [
        (Ending(exit_code=0, statuses=said(Status.FINISHED), saved=True), History(), 0, None, ""),
        (Ending(exit_code=137, statuses=said(Status.FINISHED)), History(), 0, None, ""),
        (Ending(exit_code=0, statuses=said(Status.PAUSED), saved=True), History(3), 1, 0, ""),
        (Ending(exit_code=0), History(), 1, None, ""),
        (Ending(exit_code=2), History(), 2, None, ""),
        (Ending(exit_code=137, statuses=said(Status.REFUSED)), History(), 2, None, ""),
        (Ending(exit_code=2, statuses=said(Status.REFUSED)), History(0, True), 1, 1, ""),  # as for a stale mount
        (Ending(exit_code=1, statuses=said(Status.DIVERGED), saved=True), History(), 1, None, ""),
        (Ending(exit_code=137), History(2), 1, 3, ""),
        (Ending(exit_code=137), History(3), 1, None, ""),
        (Ending(exit_code=137, saved=True), History(3), 1, 1, ""),
        (Ending(exit_code=1, out_of_time=True), History(), 1, 1, ""),
        (Ending(exit_code=1, statuses=said(unfit="a b"), nodes=3), History(), 1, 1, "a b"),
        (Ending(exit_code=1, statuses=said(unfit="a b"), nodes=2), History(), 1, 1, ""),
        (Ending(exit_code=1, statuses=said(unfit="a")), History(), 1, 1, "a"),
        (Ending(exit_code=1, statuses=said(unfit="a")), History(3), 1, None, ""),
        (Ending(exit_code=139, statuses={Status.TRYING: {"a"}}, nodes=3), History(), 1, 1, "a"),
        (Ending(exit_code=139, statuses={Status.TRYING: {"a", "b"}}, nodes=3), History(), 1, 1, ""),
        (Ending(exit_code=1, statuses={Status.TRYING: {"a"}}, nodes=3, out_of_time=True), History(), 1, 1, ""),
        # A node without its GPUs refuses the config.
        (Ending(exit_code=2, statuses=said(Status.REFUSED, unfit="a"), nodes=2), History(), 1, 1, "a"),
        (Ending(exit_code=2, statuses=said(Status.REFUSED, unfit="a")), History(), 2, None, ""),
        (Ending(exit_code=2, statuses=said(Status.REFUSED, unfit="a")), History(0, True), 1, 1, "a"),
    ],
)
def test_decisions(ending, history, exit_code, restarts, excluded):
    decision = decide(ending, history, max_restarts=3, saves=True)
    assert (decision.exit_code, decision.requeue and decision.requeue.restarts) == (exit_code, restarts)
    assert decision.exclude == set(excluded.split())


def test_a_stopped_run_that_saves_nothing_neither_starts_over_nor_counts_as_finished():
    decision = decide(Ending(exit_code=0, statuses=said(Status.PAUSED)), History(), 3, saves=False)
    assert (decision.exit_code, decision.requeue) == (1, None)


FAILURES = st.builds(
    Ending,
    exit_code=st.sampled_from([1, 2, 137]),
    statuses=st.sampled_from([{}, said(unfit="a"), said(Status.REFUSED, unfit="a")]),
    out_of_time=st.booleans(),
    nodes=st.integers(1, 3),
)


@given(st.lists(FAILURES, min_size=6), st.integers(0, 5), st.booleans())
def test_failures_without_progress_always_come_to_an_end(endings, max_restarts, has_saved):
    history = History(0, has_saved)
    for ending in endings[: max_restarts + 1]:
        decision = decide(ending, history, max_restarts, saves=True)
        assert decision.exit_code
        if not (history := decision.requeue):
            break
    assert history is None
