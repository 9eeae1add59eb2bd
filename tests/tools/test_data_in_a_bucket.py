"""The verbs on token files in a bucket."""

import shutil
import sys

import pytest

from ithaca.tools import cli
from tests.engine.runs import column, run, write_corpus

pytestmark = pytest.mark.slow


@pytest.fixture
def ithaca(monkeypatch, capsys):
    def ithaca(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["ithaca", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        assert stop.value.code == exit_code, output.err
        return output.out + output.err

    return ithaca


@pytest.fixture
def disk(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "disk").mkdir()
    for seed in range(3):
        write_corpus(folder / f"web{seed}", seed=seed)
    s3.upload(folder, f"{bucket}/web")
    return folder


def test_a_run_moves_its_data_to_a_bucket_and_stays_on_its_curve(s3, bucket, disk, tmp_path, ithaca):
    def data(path):
        return {"train": [{"path": str(path)}, {"path": str(path), "min_tokens": 30}], "valid_share": 0.1, "pack": True}

    run(tmp_path, "unbroken", 2, data=data(disk), checkpoint={"every": 4, "keep": 5})
    shutil.copytree(tmp_path / "unbroken", tmp_path / "moved")
    for later in sorted((tmp_path / "moved/checkpoints").glob("step-*"))[1:]:
        shutil.rmtree(later)
    on_disk = ithaca("samples", tmp_path / "unbroken", "--step", 6)
    shutil.rmtree(disk)
    s3.misbehave(0.1)
    assert "step 4" in run(tmp_path, "moved", 2, data=data(f"{bucket}/web"), checkpoint={"every": 4, "keep": 5})
    for key in "loss", "valid_loss":
        assert column(tmp_path / "moved", key) == column(tmp_path / "unbroken", key)
    assert ithaca("samples", tmp_path / "moved", "--step", 6) == on_disk.replace(str(disk), f"{bucket}/web")


def test_submit_and_plan_open_the_bucket(bucket, disk, ithaca):
    submit = "submit", "tiny", "--dry-run", "train.device=cpu", "data.seq_len=32"
    assert "120 documents" in ithaca(*submit, f"data.train={bucket}/web")
    assert "none matches no file" in ithaca(
        *submit, f"data.train={bucket}/web", f"data.valid={bucket}/none", exit_code=2
    )
    assert "documents each" in ithaca("plan", "tiny", "data.seq_len=32", f"data.train={bucket}/web")
