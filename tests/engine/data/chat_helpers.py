"""A small tokenizer, and published chat templates, which TRL ships each beside a copy that marks the answers."""

import json
from functools import cache
from importlib.metadata import distribution

import tokenizers

from ithaca.engine.data.chat.format_1 import Format1Tokenizer
from ithaca.engine.data.chat.raw import read_conversations
from ithaca.engine.data.chat.template import ChatTokenizer

SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"),
]


def published(name):
    return str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))


@cache
def _trained():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator(["user assistant system Say yes yes again The sky is blue.\n\n"], trainer)
    model.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return model


def write_tokenizer(folder, template=None):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_trained(), bos_token="<s>", eos_token="</s>")
    if template:
        with open(published(template)) as file:
            tokenizer.chat_template = file.read()
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_chats(files, config, reading=None):
    kind = Format1Tokenizer if reading and reading.format_1 else ChatTokenizer
    return read_conversations("chats", files, kind(config.data, config.tokenizer, reading))
