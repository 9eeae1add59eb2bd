"""`ithaca submit` against stand-ins for Slurm's commands. test_slurm.py has the real ones."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from ithaca.engine.checkpoint.pins import pins_of
from ithaca.engine.cluster.preflight import _with_time_to_save, find_hardware
from ithaca.engine.config.load import load_config
from ithaca.engine.config.slurm import SlurmConfig
from ithaca.engine.data import write_indexed
from ithaca.engine.storage.locations import locate
from ithaca.tools import cli
from tests.engine.evaluation.harness_tasks import offline_variables, write_task
from tests.engine.runs import rank_train
from tests.oracle import transformers_model
from tests.ranks import run_ranks

AWKWARD = """a "b" c's 100% #$HOME `id`"""


def program(name, body):
    Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
    Path("bin", name).chmod(0o755)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    Path("bin").mkdir()
    Path("text.txt").write_text("some text " * 1000)
    program("sbatch", 'cp "$2" submitted; env >environment; echo "a site\'s greeting"; echo "41;cluster"')
    program("sinfo", "echo 'n1|gpu*|gpu:8 (null)'")


@pytest.fixture
def submit(monkeypatch, capsys):
    def submit(*arguments, config="tiny", exit_code=0):
        monkeypatch.setattr(sys, "argv", ["ithaca", "submit", config, "data.train=text.txt", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        assert stop.value.code == exit_code, output.err
        return output

    return submit


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}


def frozen():
    (path,) = Path("runs").glob("*/slurm/config-*.yaml")
    return load_config(path)


def test_a_dry_run_prints_the_script_and_leaves_nothing(submit):
    site = ["slurm.partition=big", "slurm.account=lab", "slurm.time=20:00", "slurm.nodes=4", "slurm.memory=1T"]
    extra = "slurm.directives=[--qos high, --exclusive, '--gres=gpu:h100:8']"
    assert directives(submit(*site, extra, "--after", "7,8", "--dry-run").out) == {
        *("--job-name=tiny", "--nodes=4", "--ntasks-per-node=8", "--cpus-per-task=8", "--mem=1T", "--time=20:00"),
        *("--signal=USR1@300", "--requeue", "--open-mode=append", "--partition=big", "--account=lab"),
        *(f"--output={Path.cwd()}/runs/tiny/slurm/%j.log", f"--chdir={Path.cwd()}"),
        *("--dependency=afterok:7:8", "--kill-on-invalid-dep=yes", "--qos=high", "--exclusive", "--gres=gpu:h100:8"),
    }
    assert sorted(os.listdir()) == ["bin", "text.txt"]


def test_shared_gpus_are_not_submitted(submit):
    assert "run.share_gpus=true, but" in submit("run.share_gpus=true", exit_code=2).err


def test_a_later_submission_changes_nothing_of_an_earlier_one(submit, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    assert submit("optimizer.lr=0.5").out == "41\n"
    names = {line.partition("=")[0] for line in Path("environment").read_text().splitlines()}
    assert names & {"SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "MASTER_ADDR"} == {"SLURM_CONF"}
    before = {path: path.read_text() for path in Path("runs/tiny/slurm").iterdir()}
    assert frozen().optimizer.lr == 0.5
    submit("optimizer.lr=0.25")
    assert {path: path.read_text() for path in before} == before
    assert len(os.listdir("runs/tiny/slurm")) == 4


def test_the_shells_defaults_for_sbatch_do_not_override_the_config(submit, monkeypatch):
    for name in ("PARTITION", "TIMELIMIT", "NO_REQUEUE", "MEM_PER_CPU", "SIGNAL", "ACCOUNT", "QOS"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    submit("slurm.partition=gpu", "slurm.time=20:00")
    passed_on = [line for line in Path("environment").read_text().splitlines() if line.startswith("SBATCH_")]
    assert sorted(passed_on) == ["SBATCH_ACCOUNT=1", "SBATCH_QOS=1"]


def test_a_resume_or_a_stage_is_checked_against_its_checkpoint_before_the_queue(submit):
    shutil.copytree(Path(__file__).parents[1] / "engine/format_1", ".", dirs_exist_ok=True)
    (source,) = load_config("run/config.yaml").data.train
    same = [f"data.train={source.path}", "run.stop_at_step=null", "--dry-run"]
    submit(*same, "checkpoint.rollback_to=4", config="run/config.yaml")
    for change, expected in {
        "data.seq_len=16": "data.seq_len is 16, but the checkpoint's position",
        "run.stop_at_step=4 optimizer.lr=0.5": "would train nothing",
        "checkpoint.rollback_to=5": "has no such checkpoint",
        "run.dir=next model.init=run model.intermediate_size=8": "A new stage keeps the model's shape",
    }.items():
        assert expected in submit(*same, *change.split(), config="run/config.yaml", exit_code=2).err
    os.truncate("run/checkpoints/step-000004/__1_0.distcp", 9)
    assert "__1_0.distcp has 9 bytes" in submit(*same, config="run/config.yaml", exit_code=2).err


def test_a_stage_that_waits_for_its_weights_has_its_data_opened_all_the_same(submit):
    Path("stage1/slurm").mkdir(parents=True)
    chained = ["model.init=stage1", "--after", "7", "--dry-run"]
    assert "stage1 holds no checkpoint" in submit(*chained).err
    assert "one sample of data.seq_len=16384" in submit("data.seq_len=16K", *chained).err


def test_a_large_checkpoint_gets_time_to_be_written(submit):
    large = ["data.tokenizer=bytes", "model.hf=null", "data.seq_len=1K", "train.global_batch=64", "--dry-run"]
    script = submit(*large, "slurm.nodes=8", config="qwen2.5-72b").out
    assert 600 + 872 < int(re.search(r"--signal=USR1@(\d+)", script)[1]) < 1600
    submit(*large, "slurm.nodes=512", config="qwen2.5-72b")
    submit(*large, "slurm.nodes=384", "parallel.tp=8", config="llama3.1-70b")  # thin tensors leave many ranks nothing


def test_a_guess_at_the_disk_refuses_no_job():
    slurm = _with_time_to_save(SlurmConfig(time="20"), step_s=450, writing_s=1000, force=False)
    assert 450 < slurm.warning_s < 1200


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("slurm.hardware=auto", ("auto", "auto", "auto")),
        ("slurm.hardware=h200", ("cuda", "bf16", True)),
    ],
)
def test_only_known_hardware_freezes_the_dtype_and_the_memory_options(submit, override, expected):
    assert ("assumes h100" in submit(override).err) == (override == "slurm.hardware=auto")
    config = frozen()
    assert (config.train.device, config.train.dtype, config.train.compile) == expected
    assert config.memory.mode == ("auto" if override == "slurm.hardware=auto" else "fastest")
    assert "--gpus-per-node=8" in directives(Path("submitted").read_text())


def test_a_cpu_job_asks_for_no_gpu(submit):
    submit("slurm.hardware=cpu")
    assert frozen().train.device == "cpu"
    assert not [line for line in directives(Path("submitted").read_text()) if "--gpus" in line]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (["a|main*|gpu:h100:8(S:0-1) (null)", "b|main*|gpu:8 ib,H100", "c|other|gpu:a100:8 (null)"], "h100"),
        (["a|main*|gpu:nvidia_a100-sxm4-80gb:8 (null)"], "a100"),
        (["a|main*|gpu:rtx4090:1 (null)"], "rtx4090"),
        (["a|main*|gpu:a100:8(S:0-1) ib,80GB", "b|main*|gpu:a100_80:8 (null)"], "a100"),
        (["a|main*|gpu:a100_40gb:8 (null)"], "a100-40gb"),
        (["a|main*|gpu:a100:8 cpu80,mem480gb"], "a100-40gb"),
        (["a|main*|gpu:a100-80gb:8 (null)", "b|main*|gpu:a100:8 (null)"], "a100-40gb"),
        (["a|main*|gpu:a100_3g.40gb:8 (null)"], None),
        (["a|main*|gpu:gh200:1 (null)"], None),
        (["a|main*|gpu:a1000:1 (null)"], None),
        (["a|main*|gpu:h100:8 (null)", "b|main*|gpu:h200:8 (null)"], None),
        ([], None),
    ],
)
def test_the_hardware_is_that_of_all_of_the_partitions_nodes(nodes, expected):
    program("sinfo", "cat <<E\n" + "\n".join(nodes) + "\nE")
    assert find_hardware(SlurmConfig(), "auto") == expected


