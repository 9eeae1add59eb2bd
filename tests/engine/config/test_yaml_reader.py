import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ithaca.engine.config.load import load_config
from ithaca.engine.config.yaml_reader import read_yaml
from ithaca.parallel_state.errors import Refusal

CLEAN = "extends: tiny\ndata:\n  train:\n  - path: café\n    weight: 2\noptimizer:\n  lr: 3e-4  # peak\n"
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-16 big-endian": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "tabs as indentation": CLEAN.replace("\n  ", "\n\t"),
    "tabs between": CLEAN.replace(": ", ":\t").replace("  #", "\t#").replace("\n", "\t\n\t\n"),
    "document marks": f"---\n{CLEAN}---\n",
    "utf-32 without a mark": CLEAN.encode("utf-32-be"),
    "no final newline": CLEAN.rstrip(),
    "merge key": CLEAN.replace("lr: 3e-4", "<<: [{lr: 3e-4}, {lr: 1}]"),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
REFUSED = {
    "line 4: duplicate key 'steps', first given on line 2": "train:\n  steps: 1\n  seed: 1\n  'steps': 2\n",
    "line 3: tabs and spaces": "train:\n  steps: 1\n\tseed: 1\n",
    "line 2: not valid YAML": "train: {steps: 1\nrun: {}",
    "line 2: this is not UTF-8": "extends: tiny\nrun: {dir: café}".encode("cp1252"),
    "no-break spaces": CLEAN.replace(": ", ":\xa0"),
    "the line reads '```yaml'": f"```yaml\n{CLEAN}```",
    "not YAML text": b"PK\x03\x04\x00",
    "500,000 values": BOMB,
    "line 1: .*nest": "a: " + "[" * 100_000,
    "line 2: nested deeper": f"a: &a {'[' * 15}{']' * 15}\nb: {'[' * 15}*a{']' * 15}",
    "no complete anchor": "a: &a [*a]",
    "limit of 8 MiB": "#" * (2**23 + 1),
    "python/object/apply": "run: {dir: !!python/object/apply:os.mkdir [made]}",
    "2 YAML documents": "extends: tiny\n---\nrun: {}",
    "a key must be a name": "[a]: 1",
    "merges mappings only": "<<: 1",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_was_saved(write, form):
    config = load_config(write(SAVED[form]))
    assert (config.data.train[0].path, config.optimizer.lr) == ("café", 3e-4)
    assert config == load_config(write(CLEAN))


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(write, tmp_path, words):
    path = write(REFUSED[words])
    with pytest.raises(Refusal, match=words) as caught:
        load_config(path)
    assert str(path) in str(caught.value)
    assert list(tmp_path.iterdir()) == [path]


def test_thousands_of_sources_fit(write):
    config = load_config(write("extends: tiny\ndata:\n  train:\n" + "  - {path: a, weight: 1}\n" * 5000))
    assert len(config.data.train) == 5000


_WORDS = st.text("ab :#-[*&'", max_size=4)


@given(
    st.recursive(_WORDS | st.none(), lambda x: st.lists(x) | st.dictionaries(_WORDS, x), max_leaves=8), st.booleans()
)
def test_it_reads_what_pyyaml_writes(value, flow):
    assert read_yaml(yaml.safe_dump([value, value], default_flow_style=flow), "text") == [value, value]
