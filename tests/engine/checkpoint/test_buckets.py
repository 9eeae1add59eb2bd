"""Runs whose checkpoints, first weights and exports lie in `checkpoint.dir` or a bucket, beside the same on a disk."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.kills import survive
from ithaca.engine.checkpoint import CheckpointStore, Record, open_checkpoint, writer
from ithaca.engine.checkpoint import folder as folder_module
from ithaca.engine.checkpoint.lock import RunLock
from ithaca.engine.checkpoint.pins import pinned
from ithaca.engine.checkpoint.shard_files import ShardFile
from ithaca.engine.config.load import load_config
from ithaca.engine.export.destination import whole_or_absent
from ithaca.engine.export.export import export
from ithaca.engine.storage import streams
from ithaca.engine.storage.bucket_path import BucketPath
from ithaca.engine.storage.locations import locate
from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.parallel_state.pieces import Piece
from ithaca.tools import evaluate
from ithaca.tools.checkpoints import checkpoints
from tests.engine.runs import column, rank_train, run, run_config, stored
from tests.ranks import run_ranks
from tests.s3_server import KEY, SECRET

from .helpers import assert_holds, cut, files_under, resume, save_steps, store_for, tensors_at
from .test_lock import LockOnAnotherNode


def folders_in(s3, address):
    return sorted({name.partition("/")[0] for name in s3.objects(address)} - {".lock", ".has-saved", ".run-dir"})


def _train_on_a_disk_of_its_own(config, disks):
    (disk := disks / str(dist.get_rank())).mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    return rank_train(config)


@pytest.mark.slow
def test_a_run_without_a_shared_disk_loses_it_and_goes_on_with_another_layout(s3, bucket, tmp_path, capsys):
    run(tmp_path, "plain", checkpoint={"every": 3})
    s3.misbehave(0.1)
    settings = {"checkpoint": {"dir": f"{bucket}/a", "every": 3, "keep": 2}}
    first = run_config(tmp_path, "", **settings, run={"dir": "run", "stop_at_step": 6}, parallel={"tp": 2})
    output = run_ranks(2, _train_on_a_disk_of_its_own, first, tmp_path / "lost")[0]
    shutil.rmtree(tmp_path / "lost")
    second = run_config(tmp_path, "", **settings, run={"dir": "run"})
    output += run_ranks(3, _train_on_a_disk_of_its_own, second, tmp_path / "new")[0]
    folder = tmp_path / "new/0/run"
    assert column(folder, "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-5)
    torch.testing.assert_close(stored(folder)[0], stored(tmp_path / "plain")[0], rtol=1e-4, atol=1e-5)
    checkpoints(folder, verify=True)
    assert capsys.readouterr().out.count("good") == 2
    assert sum(bool(request["fault"]) for request in s3.requests()) > 10
    s3.misbehave(0)
    assert folders_in(s3, f"{bucket}/a") == ["step-000006", "step-000009"]
    for content in output.encode(), *s3.objects(bucket).values(), *files_under(tmp_path).values():
        assert KEY.encode() not in content and SECRET.encode() not in content


@pytest.mark.slow
def test_thirty_kills_with_injected_errors_end_on_the_unbroken_curve(s3, bucket, tmp_path):
    assert survive(tmp_path, kills=30, seed=2, s3=s3)["in a save"] >= 5


def test_a_large_shard_goes_in_parts_and_is_read_by_range(one_rank, s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "PART_BYTES", 5 * 2**20)
    weight = torch.rand(3000, 1024)
    s3.misbehave(0.2)
    with store_for(tmp_path, dir=bucket) as store:
        store.save(1, {"weight": Piece.whole(weight)}, {})
    checkpoint = open_checkpoint(bucket)
    s3.misbehave(0), s3.requests()
    checkpoint.load({"weight": (rows := Piece(torch.empty(100, 1024), (1500, 0), (3000, 1024)))})
    assert torch.equal(rows.data, weight[1500:1600])
    assert sum(request["bytes"] for request in s3.requests()) <= rows.data.nbytes + 2 * 2**18


@pytest.mark.slow
def test_damage_is_set_aside_and_a_rollback_loses_nothing(s3, bucket, tmp_path):
    run_ranks(2, save_steps, tmp_path, [1, 2, 3], dir=bucket, milestones=[2])
    name, content = min(each for each in s3.objects(f"{bucket}/step-000003").items() if "shard" in each[0])
    (locate(bucket) / "step-000003" / name).write_bytes(content[::-1])
    before = {step: s3.objects(f"{bucket}/step-00000{step}") for step in (2, 3)}
    (step, (note,)), _ = run_ranks(2, resume, tmp_path, dir=bucket)
    assert step == 2 and f"{bucket}/step-000003/{name} does not match" in note
    assert run_ranks(2, resume, tmp_path, dir=bucket, rollback_to=f"{bucket}/step-000001")[0][0] == 1
    assert s3.objects(f"{bucket}/set-aside/damaged-step-000003") == before[3]
    assert s3.objects(f"{bucket}/set-aside/rolled-back-step-000002") == before[2]
    assert folders_in(s3, bucket) == ["rolled-back-to-step-000001", "set-aside", "step-000001"]


def test_a_server_that_refuses_is_no_reason_to_start_afresh_or_set_aside(one_rank, s3, bucket, tmp_path):
    save_steps(tmp_path, [1], dir=bucket)
    for only, message in ("", "checkpoint.dir=.* cannot be used.*credentials"), ("shard-", "cannot be read.*Denied"):
        s3.misbehave(1, ["denied"], only)
        with pytest.raises(Failure, match=message):
            resume(tmp_path, dir=bucket)
    with (
        pytest.raises(Failure, match=r"step 2 could not be saved.*AccessDenied"),
        store_for(tmp_path, dir=bucket) as it,
    ):
        it.save(2, cut(tensors_at(2)), {})
    s3.misbehave(0)
    assert resume(tmp_path, dir=bucket) == (1, []) and folders_in(s3, bucket) == ["step-000001"]


def test_an_outage_that_lasts_ends_the_job_so_that_it_may_restart(one_rank, s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("ithaca.engine.storage.s3.PATIENCE_S", 0.2)
    save_steps(tmp_path, [1], dir=bucket)
    with pytest.raises(Failure, match="step 2 could not be saved") as saving, store_for(tmp_path, dir=bucket) as store:
        store.resume_point()
        s3.misbehave(1, ["dropped before"])
        store.save(2, cut(tensors_at(2)), {})
    with pytest.raises(Failure, match="cannot be used") as starting:
        store_for(tmp_path, dir=bucket)
    assert saving.value.exit_code == starting.value.exit_code == 1


def test_a_reader_pins_what_it_reads(one_rank, s3, bucket, tmp_path):
    save_steps(tmp_path, [1], dir=bucket)
    with pinned(tmp_path / "missing", "an export"), pinned(bucket, "an export"):
        save_steps(tmp_path, [2, 3], dir=bucket, keep=1)
        assert_holds(open_checkpoint(f"{bucket}/step-000001"), tensors_at(1))
    save_steps(tmp_path, [4], dir=bucket, keep=1)
    assert folders_in(s3, bucket) == ["step-000004"]


def test_of_jobs_that_start_at_once_one_gets_the_run(s3, bucket):
    s3.misbehave(0.1)
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(RunLock, locate(bucket), beat_s=0.05) for _ in range(4)]
    (winner,) = [attempt.result() for attempt in attempts if not isinstance(attempt.exception(), Refusal)]
    with pytest.raises(Refusal, match="in use by another job"):
        LockOnAnotherNode(locate(bucket), beat_s=0.05)
    winner.check()
    winner.release()


def test_a_server_that_ignores_conditions_is_refused(one_rank, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(BucketPath, "create", BucketPath.write_bytes)
    with pytest.raises(Refusal, match="ignores If-None-Match"):
        store_for(tmp_path, dir=bucket)


def take_over(place):
    LockOnAnotherNode(locate(place), lease_s=-1).release()


def save_with_metrics(store, step, sound_step=None, values=None):
    (log := Path(store.config.run.dir, "metrics.jsonl")).write_text(str(store.config.run.dir))
    record = Record.of(store.config, {"samples": 8 * step}, logs={log: log.stat().st_size})
    CheckpointStore.save(store, step, cut(tensors_at(values or step)), record, sound_step)
    store.wait()


MOMENTS = {
    "as it begins": (folder_module.CheckpointFolder, "whole_steps"),
    "before its shard": (ShardFile, "write"),
    "before its small files": (writer, "_write_file"),
    "before its metrics": (writer, "_copy_log"),
    "before its manifest": (writer, "write_manifest"),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("in_a_bucket", [True, False])
def test_a_job_that_froze_and_lost_the_lock_spares_its_successors_save(
    one_rank, request, tmp_path, monkeypatch, in_a_bucket, moment
):
    place = request.getfixturevalue("bucket") if in_a_bucket else str(tmp_path / "saved")
    real = getattr(*MOMENTS[moment])

    def frozen(*arguments):
        monkeypatch.setattr(*MOMENTS[moment], real)
        take_over(place)
        with store_for(tmp_path / "successor", dir=place) as successor:
            save_with_metrics(successor, 1)
        return real(*arguments)

    with pytest.raises(Failure), store_for(tmp_path / "first", dir=place) as store:
        monkeypatch.setattr(*MOMENTS[moment], frozen)
        save_with_metrics(store, 1, values=7)
    assert resume(tmp_path / "successor", dir=place) == (1, [])


def test_a_job_that_froze_while_it_cleared_spares_its_successors_save(one_rank, bucket, tmp_path, monkeypatch):
    (locate(bucket) / ".unfinished-step-000001").write_bytes(b"")
    (locate(bucket) / "step-000001/shard-00000-0.bin").write_bytes(b"of a killed job")

    def frozen(*arguments):
        monkeypatch.setattr(folder_module, "remove_files", remove_files)
        take_over(bucket)
        save_steps(tmp_path / "successor", [1], dir=bucket)
        remove_files(*arguments)

    remove_files = folder_module.remove_files
    monkeypatch.setattr(folder_module, "remove_files", frozen)
    store_for(tmp_path / "first", dir=bucket).__exit__(None)
    assert resume(tmp_path / "successor", dir=bucket) == (1, [])


def test_a_woken_ranks_shard_displaces_no_checkpoint(one_rank, s3, bucket, tmp_path):
    with store_for(tmp_path, dir=bucket, keep=1) as store:
        save_with_metrics(store, 4)
        (locate(bucket) / "step-000005/shard-00001-0.bin").write_bytes(b"late")
        s3.misbehave(1, ["denied"], "step-000008/shard")
        with pytest.raises(Failure, match="step 8 could not be saved"):
            save_with_metrics(store, 8, sound_step=6)
    assert resume(tmp_path, dir=bucket)[0] == 4


def test_a_job_hears_that_it_has_lost_the_bucket(one_rank, bucket, tmp_path):
    with store_for(tmp_path, dir=bucket) as store, pytest.raises(Failure, match="another job has taken over"):
        LockOnAnotherNode(locate(bucket), lease_s=-1).release()
        while True:
            store.poll()
            time.sleep(0.05)


@pytest.mark.slow
def test_a_run_of_format_1_goes_on_from_a_bucket_as_from_its_disk(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "here"))
    s3.upload("run/checkpoints", bucket)
    shutil.copytree("run", "moved")
    run_ranks(2, rank_train, load_config("run/config.yaml", ["run.stop_at_step=null"]))
    run_ranks(2, rank_train, load_config("moved/config.yaml", ["run.stop_at_step=null", f"checkpoint.dir={bucket}"]))
    assert column("moved", "loss") == column("run", "loss") and open_checkpoint("moved").path.parent == locate(bucket)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with a tokenizer of its own, which is gone."""
    folder = tmp_path_factory.mktemp("trained")
    tokenizer = shutil.copytree(Path(__file__).parents[1] / "format_1_text/model", folder / "tokenizer")
    (folder / "text.txt").write_text(Path(__file__).read_text())
    data = {"train": str(folder / "text.txt"), "tokenizer": str(tokenizer)}
    run(folder, "run", model={"vocab_size": 512}, data=data, train={"steps": 2}, checkpoint={"every": 1})
    shutil.rmtree(tokenizer)
    return folder


