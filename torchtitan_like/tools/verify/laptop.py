"""The version of a config that `verify` runs: the same model code and switches, at a size that fits a laptop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchtitan_like import data, engine
from torchtitan_like.capabilities import can
from torchtitan_like.config import JobConfig, config_from_dict, to_dict
from torchtitan_like.config.overrides import set_key
from torchtitan_like.config.training import LENGTHS
from torchtitan_like.console import notice, quiet
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.contract import offered
from torchtitan_like.plugins import layout_dependent_keys
from torchtitan_like.runtime.device import CPU
from torchtitan_like.runtime.layouts import Layout, wanted_layout
from torchtitan_like.tools.verify.windows import longest_window, shrunk_windows

STEPS = 3
MAX_PARAMETERS = 20_000_000
MAX_SEQ_LEN = 256
MAX_BATCH = 16
MAX_RANKS = 16
MAX_TOKENS = 1_000_000

# The most that each model arg of these names keeps when a model is shrunk. Args may add to it with `laptop_limits`.
_LIMITS = {"dim": 128, "n_layers": 4, "head_dim": 16, "ffn_dim": 256, "n_heads": 8, "n_kv_heads": 4}
_GPT2_NAMES = {"n_embd": "dim", "n_layer": "n_layers", "n_head": "n_heads"}

_SINGLE_AXES = [
    Layout(dp_shard=2),
    Layout(dp_replicate=2),
    Layout(tp=2),
    Layout(cp=2),
    Layout(pp=2),
    Layout(dp_shard=2, ep=2),
]


def laptop_config(config: JobConfig, layouts: Sequence[Layout], folder: Path, bitwise: bool = False) -> JobConfig:
    """Returns a config that neither reads nor writes the real run, and says what it has made smaller."""
    layouts = layouts or [*_SINGLE_AXES, own_layout(config)]
    config = _with_inputs_at_hand(config, folder)
    shorter, config = config.training.lengths[:-1], config.at_length(config.training.lengths[-1])
    if not bitwise and (rounded := layout_dependent_keys(config)):
        notice(f"These checks leave out {', '.join(rounded)}, whose rounding depends on the layout.")
        config = changed(config, dict.fromkeys(rounded))
    run = look_at(config)
    parameters = sum(parameter.numel() for parameter in run.blueprint.parameters())

    changes, smaller = _batch_changes(config, layouts), {}
    if "training.seq_len" in changes and (example := offered(run.blueprint, "image_example")):
        changes["training.seq_len"] *= 1 + -(-2 * len(example()[0]) // changes["training.seq_len"])  # Room for two.
        changes["training.seq_len"] = min(changes["training.seq_len"], config.training.seq_len)
    if parameters > MAX_PARAMETERS:
        # Ready-made tokens need the whole vocabulary, and a spec's own loader may give any.
        build_tokenizer = run.spec.build_tokenizer_fn
        reads_text = can(run.spec.build_dataloader_fn, "reads_sources") and (
            config.model.tokenizer or not config.data.sources
        )
        smaller = _shrink(run.model_args, build_tokenizer(config) if reads_text and build_tokenizer else None, layouts)
        changes |= {"parallelism.pipeline_parallel_stage_layers": None} if "n_layers" in smaller else {}
    if seq_len := changes.get("training.seq_len"):
        smaller |= shrunk_windows(run.model_args, config.training.seq_len, seq_len)
    changes |= {f"model.args.{name}": value for name, value in smaller.items()}
    if seq_len and (span := longest_window(look_at(changed(config, changes)), config.training.seq_len)) >= seq_len:
        changes["training.seq_len"] = min(config.training.seq_len, seq_len * (3 * span // (2 * seq_len) + 1))
        notice(
            f"The model has a window or chunk of {span} tokens that none of its args sets, so sequences stay longer."
        )
    if shown := [f"{key} = {value}" for key, value in changes.items() if value is not None]:
        notice(f"Shrunk for these checks ({parameters:,} parameters as configured): {', '.join(shown)}.")

    longest, unit = changes.get("training.seq_len", config.training.seq_len), _length_unit(layouts)
    shorter = sorted({each if each < longest else max(1, longest // 2 // unit) * unit for each in shorter})
    ranks = max(layout.world_size for layout in layouts)
    on_gpus = config.training.device != "cpu" and torch.cuda.device_count() >= ranks
    reset = (
        "checkpoint",
        "profiling",
        "faults",
        "model.base_args",
        "training.max_minutes",
        *(f"training.{key}" for key in LENGTHS),
    )
    config = changed(
        config,
        dict.fromkeys(reset)
        | {
            "data.max_left_out": 1.0,  # Shorter rows may hold few of the examples.
            "metrics": {"enable_tensorboard": False},
            "lr_scheduler": {"warmup_steps": 1},
            "training.steps": max(STEPS, len(shorter) + 1),
            "training.global_batch_size": config.training.batch_size_at(1),
            "training.batch_size_schedule": [],
            "training.seq_len_schedule": [{"step": step, "seq_len": each} for step, each in enumerate(shorter, 2)],
            "training.mixed_precision_param": run.config.training.mixed_precision_param,  # Shrinking may change `auto`.
            "training.device": "cuda" if on_gpus else "cpu",
        }
        | changes,
    )
    return config if bitwise else in_float32(config)


def in_float32(config: JobConfig) -> JobConfig:
    """Returns the config in float32, in which two runs differ only by rounding."""
    return changed(config, {"training.mixed_precision_param": "float32"})


def look_at(config: JobConfig) -> engine.ResolvedRun:
    """Resolves a config quietly, since its notices come with the runs themselves."""
    with quiet():
        return engine.resolve(config, planned=CPU)


def _with_inputs_at_hand(config: JobConfig, folder: Path) -> JobConfig:
    """Data and a tokenizer that are on this machine, and no more of the data than a few steps need."""
    spec = engine.find_spec(config)
    job = {"imports": config.job.imports, "dump_folder": str(folder)}
    config = changed(config, {"job": job, "validation": None, "checkpoint.folder": None})
    if config.checkpoint.initial_load_path or config.checkpoint.initial_load_in_hf:
        notice("These checks take the shape and the tokenizer of the model that the run starts from, but new weights.")
        config = changed(config, {"model": to_dict(look_at(config).stored_config)["model"], "checkpoint": None})
    if not can(spec.build_dataloader_fn, "reads_sources") and not config.data.sources:
        notice("The spec has its own dataloader, which gets the config's data as it is.")
    elif not data.is_local(config):
        notice("The config's data is remote or absent, so these checks use the embedded corpus.")
        keys = ("training.dataset_path", "training.dataset", "data.sources", "data.weight_schedule")
        config = changed(config, dict.fromkeys(keys))
    elif config.training.dataset_path and not config.data.sources:
        sources = [{"path": config.training.dataset_path}]
        config = changed(config, {"training.dataset_path": None, "training.dataset": None, "data.sources": sources})
    for source in config.data.sources:
        source.stream, source.max_tokens = None, min(source.max_tokens or MAX_TOKENS, MAX_TOKENS)
    config = changed(config, dict.fromkeys(("data.cache_max_gb", "data.stream_window", "data.decontaminate")))
    try:
        if spec.build_tokenizer_fn:
            spec.build_tokenizer_fn(config)
    except ConfigError as error:
        notice(f"These checks use the byte tokenizer, because: {error}")
        config = changed(config, {"model.tokenizer": None, "model.hf_assets_path": None})
    return config


def choose_layouts(config: JobConfig, asked: Sequence[Layout], seq_len: int | None = None) -> list[Layout]:
    """A layout that was asked for, or that the config sets, must work. Other axes may be beyond the model.

    The model is probed at `seq_len`, the length from before it was shrunk.
    """
    run, own = look_at(changed(config, {"training.seq_len": seq_len} if seq_len else {})), own_layout(config)
    if not asked and own != wanted_layout(config.parallelism):
        notice(f"The config's own combination is checked as {own}.")
    replace(run.rules, config=in_layout(config, Layout(), Path())).check(Layout(), 1)
    chosen = []
    for layout in dict.fromkeys(asked or [*_SINGLE_AXES, *([own] if own.world_size > 1 else [])]):
        if layout.world_size > MAX_RANKS:
            raise ConfigError(f"--layout {layout} has {layout.world_size} ranks; verify starts at most {MAX_RANKS}")
        rules = replace(run.rules, config=in_layout(config, layout, Path()))
        if asked or layout == own:
            rules.check(layout, layout.world_size)
        # A spec's own `parallelize_fn` need not know an axis that its config does not use.
        if not asked and rules.own_parallelize and layout.ep > own.ep:
            continue
        if problem := rules.problem(layout):
            if "has no experts" not in problem:
                notice(f"Not checking {layout}: {problem}")
        else:
            chosen.append(layout)
    return chosen


def in_layout(config: JobConfig, layout: Layout, folder: Path) -> JobConfig:
    changes: dict[str, Any] = {**layout.overrides(), "job.dump_folder": str(folder)}
    if layout.pp != config.parallelism.pipeline_parallel_degree:
        changes["parallelism.pipeline_parallel_stage_layers"] = None
    return changed(config, changes)


def changed(config: JobConfig, changes: dict[str, Any]) -> JobConfig:
    raw = to_dict(config)
    for key, value in changes.items():
        set_key(raw, key, value)
    return config_from_dict(raw)


def own_layout(config: JobConfig) -> Layout:
    """The config's combination of axes, with each degree cut to 2 if it needs too many ranks."""
    layout = wanted_layout(config.parallelism)
    if layout.world_size > 8:
        layout = Layout(*(min(degree, 2) for degree in layout))
    if layout.world_size > MAX_RANKS:
        layout = layout._replace(dp_replicate=1)
    if config.parallelism.data_parallel_shard_degree == -1 and layout.dp_shard == 1 and 1 < layout.world_size <= 4:
        layout = layout._replace(dp_shard=2)
    return layout


