"""`checkpoint.initial_new_tokenizer`: a token's rows start as the mean of those of the old tokens that spell it."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.stored_run import initial_candidates, stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice, quiet
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.bpe import bytes_of
from torchtitan_like.data.encoding.tokenizer import Encoder, HuggingFaceTokenizer, RankedTokenizer, as_encoder
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub import start
from torchtitan_like.hub.exporting import WholeModel
from torchtitan_like.hub.vocabulary import by_token
from torchtitan_like.model.adapter import weights_matching
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_weights

_KEY = "checkpoint.initial_new_tokenizer"


def check(model: WholeModel) -> None:
    """Refuse a start whose new embeddings could not be made, or would be missing from an exported adapter."""
    if not model.config.checkpoint.initial_new_tokenizer:
        return
    _old_tokenizer(model.config)
    if not (weights := by_token(model)):
        raise ConfigError(f"{_KEY}: the model has no nn.Embedding with a row for each token")
    frozen = [name.rpartition(".")[0] for name, weight in weights.items() if not weight.requires_grad]
    if frozen and "lora" in model.config.plugins:
        modules = ",".join(dict.fromkeys(frozen))
        raise ConfigError(
            f"{_KEY} changes {modules}, which an adapter lacks; add --plugins.lora.modules_to_save {modules}"
        )


def fill_from_run(trainer: TrainState) -> None:
    source, path = stored_run_of(trainer.config).initial_checkpoint, trainer.config.checkpoint.initial_load_path
    assert source is not None and path is not None
    candidates = initial_candidates(path)
    location = next((each for each in candidates if each.name == f"step-{source.step}"), candidates[0])
    fill(trainer, SavedCheckpoint(location).read_weight)


def fill(trainer: TrainState, read: Callable[[str], Tensor]) -> None:
    """Overwrite this rank's part of each loaded table of tokens. `read` gives a whole weight as it was stored."""
    old, new = _old_tokenizer(trainer.config), as_encoder(trainer.tokenizer)
    assert new is not None
    pieces, own = pieces_of(new, old), named_weights(trainer.model_parts)
    fresh = weights_matching(trainer.blueprint, trainer.config.checkpoint.initial_fresh)
    for name in _tables(trainer):
        if name in own and name not in fresh:
            copy_shard(own[name], mean_rows(read(name)[: old.vocab_size], pieces, len(own[name])))
    kept, lost = sum(len(ids) == 1 for ids in pieces), sum(not ids for ids in pieces)
    notice(
        f"Of the {len(pieces):,} new tokens, {kept:,} keep an old token's embedding, {len(pieces) - kept - lost:,} get "
        f"the mean of their pieces, and {lost:,} the mean of all."
    )


def pieces_of(new: Encoder, old: Encoder) -> list[list[int]]:
    """Return the old ids of each new id. A special token that the old tokenizer lacks has none."""
    old_spellings, new_spellings = _spellings(old), _spellings(new)
    # SentencePiece has some bytes twice. The later id is the one that it uses.
    old_ids = {spelling: id for id, spelling in sorted(old_spellings.items())}
    pieces: list[list[int]] = [[] for _ in range(new.vocab_size)]
    encoded = old.encode_batch([spelling.decode(errors="replace") for spelling in new_spellings.values()])
    for (id, spelling), ids in zip(new_spellings.items(), encoded, strict=True):
        if old_spellings.get(id) == spelling:
            pieces[id] = [id]
        elif spelling not in old_ids and b"".join(old_spellings.get(int(each), b"") for each in ids) == spelling:
            pieces[id] = [int(each) for each in ids]
        else:  # It is an old token or part of a character, or the old tokenizer has changed it, as by adding a space.
            pieces[id] = list(_longest_matches(spelling, old_ids))
    same = [(id, old.special_tokens.get(token)) for token, id in new.special_tokens.items()]
    for new_id, old_id in [(new.bos_id, old.bos_id), (new.eos_id, old.eos_id), *same]:
        if new_id is not None and old_id is not None:
            pieces[new_id] = [old_id]
    return pieces


def mean_rows(table: Tensor, pieces: list[list[int]], size: int) -> Tensor:
    """Return `size` rows. One without pieces is the mean of the whole table."""
    rows = table.float().reshape(len(table), -1)
    bags = [ids or [len(rows)] for ids in pieces] + [[len(rows)]] * (size - len(pieces))
    ids = torch.tensor([id for bag in bags for id in bag], device=table.device).clamp(max=len(rows))
    starts = torch.tensor([0, *itertools.accumulate(map(len, bags[:-1]))], device=table.device)
    means = F.embedding_bag(ids, torch.cat([rows, rows.mean(0, keepdim=True)]), starts, mode="mean")
    return means.reshape(size, *table.shape[1:])


def _tables(model: WholeModel) -> list[str]:
    """Return the embedding's and the head's parameters, and any further embeddings of tokens, such as of values."""
    tables = by_token(model)
    size = len(next(iter(tables.values())))
    embeddings = {module.weight for module in model.blueprint.modules() if isinstance(module, nn.Embedding)}
    for name, weight in model.blueprint.named_parameters():
        is_of_positions = re.search("pos|wpe", name)
        if weight in embeddings and len(weight) == size and not is_of_positions:
            tables[name] = weight
    return list(tables)


def _old_tokenizer(config: JobConfig) -> Encoder:
    old: Encoder | None = None
    if config.checkpoint.initial_load_in_hf:
        with start.imported_files(config) as files, suppress(ConfigError), quiet():
            old = load_tokenizer(files.place) if start.has_tokenizer(files) else None
    elif source := stored_run_of(config).initial_checkpoint:
        old = start.stored_tokenizer(source, start.parent_folder(config))
    if old is None:
        raise ConfigError(
            f"{_KEY} needs the old tokenizer, and checkpoint.initial_load_path has none that can be read; "
            "name the embeddings in checkpoint.initial_fresh instead"
        )
    return old


def _spellings(tokenizer: Encoder) -> dict[int, bytes]:
    """Return the bytes of text that each id stands for, except the special tokens."""
    if isinstance(tokenizer, RankedTokenizer):
        return {id: spelling for spelling, id in tokenizer.ranks.items()}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend, decoder = tokenizer.backend, str(tokenizer.backend.decoder)
        found = {id: _as_bytes(token, decoder) for token, id in backend.get_vocab(with_added_tokens=False).items()}
        found |= {id: token.content.encode() for id, token in backend.get_added_tokens_decoder().items()}
    else:
        found = {id: tokenizer.decode([id]).encode() for id in range(tokenizer.vocab_size)}
    special = set(tokenizer.special_tokens.values())
    return {id: spelling for id, spelling in found.items() if id not in special}


def _as_bytes(token: str, decoder: str) -> bytes:
    if "ByteLevel" in decoder:
        return bytes_of(token)
    if "WordPiece" in decoder:
        return f" {token}".removeprefix(" ##").encode()
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return re.sub("\u2581|</w>$", " ", token).encode()


def _longest_matches(spelling: bytes, ids: dict[bytes, int]) -> Iterator[int]:
    """Cut a spelling from the left into the longest known pieces. A byte that begins none is passed over."""
    while spelling:
        length = next((length for length in range(len(spelling), 1, -1) if spelling[:length] in ids), 1)
        if spelling[:length] in ids:
            yield ids[spelling[:length]]
        spelling = spelling[length:]
