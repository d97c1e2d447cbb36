"""Writing a model's safetensors files and their index, with one weight in memory at a time."""

import json
from collections.abc import Callable, Mapping

from torchtitan_like.checkpoint.tensor_file import header_of, raw_bytes
from torchtitan_like.hub.matching import Parts
from torchtitan_like.hub.names import INDEX, WEIGHTS
from torchtitan_like.runtime.store import Location

_PIECE = 2**24


def write_shards(
    open_file: Callable[[str], Location], planned: Mapping[str, Parts], read: Callable[[str], Parts], max_bytes: int
) -> None:
    """`planned` gives names, shapes and dtypes as meta tensors, so each header can be written before its data."""
    sizes = {name: sum(part.nbytes for part in parts.values()) for name, parts in planned.items()}
    shards = split_by_size(sizes, max_bytes)
    where: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        names.sort(key=lambda name: -max(part.element_size() for part in planned[name].values()))  # For alignment.
        layout = {theirs: part for name in names for theirs, part in planned[name].items()}
        with open_file(file_name).writing() as file:
            file.write(header_of(layout, metadata={"format": "pt"}))
            for name in names:
                for theirs, part in read(name).items():
                    data = raw_bytes(part.to(layout[theirs].dtype))
                    for start in range(0, len(data), _PIECE):
                        file.write(data[start : start + _PIECE])
        where |= dict.fromkeys(layout, file_name)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        open_file(INDEX).write(json.dumps(index, indent=2).encode())


def split_by_size(sizes: Mapping[str, int], max_bytes: int) -> list[list[str]]:
    """Divide the weights into shards, in order. One that is larger than `max_bytes` gets a shard of its own."""
    shards: list[list[str]] = []
    free = 0
    for name, size in sizes.items():
        if size > free or not shards:
            shards.append([])
            free = max_bytes
        shards[-1].append(name)
        free -= size
    return shards
