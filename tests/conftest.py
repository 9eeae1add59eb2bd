import contextlib
import multiprocessing.forkserver
import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from ithaca.engine.storage.s3 import _client, _History
from tests.s3_server import forget_credentials, s3_server

forget_credentials()
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each rank that compiles starts Pythons to probe the CPU
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    """A new one for each run, shared by its workers: torch does not notice a change to one of Ithaca's operators."""
    own = tmp_path_factory.getbasetemp()
    cache = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return cache


@pytest.fixture(scope="session", autouse=True)
def fork_server(pytestconfig, compile_cache):
    """It keeps the folder and environment that it starts in, and finds its preload only from the checkout."""
    import tests.ranks  # noqa: F401 (it names the preload)

    with contextlib.chdir(pytestconfig.rootpath):
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """The address of a new, empty bucket. This process and those that it starts have the made-up keys for it."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    s3.client().create_bucket(Bucket=(name := f"b-{uuid.uuid4().hex[:12]}"))
    s3.requests()
    monkeypatch.setattr("ithaca.engine.storage.s3._history", _History())
    _client.cache_clear()  # a client keeps the environment that it was made in
    yield f"s3://{name}"
    _client.cache_clear()
    s3.misbehave(0)
