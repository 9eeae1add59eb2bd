import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import fake_h100


def _calls_in_one_process(cache):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_h100.install, [cache]) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def on_h100(compile_cache):
    """Calls a function in a process that has the fake H100. All calls share it, and so its compiled code."""
    yield from _calls_in_one_process(compile_cache)


@pytest.fixture
def on_new_h100(tmp_path, monkeypatch):
    """An exact figure must depend on neither what was compiled before nor the order of Python's sets."""
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    yield from _calls_in_one_process(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """No test here runs CPU ranks, so their server is not started."""
