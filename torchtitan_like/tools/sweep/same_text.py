"""Whether the trials of a sweep are scored on the same text, without which their ranking means nothing."""

from collections.abc import Sequence
from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.sources import training_sources, validation_sources
from torchtitan_like.errors import ConfigError

_ON_TEXT = ("val_loss", "val_bits_per_byte")


def check_same_text(metric: str, configs: Sequence[JobConfig]) -> None:
    """Other text is refused, and so is a loss over other tokens. Other parts or cuts of the text get a notice."""
    kind, _, name = metric.partition("/")
    tokenizers = [config.model.tokenizer or config.model.hf_assets_path or "bytes" for config in configs]
    if kind in ("val_loss", "loss") and _differ(tokenizers):
        raise ConfigError(
            f"the trials have different tokenizers, so their {metric}, which is a mean over tokens, cannot be "
            'compared; set metric = "val_bits_per_byte"'
        )
    if not kind.startswith("val_"):
        return
    if _differ([_text(config, name) if kind in _ON_TEXT else _tasks(config, name) for config in configs]):
        fix = "validation.dataset_path" if kind in _ON_TEXT else "validation.tasks"
        raise ConfigError(
            f"the trials would measure {metric} on different text, because their validation data or their training "
            f"sources differ; set one {fix} for all of them under [set]"
        )
    parts = [_parts(config) for config in configs]
    for key in (key for key in parts[0] if kind in _ON_TEXT and _differ([each[key] for each in parts])):
        notice(f"The trials differ in {key}, so {metric} is measured on different text, or on other cuts of it.")


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _text(config: JobConfig, name: str) -> Any:
    separate = validation_sources(config)
    sources = separate or training_sources(config)
    chosen = [sources[name]] if name in sources else sources.values()
    texts = sorted(source.model_dump_json(exclude={"name", "weight"}) for source in chosen)
    return texts, bool(separate), None if separate else config.validation.fraction


def _tasks(config: JobConfig, name: str) -> list[str]:
    return [task.model_dump_json() for task in config.validation.tasks if task.title == name]


def _parts(config: JobConfig) -> dict[str, Any]:
    """The settings that decide which of the text is read, and in what pieces."""
    training, steps = config.training, config.validation.steps
    batch = training.global_batch_size or training.local_batch_size
    sources = () if validation_sources(config) else training_sources(config).values()
    return {
        "validation.steps times the batch size (validation.steps = -1 reads all)": max(0, steps) * batch,
        "training.seq_len": training.seq_len,
        "model.tokenizer": config.model.tokenizer,
        "data.chat_template": config.data.chat_template,
        "training.seed, which picks the files for max_tokens": any(s.max_tokens for s in sources) and training.seed,
    }
