"""The charts, and what the eye can tell from them."""

import io
from itertools import pairwise
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from ithaca.engine.watch.scores import write_scores
from tests.tools.ui.browser.site import MARKUP, expect
from tests.tools.ui.helpers import by_layer, lines, make_run, overflowed, write_rows

pytestmark = pytest.mark.slow


def test_equal_curves_are_all_seen_and_stay_overlaid_after_a_reload(site, page):
    for name in "abc":
        make_run(site.runs / name, 10, saved=0)
    site.open("runs/a")
    for name in "bc":
        page.get_by_label(f"Overlay {name}").check()
    page.get_by_label("Log scale").check()
    page.reload()
    expect(page.locator("#chart-loss .js-line")).to_have_count(3)
    assert page.evaluate("document.getElementById('chart-loss').layout.yaxis.type") == "log"
    pixels = np.asarray(Image.open(io.BytesIO(page.locator("#chart-loss").screenshot())).convert("RGB"), int)
    for colour in (0x25, 0x63, 0xEB), (0xE8, 0x73, 0x0C), (0x0D, 0x94, 0x88):
        assert (np.abs(pixels - colour).max(-1) < 40).sum() > 100, colour


@pytest.mark.parametrize(("low", "high"), [(2.41, 2.47), (1.1, 11), (0.3, 900), (1e-5, 1e12)])
def test_the_log_scales_labels_do_not_collide(site, page, low, high):
    values = enumerate(np.geomspace(high, low, 20).tolist(), 1)
    write_rows(make_run(site.runs / "run"), {step: {"grad_norm": value} for step, value in values})
    site.open("runs/run", log="1")
    expect((labels := page.locator("#chart-grad_norm .ytick text")).nth(1)).to_be_visible()
    boxes, edge = [label.bounding_box() for label in labels.all()], page.locator("#chart-grad_norm").bounding_box()
    assert all(lower["y"] >= upper["y"] + upper["height"] for lower, upper in pairwise(boxes))
    assert all(box["x"] >= edge["x"] for box in boxes)
    assert all(0.9 * low <= float(text.replace("−", "-")) <= 1.1 * high for text in labels.all_text_contents())


def test_experts_have_charts_and_a_heat_map(site, page):
    make_run(site.runs / "dense", 5)
    routing = {"experts/load": 1.5, "experts/worst_rank_share": 0.6, "experts/dead": 0, "loss/balance": 0.01}
    loads = {f"experts/load/{layer}": 1 + layer / 2 for layer in range(2)}
    write_rows(make_run(site.runs / "routed"), {step: routing | loads | by_layer(step, 2) for step in range(1, 6)})
    site.open("runs/routed", statistic="expert_load")
    for key in routing:
        assert site.traces(key)[0]["y"] == [routing[key]] * 5
    expect(page.locator("#layer-map g.ytick")).to_have_text(["0", "1"])
    site.open("runs/dense")
    expect(page.get_by_text("Busiest expert over the mean")).to_be_hidden()


def test_benchmark_scores_appear_even_after_the_run_has_ended(site, page):
    run = make_run(site.runs / "run", 10)
    write_scores(run, 5, {"eval/piqa/acc": 0.5, "eval/piqa/acc_norm": 0.25, "eval/piqa/perplexity": 300}, {})
    site.open("runs/run")
    assert [(trace["name"], trace["y"]) for trace in site.traces("eval/piqa")] == [("acc", [0.5]), ("acc_norm", [0.25])]
    assert site.traces("eval/piqa/perplexity")[0]["y"] == [300]
    write_scores(run, 10, {"eval/piqa/acc": 0.75} | {f"eval/mmlu_{n}/acc": n / 100 for n in range(20)}, {})
    page.get_by_label("Another benchmark").select_option("mmlu_19")
    assert site.traces("eval/mmlu_19")[0]["y"] == [0.19]
    assert site.traces("eval/piqa")[0] == {"name": "acc", "x": [5, 10], "y": [0.5, 0.75]}


def test_markup_in_names_and_logs_is_shown_as_text(site, page):
    make_run(site.runs / "plain", 5)
    run = make_run(site.runs / MARKUP)
    (run / "metrics.jsonl").write_text(lines(range(1, 6), **{"valid_loss": 2, f"valid_loss/{MARKUP}": 2}))
    (run / "ui").mkdir()
    (run / "ui/train.log").write_text(f"error: {MARKUP}\n")
    site.open(f"runs/{quote(MARKUP)}")
    for part in ("#run-name", "#run-list li.current b", "#run-error", "#chart-valid_loss .legendtext"):
        expect(page.locator(part)).to_have_text(MARKUP)
    expect(page.locator("#log")).to_have_text(f"error: {MARKUP}")
    page.get_by_label("Overlay plain").check()
    expect(page.locator("#legend")).to_contain_text(f"{MARKUP}plain")
    expect(page.locator("#chart-loss .js-line")).to_have_count(2)
    page.locator("#chart-loss .point").nth(2).hover(force=True)
    expect(page.locator("#chart-loss .hoverlayer")).to_contain_text(f"{MARKUP}, validation")
    assert page.locator("img").count() == 0 and page.title() == "Ithaca"


def test_a_bad_layer_and_an_overflow_show_in_the_heat_map(site, page):
    def point_at(column, row):
        page.locator("#layer-map").scroll_into_view_if_needed()
        box = page.locator("#layer-map .hm image").first.bounding_box()
        columns, rows = page.evaluate("({ z } = document.getElementById('layer-map').data[0], [z[0].length, z.length])")
        x, y = box["x"] + box["width"] * (column + 0.5) / columns, box["y"] + box["height"] * (1 - (row + 0.5) / rows)
        page.mouse.move(x, y, steps=3)

    make_run(site.runs / "plain", 5)
    rows = {step: by_layer(step) | {f"train_loss/{MARKUP}": 2.0} for step in range(10, 101, 10)}
    write_rows(make_run(site.runs / "deep"), rows | {55: overflowed(55)})
    hover, ticks = page.locator("#layer-map .hoverlayer"), page.locator("#layer-map g.xtick")
    site.open("runs/deep")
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
    page.reload()
    expect(page.get_by_label("Statistic")).to_have_value("activation_max")
    point_at(1, 50)
    page.mouse.down()
    point_at(3, 50)
    page.mouse.up()
    expect(ticks).to_have_text(["20", "30", "40"])
    page.reload()
    expect(ticks).to_have_text(["20", "30", "40"])
    page.get_by_role("button", name="All steps").click()
    expect(ticks.first).to_have_text("10")
    page.get_by_label("Statistic").select_option("train_loss")
    expect(page.locator("#layer-map g.ytick", has_text=MARKUP)).to_have_count(1)
    site.open("runs/plain")
    expect(page.locator("#layers")).to_be_hidden()
