"""Whether a run's tokenizer is that of the weights which it starts from, and what its new tokens need."""

import json
import re
from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.data.encoding.tokenizer import (
    Encoder,
    HuggingFaceTokenizer,
    RankedTokenizer,
    as_encoder,
    named_tokens,
    templates_of,
)
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.exporting import WholeModel
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.origin import TokenizerRelation
from torchtitan_like.model.args import fields_of

_ALIKE = 0.999
"""The cosine above which two rows have had the same gradients. SmolLM2's unused ones have 0.9998, and 0.993 if used."""
_PLACEHOLDER = re.compile(r"[<\[].*(unused|reserved|extra|placeholder|dummy).*[>\]]", re.IGNORECASE)


def checked_relation(model: WholeModel, own: Any, place: str, fresh: Collection[str]) -> TokenizerRelation:
    """Compare the run's tokenizer with `own`, that of the weights at `place`. An unreadable one is trusted."""
    if model.config.checkpoint.initial_new_tokenizer:
        return "other"
    if own is None or model.tokenizer is None:
        return "extended"
    ours: Any
    ours, own = (x.converted() if isinstance(x, RankedTokenizer) else as_encoder(x) for x in (model.tokenizer, own))
    if difference := _difference(ours, own):
        return refuse_unless_fresh(model, place, difference, fresh)
    settings = [getattr(each, "settings", {}) for each in (ours, own)]
    alike = [(templates_of(each), named_tokens(each).get("pad_token")) for each in settings]
    return "same" if ours.fingerprint == own.fingerprint and alike[0] == alike[1] else "extended"


def refuse_unless_fresh(model: WholeModel, place: str, difference: str, fresh: Collection[str]) -> TokenizerRelation:
    names = list(by_token(model))
    if names and all(name in fresh for name in names):
        return "other"
    patterns = list(dict.fromkeys([*model.config.checkpoint.initial_fresh, *names]))
    raise ConfigError(
        f"model.tokenizer is not the tokenizer of {place}: {difference}. Remove it; or set "
        "checkpoint.initial_new_tokenizer = true, which makes each token's embedding from the old ones; or, to draw "
        f"them at random, checkpoint.initial_fresh = {json.dumps(patterns)}"
    )


def _difference(ours: Encoder, own: Encoder) -> str:
    """Describe a change that rules out the weights. Tokens may be added and markers renamed, but none may move."""
    if ours.fingerprint == own.fingerprint:
        return ""
    if isinstance(ours, HuggingFaceTokenizer) and isinstance(own, HuggingFaceTokenizer):
        now, before = ({id: token for token, id in each.backend.get_vocab().items()} for each in (ours, own))
    else:
        now, before = ({id: each.decode([id]) for id in range(each.vocab_size)} for each in (ours, own))
    for token, id in own.added_tokens.items():
        if ours.added_tokens.get(token, id) != id:
            return f"{token} has the id {ours.added_tokens[token]}, and not {id}"
    markers = set(own.added_tokens.values())
    ordinary = [id for id, token in sorted(before.items()) if id not in markers and not _PLACEHOLDER.fullmatch(token)]
    for id in ordinary:
        if now.get(id) != before[id]:
            return f"the id {id} is {now.get(id)!r}, and not {before[id]!r}"
    words = [own.decode([id]) for id in ordinary[:: len(ordinary) // 1000 + 1]]  # The same tokens, merged otherwise?
    pairs = zip(words, ours.encode_batch(words), own.encode_batch(words), strict=True)
    split = [word for word, one, other in pairs if list(one) != list(other) and max(one, default=0) < own.vocab_size]
    return f"it splits {split[-1]!r} into other tokens" if len(split) > len(words) // 50 else ""


def by_token(model: WholeModel) -> dict[str, nn.Parameter]:
    """Return the parameters that have a row for each token: the embedding's and the head's."""
    size = fields_of(model.model_args).get("vocab_size") or getattr(model.tokenizer, "vocab_size", None)
    modules = list(model.blueprint.modules())
    embeddings = [module for module in modules if isinstance(module, nn.Embedding) and module.num_embeddings == size]
    heads = [module for module in modules if isinstance(module, nn.Linear) and module.out_features == size]
    own = {getattr(module, name, None) for module in embeddings[:1] + heads[-1:] for name in ("weight", "bias")}
    return {name: parameter for name, parameter in model.blueprint.named_parameters() if parameter in own}


def remarks(files: ModelFiles, sources: dict[str, list[str]], model: WholeModel) -> list[str]:
    """Return notices about rows that were added, and about untrained rows that the run needs but will not train."""
    if model.config.checkpoint.initial_new_tokenizer:
        return []
    said, untrained, tokenizer = [], {}, model.tokenizer
    added: dict[str, int] = getattr(tokenizer, "added_tokens", {})
    template = "".join(templates_of(getattr(tokenizer, "settings", {})).values())
    used = {name: id for name, id in added.items() if name in template or (template and id == tokenizer.eos_id)}
    for name, weight in by_token(model).items():
        if weight.ndim == 2 and name in sources:
            rows = files.tensors[sources[name][0]].shape[0]
            if rows < len(weight):
                said.append(f"{name} grows from {rows:,} to {len(weight):,} rows, each new one the mean.")
            if not weight.requires_grad and (used or rows < len(weight)):
                new = {token: id for token, id in added.items() if id >= rows}
                untrained[name] = [*new, *_untrained(files.read(sources[name][0]), used, added)]
    if tokens := list(dict.fromkeys(token for each in untrained.values() for token in each)):
        modules = ",".join(name.removesuffix(".weight") for name in untrained)
        listed = ", ".join(tokens[:5]) + (" and others" if len(tokens) > 5 else "")
        said.append(
            f"The model has not learnt {listed}, and cannot now, as its embeddings are frozen. "
            f"Under LoRA, --plugins.lora.modules_to_save {modules} trains them."
        )
    return said


def _untrained(weight: Tensor, used: dict[str, int], added: dict[str, int]) -> list[str]:
    """Find the used tokens that never occurred in training, whose rows are near zero or all alike."""
    ids = [id for id in added.values() if id < len(weight)]
    rows = weight[ids].float()
    is_small = rows.norm(dim=1) < 0.01 * weight[:: len(weight) // 1000 + 1].float().norm(dim=1).median()
    directions = F.normalize(rows)
    return [
        token
        for token, id in used.items()
        if id in ids and (is_small[(row := ids.index(id))] or (directions @ directions[row] > _ALIKE).sum() > 1)
    ]
