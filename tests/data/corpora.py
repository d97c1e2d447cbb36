"""Small corpora, and plain ways to read back what the loader makes of them."""

import itertools
import json

import numpy as np
import torch

from tests.tiny import tiny_config
from torchtitan_like.data import build_dataloader, build_tokenizer
from torchtitan_like.data.corpus import Corpus

EOS = 256


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def byte_tokens(texts):
    return [token for text in texts for token in (*text.encode(), EOS)]


def config_for(folder, sources, overrides=None):
    """`sources` is a path, or a list of `[[data.sources]]` tables."""
    tables = sources if isinstance(sources, list) else [{"path": sources}]
    tables = [{**table, "path": str(table["path"])} for table in tables]
    own = {"training.dataset_path": None, "data.sources": tables, "data.cache_folder": str(folder / "cache")}
    return tiny_config(folder, own | (overrides or {}))


def all_tokens(samples):
    """The run of tokens that the samples were cut from."""
    arrays = [samples.sample(index, False).tokens for index in range(len(samples))]
    return np.concatenate([arrays[0], *(array[1:] for array in arrays[1:])]).tolist()


def tokens_of(folder, path, overrides=None, **source):
    config = config_for(
        folder, [{"path": path, "stream": False, **source}], {"training.seq_len": 1, **(overrides or {})}
    )
    return all_tokens(Corpus(config, build_tokenizer(config)).opened[0].training)


def loader_for(config, ranks=1, rank=0, **options):
    tokenizer = options.pop("tokenizer") if "tokenizer" in options else build_tokenizer(config)
    return build_dataloader(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, job_config=config, **options)


def take(loaders, steps):
    """The next global batches of a set of ranks, as lists by key, without the padding rows."""
    batches = []
    for shares in itertools.islice(zip(*loaders, strict=True), steps):
        assert len({len(labels) for _, labels in shares}) == 1
        labels = torch.cat([labels for _, labels in shares])
        real = (labels != -100).any(1)
        inputs = {key: torch.cat([inputs[key] for inputs, _ in shares])[real].tolist() for key in shares[0][0]}
        batches.append({**inputs, "labels": labels[real].tolist()})
    return batches


def batches_of(config, steps, ranks=1, **options):
    return take([loader_for(config, ranks, rank, **options) for rank in range(ranks)], steps)


def rows_of(config, steps):
    return [row for batch in batches_of(config, steps) for row in batch["input"]]
