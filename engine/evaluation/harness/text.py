"""Turns the harness's text into the tokens that its Transformers back end would make of it."""

import json
from array import array
from pathlib import Path

import xxhash
from jinja2 import TemplateError

from ....parallel_state.errors import Refusal
from ...data.boundaries import choose_bos
from ...data.chat.template import ChatTokenizer
from ...data.chat.tokens import follow_settings
from ...data.tokenizer import open_tokenizer
from .process import HarnessSpec


class Text:
    """Keeps the tokens that it has made, since every milestone gets the same prompts."""

    def __init__(self, spec: HarnessSpec) -> None:
        self._tokenizer = tokenizer = open_tokenizer(spec.tokenizer)
        self._vocab_size, self._known, self.notes = spec.vocab_size, {}, []
        self._chat = chat = ChatTokenizer(spec.data, spec.tokenizer) if spec.settings.chat else None
        if chat:
            chat.template_for(tools=False)  # It refuses a tokenizer that has none.
            follow_settings(tokenizer, chat.tokenizer.added_tokens_decoder)
        self.bos, self.eos = choose_bos(tokenizer, spec.data.bos), tokenizer.declared("eos")
        self.prefix = next(each for each in (self.bos, self._named_bos(), self.eos) if each is not None)
        stops = [self.eos, *spec.stop_ids, chat and chat.end_of_turn()]
        self.stop_ids = sorted({each for each in stops if each is not None})

    def ids(self, text: str) -> list[int]:
        if (key := xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))) not in self._known:
            ids = list(self._tokenizer.ids([text])[0])
            if (highest := max(*ids, self.prefix, 0)) >= self._vocab_size:
                raise Refusal(
                    f"it has token id {highest}, outside model.vocab_size={self._vocab_size}. "
                    "Set data.tokenizer to the model's tokenizer."
                )
            self._known[key] = array("i", ids)
        return self._known[key].tolist()

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, skip_special_tokens=True)

    def render(self, messages: list[dict[str, str]], opens_answer: bool) -> str:
        chat = self._chat
        assert chat
        try:
            return chat.tokenizer.apply_chat_template(
                messages,
                chat_template=chat.template_for(tools=False),
                tokenize=False,
                add_generation_prompt=opens_answer,
                continue_final_message=not opens_answer,
                **chat.settings.variables,
            )
        except TemplateError:
            if messages[0]["role"] != "system":
                raise
            self.notes = ["warning: the chat template takes no system message, so the tasks' descriptions are left out"]
            return self.render(messages[1:], opens_answer)

    def save_tokenizer(self, folder: Path) -> None:
        """RULER opens a tokenizer with `trust_remote_code=True`, so it gets a copy that names no code."""
        self._tokenizer.backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))

    def _named_bos(self) -> int | None:
        """A tokenizer may name a BOS that it does not add."""
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if token := self._tokenizer.settings(name).get("bos_token"):
                return self._tokenizer.backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        return None
