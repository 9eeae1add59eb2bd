"""The alarm and the last sound step, on made-up curves whose health is known."""

import math
import random
from pathlib import Path

import pytest

from ithaca.engine.watch.divergence import LossMonitor, divergence_warnings

PATIENCE = 100


def watch(losses, norms=lambda step: 1.0, shuffled=True, patience=PATIENCE, rate=lambda step: 1e-3, **state):
    """The step of the alarm, if any, and the last sound step. The monitor goes through a checkpoint now and then."""
    monitor = LossMonitor(sound_step=0, uniform_loss=math.log(32_000), **state)
    for step, loss in enumerate(losses, 1):
        monitor.observe(step, loss, norms(step), rate(step), patience, shuffled)
        if monitor.alarm(patience, at_the_end=step == len(losses)):
            return step, monitor.sound_step
        if step % 37 == 0:
            monitor = LossMonitor.model_validate_json(monitor.model_dump_json())
    return None, monitor.sound_step


def healthy(steps, noise=0.03, seed=0):
    rng = random.Random(seed)
    return [(2 + 8.4 * math.exp(-step / 40)) * rng.lognormvariate(0, noise) for step in range(steps)]


def drawn(draw, steps=3000):
    rng = random.Random(0)
    return [draw(rng, step) for step in range(steps)]


HEALTHY = {
    "plain": healthy(1000),
    "tiny batches": drawn(lambda rng, _: rng.expovariate(1 / 1.5)),
    "easy and hard samples": drawn(lambda rng, _: rng.choice([0.01, 3.0])),
    "memorised": drawn(lambda rng, step: 2 * math.exp(-step / 50) + 0.5 * (rng.random() < 0.01)),
    "after an extension": [2 + 18 * math.exp(-step / 300) for step in range(1000)],
    "one bad batch at the end": [*healthy(400), math.nan],
    "a short spike": [*healthy(400), 500, 90, 30, 9, 4, *healthy(600)[400:]],
    "a long spike": [*healthy(400), *(2 + 7 * math.exp(-step / 200) for step in range(1500))],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_alarm_and_stays_sound(name):
    losses = HEALTHY[name]
    alarm, sound_step = watch(losses, norms=lambda step: float(losses[step - 1] > 1e-6))
    assert alarm is None and sound_step > len(losses) - 200


@pytest.mark.parametrize(
    ("tail", "alarm"),
    [([118_153.0] * 300, 410), ([7.0] * 300, 500), ([30.0] * 3, 403), ([math.nan] * 2, 402)],
    ids=["runaway", "collapse", "at the end", "not finite at the end"],
)
def test_the_alarm_and_the_checkpoint_saved_just_as_it_went_bad(tail, alarm):
    """Step 401 has the first bad loss, so the weights of step 400 are ruined."""
    assert watch(healthy(400) + tail) == (alarm, 399)
    assert watch(healthy(400) + tail, patience=0) == (None, 399)


def test_a_dead_gradient():
    assert watch(healthy(500), norms=lambda step: float(step <= 400)) == (410, 399)


def test_a_slow_creep_is_not_taken_for_the_new_normal():
    losses = healthy(400) + [loss + step / 2000 for step, loss in enumerate(healthy(4400)[400:])]
    alarm, sound_step = watch(losses)
    assert alarm and 400 < sound_step < 400 + 0.3 * 2000


def test_a_run_that_was_stored_without_a_record():
    assert watch([118_153.0] * 20, starts_trained=True) == (10, 0)
    assert watch([2.0] * 3 + [7.0] * 300, starts_trained=True)[1] == 2


def test_harder_data_raises_no_alarm():
    assert watch(healthy(400) + [5.0] * 300, shuffled=False)[0] is None


def test_a_stage_that_is_ruined_at_once_is_compared_with_its_first_loss():
    rng = random.Random(0)
    alarm, sound_step = watch([1.15, 9, 14, 7, 5, 4, *(rng.gauss(3, 0.15) for _ in range(250))])
    assert alarm and sound_step < 50
    warmed_up_again = [1.2 + 0.6 * min(step / 50, 1) * math.exp(-step / 2000) for step in range(1000)]
    assert watch(warmed_up_again)[0] is None


def test_one_easy_batch_at_the_start_of_a_warm_up_does_not_set_the_level():
    losses = [0.02, *drawn(lambda rng, step: rng.gauss(5.9 - step / 500, 0.2), 300)]
    assert watch(losses, rate=lambda step: 3e-6 * min(step, 100), starts_trained=True) == (None, 300)
    assert watch(losses, rate=lambda step: 0.1, starts_trained=True)[0]  # At this rate, one step can ruin the weights.


def test_a_loss_that_stays_a_little_high_raises_a_doubt_and_no_alarm():
    monitor = LossMonitor(sound_step=0, uniform_loss=math.log(32_000))
    for step, loss in enumerate(healthy(400) + [2.9] * 100, 1):
        assert not monitor.doubt
        monitor.observe(step, loss, 1.0, 1e-3, PATIENCE, True)
    assert not monitor.alarm(PATIENCE, at_the_end=True)
    (warning,) = divergence_warnings({"monitor": monitor.model_dump()}, Path("step-000500"))
    assert "has not come back down since step 399: it is 2.90" in warning


def test_other_data_after_the_first_bad_steps_does_not_make_their_loss_the_level():
    monitor = LossMonitor(sound_step=0, uniform_loss=math.log(32_000))
    for step, loss in enumerate([*healthy(400), 9.0, 9.0], 1):
        monitor.observe(step, loss, 1.0, 1e-3, PATIENCE, True)
    monitor = monitor.for_other_data()
    for step in range(403, 503):
        monitor.observe(step, 9.0, 1.0, 1e-3, PATIENCE, True)
    assert monitor.alarm(PATIENCE, at_the_end=False) and monitor.sound_step == 399
