"""Chooses the tokens that start and end a document, for every reader of documents."""

from typing import NamedTuple

from pydantic import BaseModel

from ...parallel_state.errors import Refusal
from ..config.data import DataConfig
from .tokenizer import Tokenizer

AUTO, NONE = "auto", "none"
# Model families spell the end of a text in these ways. If a tokenizer has several, the first counts.
END_OF_TEXT = ["<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS_TOKEN>", "[EOS]", "</s>"]


class Boundaries(NamedTuple):
    bos: int | None
    eos: int


class Reading(BaseModel, frozen=True):
    """Says how raw files become tokens. A checkpoint stores it for each source, so that a run keeps its tokens."""

    bos: str = AUTO
    eos: str = AUTO
    format_1: bool = False
    """If set, records are read, and `auto` is resolved, as in checkpoint format 1."""

    @classmethod
    def of(cls, data: DataConfig) -> "Reading":
        return cls(bos=data.bos, eos=data.eos)

    def under(self, data: DataConfig) -> "Reading":
        """Returns a copy in which the keys that the user has set take precedence."""
        return self.model_copy(update={key: getattr(data, key) for key in ("bos", "eos") if data.is_explicit(key)})

    def boundaries(self, tokenizer: Tokenizer) -> Boundaries:
        return choose_boundaries(tokenizer, self.bos, self.eos, format_1=self.format_1)

    def resolved(self, tokenizer: Tokenizer) -> "Reading":
        """Returns a copy that names the tokens for which `auto` stands."""
        bos, eos = (as_setting(tokenizer, number) for number in self.boundaries(tokenizer))
        return self.model_copy(update={"bos": bos, "eos": eos})


FORMAT_1 = Reading(format_1=True)  # It gives raw text no BOS, and the EOS that the tokenizer declares.


def choose_boundaries(
    tokenizer: Tokenizer, bos: str = AUTO, eos: str = AUTO, section: str = "data.", format_1: bool = False
) -> Boundaries:
    """`bos` and `eos` are `auto`, `none` or a token's text. Messages put `section` before their names."""
    if eos == NONE:
        raise Refusal(f"{section}eos is none, but every document ends with a token. Name one, or leave it out.")
    if eos != AUTO:
        end = tokenizer.id_of(eos, f"{section}eos is")
    else:
        end = tokenizer.declared("eos") if format_1 else _end_of_text(tokenizer)
    return Boundaries(choose_bos(tokenizer, NONE if format_1 and bos == AUTO else bos, section), end)


def choose_bos(tokenizer: Tokenizer, bos: str = AUTO, section: str = "data.") -> int | None:
    if bos != AUTO:
        return None if bos == NONE else tokenizer.id_of(bos, f"{section}bos is")
    if len(leading := tokenizer.leading_ids()) > 1:
        way_out = "Set data.bos to one of them, or to none" if section == "data." else "Give --bos or --no-bos"
        raise Refusal(
            f"The tokenizer {tokenizer.name} starts a text with {', '.join(name_of(tokenizer, n) for n in leading)}, "
            f"and a document can have one BOS. {way_out}."
        )
    # Transformers 4 heeds this key, so a model that has it was trained with the BOS.
    if not leading and tokenizer.settings("tokenizer_config.json").get("add_bos_token") is True:
        return tokenizer.declared("bos")
    return leading[0] if leading else None


def _end_of_text(tokenizer: Tokenizer) -> int:
    """A chat model declares the end of a turn as its EOS, but its documents ended with another token."""
    declared, special = tokenizer.declared("eos"), tokenizer.special_tokens
    ends = [special[token] for token in END_OF_TEXT if token in special]
    if not ends or declared in ends:
        return declared
    stops = tokenizer.settings("generation_config.json").get("eos_token_id")
    if listed := [end for end in ends if isinstance(stops, list) and str(end) in map(str, stops)]:
        return listed[0]
    return ends[0] if tokenizer.has_chat_template() else declared


def as_setting(tokenizer: Tokenizer, number: int | None) -> str:
    """Returns the value of `data.bos` or `data.eos` for this id. An id that only config.json knows gives `auto`."""
    return NONE if number is None else tokenizer.token(number) or AUTO


def name_of(tokenizer: Tokenizer | None, number: int) -> str:
    token = tokenizer and tokenizer.token(number)
    return f"{token!r} ({number})" if token else f"id {number}"


def describe(tokenizer: Tokenizer | None, bos: int | None, eos: int | None) -> str:
    start = "have no BOS" if bos is None else f"start with {name_of(tokenizer, bos)}"
    return f"documents {start}, and " + ("have no EOS" if eos is None else f"end with {name_of(tokenizer, eos)}")