def test_a_bare_a100_is_not_taken_for_80_gb(submit):
    program("sinfo", "echo 'n1|gpu*|gpu:a100:8 (null)'")
    assert "assumes 40 GB" in submit().err
    assert frozen().memory.mode == "auto"
    large = ["data.tokenizer=bytes", "model.hf=null", "data.seq_len=1K", "slurm.ranks_per_node=2", "--dry-run"]
    large += ["memory.mode=fastest", "model.num_hidden_layers=16"]
    assert "does not fit on 2 ranks of a100-40gb" in submit(*large, config="llama3.1-8b", exit_code=2).err
    submit(*large, "slurm.hardware=a100", config="llama3.1-8b")


def test_what_train_says_at_its_start_is_said_before_the_queue(submit):
    keys = ["data.train=text.txt", "train.device=cpu", "slurm.ranks_per_node=1", "data.seq_len=32", "train.steps=1000"]
    keys += ["model.num_hidden_layers=1", "train.global_batch=1", "train.dtype=fp32", "train.compile=false"]
    run_ranks(1, rank_train, load_config("tiny", [*keys, "run.stop_at_step=1"]))
    keys += ["run.stop_at_step=2", "optimizer.warmup_steps=4000", "parallel.ring_mode=all_gather", "eval.every=5"]
    submitted = submit(*keys).err
    (trained,) = run_ranks(1, rank_train, frozen())
    for words in (
        "epochs",
        "warm-up of 4,000",
        "changed: optimizer.warmup_steps",
        "ring_mode has no",
        "eval.every has",
    ):
        (line,) = (line for line in submitted.splitlines() if words in line)
        assert line in trained
    assert "Nothing to do: runs/tiny is at step 2" in submit(*keys, "--dry-run").err


