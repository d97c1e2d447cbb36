"""Which of a model's stored tensors make each of our weights."""

import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.model.adapter import exported_weights, stored_with, vocabulary_dim

_FLOATS = ("F64", "F32", "F16", "BF16")
Parts = dict[str, Tensor]
"""What one of our weights becomes: mostly one tensor, and for a stack of experts one for each."""


def spellings_of(
    adapter: Any, blueprint: nn.Module, stored: Mapping[str, tuple[int, ...]], optional: Collection[str] = ()
) -> dict[str, Parts]:
    """Return each weight's tensors on the meta device: as they are `stored`, or else as they would be.

    An `optional` weight for which the adapter has no name is left out.
    """
    weights = exported_weights(blueprint)
    empty = {name: torch.empty_like(weight, device="meta") for weight, names in weights.items() for name in names}
    shapes = {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
    found = adapter.spellings(shapes) if hasattr(adapter, "spellings") else {}
    for name in empty.keys() - found.keys():
        with suppress(ConfigError) if name in optional else nullcontext():
            found[name] = adapter.to_hf({each: empty[each] for each in stored_with(adapter, name)})
    return {name: found[name] for name in empty if name in found}


def match_tensors(
    files: ModelFiles,
    adapter: Any,
    blueprint: nn.Module,
    vocabularies: tuple[Any, Any],
    fresh: Collection[str] = (),
    is_reshaped: bool = False,
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the stored tensors of each weight that is not `fresh`, and those that belong to no weight.

    `vocabularies` are the sizes of the stored one and of ours. A model that `is_reshaped` by its args must not lose
    layers unnoticed.
    """
    stored, sources = files.tensors, dict[str, list[str]]()
    spellings = spellings_of(adapter, blueprint, {name: each.shape for name, each in stored.items()}, fresh)
    faults: dict[str, list[str]] = {"missing": [], "extra": [], "misshapen": [], "unusable": []}
    unfit: list[str] = []
    for weight, names in exported_weights(blueprint).items():
        if names[0] in fresh:
            continue
        # Any tied name will do.
        present = [spellings[name] for name in names if spellings[name].keys() & stored.keys()]
        if not present and not isinstance(weight, nn.Parameter) and getattr(adapter, "keeps_missing_buffers", False):
            continue
        count = len(faults["missing"] + faults["misshapen"])
        for name, part in (item for parts in present or [spellings[names[0]]] for item in parts.items()):
            if name not in stored:
                faults["missing"].append(name)
            elif (
                stored[name].shape != part.shape
                and vocabulary_dim(stored[name].shape, part.shape, vocabularies) is None
            ):
                faults["misshapen"].append(f"{name} is {list(stored[name].shape)}, not {list(part.shape)}")
            elif weight.is_floating_point() and stored[name].dtype not in _FLOATS:
                faults["unusable"].append(f"{name} is quantised to {stored[name].dtype}")
        unfit += names[:1] if len(faults["missing"] + faults["misshapen"]) > count else []
        if not any(faults.values()):
            faults["unusable"] += _broken_ties(files, present)
        if present:
            sources |= {name: list(present[0]) for name in names}

    placed = {name for parts in spellings.values() for name in parts} | set(getattr(adapter, "copies", dict)())
    unread = [name for name in stored if name not in placed]
    if is_reshaped:
        roles, ignored = set(map(role_of, placed)), adapter.unread(stored) if hasattr(adapter, "unread") else ()
        faults["extra"] = [name for name in unread if role_of(name) in roles and name not in ignored]
    if any(faults.values()):
        lines = [f"  {kind}: {some(names)}" for kind, names in faults.items() if names]
        raise ConfigError(
            "\n".join([f"the tensors of {files.place} do not fit the model:", *lines, *_advice(unfit, sources)])
        )
    return sources, unread


def _advice(unfit: list[str], sources: Collection[str]) -> list[str]:
    if not unfit or len(set(sources) - set(unfit)) < 2:  # If hardly anything fits, it is another model.
        return []
    whole = {role_of(name) for name in unfit} - {role_of(name) for name in sources if name not in unfit}
    patterns = list(dict.fromkeys(role_of(name) if role_of(name) in whole else name for name in unfit))
    listed = ", ".join(f'"{pattern}"' for pattern in patterns)
    return [f"If they are new, checkpoint.initial_fresh = [{listed}] starts them anew"] if len(patterns) <= 24 else []


def _broken_ties(files: ModelFiles, spellings: list[Parts]) -> list[str]:
    return [
        f"{two} differs from {one}, to which it is tied"
        for other in spellings[1:]
        for one, two in zip(spellings[0], other, strict=True)
        if not torch.equal(files.read(one), files.read(two))
    ]


def role_of(name: str) -> str:
    """With `*` for its numbers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def some(names: Collection[str]) -> str:
    names = list(dict.fromkeys(names))
    return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")
