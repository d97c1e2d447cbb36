"""Comparing a checkpoint with the run that loads it, to refuse changes that would make the result silently wrong."""

import os
from collections.abc import Iterable
from typing import Any, get_args

from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.migrate import has_only_gained_rope_type
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.config.section import Section
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact

_RUN_SECTIONS = ("model", "training", "data", "optimizer", "lr_scheduler", "distillation", "plugins")
_LAUNCH_KEYS = {"local_batch_size", "max_minutes", "device", "enable_cpu_offload", "gc_freq"}
_LAUNCH_KEYS |= {"cache_folder", "num_workers"}
_FREE_ARGS = {"max_seq_len"}
_HEAD_ARGS = {"n_heads", "n_kv_heads", "head_dim"}  # They change what a weight means, and may leave its shape.
_SAME_STATE = {"Adam", "AdamW"}


def _differences(old: dict[str, Any], new: dict[str, Any], names: Iterable[str], prefix: str) -> list[str]:
    def show(table: dict[str, Any], name: str) -> str:
        return f"{table[name]!r:.120}" if name in table else "unset"

    def value_of(table: dict[str, Any], name: str) -> Any:
        return None if table.get(name) in ([], {}) and prefix != "plugins." else table.get(name)

    changed = [name for name in sorted(names) if value_of(old, name) != value_of(new, name)]
    return [f"{prefix}{name} from {show(old, name)} to {show(new, name)}" for name in changed]


def changed_model_args(old: SavedState, new: SavedState, only: set[str] | None = None) -> list[str]:
    shared = old.model_args.keys() & new.model_args.keys() - _FREE_ARGS
    shared -= {name for name in shared if has_only_gained_rope_type(old.model_args[name], new.model_args[name])}
    return _differences(old.model_args, new.model_args, shared & only if only else shared, "model.args.")


def changed_settings(old: SavedState, new: SavedState) -> list[str]:
    """Describe each changed setting that can change the run's results. A key that is not stored has its default."""
    found, defaults = [], to_dict(JobConfig())
    free = _LAUNCH_KEYS | ({"mixed_precision_param"} if old.precision and old.precision == new.precision else set())
    if old.tokenizer and old.tokenizer == new.tokenizer:  # A run that started from other weights reads its own copy.
        free.add("tokenizer")
    for section in _RUN_SECTIONS:
        before, now = redact(old.config.get(section)), redact(new.config.get(section, {}))
        before, now = (defaults.get(section, {}) | (each if isinstance(each, dict) else {}) for each in (before, now))
        before, now = _with_defaults_in_lists(section, before), _with_defaults_in_lists(section, now)
        found += _differences(before, now, (before.keys() | now.keys()) - free, f"{section}.")
    return found


def _with_defaults_in_lists(section: str, table: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keys that are missing from a section's lists of tables, such as `data.sources`."""
    filled = dict(table)
    for name, field in getattr(JobConfig.model_fields[section].annotation, "model_fields", {}).items():
        item = next(iter(get_args(field.annotation)), None)
        if isinstance(item, type) and issubclass(item, Section) and filled.get(name):
            defaults = item.model_construct().model_dump(mode="json", exclude_none=True)
            filled[name] = [defaults | each for each in filled[name]]
    return filled


def changed_experiment(old: dict[str, Any], new: dict[str, Any], newest: SavedState, skips: set[int]) -> list[str]:
    """List the settings that make two configs different experiments. `skips` are the rollbacks' batches.

    Another machine may keep the same files under other paths. Loading compares the tokenizer and the tokens themselves.
    """
    compares_tokens = isinstance(newest.dataloader, dict) and "past" in newest.dataloader

    def without_paths(config: dict[str, Any]) -> SavedState:
        model, training, data = (dict(config.get(name, {})) for name in ("model", "training", "data"))
        model |= {"tokenizer": None, "hf_assets_path": None}
        data["skip_steps"] = sorted({*data.get("skip_steps", ()), *skips})
        if compares_tokens:
            training["dataset_path"] = data["chat_template"] = None
            data["sources"] = [source | {"path": None} for source in data.get("sources", ())]
        return SavedState(step=0, config=config | {"model": model, "training": training, "data": data})

    before, now = (to_dict(JobConfig())["checkpoint"] | config.get("checkpoint", {}) for config in (old, new))
    asked = [key for key in ("load_step", "exclude_from_loading") if now[key] not in (-1, [])]
    return changed_settings(without_paths(old), without_paths(new)) + _differences(before, now, asked, "checkpoint.")


def another_run(config: JobConfig) -> str:
    """Return advice on starting a separate run, which needs its own checkpoint folder too."""
    folder = config.checkpoint.folder
    is_apart = "://" in folder or os.path.isabs(folder) or folder.startswith("..")
    return "another run with --job.dump_folder NEW_FOLDER" + (" and a new checkpoint.folder" if is_apart else "")


def refuse_changes_to_finished(old: SavedState, new: SavedState, config: JobConfig) -> None:
    """Refuse new settings for a finished run, whose old results would be mistaken for theirs."""
    if changed := [text for text in changed_settings(old, new) if not text.startswith("training.steps ")]:
        raise ConfigError(
            f"{config.job.dump_folder} has already run {old.step} steps, with other settings. "
            f"Changed: {'; '.join(changed)}. Start {another_run(config)}"
        )


def conflicts(old: SavedState, new: SavedState, same_model: bool, same_optimizer: bool) -> list[str]:
    """List the changes that rule out loading. A new run may change args such as RoPE's, but a resumed one may not."""
    found = changed_model_args(old, new, None if same_model else _HEAD_ARGS)
    if old.tokenizer != new.tokenizer:
        before, now = (run.setting("model", "tokenizer") or "the default" for run in (old, new))
        found.append(f"the tokenizer from {before} to {now}" if before != now else f"the tokenizer's content ({now})")
    before, now = (str(run.setting("optimizer", "name")) for run in (old, new))
    if same_optimizer and before != now and not {before, now} <= _SAME_STATE:
        found.append(f"optimizer.name from {before} to {now} (--checkpoint.exclude_from_loading optimizer allows it)")
    elif same_optimizer and _classes_of_groups(old) != _classes_of_groups(new):
        found.append("the classes of optimizer.groups (--checkpoint.exclude_from_loading optimizer allows it)")
    return found


def _classes_of_groups(run: SavedState) -> list[tuple[str, str]]:
    groups = run.setting("optimizer", "groups") or []
    return [(group["pattern"], group["name"]) for group in groups if "." in (group.get("name") or "")]
