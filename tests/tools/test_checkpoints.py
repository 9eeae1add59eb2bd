import pytest

from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.tools.checkpoints import checkpoints
from tests.engine.checkpoint.helpers import files_under, flip, save_steps, shard
from tests.ranks import run_ranks


def test_listing_and_verifying(tmp_path, capsys):
    run_ranks(2, save_steps, tmp_path, [1, 2, 3], milestones=[1])
    checkpoints(tmp_path, verify=True)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [(line.split()[0], line.split("  ")[-1]) for line in lines] == [
        ("step-000001", "good, milestone"),
        ("step-000002", "good"),
        ("step-000003", "good"),
    ]

    flip(changed := shard(tmp_path / "checkpoints/step-000002", 1))
    (missing := shard(tmp_path / "checkpoints/step-000003")).unlink()
    before = files_under(tmp_path)
    with pytest.raises(Failure, match="1 of 3 checkpoints cannot be used: step-000003"):
        checkpoints(tmp_path, verify=False)
    with pytest.raises(Failure, match="2 of 3 checkpoints cannot be used: step-000002, step-000003"):
        checkpoints(tmp_path, verify=True)
    output = capsys.readouterr().out
    assert f"{changed} does not match" in output and f"{missing} is missing" in output
    checkpoints(tmp_path / "checkpoints/step-000001", verify=True)
    assert files_under(tmp_path) == before


def test_a_run_without_checkpoints_and_a_folder_that_is_no_run(tmp_path, capsys):
    with pytest.raises(Refusal, match="holds no checkpoint"):
        checkpoints(tmp_path, verify=False)
    (tmp_path / "checkpoints").mkdir()
    checkpoints(tmp_path, verify=True)
    assert "has no checkpoints" in capsys.readouterr().out
