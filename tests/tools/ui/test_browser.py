"""The page in a real Chromium, against `ithaca ui` itself."""

import json
import os
import re
import signal
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest

from ithaca.engine.checkpoint import holder
from ithaca.engine.config.load import load_config
from tests.tools.ui.helpers import (
    BROWSER_FLAGS,
    SMALL,
    by_layer,
    find_browser,
    lines,
    make_run,
    overflowed,
    server,
    write_rows,
)

playwright = pytest.importorskip("playwright.sync_api", reason="the browser's tests need playwright")
expect = playwright.expect
PATIENCE_MS = 120_000
MARKUP = """<img src=x onerror="document.title='run'"><b>&amp;%{x}"""


@pytest.fixture
def page():
    if not (browser := find_browser()):
        pytest.skip("there is no Chromium on PATH: apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=BROWSER_FLAGS).new_page()
        page.set_default_timeout(PATIENCE_MS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and faults.append(request))
        yield page
        assert not faults


def curve_passes(page, step):
    """Waits for the loss chart to go beyond a step, and gives its last one."""
    last = "document.getElementById('chart-loss').data?.[0]?.x.at(-1)"
    return page.wait_for_function(f"(step) => {last} > step && {last}", arg=step, polling=250).json_value()


def end_job(run):
    if (path := run / "ui/launch.json").exists() and holder.is_alive(record := json.loads(path.read_text()), run):
        os.kill(record["pid"], signal.SIGKILL)


@pytest.mark.slow
def test_plan_launch_watch_stop_and_resume(page, tmp_path, request):
    run, state = tmp_path / "runs/first", page.locator("#run-state")
    request.addfinalizer(lambda: end_job(run))
    (tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    with server("runs", tmp_path) as (process, address):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{43}", address)
        assert urlsplit(address).query[6:] not in Path(f"/proc/{process.pid}/cmdline").read_text()
        page.goto(address)
        expect(page.locator("#picture .rank")).to_have_count(8)
        page.get_by_label("Model or recipe").select_option("tiny")
        page.locator("#choices [name=ranks]").fill("1")
        page.get_by_label("Context length").fill("short")
        expect(page.locator("#choices .problem")).to_contain_text("data.seq_len")
        page.get_by_label("Context length").fill("32")
        page.get_by_label("Training data").fill("text.txt")
        page.locator("#choices textarea").fill(f"{SMALL} train.steps=1M checkpoint.every=1M")
        expect(page.locator("#estimate")).to_contain_text("1,000,000 steps")
        expect(page.locator("#layouts tbody")).to_contain_text("as configured")
        page.get_by_label("Run name").fill("first")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download YAML").click()
        assert load_config(download.value.path()).run.dir == str(run)

        page.get_by_role("button", name="Launch").click()
        expect(state).to_have_text("running")
        seen = curve_passes(page, curve_passes(page, 0))
        os.killpg(process.pid, signal.SIGKILL)
    with server("runs", tmp_path) as (_, address):  # the run has outlived its server
        page.goto(address)
        expect(state).to_have_text("running")
        page.get_by_role("button", name="Save and stop").click()
        expect(state).to_have_text("paused")
        stopped = int(next((run / "checkpoints").glob("step-*")).name[5:])
        assert stopped > seen
        expect(page.locator("#checkpoints td").first).to_have_text(f"{stopped:,}")
        expect(page.locator("#log")).to_contain_text(f"Saved and stopped after step {stopped}")

        page.locator("#resume").click()
        page.locator("dialog textarea").fill(f"train.steps={stopped + 5}")
        page.locator("dialog").get_by_role("button", name="Resume").click()
        expect(state).to_have_text("finished")
        assert curve_passes(page, stopped + 4) == stopped + 5
        expect(page.locator("#legend")).to_contain_text("restart")
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, stopped + 6))


def test_a_reloaded_page_keeps_the_chosen_place_to_run(page, tmp_path):
    with server(tmp_path) as (_, address):
        page.goto(address)
        # As on a login node. Nothing is launched.
        page.route("**/api/options*", lambda route: route.fulfill(json=route.fetch().json() | {"slurm": True}))
        page.reload()
        where, hardware = page.locator("#launch [name=where]"), page.locator("#choices [name=hardware]")
        expect(where).to_have_value("slurm")
        hardware.select_option("cpu")
        expect(where).to_have_value("local")
        hardware.select_option("a100")
        expect(where).to_have_value("slurm")
        where.select_option("local")
        page.get_by_label("Model or recipe").select_option("qwen2.5-7b-qlora")
        expect(where).to_have_value("local")


