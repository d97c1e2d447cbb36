"""Generating the text that follows a prompt with images."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import own_objection
from torchtitan_like.nn import KVCache
from torchtitan_like.nn.images import Images


@torch.no_grad()
def ids_after_images(
    model: nn.Module,
    prompt: tuple[list[int], Mapping[str, Tensor], Mapping[str, Tensor]],
    count: int,
    pick: Any,
    window: int | None,
    may_cache: bool,
) -> Iterator[int]:
    """The prompt is its ids, their further inputs and its images. The text ends where the window is full."""
    device, ids = next(model.parameters()).device, list(prompt[0])
    if window and len(ids) > window:
        raise ConfigError(
            f"with its images the prompt has {len(ids)} tokens, and the model sees {window}; see --window"
        )
    if may_cache and (objection := own_objection(model, "cache_with_images", True, len(ids))):
        notice(f"Generating without the cache, which is slow: {objection}.")
        may_cache = False
    cache, images = {"cache": KVCache()} if may_cache else {}, Images([prompt[2]]).to(device)
    for done in range(min(count, window - len(ids) + 1) if window else count):
        if cache and done:
            logits = model(torch.tensor([ids[-1:]], device=device), **cache)
        else:
            by_token = {name: F.pad(x, (0, done))[None].to(device) for name, x in prompt[1].items()}
            logits = model(torch.tensor([ids], device=device), images=images, **by_token, **cache)
        ids.append(int(pick(logits[0, -1])))
        yield ids[-1]
