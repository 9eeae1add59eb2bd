import pytest

from ithaca.engine.doctor.hardware_file import check_target, write_hardware
from ithaca.engine.plan.hardware import load_hardware
from ithaca.parallel_state.errors import Refusal
from tests.engine.doctor.jobs import change, healthy


def loaded(tmp_path, facts):
    write_hardware(tmp_path / "site.yaml", facts)
    return load_hardware(str(tmp_path / "site.yaml"))


def test_the_planner_gets_the_measured_rates_and_the_makers_peak(tmp_path):
    facts = healthy(3, 4)
    change(facts, 5, "machine", memory_bytes=40 * 2**30)
    facts[6].rates.update({"bf16 matmuls": 1, "fp32 matmuls": 1})
    found = loaded(tmp_path, facts)
    assert (found.bf16_tflops, found.memory_gib, found.host_memory_gib, found.devices_per_node) == (989, 40, 1024, 4)
    assert found.bf16_tflops * found.matmul_efficiency == pytest.approx(700, rel=1e-3)
    assert found.bf16_tflops * found.attention_efficiency == pytest.approx(600, rel=1e-3)
    links = found.node_link_gb_per_s, found.network_gb_per_s, found.host_link_gb_per_s
    assert [rate * found.link_efficiency for rate in links] == [360, 45, 25]


def test_one_unknown_gpu_is_its_own_peak_and_its_links_are_marked_as_unmeasured(tmp_path):
    found, typical = loaded(tmp_path, healthy(1, 1, "A New GPU")), load_hardware("h100")
    assert (found.bf16_tflops, found.matmul_efficiency) == (686, 1)
    assert found.network_gb_per_s * found.link_efficiency == typical.network_gb_per_s * typical.link_efficiency
    marked = [
        line.split(":")[0] for line in (tmp_path / "site.yaml").read_text().splitlines() if "not measured" in line
    ]
    assert marked == ["devices_per_node", "node_link_gb_per_s", "network_gb_per_s"]


def test_only_the_doctors_own_file_is_replaced(tmp_path):
    check_target(tmp_path / "new/site.yaml")
    write_hardware(tmp_path / "new/site.yaml", healthy(1, 1))
    check_target(tmp_path / "new/site.yaml")
    (tmp_path / "config.yaml").write_text("extends: tiny\n")
    for name, why in {"config.yaml": "did not write it", "new": "did not write it", "config.yaml/x": "cannot"}.items():
        with pytest.raises(Refusal, match=why):
            check_target(tmp_path / name)
    assert (tmp_path / "config.yaml").read_text() == "extends: tiny\n"