def test_a_tokenizer_that_cannot_be_checked_is_said_before_the_queue(submit):
    write_indexed("foreign", [[1, 2, 3] * 200], "int32")
    assert "foreign: its tokenizer is not checked" in submit("data.train=foreign", "--dry-run").err


def test_a_queued_job_pins_the_checkpoint_that_it_names(submit):
    shutil.copytree(Path(__file__).parents[1] / "engine/format_1", ".", dirs_exist_ok=True)
    checkpoint = Path("run/checkpoints/step-000004")
    data = f"data.train={load_config('run/config.yaml').data.train[0].path}"
    stage = [data, "run.dir=next", f"model.init={checkpoint}"]
    submit(*stage, "--dry-run", config="run/config.yaml")
    assert not pins_of(checkpoint)
    submit(data, "--run=eval", "eval.tasks=[loss]", config=str(checkpoint))
    assert len(pins_of(checkpoint)) == 1
    words_of_srun(Path("submitted").read_text())
    assert not pins_of(checkpoint)
    submit(*stage, config="run/config.yaml")
    program("sbatch", "exit 1")
    submit(*stage, config="run/config.yaml", exit_code=2)
    submit(*stage, "run.dir=other", config="run/config.yaml", exit_code=2)
    assert [pin.holder for pin in pins_of(checkpoint)] == [str(Path("next").resolve())]


