import json
import math

import pytest
import torch
from safetensors.torch import save_file

from ithaca.models.architecture import Architecture
from ithaca.models.hf_weights import HfWeights
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.pieces import Piece
from tests.engine.checkpoint.helpers import MODEL, blank, cut

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weights_of(**changes):
    generator = torch.Generator().manual_seed(0)
    shapes = Architecture(**MODEL | changes).parameter_shapes()
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def read(folder, **changes):
    architecture = Architecture(**MODEL | changes)
    tensors = {name: torch.full(shape, math.nan) for name, shape in architecture.parameter_shapes().items()}
    pieces = {name: Piece.whole(tensor) for name, tensor in tensors.items()}
    HfWeights(str(folder), type(architecture)).read(pieces, architecture)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def save_sharded(weights, folder):
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")


@pytest.mark.parametrize("sharded", [False, True])
def test_each_rank_gets_its_boxes(tmp_path, sharded):
    weights = weights_of()
    save_sharded(weights, tmp_path) if sharded else save_file(weights, tmp_path / "model.safetensors")
    for rank in range(12):
        pieces = blank(cut({name: w.float() for name, w in weights.items()}, tp=2, pp=2, rank=rank, world=12))
        HfWeights(str(tmp_path), Architecture).read(pieces, Architecture(**MODEL))
        for name, piece in pieces.items():
            assert torch.equal(piece.data, weights[name][piece.slices].float())


@pytest.mark.parametrize("stored_as", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD], ["embed_tokens.weight"]])
def test_a_tied_model_reads_under_either_name_and_may_cut_layers(tmp_path, stored_as):
    weights = weights_of(tie_word_embeddings=True)
    stored = {name: w for name, w in weights.items() if name != EMBEDDING}
    stored |= {name: weights[EMBEDDING].clone() for name in stored_as}
    save_file(stored | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)}, tmp_path / "model.safetensors")
    expected = {name: w for name, w in weights.items() if ".layers.1." not in name}
    torch.testing.assert_close(read(tmp_path, tie_word_embeddings=True, num_hidden_layers=1), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "changes", "message"),
    [
        (weights_of(), {"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        (weights_of(tie_word_embeddings=True), {}, "no tensor lm_head.weight.*tie_word_embeddings=true"),
        (weights_of(), {"vocab_size": 10}, r"has shape \[11, 8\], but the model needs \[10, 8\]"),
        (weights_of(), {"model_type": "llama"}, "k_proj.bias and 5 more, which the model would drop"),
        (weights_of(), {"tie_word_embeddings": True}, "lm_head.weight differs"),
        (weights_of() | {HEAD: torch.ones(11, 8, dtype=torch.int8)}, {}, "is I8, so the model is quantised"),
        (weights_of() | {HEAD: torch.ones(11, 8).to(torch.float8_e4m3fn)}, {}, "quantised"),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, stored, changes, message):
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(Refusal, match=message):
        read(tmp_path, **changes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "model-00002-of-00002.safetensors",
            lambda old: old[:-1],
            "00002.safetensors is missing, unreadable or damaged",
        ),
        ("model-00002-of-00002.safetensors", None, "00002.safetensors is missing"),
        ("model.safetensors.index.json", lambda old: old[:-9], "is not a readable index"),
        ("model.safetensors.index.json", lambda old: old.replace(b'"model-0', b'"../model-0'), "outside its folder"),
        ("model.safetensors.index.json", None, r"\.bin or \.pt files are pickles"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, message):
    save_sharded(weights_of(), tmp_path)
    path = tmp_path / name
    path.write_bytes(content(path.read_bytes())) if content else path.unlink()
    with pytest.raises(Refusal, match=message):
        read(tmp_path)
