"""Runs that the page downloads, launches, stops and resumes really train."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ithaca.engine.config.difference import differences
from ithaca.engine.config.load import load_config
from tests.tools.ui.browser.site import expect, rows
from tests.tools.ui.helpers import SMALL, server

pytestmark = pytest.mark.slow
QUICK = {"preset": "tiny", "seq_len": "32", "ranks": "1", "data": "text.txt"}


def curve_passes(page, step):
    """Waits for the loss chart to go beyond a step, and gives its last one."""
    last = "document.getElementById('chart-loss')?.data?.[0]?.x.at(-1)"
    return page.wait_for_function(f"(step) => {last} > step && {last}", arg=step, polling=250).json_value()


def test_a_downloaded_yaml_trains_as_shown_and_is_then_resumed_and_rolled_back(site, page):
    run, keys = site.runs / "mine", f"{SMALL} train.steps=6 checkpoint.every=2"
    site.open("plan", **QUICK | {"ranks": "2", "name": "mine", "overrides": keys})
    site.pick("tp2")
    command = [sys.executable, "-m", "ithaca.tools", "train", str(downloaded := site.download()), "--nproc=2"]
    output = subprocess.run(command, cwd=site.project, check=True, capture_output=True, text=True).stdout
    assert re.search(r"layout +tp2", output) and [row["tokens"] for row in rows(run)] == [64 * n for n in range(1, 7)]
    shown, trained = (load_config(path).model_dump(mode="json") for path in (downloaded, run / "config.yaml"))
    assert not differences(shown, trained)
    page.get_by_role("link", name="Runs").click()
    site.in_state("finished")

    site.button("Resume").click()
    site.shows("dialog .problem", "give a higher train.steps")
    assert site.button("Resume").is_disabled()
    page.locator("dialog [name=ranks]").fill("1")
    site.resume(refused := "train.steps=8 parallel.tp=1 model.hidden_size=64")  # Only the job can find its fault.
    site.shows("#run-error", re.compile("A later start trained nothing: .*hidden_size", re.DOTALL))
    site.in_state("finished")
    page.reload()
    site.button("Resume").click()
    expect(page.locator("dialog textarea")).to_have_value(refused)
    expect(page.locator("dialog [name=ranks]")).to_have_value("1")
    site.button("Cancel").click()

    for rate in 1e-4, 2e-4:  # The second rollback goes to the same step.
        page.locator("#checkpoints tr", has=page.get_by_text("4", exact=True)).get_by_text("Go back").click()
        typed = page.locator("dialog textarea").input_value()
        site.shows("#resumption", "goes on from step 4, until step 6")
        site.resume(f"{typed} parallel.tp=1 optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.lr={rate}")
        site.in_state("finished")
        assert [row["lr"] for row in rows(run)[4:]] == [rate, rate] and page.locator("#run-error").is_hidden()


def test_a_run_outlives_its_server_and_is_stopped_by_the_next(site, page):
    run = site.runs / "first"
    with server("runs", site.project) as (process, address):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{43}", address)
        assert urlsplit(address).query[6:] not in Path(f"/proc/{process.pid}/cmdline").read_text()
        site.address, shared = address, site.address
        site.open("plan", **QUICK, name="first", overrides=f"{SMALL} train.steps=1M checkpoint.every=1M")
        downloaded = site.download()
        site.button("Launch").click()
        site.in_state("running")
        assert (run / "ui/config.yaml").read_text() == downloaded.read_text()
        seen = curve_passes(page, curve_passes(page, 0))
        os.killpg(process.pid, signal.SIGKILL)
    page.goto(shared)
    site.button("Save and stop").click()
    site.in_state("paused")
    stopped = int(next((run / "checkpoints").glob("step-*")).name[5:])
    assert stopped > seen and page.locator("#log-note").is_hidden()
    expect(page.locator("#checkpoints td").first).to_have_text(f"{stopped:,}")
    site.shows("#log", f"Saved and stopped after step {stopped}")


def test_a_recipe_is_planned_launched_watched_and_resumed(site, page):
    (site.project / "recipe.yaml").write_text(
        "extends: tiny\ndata: {seq_len: 32}\ncheckpoint: {dir: saves}\nstages:\n"
        "  - {name: base, train.steps: 4}\n"
        "  - {name: long, data.seq_len: 64, train.steps: 6, run.stop_at_step: 2, log.layers_every: 1}\n"
    )
    site.open("plan", preset="yaml", file="recipe.yaml", ranks="1", data="text.txt", overrides=SMALL)
    expect(page.locator("#stage-plans tbody td:nth-child(3)")).to_have_text(["32", "64"])
    page.get_by_label("long").check()
    site.shows("#estimate", "6 steps")
    assert [config.data.seq_len for config in site.downloaded().stages.values()] == [32, 64]
    site.button("Launch").click()
    site.shows("#run-figures", "Step6 of 10Last saved6")
    site.in_state("paused")
    expect(page.locator("#run-stages .pill")).to_have_text(["finished", "paused"])
    expect(page.locator("#run-list b")).to_have_text(["recipe", "recipe/base", "recipe/long"])

    site.button("Resume").click()
    site.shows("#resumption", "The stage long goes on from step 2, until step 6")
    site.resume("stages.long.train.steps=7")
    site.in_state("finished")
    assert curve_passes(page, 10) == 11
    trained = [row["loss"] for stage in ("base", "long") for row in rows(site.runs / "recipe" / stage)]
    assert site.traces("loss")[0]["y"] == pytest.approx(trained, rel=1e-6)
    expect(page.locator("#chart-loss .annotation")).to_have_text(["base", "long"])
    expect(page.locator("#layer-map g.xtick").first).to_have_text("5")
    page.locator("#run-stages").get_by_text("long").click()
    site.shows("#recipe", "A stage of recipe")
    assert page.locator("#resume").is_hidden()
