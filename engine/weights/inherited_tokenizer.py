"""Which tokenizer a run reads with, when its config and its weights name different ones."""

from typing import NamedTuple

from ...models.hub import unpinned
from ..config.difference import changed_line
from ..config.schema import Config
from ..data.tokenizer import Tokenizer, keeps_encoding, reachable


class TokenizerChoice(NamedTuple):
    is_the_weights: bool = False
    is_unrelated: bool = False  # the config's, which gives the ids other meanings
    note: str | None = None


def choose_tokenizer(
    config: Config, name: str, trained: Tokenizer | None, weights: str, hf: str | None, is_resume: bool = False
) -> TokenizerChoice:
    """The `weights` were trained with `model.hf=hf` and the tokenizer `name`, which is `trained` if it is in reach.

    The config's tokenizer is used if it equals that one or adds tokens to it, or if the user insists.
    """
    key, given = ("data.tokenizer", config.data.tokenizer) if config.data.tokenizer else ("model.hf", config.model.hf)
    is_same_name = unpinned(given or "") == unpinned(name)
    if not given or (key == "model.hf" and not is_same_name and unpinned(given) == unpinned(hf or "")):
        return TokenizerChoice(is_the_weights=True)
    change = None if is_same_name else changed_line("data.tokenizer", name, given)
    if not trained:
        return TokenizerChoice(
            note=change and f"{change}; the checkpoint has no copy of the first, so the two are not compared"
        )
    if not (own := reachable(given, key)):  # Another `data.tokenizer` that is missing is refused when it is opened.
        return TokenizerChoice(is_the_weights=is_same_name or key == "model.hf")
    if keeps_encoding(trained, own):
        is_shown = is_resume and key == "data.tokenizer"  # A resume shows every changed key by itself.
        return TokenizerChoice(note=None if is_shown else change)
    if change and "tokenizer" in config.model.override:
        warning = f"warning: {change}, which gives the ids other meanings than the weights have learned"
        return TokenizerChoice(is_unrelated=True, note=warning)
    why = "is another. To use it, give it as data.tokenizer on the command line" if change else "has changed since"
    return TokenizerChoice(is_the_weights=True, note=f"kept: the tokenizer of {weights}, since {given} {why}.")
