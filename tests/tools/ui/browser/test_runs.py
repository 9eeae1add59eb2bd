"""The page tells the truth about the run in its address, and its buttons act on no other."""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ithaca.engine.storage.checkpoints import LINK
from tests.tools.ui.browser.site import expect
from tests.tools.ui.helpers import make_run, server, write_lock

pytestmark = pytest.mark.slow
SHORT_PATIENCE = "{ const wait = AbortSignal.timeout.bind(AbortSignal); AbortSignal.timeout = (ms) => wait(ms / 4); }"
NO_BUTTONS = "#stop:visible, #resume:visible"


def write_log(run, text, age_s=0):
    (run / "ui").mkdir(exist_ok=True)
    (run / "ui/train.log").write_text(text)
    os.utime(run / "ui/train.log", (time.time() - age_s,) * 2)


def test_a_link_to_a_missing_run_shows_no_other(site, page):
    make_run(site.runs / "there", 5)
    site.open("runs/gone")
    site.shows("#no-run", "has no run 'gone'")
    expect(page.locator(NO_BUTTONS)).to_have_count(0)
    page.locator("#run-list a").click()
    site.in_state("paused")
    shutil.rmtree(site.runs / "there")
    site.shows("#no-run", "has no run 'there'")


def test_on_a_slow_link_no_button_is_left_from_the_run_before(site, page):
    make_run(site.runs / "one", 3)
    make_run(site.runs / "two", 7)
    site.open("runs/one")
    site.in_state("paused")
    held = []
    page.route("**/api/run?name=two*", lambda route: held.append(route))
    page.locator("#run-list a[title=two]").click()
    expect(page.locator("#no-run")).to_have_text("twoLoading…")
    assert page.locator(NO_BUTTONS).count() == 0
    page.unroute_all()
    site.open("runs/two", filter="tw")
    site.button("Resume").click()
    site.shows("dialog", "Resume two")
    site.shows("dialog", "goes on from step 7")
    site.open("runs/one")
    expect(page.locator("dialog")).to_be_hidden()


def test_odd_names_hide_nothing(site, page):
    names = ["50%", "a?b&c+d#e", "x/lr-1", "x/metrics.jsonl", "x/slurm"]
    for name in names:
        make_run(site.runs / name, 5)
    site.open("runs/50%")
    expect(page.locator("#run-name")).to_have_text("50%")
    expect(page.locator("#run-list b")).to_have_text(names)
    for name in names[1:]:
        page.locator("#run-list").get_by_title(name).click()
        expect(page.locator("#run-name")).to_have_text(name)


def test_a_run_is_paused_only_at_a_step_that_it_saved(site, page):
    write_lock(make_run(site.runs / "unsaved", 6, saved=0, overrides=["checkpoint.every=0"]), released=True)
    make_run(site.runs / "behind", 6, saved=4)
    for name, saved, start in (("unsaved", "nothing", "starts afresh"), ("behind", "4", "goes on from step 4")):
        site.open(f"runs/{name}")
        site.shows("#run-figures", f"Step6 of 10Last saved{saved}")
        site.in_state("stopped")
        site.button("Resume").click()
        site.shows("#resumption", start)


def test_checkpoints_in_checkpoint_dir_are_listed(site, page, tmp_path):
    shutil.copytree(Path(__file__).parents[3] / "engine/format_1/run/checkpoints", tmp_path / "saves")
    (make_run(site.runs / "run", 4, saved=0) / LINK).write_text(f"{tmp_path / 'saves'}\n")
    site.open("runs/run")
    site.in_state("paused")
    assert page.locator("#checkpoints td").all_inner_texts()[0:3:2] == ["4", "2"]  # These are its step and its ranks.


def test_the_log_of_an_earlier_start_is_marked(site, page):
    write_log(run := make_run(site.runs / "run", 5), "step 3\n", age_s=100)
    write_lock(run, age_s=101, released=True, since=time.time() - 200)
    site.open("runs/run")
    site.shows("#log", "step 3")
    assert page.locator("#log-note").is_hidden()
    write_lock(run, since=time.time() - 50)  # It has been resumed in a terminal.
    site.shows("#log-note", "Of an earlier start")
    write_lock(run, released=True, since=time.time() - 50)
    site.in_state("paused")
    assert page.locator("#log-note").is_visible()


def test_the_log_is_readable_and_keeps_a_selection(site, page):
    text = "".join(f"step {step} {'wide ' * 80}\n" for step in range(50))
    write_log(run := make_run(site.runs / "run", 5), text)
    site.open("runs/run")
    site.shows("#log", "step 49")
    size, hidden, width = page.evaluate(
        "[parseFloat(getComputedStyle(log).fontSize), log.scrollWidth - log.clientWidth, log.clientWidth]"
    )
    assert size >= 12 and hidden == 0 and width > 800
    page.evaluate("getSelection().setBaseAndExtent(log.firstChild, 0, log.firstChild, 6)")
    write_log(run, f"{text}step 50\n")
    site.shows("#log-note", "Held while you select")
    assert page.evaluate("`${getSelection()}`") == "step 0"
    page.locator("#run-name").click()
    site.shows("#log", "step 50")


def test_a_tab_that_loses_its_server_says_so_and_comes_back(site, page, browser):
    make_run(site.runs / "run", 5)
    site.open("plan", preset="tiny")
    site.layouts()
    browser.set_offline(True)
    try:
        site.shows("#offline", "The server does not answer")  # Nothing on this view has asked it anything.
        assert page.evaluate("plan.inert")
        site.open("plan", preset="tiny", overrides="train.steps=77")
    finally:
        browser.set_offline(False)
    site.shows("#estimate", "77 steps")
    expect(page.locator("#offline")).to_be_hidden()


def test_a_frozen_and_a_restarted_server_are_told_apart(site, page):
    run = make_run(site.runs / "run", 5)
    page.add_init_script(SHORT_PATIENCE)
    with server(site.runs) as (process, address):
        page.goto(f"{address}#runs/run")
        site.in_state("paused")
        process.send_signal(signal.SIGSTOP)  # A tunnel that has died is as silent.
        site.shows("#offline", "The server does not answer")
        with (run / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": 6, "loss": 1}) + "\n")
        process.send_signal(signal.SIGCONT)
        site.shows("#run-figures", "6 of 10")
        expect(page.locator("#offline")).to_be_hidden()
    with server(site.runs, port=urlsplit(address).port):
        site.shows("#offline", "The server was restarted")
        assert page.evaluate("runs.inert")
