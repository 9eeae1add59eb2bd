"""Lets megatron-core's `GPTDataset` and `BlendedDataset` decide what each sample is, for `data.megatron_order`.

Their indices say where the tokens lie, and our own reader fetches and checks them.
"""

import logging
import warnings
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ..config.data import FILES, DataConfig
from ..storage.locations import in_bucket
from .blend import exact_shares
from .corpus import Corpus, Cut
from .division import Division
from .indexed import IndexedShard
from .integrity import Version
from .shards import Shard, ShardSlice, document_at

MAX_ENTRIES = 2**31 - 1  # Megatron's indices have an entry for each sample, and for each sequence in each epoch.
LENGTHS_SENT_AT_ONCE = 2**24


class MegatronBlend:
    """Presents all of `data.train` as one stream. Each shard is one prefix of Megatron's `--data-path`."""

    source, kind, packed = "data.train, in Megatron's order", "tokens", False

    def __init__(self, data: DataConfig, seed: int, corpora: list[Corpus], samples: int, division: Division) -> None:
        """The order depends on `samples`, the length of the run."""
        self._corpora, self._seq_len, self._planned = corpora, data.seq_len, samples
        self._members: list[tuple[int, IndexedShard, int]] = []  # Each is a corpus's number, a shard and its offset.
        weights = []
        for number, (entry, corpus) in enumerate(zip(data.train, corpora, strict=True)):
            offsets = accumulate((part.size for part in corpus.parts), initial=0)
            for part, offset in zip(corpus.parts if entry.weight != 0 else [], offsets, strict=False):
                assert isinstance(part, ShardSlice)
                shard = _indexed(entry.path, part.shard)
                self._members.append((number, shard, offset))
                weights.append(entry.weight and entry.weight * (part.size / corpus.size))
        self.size, self.reading = sum(corpus.size for corpus in corpora), corpora[0].reading
        self.version = Version.of_blend([corpus.version for corpus in corpora])
        described = [(corpus.fingerprint for corpus in corpora), exact_shares(weights) if all(weights) else []]
        self.fingerprint = xxhash.xxh3_128_hexdigest(str([*map(list, described)]).encode())
        shards = [shard for _, shard, _ in self._members]
        _check_entries(data.seq_len, shards, samples)
        division.map(IndexedShard.check_whole_index, shards, threads=1)  # The C++ of megatron-core trusts them.
        self._dataset = _build(data, seed, shards, weights if all(weights) else None, samples, division)
        self._datasets = getattr(self._dataset, "datasets", [self._dataset])

    def cut(self, position: int) -> Cut:
        member, index = 0, position % len(self._dataset)
        if self._datasets[0] is not self._dataset:
            member, index = self._dataset.dataset_index[index], self._dataset.dataset_sample_index[index]
        dataset, (number, shard, offset) = self._datasets[member], self._members[member]
        index = int(dataset.shuffle_index[index])
        (first, skipped), (last, end) = dataset.sample_index[index : index + 2].tolist()
        sequences = dataset.document_index[first : last + 1].astype(np.int64)
        pieces = offset + shard.sequence_starts(np.stack([sequences, sequences + 1], 1))
        pieces[-1, 1] = pieces[-1, 0] + end + 1
        pieces[0, 0] += skipped
        return Cut(self._corpora[number], self._seq_len, pieces[pieces[:, 0] < pieces[:, 1]].tolist(), undivided=True)

    def describe(self, position: int, share: float) -> list[str]:
        counts = np.bincount(getattr(self._dataset, "dataset_index", [0]), minlength=len(self._members))
        owners = [number for number, _, _ in self._members]
        shares, lines = np.bincount(owners, share * counts / counts.sum(), len(self._corpora)).tolist(), []
        for corpus, own in zip(self._corpora, shares, strict=True):
            lines += corpus.describe(own, position * own * self._seq_len / corpus.size)
        ends = f"; it ends after {len(self._dataset):,}, and then starts again" * (position > len(self._dataset))
        return [*lines, f"the samples are in Megatron's order for a run of {self._planned:,}{ends}"]


