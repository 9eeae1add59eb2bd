"""`--plugin`, as a user types it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ithaca.models.plugins import VARIABLE

from .test_submit import program

PLUGIN = """\
from ithaca.engine.data import DataSource
from ithaca.models import register

print("a greeting")

@register("squares")
class Squares(DataSource):
    count: int = 100

    def __len__(self):
        return self.count

    def document(self, index, encode):
        return encode(f"{index}² = {index**2}")
"""
AWKWARD = "a b's $HOME `id`/my.plugin.py"
SMALL = ("tiny", "data.train={type: squares, count: 300}", "data.seq_len=32", "train.device=cpu", "run.dir=run")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    (tmp_path / "work/bin").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", f"{tmp_path}/work/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/work:{os.environ.get('PYTHONPATH', '')}")
    Path("squares.py").write_text(PLUGIN)
    (tmp_path / AWKWARD).parent.mkdir()
    (tmp_path / AWKWARD).write_text(PLUGIN)


def ithaca(*arguments, exit_code=0):
    done = subprocess.run([sys.executable, "-P", "-m", "ithaca.tools", *arguments], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stderr
    return done


def test_it_reaches_the_ranks_and_a_run_needs_it_again():
    ithaca("train", *SMALL, "run.stop_at_step=1", "--nproc=2", "--plugin", f"../{AWKWARD}")
    shown = ithaca("--plugin=squares", "samples", "run", "--step=2").stdout
    assert shown.startswith("sample ") and "squares[count=300]: document " in shown
    for command in (["samples", "run", "--step=2"], ["export", "run", "out"]):  # The module is there to be imported.
        message = ithaca(*command, exit_code=2).stderr
        assert "type='squares' is not one of files; if a plugin" in message and "a greeting" not in message


@pytest.mark.parametrize(
    "verb", ["train", "eval", "plan", "submit", "verify", "export", "checkpoints", "samples", "doctor", "ui"]
)
def test_every_verb_takes_it_and_refuses_one_that_is_missing(verb):
    assert f"(looked for {Path.cwd()}/absent.py)" in ithaca(verb, "--plugin=absent.py", exit_code=2).stderr


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("bad.py", "\nimport json\njson.loads('')", "bad.py, line 3: JSONDecodeError"),
        ("bad.py", "\ndef f(:", "bad.py, line 2: SyntaxError"),
        ("bad", "raise SystemExit(0)", "bad.py, line 1: SystemExit"),
        ("bad.py", PLUGIN, "bad.py, line 6: ValueError: the data source squares is registered already"),
        ("absent", "", "No module named 'absent'"),
    ],
)
def test_a_broken_one_is_refused_with_its_line(name, content, expected):
    Path("bad.py").write_text(content)
    message = ithaca("--plugin=squares", "plan", "tiny", f"--plugin={name}", exit_code=2).stderr
    assert f"{name} could not be loaded" in message and expected in message and "Traceback" not in message


@pytest.mark.parametrize("name", ["marks", "marks.Source", "marks:Source", "marks.py", "os.system"])
def test_a_config_causes_no_import(name):
    Path("marks.py").write_text("open('imported', 'w')")
    assert "is not one of files" in ithaca("train", "tiny", f"data.train={{type: '{name}'}}", exit_code=2).stderr
    assert not Path("imported").exists()


def test_a_batch_script_carries_it_to_the_keeper_and_into_a_container(monkeypatch):
    program("sbatch", 'cp "$2" submitted; echo 41')
    program("sinfo", "exit 1")
    assert ithaca("submit", *SMALL, "slurm.container=/image.sqsh", "--plugin", f"../{AWKWARD}").stdout == "41\n"
    program("squeue", "echo 'RUNNING|None|0|0|cpu|1|'")
    program("srun", r'printf "%s\n" "$@" >arguments; touch "$ITHACA_KEEPER/finished.node"')
    subprocess.run(["bash", "submitted"], env=os.environ | {"SLURM_JOB_ID": "41"}, check=True)
    plugin, arguments = Path.cwd().parent / AWKWARD, Path("arguments").read_text().splitlines()
    assert arguments[-4:-1] == ["ithaca", "train", f"--plugin={plugin}"]
    assert f"{plugin.parent}:{plugin.parent}" in next(each for each in arguments if "--container-mounts" in each)


def test_keep_takes_it_after_the_config_as_a_template_gives_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    script = f'touch "$ITHACA_KEEPER/finished.node"; echo "${VARIABLE}"'
    done = ithaca("keep", *SMALL, "--plugin", "squares.py", "--", "bash", "-c", script)
    assert json.loads(done.stdout) == [f"{Path.cwd()}/squares.py"]


def test_a_job_refuses_a_source_that_differs_between_its_ranks():
    Path("ranked.py").write_text("import os\n" + PLUGIN.replace("{index**2}", "{os.environ['RANK']}"))
    message = ithaca("train", *SMALL, "--nproc=2", "--plugin=ranked.py", exit_code=2).stderr
    assert "squares[count=300] gives other documents on rank 1" in message