def test_an_export_of_format_1_is_refused_without_its_tokenizer(submit, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(Path(__file__).parents[1] / "engine/format_1_text", ".", dirs_exist_ok=True)
    submit("--run=export", config="text/config.yaml")
    assert "needs 2 checkpoints" in submit("--run=export --average 2", config="text/config.yaml", exit_code=2).err
    Path("model").rename("elsewhere")
    assert "needs the run's tokenizer" in submit("--run=export", config="text/config.yaml", exit_code=2).err
    submit("--run=export --tokenizer elsewhere", config="text/config.yaml")


def test_the_plan_counts_on_no_more_host_memory_than_the_job_gets(submit):
    assert "of 180.0 GiB" in submit("slurm.memory=200G", "--dry-run").err
    program("sinfo", "[[ $2 == *%m ]] && printf 'a|main*|102400\\nb|main*|999999\\n'")
    assert "of 90.0 GiB" in submit("--dry-run").err


def test_the_warning_comes_more_than_a_step_before_the_limit(submit):
    Path("text.txt").write_text("some text " * 110000)
    long = ["data.tokenizer=bytes", "data.seq_len=1M", "parallel.sp=8", "--dry-run"]
    (signal,) = (line for line in directives(submit(*long, config="llama3.1-8b").out) if line.startswith("--signal"))
    assert int(signal.partition("@")[2]) > 3000
    for short in ("slurm.save_s=600", "slurm.time=30"):
        assert "could not save in time" in submit(*long, short, config="llama3.1-8b", exit_code=2).err


@pytest.mark.parametrize(
    ("run", "asked"), [("train", ["8"]), ("eval", ["8"]), ("doctor", ["8"]), ("plan", ["1"]), ("export", [])]
)
def test_a_directive_for_gpus_gives_each_verb_what_it_needs(submit, run, asked):
    script = submit("slurm.directives=[--gpus-per-node=h100:8]", "--run", run, "--dry-run").out
    assert [line for line in directives(script) if "--gpus" in line] == [f"--gpus-per-node=h100:{n}" for n in asked]


def test_a_plan_that_does_not_fit_needs_force(submit):
    big = ["data.tokenizer=bytes", "slurm.ranks_per_node=1", "model.hf=null"]
    assert "does not fit on 1 ranks" in submit(*big, config="llama3.1-70b", exit_code=2).err
    assert not Path("submitted").exists()
    assert submit(*big, "--force", config="llama3.1-70b").out == "41\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["parallel.sp=3"], "slurm.nodes=1 × slurm.ranks_per_node=8"),
        (["parallel.tp=16", "slurm.nodes=2"], "exceeds model.num_attention_heads"),
        (["data.train=missing"], "missing matches no file"),
        (["model.init=runs/earlier"], "runs/earlier does not exist"),
        (["train.device=cuda", "slurm.hardware=cpu"], "cannot run on slurm.hardware=cpu"),
        (['run.dir="a\\nb"'], "line break"),
        (["run.dir=a\\b"], "backslash"),
        (["run.dir=text.txt"], "cannot write"),
        (["run.dir=/a,b", "slurm.container=a.sif"], "cannot mount '/a,b'"),
        (["--after", "7; id"], "not a job's id"),
        (["data.valid=missing"], "data.valid: missing matches no file"),
        (["data.valid=missing", "--run", "eval"], "data.valid: missing matches no file"),
        (["eval.weights=runs/earlier", "--run", "eval"], "runs/earlier does not exist"),
        (["eval.passkey_lengths=[8]", "--run", "eval"], "eval.passkey_lengths"),
        (["parallel.sp=3", "--run", "doctor"], "slurm.nodes=1 × slurm.ranks_per_node=8"),
        (["--run", "doctor --nproc 2"], "Slurm starts the ranks"),
        (["profile.steps=[5000]"], "goes beyond train.steps"),
        (["--run", "plan slurm.environment.A=b"], "Give it after CONFIG"),
        (["slurm.environment_file=gone"], "slurm.environment_file=null"),
        (["--run", "generate"], "either as --prompt TEXT or"),
        (["--run", "generate --prompt-file gone.txt"], "gone.txt cannot be read"),
        (["--run", "generate --prompt a --top-p 5"], "--top-p 5 must"),
        (["--run", "generate --prompt a parallel.sp=2"], "Give key=value after CONFIG"),
        (["--run", "ui"], "must be one of"),
        (["--run", "train --nproc 2"], "takes no options"),
        (["--run", "export --fromat hf"], "--fromat"),
    ],
)
def test_refusals_submit_nothing(submit, arguments, expected):
    assert expected in submit(*arguments, exit_code=2).err
    assert sorted(os.listdir()) == ["bin", "text.txt"]


