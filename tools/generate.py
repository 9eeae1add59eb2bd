"""`ithaca generate` checks its options, and spreads one prompt over all the ranks."""

import math
import os
from pathlib import Path

from ..engine.config.execution import ParallelConfig
from ..engine.config.schema import Config
from ..engine.generation.request import Prompt, Request
from ..engine.generation.sampling import GREEDY, Sampling
from ..engine.job.placement import Placement
from ..engine.plan.fit import fewest_heads
from ..parallel_state.errors import Refusal
from ..parallel_state.textfiles import read_text
from .launch import launch, world_size
from .weights import resolved, typed_keys

OPTIONS = ("--prompt", "--max-tokens", "--temperature", "--top-k", "--top-p", "--seed", "--system")
MAX_PROMPT_BYTES = 2**25  # That is about eight million tokens, and as much as a tokenizer takes at once.


def generate(source: str, overrides: list[str], nproc: int | None, request: Request) -> None:
    ranks = world_size(nproc)
    _check_overrides(overrides)
    config = resolved(source, overrides, ranks)
    _spread_the_prompt(config, ranks, typed_keys(overrides))
    launch("ithaca.engine.evaluation.generate:generate", config, nproc, arguments=(request,))


def _check_overrides(overrides: list[str]) -> None:
    for key, is_pair, _ in (override.partition("=") for override in overrides):
        if not is_pair:
            raise Refusal(f"{key[:100]!r} is no key=value. If it is part of the prompt, put all of that in quotes.")
        if (option := f"--{key.replace('_', '-')}") in OPTIONS:
            raise Refusal(f"{key} is no key of a config. Give it as the option {option}.")


def prompt_from(text: str | None, file: Path | None, chat: bool | None, system: str | None) -> Prompt:
    if file is not None and text is None:
        file = Path("/dev/stdin") if str(file) == "-" else file
        text = read_text(file, MAX_PROMPT_BYTES).removesuffix("\n")  # An editor adds that line break by itself.
        if not text:
            raise Refusal(f"--prompt-file {file} is empty. Write the prompt in it.")
    elif file is not None or text is None:
        raise Refusal("give the prompt either as --prompt TEXT or as --prompt-file FILE.")
    if system is not None and chat is False:
        raise Refusal("--system is a turn of a conversation, so it cannot go with --no-chat. Leave out one of the two.")
    for option, given in ("--prompt", text), ("--system", system or ""):
        if any("\ud800" <= letter <= "\udfff" for letter in set(given)):
            raise Refusal(f"{option} has bytes that are not UTF-8. Set the terminal to UTF-8, or use --prompt-file.")
    return Prompt(text, chat, system)


def sampling_from(temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> Sampling:
    """Any of the options turns sampling on, by default at a temperature of 1."""
    options = {"top_k": top_k, "top_p": top_p, "seed": seed}
    given = {name: value for name, value in options.items() if value is not None}
    if temperature is not None and not 0 <= temperature < math.inf:
        raise Refusal(f"--temperature {temperature:g} must be 0 or more. 0 is greedy, and 1 is the model's own odds.")
    if top_p is not None and not 0 < top_p <= 1:
        raise Refusal(f"--top-p {top_p:g} must be above 0 and at most 1, as in --top-p 0.9.")
    if temperature == 0 and given:
        option = next(iter(given)).replace("_", "-")
        raise Refusal(f"--{option} has no effect with --temperature 0, which is greedy. Leave out one of the two.")
    return Sampling(temperature or 1.0, **given) if temperature or given else GREEDY


def _spread_the_prompt(config: Config, ranks: int, typed: set[str]) -> None:
    """Data parallelism has nothing to share here, so its ranks go to the other axes.

    tp comes first, since only it divides the weights that each new token reads. It takes no more than a node, and
    copies no KV head. Then comes sp, or the ring if sp would lack heads.
    """
    if "parallel.replicas" not in typed:
        config.parallel.replicas = 1
    try:
        config.parallel.layout(ranks)
    except Refusal:  # As with a run, the layout that a config trains with need not fit these ranks.
        if any(key.startswith("parallel") for key in typed):
            raise
        config.parallel = ParallelConfig()
    parallel, place = config.parallel, Placement.from_environment(os.environ)
    if "parallel.tp" not in typed:
        kv_heads = (len(layer.mixer.heads.kv) for layer in config.model.spec.kinds)
        on_a_node = place.local_world_size if place else ranks
        widest = math.gcd(parallel.tp * parallel.layout(ranks).dp, on_a_node, *kv_heads)
        parallel.tp = parallel.tp if widest % parallel.tp else widest
    spare = parallel.layout(ranks).dp
    if "parallel.sp" not in typed and parallel.tp * parallel.sp * spare <= fewest_heads(config).number:
        parallel.sp *= spare
    elif "parallel.ring" not in typed:
        parallel.ring *= spare
