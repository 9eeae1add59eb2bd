"""Conversations get the ids of tokenizer.json, and those spell the template's text."""

import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ithaca.engine.data import open_samples
from ithaca.engine.data.chat.tokens import make_as_tuned
from ithaca.engine.data.tokenizer import tokenizer_named
from ithaca.parallel_state.errors import Refusal
from tests.engine.data.chat_helpers import turns, write_records
from tests.engine.data.helpers import config
from tests.engine.data.test_chats import listed, read
from tests.tiny_hf import CHATML, make_tokenizer

QUESTION, ANSWER = "when does the ferry leave", "the ferry leaves at nine"
RECORDS = [{"messages": turns(QUESTION, ANSWER)}]
TEXT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n{ANSWER}<|im_end|>\n"


def sentencepiece(folder, family, older=False, **settings):
    """`older` is the form of Llama 2's file."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False)
    core.train_from_iterator([f"{QUESTION} {ANSWER} user assistant\n"], trainer)
    if older:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.pre_tokenizer = None
        core.add_special_tokens([AddedToken(token, normalized=True, special=True) for token in special])
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|im_end|>", "chat_template": CHATML} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    return core


def test_a_qwen2_model_keeps_its_tokenizer(tmp_path):
    core = sentencepiece(tmp_path, "qwen2", tokenizer_class="PreTrainedTokenizerFast")
    found = read(tmp_path, RECORDS)
    assert found.ids.tolist() == core.encode(TEXT).ids
    assert core.decode(found.ids[found.learned].tolist(), skip_special_tokens=False) == f"{ANSWER}<|im_end|>\n"
    make_as_tuned(exported := tokenizer_named(str(tmp_path), "key"), format_1=True)
    of_format_1 = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT, add_special_tokens=False)
    assert exported.ids([TEXT]) == [of_format_1] != [core.encode(TEXT).ids]
    with pytest.raises(Refusal, match="has no token for '9'"):
        read(tmp_path, [{"messages": turns(QUESTION, "at 9")}])


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_2s_file_follows_legacy_and_finds_its_special_tokens(tmp_path, legacy):
    core = sentencepiece(tmp_path, "llama", older=True, legacy=legacy)
    ids = read(tmp_path, RECORDS).ids.tolist()
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT, add_special_tokens=False)
    spelled = {number: token for token, number in core.get_vocab(with_added_tokens=False).items()}
    assert ids.count(core.token_to_id("<|im_end|>")) == 2
    assert ("".join(spelled[token] for token in ids).replace("▁", " ") == TEXT) != legacy
    make_as_tuned(exported := tokenizer_named(str(tmp_path), "key"), format_1=False)
    assert Tokenizer.from_str(exported.backend.to_str()).encode(TEXT).ids == ids


def test_a_token_that_only_the_tokenizers_config_has(tmp_path):
    tokenizer = make_tokenizer(tmp_path, template=CHATML.replace("im_end", "done"))
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"eos_token": "<|done|>"}))
    found = read(tmp_path, RECORDS)
    assert found.ids[found.learned].tolist() == [*tokenizer.encode(ANSWER), 260, *tokenizer.encode("\n")]


@pytest.mark.parametrize(
    "settings", [{"adds_bos": True}, {"eos": "<|im_end|>", "template": CHATML}, {"bos_token": "<s>"}], ids=str
)
def test_a_prompt_and_completion_have_the_boundaries_of_raw_text(tmp_path, settings):
    make_tokenizer(tmp_path, **settings)
    text = write_records(tmp_path / "text.jsonl", [{"text": QUESTION + ANSWER}] * 2)
    samples = open_samples(config(text, seq_len=60, tokenizer=str(tmp_path), pack=True))
    records = [{"prompt": QUESTION, "completion": ANSWER + end} for end in ("", "<|endoftext|>")]
    if "adds_bos" in settings:
        records[1]["prompt"] = f"<s>{QUESTION}"
    (ids, learned), spelled = listed(read(tmp_path, records))
    assert ids == samples[0].tokens[: len(ids)].tolist() and ids[-1] == 256 and spelled == (ids, learned)
    assert learned == [False] * (len(ids) - len(ANSWER) - 1) + [True] * (len(ANSWER) + 1)