@pytest.mark.parametrize(("format", "average"), [("hf", 2), ("megatron", 1)])
def test_an_export_from_and_to_a_bucket_has_the_same_files(trained, s3, bucket, tmp_path, format, average):
    s3.upload(trained / "run/checkpoints", f"{bucket}/run")
    export(trained / "run", tmp_path, format, None, print, average=average)
    s3.misbehave(0.1), s3.requests()
    export(locate(f"{bucket}/run"), out := locate(f"{bucket}/out"), format, None, print, average=average)
    written = [
        request["path"] for request in s3.requests() if request["method"] == "PUT" and "/out/" in request["path"]
    ]
    s3.misbehave(0)
    assert s3.objects(str(out)) == {str(path.relative_to(tmp_path)): it for path, it in files_under(tmp_path).items()}
    assert written[-1].endswith(("/config.json", "/metadata.json", "iteration.txt"))
    with pytest.raises(Refusal, match="exists and is not an empty folder"):
        export(trained / "run", out, format, None, print)


def test_an_export_that_fails_leaves_nothing_in_the_bucket(trained, s3, bucket):
    s3.misbehave(1, ["denied"], f"PUT /{locate(bucket).bucket}/out/config.json")
    with pytest.raises(Failure, match=r"could not be written.*AccessDenied"):
        export(trained / "run", locate(f"{bucket}/out"), "hf", None, print)
    assert not s3.objects(bucket)
    with pytest.raises(KeyboardInterrupt), whole_or_absent(outer := locate(f"{bucket}/models"), outer):
        export(trained / "run", outer / "inner", "hf", None, print)
        raise KeyboardInterrupt
    assert folders_in(s3, str(outer)) == ["inner"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["run", "megatron", "adapters"])
