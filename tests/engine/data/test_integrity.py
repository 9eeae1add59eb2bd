"""Changes between the places that a large source's fingerprint samples."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ithaca.engine.data import fingerprints, integrity, write_indexed
from ithaca.engine.prepare.checksum import checksum
from ithaca.engine.prepare.conversion import Options, prepare
from ithaca.parallel_state.errors import Refusal

from .helpers import opened

SIZE, DOCUMENTS, CHANGED = 400_000, 20_000, 200_000
TOKENS = np.arange(SIZE) % 50 + 1


@pytest.fixture(autouse=True)
def large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 1000)
    monkeypatch.setattr(fingerprints, "PROBES", 0)
    write_indexed("c", [TOKENS], np.uint16)


@pytest.fixture
def too_large_to_read(monkeypatch):
    monkeypatch.setattr(integrity, "START_UP_BYTES", 0)


def overwrite(path="c.bin", at=2 * CHANGED, content=b"\0\0", *, keep_time=False):
    before = os.stat(path).st_mtime_ns
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(content)
    os.utime(path, ns=(before, before + (0 if keep_time else 10**10)))


def copied():
    for suffix in ".bin", ".idx":
        shutil.copy(f"c{suffix}", f"d{suffix}")
        os.utime(f"d{suffix}", ns=(0, 0))
    return "d"


def lines(samples):
    return "\n".join(samples.describe(1))


@pytest.mark.parametrize("megatron_order", [False, True])
def test_one_changed_token_stops_a_resume_and_a_copy_does_not(megatron_order):
    settings = {"megatron_order": megatron_order, "shuffle": True, "seq_len": 1000}
    state = opened("c", **settings).state(1)
    assert "not known" not in lines(opened(copied(), state, **settings))
    overwrite(keep_time=True)
    with pytest.raises(Refusal, match="has changed since the checkpoint"):
        opened("c", state, **settings)
    if not megatron_order:
        os.rename("c.bin", "e.bin"), os.rename("c.idx", "e.idx")
        assert "e: new to this run" in lines(opened(["d", "e"], state, **settings))


def test_a_change_under_the_run_is_not_trained_on_and_a_touch_does_no_harm():
    samples = opened("c")
    overwrite()
    assert samples[0].tokens.tolist() == TOKENS[:9].tolist()
    with pytest.raises(Refusal, match=r"c\.bin changed under the run"):
        samples[CHANGED // 8]


def test_stored_checksums_catch_it_when_it_is_read(too_large_to_read):
    assert [*checksum(["c"]), *checksum(["c"])] == ["c: wrote c.checksums", "c: matches its checksums"]
    state = opened("c").state(1)
    overwrite()
    samples = opened("c", state)
    assert "warning" not in lines(samples)
    for attempt in lambda: samples[CHANGED // 8], lambda: [*checksum(["c"])]:
        with pytest.raises(Refusal, match=r"c\.bin does not match its checksum"):
            attempt()

    os.unlink("c.checksums")
    list(checksum(["c"]))
    with pytest.raises(Refusal, match="does not match its checksum"):  # the run does not trust the new ones
        samples[CHANGED // 8]
    with pytest.raises(Refusal, match="another checksum"):
        opened("c", state)


def test_a_moved_end_of_a_document_is_caught(too_large_to_read):
    write_indexed("c", TOKENS.reshape(DOCUMENTS, -1), np.uint16)
    list(checksum(["c"]))
    middle = DOCUMENTS // 2
    overwrite("c.idx", 34 + 12 * DOCUMENTS + 8 * middle, np.int64(middle + 1).tobytes())  # still a valid index
    with pytest.raises(Refusal, match=r"c\.idx does not match its checksum"):
        opened("c")[CHANGED // 8]


def test_prepared_data_that_was_written_to_is_refused_at_start_up():
    Path("a.txt").write_text("a" * SIZE)
    prepare(Options(inputs=["a.txt"], tokenizer="bytes", output="p", workers=1))
    opened("p")
    overwrite("p.bin")
    with pytest.raises(Refusal, match=r"p\.bin does not match its checksum"):
        opened("p")


@pytest.mark.parametrize("content", [b"", b"\xff" * 200], ids=["empty", "other"])
def test_damaged_checksums_are_named(content):
    Path("c.checksums").write_bytes(content)
    with pytest.raises(Refusal, match=r"c\.checksums is damaged"):
        opened("c")


def test_what_cannot_be_known_is_said(too_large_to_read):
    samples = opened("c")
    state = samples.state(1)
    assert "Run `ithaca checksum c`" in lines(samples) and "not known" not in lines(opened("c", state))
    assert "warning: d was copied or written since the checkpoint" in lines(opened(copied(), state))
    overwrite()
    with pytest.raises(Refusal, match="written or touched under the run"):
        samples[0]
    del state["sources"][0]["version"]  # as format 1 stored it
    assert "the checkpoint has no checksum of it" in lines(opened("c", state))


def test_a_checksum_outlives_a_start_that_could_not_compare_it(too_large_to_read):
    list(checksum(["c"]))
    state = opened("c").state(1)
    Path("c.checksums").unlink()
    state = opened("c", state).state(2)
    overwrite(f"{copied()}.bin")
    with pytest.raises(Refusal, match="or run `ithaca checksum`"):
        opened("d", state)
    list(checksum(["d"]))
    with pytest.raises(Refusal, match=r"nothing in common with the data of the checkpoint \(c\)"):
        opened("d", state)
    overwrite()
    list(checksum(["c"]))
    with pytest.raises(Refusal, match="another checksum"):
        opened("c", state)