def _length_unit(layouts: Sequence[Layout]) -> int:
    return math.lcm(*(2 * layout.cp * layout.tp for layout in layouts))


def _batch_changes(config: JobConfig, layouts: Sequence[Layout]) -> dict[str, Any]:
    training, changes = config.training, dict[str, Any]()
    if training.seq_len > MAX_SEQ_LEN:
        step = _length_unit(layouts)
        changes["training.seq_len"] = max(step, MAX_SEQ_LEN // 2 // step * step)
    least = max(layout.pp * layout.dp_replicate * layout.dp_shard for layout in layouts)
    if not least <= training.batch_size_at(1) <= MAX_BATCH:
        size = max(least, min(training.batch_size_at(1), MAX_BATCH // 2))
        changes["training.global_batch_size"] = size
        changes["training.local_batch_size"] = math.gcd(size, training.local_batch_size)
        changes["parallelism.pipeline_parallel_microbatch_size"] = None
    unit = max(1, changes.get("training.global_batch_size", training.batch_size_at(1)) // 4)
    if training.exact and unit < changes.get("training.local_batch_size", training.local_batch_size):
        # Two units add up alike in either order.
        changes |= {"training.local_batch_size": unit, "parallelism.pipeline_parallel_microbatch_size": None}
    return changes


def _shrink(args: Any, tokenizer: Any, layouts: Sequence[Layout]) -> dict[str, int]:
    tp = math.lcm(*(layout.tp for layout in layouts))
    limits = _LIMITS | {"n_kv_heads": math.lcm(4, tp), "n_heads": 2 * math.lcm(4, tp)}
    limits["n_layers"] = max(4, *(2 * layout.pp for layout in layouts))
    limits |= {"vocab_size": tokenizer.vocab_size} if tokenizer else {}
    fields = fields_of(args)
    heads = min(fields.get("n_heads") or fields.get("n_head") or 1, limits["n_heads"])
    limits["dim"] = max(1, limits["dim"] // (2 * heads)) * 2 * heads  # Heads of one even width.
    limits |= {alias: limits[name] for alias, name in _GPT2_NAMES.items()}
    limits |= offered(args, "laptop_limits", {})
    smaller = {
        name: limit for name, limit in limits.items() if isinstance(fields.get(name), int) and fields[name] > limit
    }
    if "n_heads" in smaller and fields.get("n_kv_heads"):  # Keep query heads grouped, or not, as they were.
        grouped = fields["n_kv_heads"] < fields["n_heads"]
        smaller["n_kv_heads"] = math.gcd(fields["n_kv_heads"], limits["n_kv_heads"]) if grouped else smaller["n_heads"]
    if not smaller:
        notice(
            "This model is large, and its args have no field that verify can shrink; set them with --model.args.KEY."
        )
    return smaller
