"""Which sources a config means: corpora by name, the short forms, and what each source is called."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from torchtitan_like.checkpoint.migrate import prefers_local_paths
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.file_names import format_by_name, is_remote
from torchtitan_like.data.listing.files import DRAWN, STDLIB, is_hub_id, list_files
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.redact import redact

NAMED = {
    STDLIB: STDLIB,
    "sample-chat": str(Path(__file__).parents[1] / "train_configs" / "sample_chat.jsonl"),
    **{name: name for name in DRAWN},
    "c4": "hf://datasets/allenai/c4/en/c4-train.*.json.gz",
    "c4_validation": "hf://datasets/allenai/c4/en/c4-validation.*.json.gz",
    "c4_test": "tests/assets/c4_test",
}
_KINDS = {
    **dict.fromkeys(("chat", "ids"), (None, "jsonl", "csv", "parquet", "arrow", "tar")),
    "lines": (None, "text"),
    **dict.fromkeys(("uint16", "uint32"), ("tokens",)),
}
"""For each format that a file's name cannot show, what `format_by_name` may say of such files."""


def training_sources(config: JobConfig) -> dict[str, Source]:
    """Return the sources by name, in the config's order."""
    training = config.training
    short = _short_form("training", training.dataset, training.dataset_path)
    if short and config.data.sources:
        raise ConfigError("data.sources and training.dataset or dataset_path both give the data; keep one")
    given = short if training.dataset else _local_first(config.data.sources or short, config)
    return _by_name(given or [Source(path=STDLIB)], "data.sources")


def validation_sources(config: JobConfig) -> dict[str, Source]:
    """Return the separate validation sets by name. Without any, the training sources hold a part out."""
    validation = config.validation
    short = _short_form("validation", validation.dataset, validation.dataset_path)
    if short and validation.sources:
        raise ConfigError("validation.sources and validation.dataset or dataset_path both give the data; keep one")
    short = short if validation.dataset else _local_first(short, config)
    own = _local_first(validation.sources, config)
    return _by_name(own or [like_training(source, config) for source in short], "validation.sources")


def _local_first(sources: list[Source], config: JobConfig) -> list[Source]:
    """Let a path that exists here mean that place, even if a corpus has its name, as `load_dataset` does."""

    def is_shadowed(path: str) -> bool:
        return path in NAMED and os.path.exists(path) and prefers_local_paths(stored_run_of(config).record)

    return [each.model_copy(update={"path": f"./{each.path}"}) if is_shadowed(each.path) else each for each in sources]


def like_training(source: Source, config: JobConfig) -> Source:
    """A set that is given by its path alone is read like the first training source, where its name allows that."""
    if source.path in NAMED:
        return source
    first, kind = next(iter(training_sources(config).values())), format_by_name(source.path)
    format = first.format if kind in _KINDS.get(first.format, ()) else "auto"
    borrowed = first.model_dump(include={"text_field", "may_drop", "eos_id", "parse_special_tokens"})
    if kind not in ("text", "tokens"):
        borrowed |= first.model_dump(include={"fields", "image_field", "image_folder", "fetch_images"})
    if kind is None and not os.path.isfile(source.path):
        borrowed["extensions"] = first.extensions
    if source.path == first.path:
        borrowed["subset"] = first.subset
    return source.model_copy(update=borrowed | {"format": format})


def is_local(config: JobConfig) -> bool:
    """Tell whether all the data of a run is on this machine."""
    try:
        separate = validation_sources(config) if config.validation.enable else {}
        sources = [*training_sources(config).values(), *separate.values()]
        return all(not is_remote(source.path) and list_files(source) for source in sources)
    except ConfigError:
        return False


def _short_form(section: str, name: str | None, path: str | None) -> list[Source]:
    """Turn `dataset` and `dataset_path` into sources. As in torchtitan, a path says where a named corpus is."""
    if name and path and name.lower() not in NAMED:
        return [Source(path=path, name=name)]
    if name and path and name.lower() in ("c4", "c4_validation"):  # Its repository has other subsets than English.
        if is_hub_id(path):
            return [Source(path=NAMED[name.lower()].replace("allenai/c4", path), name=name.lower())]
        if os.path.isdir(os.path.join(path, "en")) or path.rstrip("/") == "hf://datasets/allenai/c4":
            return [Source(path=path, subset="en")]
    if name is not None and name.lower() not in NAMED:
        hint = did_you_mean(name, NAMED) or f"; for your own files, set {section}.dataset_path"
        raise ConfigError(f"{section}.dataset = {name!r} is not a known corpus ({', '.join(NAMED)}){hint}")
    if name and path and name.lower() == STDLIB:
        raise ConfigError(f"{section}.dataset and {section}.dataset_path both give the data; keep one")
    if path:
        return [Source(path=path)]
    return [Source(path=name.lower())] if name else []


def how_read(source: Source) -> dict[str, Any]:
    """Return the settings by which a branch recognises a source of its parent."""
    return redact(source.model_dump(include={"path", "text_field", "fields", "extensions", "subset", "where"}))


def source_names(sources: list[Source]) -> list[str]:
    names = [source.name or _last_part(redact(source.path)) for source in sources]
    counts = Counter(names)
    return [
        f"{name}-{number}" if counts[name] > 1 and not source.name else name
        for number, (name, source) in enumerate(zip(names, sources, strict=True), 1)
    ]


def _by_name(sources: list[Source], key: str) -> dict[str, Source]:
    by_name = {}
    for name, source in zip(source_names(sources), sources, strict=True):
        if name in by_name:
            raise ConfigError(f"{key} has two sources named {name!r}; give each a name of its own")
        by_name[name] = source.model_copy(update={"path": NAMED.get(source.path, source.path)})
    return by_name


def _last_part(path: str) -> str:
    """Return `web` for `data/web.jsonl.gz`, `data/web/` and `data/web/*.parquet`."""
    stems = [part.split(".")[0] for part in path.split("/") if not re.search(r"[*?\[]", part)]
    return next((stem for stem in reversed(stems) if stem), "data")
