import sys

from tests.ranks import run_ranks


def is_preloaded():
    return "tests.preloaded" in sys.modules


def test_ranks_are_preloaded_in_any_folder(tmp_path, monkeypatch):
    """A fork server says nothing when its preload fails. Each rank then imports torch, for minutes in all."""
    monkeypatch.chdir(tmp_path)
    assert run_ranks(1, is_preloaded) == [True]
