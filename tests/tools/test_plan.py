import json
import subprocess
import sys

import pytest

from benchmarks.blend import write_skewed
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.plan import plan


@pytest.fixture
def answer(capsys):
    def ask(config, overrides, ranks, hardware="h100", search=False, as_json=True, rehearse=False):
        plan(config, overrides, ranks, hardware, search, as_json, rehearse)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return ask


def planned_without_torch(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ithaca.tools", "plan", *arguments, "--json"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not [line for line in done.stderr.splitlines() if line.endswith(" torch")]
    return json.loads(done.stdout)


def test_real_documents_change_the_speed_and_the_traffic_and_never_the_memory(answer, tmp_path):
    write_skewed(tmp_path / "web", 10**8)
    found = planned_without_torch("llama3.1-8b-128k", f"data.train={tmp_path}/web")
    worst = answer("llama3.1-8b-128k", [], None)
    assert found["documents"]["in_a_sample"] == pytest.approx(64, rel=0.2)
    assert found["tokens_per_s"] > 1.5 * worst["tokens_per_s"]
    assert found["traffic"]["sp"]["bytes"] < 0.6 * worst["traffic"]["sp"]["bytes"]
    assert all(found[key] == worst[key] for key in ("memory", "parallel", "memory_bytes", "host_memory_bytes"))


def test_a_plan_needs_neither_torch_nor_data():
    found = planned_without_torch("llama3.1-8b", "data.train=missing", "parallel.tp=2", "--ranks", "16")
    assert (found["parallel"]["tp"], found["dp"], found["fits"]) == (2, 8, True)
    assert "one document, since the data could not be sampled" in found["documents"]["assumed"]
    assert found["peak_memory_bytes"] == sum(found["memory_bytes"].values())
    assert found["memory_bytes"]["optimizer"] == pytest.approx(8 * 8_030_261_248 / 16, rel=1e-4)
    assert found["checkpoint_bytes"] == 12 * 8_030_261_248
    assert {axis: way["link"] for axis, way in found["traffic"].items()} == {"tp": "node", "fsdp": "network"}


def test_mfu_and_days_follow_from_the_rate(answer):
    found = answer("llama3.1-8b-8k", [], None)
    flops_a_token = 6 * 7_504_658_432 + 6 * 32 * 32 * 128 * 8192
    assert found["mfu"] == pytest.approx(found["tokens_per_s"] / 8 * flops_a_token / 989e12, rel=1e-3)
    assert found["days"] == pytest.approx(160e9 / found["tokens_per_s"] / 86400, rel=1e-3)
    assert 0.58 < found["mfu"] < 0.66  # Matmuls and attention alone would give the upper figure.


@pytest.mark.parametrize(
    ("preset", "keys", "ranks"),
    [
        ("qwen3-4b", ["data.seq_len=256K"], 4),
        ("qwen2.5-72b", ["data.seq_len=128K"], 64),
        ("llama3.1-8b", ["data.seq_len=1M"], 8),
        ("llama3.1-70b-8k", ["train.global_batch_tokens=16M", "parallel.pp=2", "parallel.pp_layers=[41,39]"], 4096),
    ],
)
def test_the_search_fits_and_its_overrides_give_its_plan(answer, preset, keys, ranks):
    found = answer(preset, keys, ranks, search=True)
    assert found["fits"]
    rates = [entry["tokens_per_s"] for entry in found["ranked"]]
    assert rates == sorted(rates, reverse=True)
    for entry in [found, *found["ranked"]]:
        pasted = answer(preset, keys + entry["overrides"], ranks)
        assert pasted == {key: entry[key] for key in pasted}
    assert answer(preset, keys[: 1 - (ranks > 64)] + found["longest_context_overrides"], ranks)["fits"]


def test_when_nothing_fits_it_says_what_would(answer):
    keys = ["data.seq_len=16M"]
    assert "Add --search" in answer("llama3.1-8b", keys, 8, as_json=False)
    found = answer("llama3.1-8b", keys, 8, search=True)
    assert (found["fits"], found["ranked"]) == (False, [])
    assert answer("llama3.1-8b", keys + found["ranks_that_fit_overrides"], found["ranks_that_fit"])["fits"]
    assert answer("llama3.1-8b", found["longest_context_overrides"], 8)["fits"]
    text = answer("llama3.1-8b", keys, 8, search=True, as_json=False)
    for words in ("estimate", "It does not fit", "longest context", f"would fit on {found['ranks_that_fit']} ranks"):
        assert words in text


def test_a_rehearsal_is_reported(answer):
    keys = ["train.device=cpu", "parallel.sp=2", "data.seq_len=8K"]
    found = answer("tiny", keys, 8, rehearse=True)["rehearsal"]
    assert found["kind"] == "trace"
    assert found["tensor_bytes"] == pytest.approx(found["estimated_tensor_bytes"], rel=0.1)
    assert "cannot see compiled fusion" in answer("tiny", keys, 8, rehearse=True, as_json=False)


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [([], 0, "1 to 1,048,576 ranks"), (["parallel.tp=4"], 6, "multiple of 4"), (["parallel.pp=4"], 4, "stages")],
)
def test_what_cannot_run_is_refused(answer, keys, ranks, message):
    with pytest.raises(Refusal, match=message):
        answer("tiny", keys, ranks)
