"""Stored checkpoints rely on these values. If one changes, mend the code, or add an order version beside this one."""

import hashlib

import numpy as np
import pytest

from ithaca.engine.data import open_samples, open_validation, write_indexed
from ithaca.engine.data.blend import SizeBlend, WeightedBlend, exact_shares
from ithaca.engine.data.order import Order, Walk

from .helpers import config, counting, heads, opened

STATE = {
    "order_version": 1,
    "consumed": 9,
    "skipped": [[2, 4]],
    "phases": [{"start": 0, "streams": [0, 1], "weights": [0.3, 0.7], "positions": [0, 0]}],
    "sources": [
        {
            "path": "a",
            "fingerprint": "248f232e1dae729f21155fa6dd1b419c",
            "order": {"size": 100, "seq_len": 8, "shuffle": True, "seed": 0, "stream": 0, "inherited": None},
            "position": 3,
            "tokens": 16,
        },
        {
            "path": "b",
            "fingerprint": "ae23dffee03ba2ef3d19c801ef873308",
            "order": {"size": 401, "seq_len": 8, "shuffle": True, "seed": 0, "stream": 1, "inherited": None},
            "position": 8,
            "tokens": 56,
        },
    ],
}
WINDOWS = {
    (1001, 8): [22, 48, 59, 18],
    (100000000, 4096): [13742, 10863, 6166, 15346],
    (100000000000, 1000): [23480193, 76492608, 92077433, 16124121],
}


def test_a_stored_state_resumes(tmp_path):
    train = [(counting(tmp_path / "a", 100), 0.3), (counting(tmp_path / "b", 401, 1000), 0.7)]
    expected = [1176, 1272, 1392, 16, 1224, 1208, 48, 1192, 1264, 1160, 0, 1064, 1184, 64]
    assert heads(opened(train, STATE, shuffle=True), 0, 14) == expected
    assert heads(opened(train, shuffle=True, skip_samples=[(2, 4)]), 0, 14) == expected


def test_windows():
    for (size, seq_len), expected in WINDOWS.items():
        assert list(map(Walk(Order(size, seq_len, True, 7, 1)).window, [0, 1, 2, 10**9])) == expected


def test_blends():
    weighted, sized = WeightedBlend(exact_shares([1 / 3, 1 / 7, 0.05, 0.001])), SizeBlend([3, 50, 20])
    assert [weighted.pick(10**12 + turn)[0] for turn in range(16)] == [1, 0, 0, 1, 0, 0, 1, 0, 2, 0, 0, 1, 0, 0, 1, 0]
    assert weighted.counts(10**12) == [632282539970, 270978231415, 94842380996, 1896847619]
    assert [sized.pick(turn)[0] for turn in range(16)] == [1, 2, 1, 1, 1, 2, 1, 1, 2, 1, 1, 1, 0, 2, 1, 1]


def test_the_fingerprint_of_a_large_source(tmp_path):
    write_indexed(tmp_path / "c", np.array_split(np.resize(np.arange(251, dtype=np.uint8), 2**24 + 1), 7), np.uint8)
    assert opened(tmp_path / "c").state(0)["sources"][0]["fingerprint"] == "65644155f84b94c8a7367a954b385781"


# Commit 0a2b543 gave these: the fingerprint, the size, a digest of samples 0 to 19, and the samples to validate on.
OF_LONG_DOCUMENTS = {
    False: ("79c29ecd4c999e641a3b80f79ce23e32", 7831812, "b7c607a30a9d0841", 38),
    True: ("79c29ecd4c999e641a3b80f79ce23e32", 7831812, "e19f37ed8aee2bf1", 44),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """They have over 2**24 tokens in all, and each has more documents than one run."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(2):
        ends = np.cumsum((np.arange(9000) + shard) ** 2 % 2003)
        write_indexed(
            folder / str(shard), np.split(np.resize(np.arange(251, dtype=np.uint8), ends[-1]), ends[:-1]), np.uint8
        )
    return folder


def of_long_documents(shards, pack):
    settings = config(
        {"path": str(shards), "min_tokens": 1500}, seq_len=2048, shuffle=True, pack=pack, valid_share=0.01
    )
    samples, (held_out,) = open_samples(settings), open_validation(settings).values()
    (source,) = samples.state(0)["sources"]
    content = b"".join(samples[i].tokens.tobytes() + samples[i].document_starts.tobytes() for i in range(20))
    return source["fingerprint"], source["order"]["size"], hashlib.sha256(content).hexdigest()[:16], len(held_out)


@pytest.mark.parametrize("pack", [False, True])
def test_the_long_documents_of_a_large_source(shards, pack):
    assert of_long_documents(shards, pack) == OF_LONG_DOCUMENTS[pack]