def test_first_weights_in_a_bucket_train_as_those_on_a_disk_do(trained, s3, bucket, tmp_path, start):
    init = trained / "run"
    if start == "megatron":
        export(init, init := tmp_path / "megatron", "megatron", None, print)
    s3.upload(init, f"{bucket}/first")
    settings = {
        "data": {"train": str(trained / "text.txt")},
        "train": {"steps": 2},
        "lora": {"rank": 2 * (start == "adapters")},
    }
    for name, place in ("disk", str(init)), ("bucket", f"{bucket}/first"):
        run(tmp_path, name, model={"vocab_size": 512, "init": place}, **settings)
    assert column(tmp_path / "bucket", "loss") == column(tmp_path / "disk", "loss")
    assert (
        open_checkpoint(tmp_path / "bucket").tokenizer_files() == open_checkpoint(tmp_path / "disk").tokenizer_files()
    )
    if start == "adapters":
        assert any("pin-step-000002" in name for name in s3.objects(bucket))
        for name in "disk", "bucket":
            export(tmp_path / name, tmp_path / f"{name}-hf", "hf", None, print)
        assert (tmp_path / "disk-hf/model.safetensors").read_bytes() == (
            tmp_path / "bucket-hf/model.safetensors"
        ).read_bytes()


def test_eval_takes_its_config_from_the_bucket(trained, s3, bucket):
    s3.upload(trained / "run/checkpoints", bucket)
    config = evaluate.resolved(bucket, [], ranks=1)
    assert (config.eval.weights, config.model.vocab_size) == (bucket, 512)
