"""From what a user wrote, a path or a Hugging Face hub id, to a folder on this machine."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..parallel_state.errors import Refusal
from ..parallel_state.paths import without_password
from ..parallel_state.textfiles import replace_file

HUB_TIMEOUT_S = 10
FAILURE_HOLDS_S = 60  # A job's ranks start within this long of one another.
# Globs for what is read of a repository. `ithaca submit` fetches the same for nodes that are offline.
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_EXTRAS = ["additional_chat_templates/*.jinja", "generation_config.json"]  # A cache without them does when offline.
TOKENIZER_FILES = [
    *VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *_EXTRAS,
]
_HUB_ID = re.compile(
    r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w.+-]{0,95}(?:/\w[\w.+-]{0,95}){0,4}))??(?:@([0-9a-f]{40}))?",
    re.ASCII,
)
_INDEX = ".safetensors.index.json"  # Only sharded weights have one.
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_STARTED = time.time()


class HubId(NamedTuple):
    """`org/model`, then optionally `@` and a branch or tag, then optionally `@` and a commit, which decides."""

    repo: str
    revision: str | None
    commit: str | None

    @classmethod
    def parse(cls, source: str) -> "HubId | None":
        """Returns None for a path."""
        is_a_path = os.path.exists(source) or source.lower().endswith((".json", ".safetensors"))
        return cls(*match.groups()) if (match := _HUB_ID.fullmatch(source)) and not is_a_path else None

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.repo.replace('/', '--')}").expanduser()

    def known_commit(self) -> str | None:
        """A branch keeps the commit that the cache has for it, so that a new one cannot come between two fetches."""
        with suppress(OSError, ValueError):
            return self.commit or (self.cache / "refs" / (self.revision or "main")).read_text("ascii").strip() or None
        return None


def pinned(source: str, ask_hub: bool = True) -> str:
    """Adds its commit to a hub id. Anything else is left as it is, and so is an id whose commit cannot be found."""
    if not (hub_id := HubId.parse(source)) or hub_id.commit:
        return source
    if ask_hub and not hub_id.known_commit():
        with suppress(Refusal):  # Whoever needs the files will be refused in their own words.
            locate(source, ["config.json", "tokenizer_config.json"], "")
    return f"{source}@{commit}" if (commit := hub_id.known_commit()) else source


def unpinned(source: str) -> str:
    hub_id = HubId.parse(source)
    return source.removesuffix(f"@{hub_id.commit}") if hub_id else source


def locate(source: str, patterns: Sequence[str], key: str) -> Path:
    """Returns the local folder for a folder, a file in it, or a hub id. `key` is what a refusal names.

    Of a hub repository only the files that match `patterns` are fetched, and only if the cache lacks them. A
    pattern may match nothing, so the caller checks for the files that it cannot do without.
    """
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return Path(path) if os.path.isdir(path) else Path(path).parent
    missing = f"{key}: there is no file or folder {without_password(source)!r} (the working directory is {os.getcwd()})"
    if not (hub_id := HubId.parse(source)):
        raise Refusal(f"{missing}; give a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M")
    try:
        return _complete(hub_id, patterns) or _fetch_in_turn(hub_id, patterns)
    except Exception as error:  # The hub's errors share no base class, and its HTTP client differs by version.
        cached = _cached(hub_id, [pattern for pattern in patterns if pattern not in _EXTRAS])
        if cached and _is_usable(cached, patterns):
            return cached
        raise Refusal(f"{missing}, and {_explain(error, hub_id, patterns)}") from error


def _cached(hub_id: HubId, patterns: Sequence[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        if commit := hub_id.known_commit():
            return Path(
                snapshot_download(hub_id.repo, revision=commit, allow_patterns=list(patterns), local_files_only=True)
            )
    return None


def _complete(hub_id: HubId, patterns: Sequence[str]) -> Path | None:
    if not (snapshot := _cached(hub_id, patterns)):
        return None
    # Where the hub's client has kept the commit's listing, it has already checked the snapshot against it.
    listed = (hub_id.cache / "trees" / f"{snapshot.name}.json").exists()
    matched = all(any(snapshot.glob(pattern)) for pattern in patterns if not pattern.endswith(_INDEX))
    return snapshot if listed or (matched and _is_usable(snapshot, patterns)) else None


def _is_usable(snapshot: Path, patterns: Sequence[str]) -> bool:
    """Something matches, and if weights are wanted they are all there. Other files may be optional."""
    names = {file.name for pattern in patterns for file in snapshot.glob(pattern) if file.exists()}
    if not any(pattern.endswith(".safetensors") for pattern in patterns):
        return bool(names)
    shards = [match for name in names if (match := _SHARD.fullmatch(name))]
    whole = all(sum(other[1] == shard[1] for other in shards) >= int(shard[3]) for shard in shards)
    wants_index = bool(shards) and any(fnmatch(f"model{_INDEX}", pattern) for pattern in patterns)
    needed = (".safetensors", _INDEX) if wants_index else (".safetensors",)
    return whole and all(any(name.endswith(ending) for name in names) for ending in needed)


def _fetch_in_turn(hub_id: HubId, patterns: Sequence[str]) -> Path:
    """Of the processes that share a cache, the first fetches, and the others take its files or its failure.

    It needs no process group, since ranks read `config.json` before they have one.
    """
    from huggingface_hub import constants
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import WeakFileLock  # pyright: ignore[reportPrivateImportUsage]

    if constants.HF_HUB_OFFLINE:
        raise OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
    locks = hub_id.cache.parent / ".locks" / hub_id.cache.name
    locks.mkdir(parents=True, exist_ok=True)
    failure = locks / f"ithaca-{os.getuid()}-{quote(hub_id.commit or hub_id.revision or 'main', safe='')}.failure"
    with WeakFileLock(locks / "ithaca.lock"):
        if snapshot := _complete(hub_id, patterns):
            return snapshot
        # A failure from before this process began may have been mended since, as by setting HF_TOKEN.
        if failure.exists() and failure.stat().st_mtime > max(_STARTED, time.time() - FAILURE_HOLDS_S):
            raise Refusal(failure.read_text("utf-8"))
        try:
            return _fetch(hub_id, patterns)
        except Exception as error:
            with suppress(OSError):
                failure.write_text(_explain(error, hub_id, patterns), "utf-8")
            raise


def _fetch(hub_id: HubId, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    revision = hub_id.known_commit() or hub_id.revision or "main"
    commit = ask_for_commit("models", hub_id.repo, revision)
    if revision != commit:
        (ref := hub_id.cache / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        replace_file(ref, commit)
    return Path(snapshot_download(hub_id.repo, revision=commit, allow_patterns=list(patterns)))


def ask_for_commit(kind: str, repo: str, revision: str) -> str:
    """Makes the first request about a repository of `models` or `datasets`. It waits out a 429 or a 5xx.

    The libraries' own gives up at those, and waits for ever behind a firewall that drops packets.
    """
    from huggingface_hub import constants, utils

    url = f"{constants.ENDPOINT}/api/{kind}/{repo}/revision/{quote(revision, safe='')}"
    answer = utils.http_backoff(
        "GET", url, headers=utils.build_hf_headers(), timeout=HUB_TIMEOUT_S, retry_on_exceptions=()
    )
    utils.hf_raise_for_status(answer)
    if not re.fullmatch("[0-9a-f]{40}", commit := answer.json()["sha"]):
        raise ValueError(f"its answer names no commit, but {commit!r}")
    return commit


def _explain(error: Exception, hub_id: HubId, patterns: Sequence[str]) -> str:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, GatedRepoError):
        return "the hub's repository of that name is gated; accept its terms on the hub, then set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return "the hub has no such repository; check the spelling, or set HF_TOKEN if it is private"
    if isinstance(error, RevisionNotFoundError):
        revision = hub_id.known_commit() or hub_id.revision or "main"
        return f"the hub has no revision {revision} of it; name a commit that it has, as in {hub_id.repo}@COMMIT"
    cause = re.sub(r"://[^/\s]*@", "://", (str(error).strip().splitlines() or [type(error).__name__])[0])[:200]
    return (
        f"{', '.join(patterns)} could not be fetched from the hub ({cause}); "
        "if a folder is meant, correct its path; if not, download them where the hub can be reached, and give the "
        "folder or share the cache through HF_HOME"
    )