class _Sequences:
    """Stands for Megatron's `IndexedDataset`, of which its indices need only the lengths."""

    def __init__(self, shard: IndexedShard, division: Division) -> None:
        def read(first: int) -> bytes:
            return shard.sequence_lengths(first, min(first + LENGTHS_SENT_AT_ONCE, shard.sequences)).tobytes()

        # Rank 0 fetches for all from a bucket. The ranks of a node share what they read of a disk anyway.
        parts = [partial(read, first) for first in range(0, shard.sequences, LENGTHS_SENT_AT_ONCE)]
        content = b"".join(division.lead(part) if in_bucket(shard.prefix) else part() for part in parts)
        self.path_prefix, self.sequence_lengths = shard.prefix, np.frombuffer(content, np.int32)
        division.tick()

    def __len__(self) -> int:
        return len(self.sequence_lengths)


def split_point(source: str, shard: Shard, share: float) -> int:
    """Returns where a shard's held-out tokens begin: at Megatron's `--split`, rounded up to a whole document."""
    shard = _indexed(source, shard)
    cut = int(shard.sequence_starts(round(_training_share(share) * shard.sequences)))
    return cut and document_at(shard, cut - 1).stop


def _training_share(valid_share: float) -> float:
    return round(1 - valid_share, 15)  # This gives 0.969 for 0.031, exactly as Megatron has it from `969,30,1`.


def _indexed(source: str, shard: Shard) -> IndexedShard:
    if not isinstance(shard, IndexedShard):
        raise Refusal(
            f"data.megatron_order needs .bin/.idx files of plain text, and {source} has none. Convert text with "
            "`ithaca prepare`; for conversations, remove the key."
        )
    return shard


def check_megatron_order(data: DataConfig, seed: int) -> None:
    clashes = {
        "data.shuffle=false": not data.shuffle,
        "data.pack=true": data.pack,
        "min_tokens in data.train": any(entry.min_tokens for entry in data.train),
        f"train.seed={seed}, which is over 2³² - 1": seed >= 2**32,
    }
    clashes |= {f"the plugin's source {entry.data_name()}": entry.type != FILES for entry in data.train}
    if clash := next((name for name, found in clashes.items() if found), None):
        raise Refusal(f"data.megatron_order cannot work with {clash}: Megatron has no such order. Change one of them.")


def _check_entries(seq_len: int, shards: list[IndexedShard], samples: int) -> None:
    epochs = -(-samples * seq_len // sum(shard.size for shard in shards))
    if (entries := max(samples, epochs * sum(shard.sequences for shard in shards))) > MAX_ENTRIES:
        raise Refusal(
            f"data.megatron_order needs an index of about {entries:,} entries on each rank, over the limit of "
            f"{MAX_ENTRIES:,}. Lower train.steps, or remove the key: Ithaca's own order needs no index."
        )


def _build(
    data: DataConfig, seed: int, shards: list[IndexedShard], weights: list[Any] | None, samples: int, division: Division
) -> Any:
    """Under torch.distributed, all ranks call it: the builder has barriers."""
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of the GPU libraries that it lacks.
            from megatron.core.datasets import blended_megatron_dataset_builder as builder
            from megatron.core.datasets import gpt_dataset, helpers  # noqa: F401 (compiled, so it can be missing)
    except ImportError as error:
        raise Refusal(
            f'data.megatron_order needs megatron-core ({error}). Run `pip install -e ".[megatron]"` in the checkout.'
        ) from None
    logging.getLogger("megatron.core.datasets").setLevel(logging.ERROR)  # It warns that it has no cache.
    sequences = {shard.prefix: _Sequences(shard, division) for shard in shards}

    class Dataset(gpt_dataset.GPTDataset):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)  # It builds one shard's indices.
            division.tick()

        @staticmethod
        def build_low_level_dataset(dataset_path: str, config: object) -> Any:
            return sequences[dataset_path]

        @staticmethod
        def numel_low_level_dataset(low_level_dataset: Any) -> int:
            return len(low_level_dataset)

    tokenizer: Any = SimpleNamespace(vocab_size=None, unique_identifiers={})
    settings = gpt_dataset.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=data.seq_len,
        blend=([shard.prefix for shard in shards], weights),
        split="1,0,0",
        path_to_cache="",  # None would write beside the data.
        mmap_bin_files=False,
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    splits: Any = [(0.0, _training_share(data.valid_share)), None, None]
    settings.split_matrix = splits
    try:
        built = builder.BlendedMegatronDatasetBuilder(Dataset, [samples, 0, 0], lambda: True, settings)
        return built.build()[0]
    except (AssertionError, IndexError) as error:
        raise Refusal(
            f"data.megatron_order: megatron-core cannot blend data.train ({error or 'an assertion failed'}). "
            "Check that each shard has more than data.seq_len tokens, or remove the key."
        ) from None
