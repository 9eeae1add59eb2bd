"""Transformers' losses on token files, with the windows and the documents cut here and not by Ithaca."""

import numpy as np
import torch

from ithaca.engine.data import write_indexed
from tests.engine.runs import stored
from tests.oracle import transformers_model


def write_source(prefix, lengths, seed):
    rng = np.random.default_rng(seed)
    documents = [rng.integers(101, size=length) for length in lengths]
    write_indexed(prefix, documents, np.uint16)
    return documents


def model_of(config, checkpoint):
    model, tensors = transformers_model(config.model), stored(checkpoint)[0]
    for name, parameter in model.named_parameters():
        parameter.data.copy_(tensors[f"weights/{name}"])
    return model


@torch.no_grad()
def losses_by_token(model, documents, seq_len, mask=True, windows=None):
    """[targets, 2]: how many of its document's tokens the model saw before each target, and its loss."""
    tokens = torch.from_numpy(np.concatenate(documents))
    owners = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
    found = []
    for start in range(0, len(tokens) - 1, seq_len) if windows is None else [i * seq_len for i in windows]:
        window = np.arange(start, min(start + seq_len + 1, len(tokens)))
        for part in [window[owners[window] == owner] for owner in set(owners[window])] if mask else [window]:
            if len(part) > 1:
                logits = model(tokens[part[:-1]][None]).logits[0]
                losses = torch.nn.functional.cross_entropy(logits, tokens[part[1:]], reduction="none")
                found += [((owners[part[: i + 1]] == owners[part[i]]).sum(), x) for i, x in enumerate(losses.tolist())]
    return np.array(found)
