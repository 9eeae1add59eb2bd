import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ithaca.engine.config.difference import differences
from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.environment import Environment, store_environment
from ithaca.engine.config.load import config_from_dict, load_config
from ithaca.engine.config.slurm import seconds_of
from ithaca.parallel_state.errors import Refusal


def test_values_stay_as_typed(write):
    text = (
        "extends: tiny\nslurm:\n  time: 12:00:00\n  account: 0123\n  memory: 500gb\n  hardware: H100\n"
        "  environment: {A: 010, B: no, C: 1e3, D: ''}\n  modules: cuda/12.10\n"
    )
    config = load_config(write(text), ["slurm.environment.E=a b", "slurm.environment.B=null"])
    slurm = config.slurm
    assert (slurm.time, slurm.account, slurm.memory, slurm.hardware) == ("12:00:00", "0123", "500G", "h100")
    assert slurm.environment == {"A": "010", "B": None, "C": "1e3", "D": "", "E": "a b"}
    assert slurm.modules == ["cuda/12.10"]
    config = store_environment(config)
    assert Environment.of(config.slurm, config.run.dir).variables == slurm.environment
    assert config_from_dict(yaml.safe_load(dump_config(config))) == config == load_config(write(dump_config(config)))


def test_a_time_that_another_yaml_reader_made_a_number_of_is_refused():
    with pytest.raises(Refusal, match="43200 may be minutes, or what a YAML tool made of 12:00:00"):
        config_from_dict(yaml.safe_load("extends: tiny\nslurm: {time: 12:00:00}"))


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_form_of_time_that_sbatch_documents(d, h, m, s):
    forms = {
        f"{m}": (0, 0, m, 0),
        f"{m}:{s}": (0, 0, m, s),
        f"{h}:{m:02}:{s:02}": (0, h, m, s),
        f"{d}-{h}": (d, h, 0, 0),
        f"{d}-{h}:{m}": (d, h, m, 0),
        f"{d}-{h:02}:{m:02}:{s:02}": (d, h, m, s),
    }
    for text, (days, hours, minutes, seconds) in forms.items():
        assert seconds_of(text) == ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["slurm.time=12h"], "'12h' is not a time limit"),
        (["slurm.time=10", "slurm.save_s=600"], "leaves nothing of time=10"),
        (["slurm.memory=lots"], "'lots' is not a size"),
        (['slurm.name="a\\nb"'], "one line of printable text"),
        (['slurm.environment.A="a\\nb"'], "one line of printable text"),
        (["slurm.environment={a b: 1}"], "entry 1 does not begin with a variable's name"),
        (["slurm.environment=[A=1]"], "takes `NAME: value` pairs"),
        (["slurm.directives=-q high"], "not one long option"),
        (["slurm.directives=--qos=high --exclusive"], "not one long option"),
        (["slurm.directives=--nodes=4"], "use slurm.nodes"),
    ],
)
def test_refusals(overrides, expected):
    with pytest.raises(Refusal, match=r"slurm") as refusal:
        load_config("tiny", overrides)
    assert expected in str(refusal.value)


@pytest.mark.parametrize(
    "given",
    [
        *("slurm.environment={A=made-up}", "slurm.environment={A:made-up}", "slurm.environment=[A=made-up]"),
        *("slurm.environment=A=made-up", "slurm.environment={A: made-up", "slurm.environment.A=!made-up"),
        *("slurm.environment={A: *made-up}", "slurm.environment.A=[made-up]", "slurm.environment.A={b: made-up}"),
        *("slurm.enviroment.A=made-up", "slurm.environment.A:made-up", "slurm.environment.A-1=made-up"),
        *("slurm={nodes: 0, environment: {A: made-up}}", "slurm.container=oras://me:made-up@registry/image"),
        "slurm.directives=--export=A=made-up --exclusive",
        "slurm:\n  environment: {A: made-up\n",
        "slurm:\n  environment:\n    A: made-up: b\n",
        "slurm:\n  name:\n    environment: {A: made-up}\n",
        "slurm:\n- environment: {A: made-up}\n",
    ],
)
def test_no_refusal_shows_a_secret(write, given):
    with pytest.raises(Refusal) as refusal:
        load_config(write(f"extends: tiny\n{given}")) if "\n" in given else load_config("tiny", [given])
    assert "made-up" not in str(refusal.value)


def test_no_dump_holds_a_secret_and_no_difference_from_a_dump_of_format_1():
    config = load_config("tiny", ["slurm.environment.A=made-up", "slurm.directives=--export=B=made-up"])
    assert config.slurm.directives == ["--export=NONE"] and list(config.slurm.environment) == ["B", "A"]
    assert "made-up" not in dump_config(config) + config.model_dump_json() + repr(config)
    old = config.model_dump()
    old["slurm"] |= {"environment": {"A": "made-up"}, "directives": ["--export=B=made-up"], "nodes": 2}
    del old["slurm"]["max_restarts"]
    assert differences(old, config.model_dump()) == [("slurm.nodes", 2, 1)]