def test_a_chained_stage_may_start_from_what_does_not_exist_yet(submit):
    assert "unless job 7 mends this" in submit("model.init=runs/earlier", "--after", "7").err
    assert "HF_HUB_OFFLINE" not in Path("submitted").read_text()


def test_weights_are_fetched_for_offline_nodes_but_not_by_a_dry_run(submit, monkeypatch):
    fetched = []
    model = load_config("tiny").model
    transformers_model(model).save_pretrained("hub")
    Path("resolved.yaml").write_text(json.dumps({"model": model.model_dump() | {"hf": "a/b"}}))
    monkeypatch.setattr("ithaca.engine.cluster.inputs.locate", lambda *call: fetched.append(call[0]) or Path("hub"))
    monkeypatch.setattr("ithaca.models.hf_weights.locate", lambda *call: Path("hub"))
    arguments = ["model.init=pretrained", "data.tokenizer=bytes", "data.seq_len=32"]
    submit(*arguments, "--dry-run", config="resolved.yaml")
    assert not fetched
    submit(*arguments, config="resolved.yaml")
    assert fetched == ["a/b"]
    assert "export HF_HUB_OFFLINE=1" in Path("submitted").read_text()
    one_step = [*arguments, "model.hf=hub", "data.train=text.txt", "train.steps=1", "train.device=cpu"]
    for run in ("run.dir=whole", "run.dir=adapters lora.rank=2"):
        run_ranks(1, rank_train, load_config("resolved.yaml", one_step + run.split()))
    for more, needed in {
        "run.dir=whole": False,
        "run.dir=adapters lora.rank=2": True,
        "--run=eval": True,
        "--run=eval eval.weights=whole": False,
    }.items():
        fetched.clear()
        submit(*arguments, *more.split(), config="resolved.yaml")
        assert bool(fetched) == needed, more


FETCHING = """import datasets, functools, os, urllib.request
def load(keeps, **_):
    if not (keeps and os.path.exists("fetched.jsonl")):
        urllib.request.urlretrieve(os.environ["TEST_ADDRESS"], "fetched.jsonl")
    return datasets.load_dataset("json", data_files={"test": "fetched.jsonl"})
once, always = functools.partial(load, True), functools.partial(load, False)
"""


