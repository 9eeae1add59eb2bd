import contextlib
import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.cut import cut_to_fit
from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.runtime.gradients import Gradients
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state import Failure, Layout
from tests.engine.runs import column, rank_train, run_config, write_corpus
from tests.oracle import LOSS_TOLERANCE, rank_job
from tests.ranks import run_ranks


def rank_verify(config, broken=False):
    if broken:
        Gradients.complete = lambda self: None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, rank_job(config))
    return output.getvalue()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_sound_layout_passes_and_a_broken_one_fails(tmp_path, dtype):
    sections = {"parallel": {"tp": 2, "pp": 2}, "model": {"tie_word_embeddings": True}, "memory": {"mode": "smallest"}}
    config = run_config(tmp_path, "run", train={"dtype": dtype, "global_batch": 12}, **sections)
    said = run_ranks(4, rank_verify, config)[0]
    assert "all 24 gradients agree" in said and "train.global_batch from 12 to 4" in said
    assert ("yardstick" in said) == (dtype == "bf16")
    assert not (tmp_path / "run").exists()
    with pytest.raises(Failure, match=r"does not agree with one rank .* model.embed_tokens.weight"):
        run_ranks(4, rank_verify, config, broken=True)


def rank_verify_with_a_high_loss(config):
    compute = Trainer.compute_gradients
    Trainer.compute_gradients = lambda *args: SimpleNamespace(loss=compute(*args).loss * 1.001)
    return rank_verify(config)


@pytest.mark.slow
def test_rounding_that_repeated_tokens_share_passes_and_a_loss_a_thousandth_off_fails(tmp_path):
    """With this seed, one rank's own error in the loss is small by luck, and the layout's is of the usual size."""
    data = {"train": write_corpus(tmp_path / "long", documents=4000)}
    train = {"dtype": "bf16", "global_batch": 256, "micro_batch": 128, "seed": 32}
    config = run_config(tmp_path, "run", data=data, train=train, parallel={"tp": 2})
    assert "OK" in run_ranks(2, rank_verify, config)[0]
    with pytest.raises(Failure, match="does not agree with one rank in 1 figures: loss"):
        run_ranks(2, rank_verify_with_a_high_loss, config)


def test_a_large_model_is_cut_in_depth_and_length():
    config = load_config("qwen2.5-72b", ["data.seq_len=128K", "parallel.tp=8", "parallel.sp=8"])
    small, cuts = cut_to_fit(config, Layout(tp=8, sp=8), 80 * 2**30)
    assert cuts[0] == "model.num_hidden_layers from 80 to 2" and cuts[1].startswith("data.seq_len from 131072 to")
    assert (small.model.hidden_size, config.model.num_hidden_layers) == (8192, 80)


@pytest.mark.slow
def test_smollm2_gives_transformers_loss_on_real_text_at_sp3(tmp_path):
    import transformers

    name, text = "HuggingFaceTB/SmolLM2-135M", Path(json.__file__).read_text()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    row = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:257])
    with torch.no_grad():
        expected = torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0].double(), row[1:]).item()
    (tmp_path / "text.txt").write_text(text)
    settings = "model.init=pretrained parallel.sp=3 data.tokenizer=null data.shuffle=false data.seq_len=256 "
    settings += "train.steps=1 train.global_batch=1 train.dtype=fp32 train.device=cpu checkpoint.every=0"
    places = [f"model.hf={name}", f"data.train={tmp_path / 'text.txt'}", f"run.dir={tmp_path / 'run'}"]
    run_ranks(3, rank_train, load_config("tiny", places + settings.split()))
    print(column(tmp_path / "run", "loss"), expected)
    assert column(tmp_path / "run", "loss") == pytest.approx([expected], abs=LOSS_TOLERANCE)
    assert expected < 3
