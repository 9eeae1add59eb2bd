import pytest

from ithaca.engine.plan.hardware import built_in_names, host_memory_bytes, load_hardware
from ithaca.engine.watch.hardware import peak_flops
from ithaca.parallel_state.errors import Refusal

TEXT = "extends: h100\nmemory_gib: 93.6\nnetwork_gb_per_s: 12.5\n"


def test_the_built_in_machines_agree_with_what_a_run_reports_mfu_against():
    assert built_in_names() == ["a100", "a100-40gb", "cpu", "h100", "h200", "rtx4090"]
    for name in ("a100", "h100", "h200"):
        for dtype in ("bf16", "fp32"):
            assert load_hardware(name.upper()).peak_flops(dtype) == peak_flops(f"NVIDIA {name}", dtype)
    assert load_hardware("cpu").usable_bytes(2) == pytest.approx(0.45 * host_memory_bytes())


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-16"),
        TEXT.replace("h100", "H100").replace("12.5", "1.25e1").encode(),
    ],
)
def test_a_file_changes_a_built_in_machine(tmp_path, saved):
    (tmp_path / "site.yaml").write_bytes(saved)
    changes = {"name": "site", "memory_gib": 93.6, "network_gb_per_s": 12.5}
    assert load_hardware(str(tmp_path / "site.yaml")) == load_hardware("h100").model_copy(update=changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold `key: value` pairs"),
        ("extends: b200", "must be one of a100, a100-40gb, cpu, h100, h200"),
        ("extends: h100\nmemory_gb: 80", "line 2: unknown key 'memory_gb'; the keys are .*memory_gib"),
        ("extends: h100\nmemory_gib: 80GB", "memory_gib='80GB' should be a valid number"),
        ("extends: h100\nnetwork_gb_per_s: 0", "network_gb_per_s=0.* should be greater"),
        ("extends: h100\nmatmul_efficiency: 65", "matmul_efficiency=65.* should be less"),
        ("extends: h100\nmemory_gib: null", "memory_gib is missing"),
        ("extends: cpu\nmemory_gib: 8", "remove memory_gib"),
        ("memory_gib: 80", "fp32_tflops is missing"),
        ("memory_gib: !!python/object/apply:print [1]", "is not allowed"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(Refusal, match=f"site.yaml.*{message}"):
        load_hardware(str(tmp_path / "site.yaml"))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(Refusal, match="'h300' is neither a file nor one of a100, a100-40gb, cpu, h100, h200"):
        load_hardware("h300")


def test_an_efficiency_that_a_file_sets_holds_for_every_kernel_length_and_link(tmp_path):
    h100 = load_hardware("h100")
    assert h100.attention_flops("bf16", [100, 2**15, 2**20]) / 1e12 == pytest.approx([455, 477.5, 500], rel=1e-5)
    assert [h100.matmul_flops("fp8"), h100.link_bytes_per_s("node")] == pytest.approx([1300e12, 330e9], rel=1e-5)
    keys = "matmul_efficiency: 0.5\nattention_efficiency: 0.25\nlink_efficiency: 0.5"
    (tmp_path / "site.yaml").write_text(f"extends: h200\n{keys}")
    site = load_hardware(str(tmp_path / "site.yaml"))
    assert site.attention_flops("bf16", [100, 2**20], [True, False]).tolist() == [989e12 / 4] * 2
    assert [site.matmul_flops("fp8"), site.link_bytes_per_s("node")] == [1979e12 / 2, 450e9 / 2]