@pytest.mark.slow
def test_a_tasks_data_is_fetched_for_offline_nodes_or_else_refused(submit, monkeypatch):
    for name in ("once", "always"):
        write_task("tasks", name, [{"q": "a"}], doc_to_text="q", doc_to_target="q", output_type="loglikelihood")
        with Path(f"tasks/{name}.yaml").open("a") as file:
            file.write(f"custom_dataset: !function fetching.{name}\n")
    Path("tasks/fetching.py").write_text(FETCHING)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="tasks")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = offline_variables(Path.cwd()) | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": address}
        variables |= {"ITHACA_TRUSTED_TASKS": "once,always", "TEST_ADDRESS": f"{address}/once.jsonl"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        keys = ["eval.task_dir=tasks", "eval.milestones=in_job", "--dry-run"]
        assert "export HF_HUB_OFFLINE=1" in submit("eval.tasks=once", *keys).out and Path("fetched.jsonl").exists()
        assert "downloads that at every start" in submit("eval.tasks=always", *keys, exit_code=2).err
        submit("eval.tasks=always", "slurm.environment.HF_HUB_OFFLINE=0", *keys)
        server.shutdown()


def test_the_jobs_that_score_milestones_take_turns_on_their_own_nodes(submit):
    keys = ["eval.tasks=loss", "eval.milestones=chained", "parallel.replicas=4", "parallel.ring=2"]
    submit(*keys, "slurm.nodes=4", "eval.nodes=1", "slurm.directives=[--job-name=mine]", "--after", "7")
    (script,) = (path.read_text() for path in Path("runs/tiny/slurm").glob("config-*.eval.sbatch"))
    assert {"--nodes=1", "--dependency=singleton", "--job-name=tiny-eval"} < directives(script)
    assert "--signal" not in script and script.endswith(" parallel.replicas=1 eval.weights=null --milestones\n")
    assert {"--nodes=4", "--dependency=afterok:7"} < directives(Path("submitted").read_text())
    refused = submit(*keys, "eval.nodes=1", "slurm.ranks_per_node=1", "slurm.nodes=8", exit_code=2)
    assert "eval.nodes=1 does not fit" in refused.err
    assert submit(keys[0], "--run", "eval --milestones", "--dry-run").out.endswith(".yaml --milestones\n")


def test_conversations_are_checked_too(submit):
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Nobody."}]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}) + "\n{")
    assert "chat.jsonl, line 2" in submit("data.valid=chat.jsonl", "data.chat.template=plain", exit_code=2).err


def words_of_srun(script):
    program("srun", r'printf "%s\n" "$NOTE" "$@"')
    program("module", r'printf "%s\n" "$@" >loaded')
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("export", "export {run} {run}/export"),
        ("export --format megatron", "export {run} {run}/export --format megatron"),
        ("export --dtype fp32 out", "export {run} --dtype fp32 out"),
        ("checkpoints --verify", "checkpoints {run} --verify"),
        ("plan --rehearse", ".yaml --ranks=16 --hardware=h100 --rehearse"),
    ],
)
def test_the_verbs_of_one_process(submit, run, expected):
    script = submit("slurm.nodes=2", "--run", run, "--dry-run").out
    assert " ".join(words_of_srun(script)).endswith(expected.format(run=Path("runs/tiny").absolute()))
    assert {"--nodes=1", "--ntasks-per-node=1"} < directives(script)
    assert ("--gpus-per-node=1" in script) == run.startswith("plan")
    assert "--signal" not in script


@pytest.mark.parametrize(("run", "options"), [("eval", []), ("doctor --output hw.yaml", ["--output", "hw.yaml"])])
def test_the_verbs_of_all_ranks(submit, run, options):
    submit("slurm.nodes=2", "--run", run)
    script, (config,) = Path("submitted").read_text(), Path.cwd().glob("runs/tiny/slurm/*.yaml")
    assert words_of_srun(script)[-2 - len(options) :] == [run.split()[0], str(config), *options]
    assert {"--nodes=2", "--ntasks-per-node=8", "--gpus-per-node=8"} < directives(script)
    assert "--signal" not in script