def test_experts_are_shown_in_a_plan_and_in_a_run(page, tmp_path):
    make_run(tmp_path / "dense", 5)
    routing = {"experts/load": 1.5, "experts/worst_rank_share": 0.6, "experts/dead": 0}
    (make_run(tmp_path / "routed") / "metrics.jsonl").write_text(lines(range(1, 6), **routing))
    with server(tmp_path) as (_, address):
        page.goto(f"{address}#runs/dense")
        expect(page.locator("#chart-loss .js-line")).to_have_count(1)
        expect(page.get_by_text("Busiest expert over the mean")).to_be_hidden()
        page.goto(f"{address}#runs/routed")
        for key in routing:
            expect(page.locator(f"[id='chart-{key}'] .js-line")).to_have_count(1)
        page.goto(f"{address}#plan")
        page.get_by_label("Model or recipe").select_option("tiny-moe")
        page.locator("#choices textarea").fill("parallel.ep=2")
        expect(page.locator("#estimate h1")).to_have_text("dp2 with ep2")
        expect(page.locator("#picture .holdings")).to_contain_text("Experts of a layer8 of 16")


def test_markup_in_names_and_logs_is_shown_as_text(page, tmp_path):
    make_run(tmp_path / "plain", 5)
    run = make_run(tmp_path / MARKUP)
    (run / "metrics.jsonl").write_text(lines(range(1, 6), **{"valid_loss": 2, f"valid_loss/{MARKUP}": 2}))
    (run / "ui").mkdir()
    (run / "ui/train.log").write_text(f"error: {MARKUP}\n")
    with server(tmp_path) as (_, address):
        page.goto(f"{address}#runs/{quote(MARKUP)}")
        for part in ("#run-name", "#run-list li.current b", "#run-error", "#chart-valid_loss .legendtext"):
            expect(page.locator(part)).to_have_text(MARKUP)
        expect(page.locator("#log")).to_have_text(f"error: {MARKUP}")
        page.get_by_label("Overlay plain").check()
        expect(page.locator("#legend")).to_contain_text(f"{MARKUP}plain")
        expect(page.locator("#chart-loss .js-line")).to_have_count(2)
        page.locator("#chart-loss .point").nth(2).hover(force=True)
        expect(page.locator("#chart-loss .hoverlayer")).to_contain_text(f"{MARKUP}, validation")
        assert page.locator("img").count() == 0 and page.title() == "Ithaca"


def test_a_bad_layer_and_an_overflow_show_in_the_heat_map(page, tmp_path):
    def point_at(column, row):
        page.locator("#layer-map").scroll_into_view_if_needed()
        box = page.locator("#layer-map .hm image").first.bounding_box()
        columns, rows = page.evaluate("({ z } = document.getElementById('layer-map').data[0], [z[0].length, z.length])")
        x, y = box["x"] + box["width"] * (column + 0.5) / columns, box["y"] + box["height"] * (1 - (row + 0.5) / rows)
        page.mouse.move(x, y, steps=3)

    make_run(tmp_path / "plain", 5)
    rows = {step: by_layer(step) | {f"train_loss/{MARKUP}": 2.0} for step in range(10, 101, 10)}
    write_rows(make_run(tmp_path / "deep"), rows | {55: overflowed(55)})
    hover, ticks = page.locator("#layer-map .hoverlayer"), page.locator("#layer-map g.xtick")
    with server(tmp_path) as (_, address):
        page.goto(f"{address}#runs/deep")
        expect(page.locator("#layer-fault")).to_contain_text("step 55: grad_norm at embedding, 0-99, head")
        expect(page.locator("#chart-train_loss .scatterlayer .js-line")).to_have_count(3)
        expect(page.locator("#layer-map .point")).to_have_count(1)
        levels = page.evaluate("document.getElementById('layer-map').data[0].z.map((row) => row[0])")
        assert levels.index(max(levels)) == 62  # The embedding comes before layer 0.
        point_at(0, 62)
        expect(hover).to_have_text(f"{rows[10]['layers/grad_norm/61']:.4g}layer 61step 10")
        page.get_by_label("Statistic").select_option("activation_max")
        expect(page.locator("#layer-map g.ytick").first).to_have_text("0")
        point_at(5, 37)
        expect(hover).to_have_text("inflayer 37step 55, skipped")
        point_at(1, 50)
        page.mouse.down()
        point_at(3, 50)
        page.mouse.up()
        expect(ticks).to_have_text(["20", "30", "40"])
        page.get_by_role("button", name="All steps").click()
        expect(ticks.first).to_have_text("10")
        page.get_by_label("Statistic").select_option("train_loss")
        expect(page.locator("#layer-map g.ytick", has_text=MARKUP)).to_have_count(1)
        page.goto(f"{address}#runs/plain")
        expect(page.locator("#layers")).to_be_hidden()
