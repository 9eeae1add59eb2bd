"""What ranks send each other arrives as it was, and is never unpickled."""

import errno
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch

from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.engine.config.load import load_config
from ithaca.engine.evaluation.evaluate import evaluate
from ithaca.engine.job.job import Job
from ithaca.engine.job.numa import Affinity
from ithaca.engine.job.team import Team
from ithaca.engine.training.loop import train
from ithaca.parallel_state.errors import Failure, Refusal
from ithaca.parallel_state.values import decode, encode
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    "value",
    [None, True, 2**70, -math.inf, "\udcff é\n", b"\0\xff", Path("a b/c"), {(1, 2): [{3}], "path": frozenset("x")}, ()],
)
def test_a_value_keeps_its_types(value):
    assert repr(decode(encode(value))) == repr(value)


def test_a_tensor_keeps_its_dtype_and_shape():
    for tensor in (torch.arange(6).view(2, 3).T, torch.ones(0, 2, dtype=torch.bfloat16), torch.tensor(True)):
        torch.testing.assert_close(decode(encode(tensor)), tensor, rtol=0, atol=0)


def test_nothing_else_is_sent_or_built():
    with pytest.raises(TypeError, match="Affinity cannot be sent"):
        encode([Affinity("n1", frozenset(), None)])
    for content in (pickle.dumps(Path("a")), b'{"os.getcwd": []}'):
        with pytest.raises((ValueError, KeyError)):
            decode(content)


ERRORS = [
    CorruptCheckpoint("torn"),
    Refusal("no"),
    OSError(errno.ENOENT, "gone", Path("f")),
    OSError("plain"),
    KeyError("bug"),
]


def exchange():
    job = Job()
    team, raised = Team(job.host_group), []
    for error in ERRORS:

        def fail_on_rank_1(error=error):
            if job.rank == 1:
                raise error

        with pytest.raises((Failure, OSError)) as caught:
            team.each(fail_on_rank_1)
        raised.append((type(caught.value), str(caught.value).splitlines()[-1]))
    with pytest.raises(Failure, match="cannot be sent"):  # on all ranks, so that none waits
        team.lead(object)
    affinities = job.from_all(Affinity("n" * job.rank, frozenset([job.rank]), None), Affinity)
    shared = team.lead(lambda: {3: Path("a")}), team.gather(lambda: "x" * job.rank), team.scatter(lambda: [[], [1, 2]])
    return raised, [seat.allowed for seat in affinities], *shared


def test_values_and_errors_reach_the_other_ranks():
    raised = [
        (CorruptCheckpoint, "torn"),
        (Refusal, "no"),
        (FileNotFoundError, "[Errno 2] gone: 'f'"),
        (OSError, "plain"),
    ]
    common = [*raised, (Failure, "KeyError: 'bug'")], [{0}, {1}], {3: Path("a")}
    assert run_ranks(2, exchange) == [(*common, ["", "x"], []), (*common, [], [1, 2])]


def unpickled_in_a_life(configs):
    """Every unpickler reports the classes that it looks up. Torch's collectives are watched for plain pickles too."""
    seen = []
    sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and seen.append(arguments))
    torch.distributed.distributed_c10d._unpickler = lambda file: seen.append("a collective") or pickle.Unpickler(file)
    for config in configs:
        train(config, Job())
    evaluate(configs[-1], Job())
    in_the_life = list(seen)
    torch.distributed.all_gather_object([None] * 4, Path())  # both watches must notice this one
    return in_the_life, "a collective" in seen and len(set(seen)) > 1


def test_training_saving_resuming_and_evaluating_unpickle_nothing(tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(500)))
    keys = [f"run.dir={tmp_path}/run", f"data.train={text}", f"data.valid={text}", "data.seq_len=32", "parallel.pp=2"]
    keys += ["model.hidden_size=32", "model.intermediate_size=64", "train.global_batch=4", "train.steps=2"]
    configs = [load_config("tiny", [*keys, *more]) for more in (["run.stop_at_step=1"], [])]
    assert run_ranks(4, unpickled_in_a_life, configs) == [([], True)] * 4
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/step-*")) == ["step-000001", "step-000002"]