@pytest.mark.parametrize("suffix", [".sqsh", ".sif"])
def test_awkward_text_reaches_the_container_as_it_is(submit, suffix, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "no cache")
    data = tmp_path_factory.mktemp("data")
    (data / "a.txt").write_text("some text " * 1000)
    settings = {"container": f"/{AWKWARD}{suffix}", "environment.NOTE": AWKWARD, "modules": AWKWARD, "mounts": "/x y"}
    overrides = [f"slurm.{key}={value}" for key, value in settings.items()]
    submit(*overrides, f"data.valid={data}/*.txt", "--run=verify")
    note, *words = words_of_srun(Path("submitted").read_text())
    mounts = ",".join(f"{folder}:{folder}" for folder in (*sorted([str(data), os.getcwd()]), "/x y"))
    image, cwd = settings["container"], os.getcwd()
    pyxis = [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={cwd}"]
    apptainer = ["apptainer", "exec", "--nv", "--bind", mounts, "--pwd", cwd, image]
    assert words[4:-1] == [*(apptainer if suffix == ".sif" else pyxis), "ithaca", "verify"]
    assert (note, Path("loaded").read_text()) == (AWKWARD, f"load\n{AWKWARD}\n")


@pytest.mark.parametrize("key", ["slurm.environment.NOTE", "slurm.directives=--export=ALL,NOTE"])
def test_the_environment_reaches_each_job_and_nothing_else(submit, key):
    said = submit(f"{key}=made-up", "--dry-run") + submit(f"{key}=made-up", "--run=verify")
    assert "made-up" not in "".join(said) and words_of_srun(Path("submitted").read_text())[0] == "made-up"
    (holder,) = (path for path in Path().rglob("*") if path.is_file() and b"made-up" in path.read_bytes())
    assert holder.stat().st_mode & 0o777 == 0o600

    first = Path("submitted").read_text()
    Path("runs/tiny").rename("runs/moved")
    (stored,) = Path("runs/moved/slurm").glob("*.yaml")
    for more, note in {"": "made-up", "slurm.environment.NOTE=null": "", "slurm.environment_file=null": ""}.items():
        submit("run.dir=runs/moved", "--run=verify", *more.split(), config=str(stored))
        assert words_of_srun(Path("submitted").read_text())[0] == note
    with pytest.raises(subprocess.CalledProcessError):  # no job starts without its variables
        words_of_srun(first)


def test_a_file_of_variables_is_read_and_never_run(submit):
    Path("site.env").write_bytes(b'\xef\xbb\xbf# The site\'s.\r\n\r\nunset A\r\nexport NOTE="$(touch ran) #1"\r\n')
    submit("slurm.environment_file=site.env", "--run=checkpoints")
    assert words_of_srun(Path("submitted").read_text())[0] == "$(touch ran) #1" and not Path("ran").exists()
    Path("site.env").write_text("A=1\nNOTE = made-up\n")
    said = submit("slurm.environment_file=site.env", "--run=checkpoints", exit_code=2).err
    assert "line 2 is not NAME=value" in said and "made-up" not in said


def test_a_job_with_another_hub_cache_is_not_sent_offline(submit):
    assert "HF_HUB_OFFLINE" not in submit("slurm.environment.HF_HOME=/scratch", "--dry-run").out


def test_pyxis_asks_for_mellanox_adapters_only_where_enroot_can_mount_them(submit):
    def asked_for(*overrides):
        submit("slurm.container=a.sqsh", *overrides, "--run=checkpoints")
        script = Path("submitted").read_text()
        program("srun", 'echo "$MELLANOX_VISIBLE_DEVICES"')
        on_a_made_up_node = re.sub(r"/(sys/|dev/infiniband)", r"node/\1", script)
        return subprocess.run(["bash", "-c", on_a_made_up_node], capture_output=True, text=True, check=True).stdout

    for needed in ("dev/infiniband/rdma_cm", "sys/class/infiniband_mad"):  # as with another maker's adapter
        assert asked_for() == "\n"
        Path("node", needed).mkdir(parents=True)
    assert asked_for() == "\n"
    Path("node/sys/bus/pci/drivers/mlx5_core/0000:18:00.0/infiniband_verbs").mkdir(parents=True)
    assert asked_for() == "all\n"
    assert asked_for("slurm.environment.MELLANOX_VISIBLE_DEVICES=0,3") == "0,3\n"


def test_a_job_on_a_bucket_is_checked_there_and_its_script_releases_its_pin(submit, s3, bucket):
    s3.upload(Path(__file__).parents[1] / "engine/format_1/run/checkpoints", f"{bucket}/old")
    assert "no such bucket" in submit("model.init=s3://no-such-bucket/a", exit_code=2).err
    assert f"{bucket}/old/step-000004 was trained with" in submit(f"checkpoint.dir={bucket}/old", exit_code=2).err
    own = [f"checkpoint.dir={bucket}/new", "slurm.container=image.sqsh", "--dry-run"]
    assert f" export {bucket}/new {bucket}/out" in submit(*own, "--run", f"export {bucket}/out").out
    data = f"data.train={Path(__file__).parents[1]}/engine/format_1/corpus"
    script = submit(data, "--run", "eval", "--dry-run", config=(checkpoint := f"{bucket}/old/step-000004")).out
    lines = [line for line in script.splitlines() if "unpin" in line]
    locate(re.search(r"s3://[^ )']*", lines[0])[0]).write_bytes(b"a job")
    assert pins_of(locate(checkpoint))
    subprocess.run(["bash", "-c", "\n".join(lines)], check=True)
    assert not pins_of(locate(checkpoint))
