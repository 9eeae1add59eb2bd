"""What the plan shows is what it launches, and no choice is lost or leads nowhere."""

import json
import re

import pytest

from tests.tools.ui.browser.site import expect
from tests.tools.ui.helpers import OWN_MODEL

pytestmark = pytest.mark.slow


def test_a_picked_layout_outlasts_typing_and_a_reload(site, page):
    site.open("plan", preset="tiny")
    site.pick("tp2")
    for name, text in (("seq_len", "512"), ("data", "text.txt"), ("name", "mine")):
        site.field(name).fill(text)
    site.field("overrides").press("Control+End")
    site.field("overrides").press_sequentially(" train.steps=77")
    site.field("where").select_option("local")
    for _ in range(2):
        site.shows("#estimate", "77 steps")
        expect(site.layouts().get_by_label("tp2", exact=True)).to_be_checked()
        config = site.downloaded()
        assert (config.parallel.tp, config.data.seq_len, config.train.steps) == (2, 512, 77)
        assert config.run.dir == str(site.runs / "mine") and config.data.train[0].path == "text.txt"
        page.get_by_role("link", name="Runs").click()
        page.reload()
        page.get_by_role("link", name="Plan", exact=True).click()
    assert site.download().read_text() == page.locator("#yaml pre").text_content()


def test_picking_a_layout_leaves_no_typed_override_without_effect(site, page):
    site.open("plan", preset="tiny", overrides="parallel.sp=2 optimizer.lr=1e-4 memory.mode=lean")
    site.pick("tp2")
    typed, config = site.field("overrides").input_value().split(), site.downloaded()
    assert {"parallel.tp=2", "optimizer.lr=1e-4", "memory.mode=lean"} <= set(typed) and "parallel.sp=2" not in typed
    assert (config.parallel.sp, config.parallel.tp, config.optimizer.lr, config.memory.mode) == (1, 2, 1e-4, "lean")
    page.go_back()
    expect(page.locator("#estimate h1")).to_have_text("sp2")


def test_commas_part_data_paths_unless_they_are_quoted(site):
    site.open("plan", preset="tiny", data="web, code,books 'a, b'")
    assert [source.path for source in site.downloaded().data.train] == ["web", "code", "books", "a, b"]


def test_another_model_keeps_the_typed_length_and_gpus(site, page):
    site.open("plan", preset="tiny")
    expect(site.field("seq_len")).to_have_attribute("placeholder", "256")
    site.field("seq_len").fill("2K")
    site.field("ranks").fill("4")
    site.field("preset").select_option("llama3.2-1b-8k")
    config = site.downloaded()
    assert (config.model.hidden_size, config.data.seq_len, config.slurm.ranks) == (2048, 2048, 4)
    expect(page.locator("#picture .rank")).to_have_count(4)
    site.shows("#estimate .facts", re.compile(r"FailuresOne every [\d.,]+ days.*To book.* GPU-hours, of which [\d.]+%"))


def test_the_place_to_run_follows_the_hardware_until_it_is_chosen(site, page):
    # As on a login node. Nothing is launched.
    page.route("**/api/options*", lambda route: route.fulfill(json=route.fetch().json() | {"slurm": True}))
    site.open("plan", preset="tiny", hardware="a100", ranks="1")
    expect(site.field("where")).to_have_value("slurm")
    site.field("hardware").select_option("cpu")
    expect(site.field("where")).to_have_value("local")
    site.field("where").select_option("slurm")
    page.reload()
    expect(site.field("where")).to_have_value("slurm")


def test_any_length_can_be_planned(site, page):
    site.open("plan")
    for typed, length, batch in (("96K", 98304, 21), ("131,072", 131072, 16)):
        site.field("seq_len").fill(typed)
        config = site.downloaded()
        assert (config.data.seq_len, config.train.global_batch) == (length, batch)
        assert page.get_by_text("A step has 2,064,384 tokens instead of 2,097,152").count() == (typed == "96K")
    site.layouts()
    longest = page.locator("#layouts button").inner_text()
    page.locator("#layouts button").click()
    assert site.downloaded().data.seq_len == int(longest.replace(",", "")) > 131072
    expect(page.locator("#estimate .pill")).to_have_text("Fits")


