"""Every chat template that TRL ships, against sentinel texts and against TRL's copy with generation marks."""

import json
import re
from itertools import groupby
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from ithaca.engine.data.chat.fields import parse_record
from ithaca.engine.data.chat.formats import BadRecord
from ithaca.engine.data.chat.template import ChatTokenizer
from ithaca.engine.data.tokenizer import byte_tokenizer
from tests.engine.data.chat_helpers import published, turns
from tests.engine.data.helpers import config

FOLDER = Path(published("qwen3")).parent
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
# The token at which each family's generation stops, then others that end a turn. The first prefix that fits counts.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    ("gemma4", "diffusion_gemma"): ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|end|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    ("llava", "mistral"): ["</s>"],
    "muse": ["<|eot|>", "<|eom|>"],
    "olmo": ["</s>", "<|im_end|>"],
    ("phi3", "phi4_mini"): ["<|end|>", "</s>"],
    "": ["<|im_end|>"],
}
# What is learned starts where the generation prompt ends. TRL's marks for these start a little earlier or later.
OPENINGS = {"nemotron": "^<think>", "deepseekv4": "^</think>", "diffusion_gemma": r"^<\|turn>model\n"}


def call(number):
    function = {"name": f"Learn{number}", "arguments": {"at": f"Learn{number + 1}"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def calling(*numbers, **fields):
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{n}", "content": f"Given{n}"} for n in numbers]
    return [{"role": "assistant", "content": "", "tool_calls": [*map(call, numbers)], **fields}, *results]


def tool(number):
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "When."}}}
    return {"type": "function", "function": {"name": f"Learn{number}", "description": "A", "parameters": parameters}}


ASK, ANSWER, AGAIN, LAST = TURNS = turns("Given1", "Learn1", "Given2", "Learn2")
CONVERSATIONS = {
    "single": TURNS[:2],
    "multi": TURNS,
    "system": [{"role": "system", "content": "Given0"}, *TURNS],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Learn3"}, AGAIN, LAST | {"reasoning_content": "Learn4"}],
    "inline": turns("Given1", "<think>\nLearn3\n</think>\n\nLearn1", "Given2", "<think>\nLearn4\n</think>\n\nLearn2"),
    "call": [ASK, *calling(5), ANSWER, AGAIN, LAST],
    "calls": [ASK, *calling(5, 7), ANSWER],
    "reasoned call": [ASK, *calling(5, reasoning_content="Learn3"), ANSWER, AGAIN, LAST],
}
TOOLS = [tool(5), tool(7)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """The bytes, and the markers of all templates. As in real ones, `<think>` and its like are not special."""
    texts, core = "".join(file.read_text() for file in FOLDER.glob("*.jinja")), byte_tokenizer()
    markers = re.findall(r"<[|｜]?[\w▁]+[|｜]>|<\|\w+>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", texts)
    core.add_special_tokens(["<s>", "</s>", "</assistant>", *sorted(set(markers))])
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return PreTrainedTokenizerFast.from_pretrained(folder)


def stretches(tokenizer, ids, learned):
    runs = groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]).strip() for on, run in runs if on]


def sentinels(kind, value):
    return sorted(re.findall(rf"{kind}\d", value if isinstance(value, str) else json.dumps(value)))


def rendered(tokenizer, template, messages, tools, **options):
    """By Transformers, in whichever form the template takes: arguments as JSON, or text as parts."""
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    as_json = json.loads(re.sub(r'\{"at": "\w+"\}', lambda found: json.dumps(found[0]), json.dumps(messages)))
    for form in (messages, as_json, as_parts):
        try:
            text = tokenizer.apply_chat_template(form, tools=tools, chat_template=template, tokenize=False)
        except Exception:
            continue
        if "Given1" in text:
            return tokenizer.apply_chat_template(form, tools=tools, chat_template=template, **options)
    return None


def is_written(tokenizer, template, messages, tools):
    """Whether the template renders the conversation, and each answer in full while it is the last."""
    text = rendered(tokenizer, template, messages, tools, tokenize=False) or ""
    for index, message in enumerate(messages):
        turn = text
        if message["role"] == "assistant":
            turn = rendered(tokenizer, template, messages[: index + 1], tools, tokenize=False) or ""
        if not all(word in turn for word in sentinels("(?:Learn|Given)", message)):
            return False
    return True


def check(tokenizer, chat, name, kind, read=parse_record):
    """Returns how far the conversation could be checked."""
    messages, tools = CONVERSATIONS[kind], TOOLS if "call" in kind else None
    template, ends = chat.template_for(False), next(ends for start, ends in ENDS.items() if name.startswith(start))
    try:
        documents = chat.encode(read({"messages": messages, "tools": tools}, False))
    except BadRecord as error:
        assert not is_written(tokenizer, template, messages, tools), error
        return "refused"
    learned = [stretch for document in documents for stretch in stretches(tokenizer, *document)]
    assert len(learned) == sum(message["role"] == "assistant" for message in messages), learned
    assert sorted(set(sentinels("Learn", learned))) == sentinels("Learn", messages), learned
    assert not sentinels("Given", learned) and all(stretch.endswith(tuple(ends)) for stretch in learned), learned
    text = tokenizer.decode(documents[-1].ids)
    assert sentinels("Given", text) == sentinels("Given", messages)
    assert text.removesuffix("<|user|>") == rendered(tokenizer, template, messages, tools, tokenize=False)

    marked = FOLDER / (f"{name}.jinja" if "endgeneration" in template else f"{name}_training.jinja")
    if len(documents) == 1 and marked.exists():
        found = rendered(tokenizer, marked.read_text(), messages, tools, return_assistant_tokens_mask=True)
        if found and tokenizer.decode(found["input_ids"]) == text:
            expected = stretches(tokenizer, found["input_ids"], found["assistant_masks"])
            opening = next((pattern for start, pattern in OPENINGS.items() if name.startswith(start)), "")
            assert [re.sub(opening, "", text) for text in learned] == [re.sub(opening, "", text) for text in expected]
            return "as TRL"
    return "sentinels"


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_learned_with_its_end_and_nothing_else_is(tokenizer, name):
    settings = config("a", seq_len=2**14, tokenizer=tokenizer.name_or_path, chat={"template": published(name)})
    chat = ChatTokenizer(settings.data, settings.tokenizer)
    assert tokenizer.decode(chat.end_of_turn()) == next(e[0] for start, e in ENDS.items() if name.startswith(start))
    results = {kind: check(tokenizer, chat, name, kind) for kind in CONVERSATIONS}
    assert results["single"] != "refused" and results["multi"] != "refused"
