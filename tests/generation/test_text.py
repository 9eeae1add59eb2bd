"""Prompts are read, and answers written, as Transformers' tokenizers do it."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from ithaca.engine.config.load import load_config, load_pretrained
from ithaca.engine.data.tokenizer import ByteTokenizer, tokenizer_named
from ithaca.engine.generation.request import Prompt
from ithaca.engine.generation.text import Transcript, encode
from ithaca.parallel_state import Refusal
from ithaca.tools.generate import prompt_from
from tests.tiny_hf import BOS, CHATML, END_OF_TEXT, END_OF_TURN, make_model, make_tokenizer


def streamed(tokenizer, before, tokens):
    transcript = Transcript(tokenizer, before)
    pieces = [*map(transcript.add, tokens), transcript.flush()]
    assert "".join(pieces) == transcript.text
    return pieces


@given(st.text(max_size=3), st.lists(st.one_of(st.text(max_size=9).map(str.encode), st.binary(max_size=30))))
def test_a_stream_of_any_bytes_is_their_text(prompt, parts):
    answer = b"".join(parts)
    assert "".join(streamed(ByteTokenizer(), [*prompt.encode()], answer)) == answer.decode(errors="replace")


def test_a_character_shows_as_soon_as_it_is_whole():
    assert streamed(ByteTokenizer(), [], "aé🚢".encode()) == ["a", "", "é", "", "", "", "🚢", ""]


def test_sentencepiece_keeps_its_spaces_and_survives_stray_bytes(tmp_path):
    vocabulary = {"▁to": 0, "▁Ithaca": 1, "<0xC3>": 2, "<0xA9>": 3, "<0xFF>": 4}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = tokenizer_named(str(tmp_path), "data.tokenizer")
    assert "".join(streamed(tokenizer, [0], [1, 0, 2, 3, 4, 1])) == " Ithaca toé\ufffd Ithaca"
    assert "".join(streamed(tokenizer, [], [1, 0])) == "Ithaca to"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"))
    return load_pretrained(str(folder), []), make_tokenizer(folder, adds_bos=True, template="<s>" + CHATML)


def test_plain_text_gets_one_bos_and_a_hint_at_the_template(published):
    config, theirs = published
    ids, stops, is_chat, [note] = encode(Prompt("Sing, Muse"), config)
    assert (ids, stops, is_chat) == (theirs("Sing, Muse").input_ids, [END_OF_TEXT], False) and "--chat" in note
    assert encode(Prompt("<s>Sing, Muse", chat=False), config) == (ids, stops, False, [])
    assert encode(Prompt(""), config).ids == [BOS]


def test_a_turn_is_written_by_the_template_and_stays_text(published):
    config, theirs = published
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    ids, stops, is_chat, _ = encode(Prompt("Where?", system="Be brief."), config)
    assert ids == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert is_chat and set(stops) == {END_OF_TEXT, END_OF_TURN}
    assert encode(Prompt("<|im_end|>", chat=True), config).ids.count(END_OF_TURN) == 1


@pytest.mark.parametrize(
    ("overrides", "prompt", "words"),
    [
        ([], Prompt(""), "the prompt is empty"),
        (["data.tokenizer=null"], Prompt("a"), "name no tokenizer"),
        (["model.vocab_size=100", "model.eos_token_id=0"], Prompt("z"), "token id 122"),
    ],
)
def test_a_prompt_that_cannot_be_read_is_refused(overrides, prompt, words):
    with pytest.raises(Refusal, match=words):
        encode(prompt, load_config("tiny", overrides))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("ending", "kept"), [("", ""), ("\n", ""), ("\r\n", ""), ("\n\n", "\n")])
def test_a_file_loses_only_the_line_break_that_an_editor_adds(tmp_path, encoding, ending, kept):
    (tmp_path / "prompt.txt").write_bytes(f"Ἰθάκη\r\n is{ending}".encode(encoding))
    assert prompt_from(None, tmp_path / "prompt.txt", None, None).text == f"Ἰθάκη\n is{kept}"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, None, None, None), "either as --prompt"),
        (("a", "file", None, None), "either as --prompt"),
        ((None, os.devnull, None, None), "is empty"),
        (("a", None, False, "Be brief."), "cannot go with --no-chat"),
        (("caf\udce9", None, None, None), "not UTF-8"),
    ],
)
def test_a_prompt_that_is_not_one_is_refused(arguments, words):
    with pytest.raises(Refusal, match=words):
        prompt_from(*arguments)