def test_a_layout_that_would_idle_ranks_is_not_preselected(site, page):
    site.open("plan", preset="llama3.1-8b-128k", ranks="16", overrides="train.global_batch=1")  # Its sp8 leaves dp2.
    rows = site.layouts()
    speeds = [int(text.replace(",", "")) for text in rows.locator("td:nth-child(4)").all_inner_texts()]
    assert speeds == sorted(speeds, reverse=True) and speeds[0] > 1.5 * speeds[-1]
    expect(rows.first.get_by_role("radio")).to_be_checked()
    expect(rows.last).to_contain_text("sp8 × dp2as configured")
    site.shows("#estimate", "would leave ranks idle, so the fastest is picked")
    assert site.downloaded().parallel.layout(16).size("dp", "replicas") == 1
    site.pick("sp8 × dp2")
    site.shows("#estimate", "50% of the work is padding")


def test_the_verdict_and_the_list_of_layouts_agree(site, page):
    site.open("plan", preset="llama3.2-1b-8k", ranks="2", overrides="slurm.save_s=1 train.global_batch=65536")
    site.layouts()
    expect(page.locator("#estimate .pill")).to_have_text("Too slow to save on Slurm")
    site.shows("#layouts", "too long for a Slurm job to save")
    assert not re.search("No layout fits|--force", page.locator("#plans").inner_text())
    site.open("plan", preset="llama3.1-70b", ranks="1")
    expect(page.locator("#estimate .pill")).to_have_text("Does not fit")
    site.shows("#layouts", "No layout fits on one rank")
    expect(site.button("Launch")).to_be_disabled()


def test_host_memory_is_not_blamed_on_the_gpu(site, page):
    site.open("plan", preset="qwen2.5-7b-lora", overrides="slurm.memory=8G")
    expect(site.layouts().locator(".pill")).to_have_text("lacks host memory")
    expect(page.locator("#estimate .pill")).to_have_text("Lacks host memory")
    expect(page.locator("#plans .bad")).to_have_text(re.compile(r"A node needs [\d.]+ GiB of [0-8]\.\d GiB"))


def test_messages_have_the_pages_words(site, page):
    cases = [
        ({"ranks": "1.5"}, "ranks", "'1.5' is not a whole number from 1 to 16,384."),
        ({"seq_len": "-3"}, "seq_len", "'-3' is not a length"),
        ({"overrides": "optimizer.lr=fast"}, "overrides", "optimizer.lr must be a number"),
        ({"preset": "hf", "model": "./broken"}, "model", "hidden_size='wide': it must be"),
        ({"preset": "yaml", "file": "broken.yaml"}, "file", "broken.yaml, line 2"),
        ({"name": "../out"}, "name", "is not the name of a folder"),
    ]
    (site.project / "broken").mkdir()
    (site.project / "broken/config.json").write_text(json.dumps(OWN_MODEL | {"hidden_size": "wide"}))
    (site.project / "broken.yaml").write_text("extends: tiny\ntrain: {stepz: 1}")
    for state, field, words in cases:
        site.open("plan", **{"preset": "tiny"} | state)
        site.shows("#choices .problem", words)
        expect(site.field(field)).to_have_attribute("aria-invalid", "true")
        assert not re.search(r"Input should|override '|--[a-z]", page.locator("#plan").inner_text())
        assert page.locator("#plans").is_hidden() and site.button("Launch").is_disabled()
    site.open("plan", preset="tiny", hardware="h100", ranks="256", overrides="parallel.sp=1", where="local")
    site.button("Launch").click()
    expect(page.locator("#choices .problem")).to_have_text(re.compile("from 1 to 128. More need Slurm.$"))


def test_ones_own_model_and_yaml_can_be_chosen(site, page, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OWN_MODEL))
    site.open("plan", preset="tiny")
    site.field("preset").select_option(label="A Hugging Face model")
    site.field("model").fill(str(tmp_path))
    site.field("model").press("Enter")
    model = site.downloaded().model
    assert (model.hf, model.init, model.hidden_size) == (str(tmp_path), "pretrained", 48)

    (own := site.project / "my.yaml").write_text("extends: tiny\ntrain: {steps: 123}")
    site.field("preset").select_option(label="A YAML file")
    site.field("file").fill("my.yaml")
    site.field("file").press("Enter")
    site.shows("#estimate", "123 steps")
    own.write_text("extends: tiny\ntrain: {steps: 456}")  # The page no longer shows what the file says.
    site.button("Launch").click()
    site.shows("#choices .problem", "changed after it was planned")
    site.shows("#estimate", "456 steps")
    assert not (site.runs / "my").exists()


def test_experts_are_shown_in_a_plan(site, page):
    site.open("plan", preset="tiny-moe")
    site.pick("dp2 with ep2")
    site.button("ep 2").click()
    page.reload()
    site.shows("#picture", "A rank's bars are its tokens and its experts")
    site.shows("#picture .holdings", "Experts of a layer8 of 16")
    assert site.downloaded().parallel.ep == 2
