"""The keys of torchtitan 0.1 and 0.2 that our schema spells otherwise, or lacks. docs/migrating.md lists them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from torchtitan_like.config import outside
from torchtitan_like.config.keys import all_keys
from torchtitan_like.config.overrides import parse_flag, set_key
from torchtitan_like.config.schema import JobConfig
from torchtitan_like.config.training import Training
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError

RENAMED = {
    "job.print_args": "job.print_config",
    "experimental.custom_args_module": outside.KEY,
    "model.tokenizer_path": "model.tokenizer",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.dataloader.num_workers": "data.num_workers",
    "debug.seed": "training.seed",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "validation.enabled": "validation.enable",
}

_BY_STAGE = "give parallelism.pipeline_parallel_stage_layers, or let the stages be balanced by cost"
_EVEN_ROUTING = "only the dry run (COMM_MODE=fake_backend) routes evenly"
_PLAN = "use `torchtitan-like plan`, or the dry run (COMM_MODE=fake_backend)"
_LOADER = "data.num_workers is the loader's one setting; it pins memory on a GPU by itself"
_VALIDATION_LOADER = "validation reads its tokens in the training process"
_RECOMPUTE = "activation_checkpoint.mode and selective_ac_option are the settings for recomputation"
_SCHEDULES = "use GPipe, 1F1B, Interleaved1F1B, InterleavedZeroBubble, ZBVZeroBubble or DualPipeV"

# Key: (the value that asks for nothing, what to use instead).
LACKING: dict[str, tuple[Any, str]] = {
    "job.save_config_file": ("", "every run writes config.toml to its dump folder"),
    "metrics.save_for_all_ranks": (False, "the logged figures cover all ranks; LOG_RANK chooses who prints"),
    "model.print_after_conversion": (False, "print Trainer(config).blueprint in Python"),
    "optimizer.implementation": ("fused", "the optimizers are always fused, and make the same update"),
    "optimizer.early_step_in_backward": (False, "save memory with more shards, or training.enable_cpu_offload"),
    "training.dtype": ("float32", "weights stay float32; training.mixed_precision_param sets the computation's"),
    "training.mixed_precision_reduce": ("float32", "gradients are always summed in float32"),
    "training.gc_debug": (False, "use profiling.enable_memory_snapshot"),
    "training.debug_moe_force_load_balance": (False, _EVEN_ROUTING),
    "training.dataloader.persistent_workers": (False, _LOADER),
    "training.dataloader.pin_memory": (False, _LOADER),
    "training.dataloader.prefetch_factor": (2, _LOADER),
    "debug.moe_force_load_balance": (False, _EVEN_ROUTING),
    "parallelism.enable_compiled_autograd": (False, "compile.enable compiles each block's backward pass"),
    "parallelism.disable_loss_parallel": (False, "the split loss is the same loss; a spec's own gets whole logits"),
    "parallelism.pipeline_parallel_split_points": ([], _BY_STAGE),
    "parallelism.module_fqns_per_model_part": ([], _BY_STAGE),
    "parallelism.pipeline_parallel_layers_per_stage": (0, _BY_STAGE),
    "parallelism.pipeline_parallel_first_stage_less_layers": (1, _BY_STAGE),
    "parallelism.pipeline_parallel_last_stage_less_layers": (1, _BY_STAGE),
    "parallelism.pipeline_parallel_schedule_csv": ("", _SCHEDULES),
    "parallelism.context_parallel_load_balancer": ("headtail", "sequences are always dealt out head and tail"),
    "parallelism.context_parallel_rotate_method": ("allgather", "keys and values are always all-gathered"),
    "parallelism.expert_tensor_parallel_degree": (1, "split experts with parallelism.expert_parallel_degree"),
    "parallelism.expert_parallel_comm_backend": ("standard", "tokens travel by torch's all-to-all"),
    "checkpoint.create_seed_checkpoint": (False, "training.seed gives the same weights in every layout"),
    "checkpoint.enable_first_step_checkpoint": (False, "the checkpoint folder is tried at the start of every run"),
    "checkpoint.last_save_in_hf": (False, "run `torchtitan-like export RUN OUT` afterwards"),
    "checkpoint.initial_load_in_hf_quantized": (False, "import a float32, float16 or bfloat16 copy of the model"),
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": (["moe.router.gate"], _RECOMPUTE),
    "activation_checkpoint.visualize_memory_budget_pareto": (False, _PLAN),
    "activation_checkpoint.determinism_check": ("default", _RECOMPUTE),
    "activation_checkpoint.debug": (False, "use torch.utils.checkpoint.set_checkpoint_debug_enabled"),
    "compile.backend": ("inductor", "compile.enable always uses inductor"),
    "comm.mode": ("default", "COMM_MODE=fake_backend ./run_train.sh makes a dry run"),
    "memory_estimation.enable": (False, _PLAN),
    "memory_estimation.enabled": (False, _PLAN),
    "fault_tolerance.enable": (False, "an elastic job (NNODES=MIN:MAX) goes on when a host is lost"),
    "validation.dataloader.num_workers": (0, _VALIDATION_LOADER),
    "validation.dataloader.persistent_workers": (False, _VALIDATION_LOADER),
    "validation.dataloader.pin_memory": (False, _VALIDATION_LOADER),
    "validation.dataloader.prefetch_factor": (2, _VALIDATION_LOADER),
}

# Values of our own keys: (those that we lack, in lower case; what to use instead).
LACKING_VALUES = {
    "parallelism.pipeline_parallel_schedule": (
        ("loopedbfs", "pipelineschedulesingle", "pipelineschedulemulti"),
        _SCHEDULES,
    ),
    "activation_checkpoint.mode": (("memory_budget",), "use selective or full; `plan` finds the least that fits"),
}

_FLOAT8_TABLES = ("float8", "quantize.linear.float8")  # Also the converter's names.
_FLOAT8_LACKING = {"force_recompute_fp8_weight_in_bwd": "use activation_checkpoint.mode"}
_FLOAT8_FLAGS = ("emulate", "enable_fsdp_float8_all_gather", "precompute_float8_dynamic_scale_for_fsdp")
_FLOAT8 = dict.fromkeys([*_FLOAT8_LACKING, *_FLOAT8_FLAGS], bool) | {"recipe_name": str, "filter_fqns": list[str]}
_MX = {"recipe_name": str, "filter_fqns": list[str]}

# By table, the type of each key that `translate` acts on, or that only tunes a feature which is off or refused.
_OTHERS: dict[str, dict[str, Any]] = {
    "job": {"config_file": str, "use_for_integration_test": bool},
    "model": {"converters": list[str]},
    "experimental": {"custom_import": str},
    "checkpoint": {"load_only": bool, "enable_ft_dataloader_checkpoints": bool},
    "validation": {"seq_len": int, "local_batch_size": int},
    "training": {"deterministic": bool},
    "debug": {"deterministic": bool, "deterministic_warn_only": bool},
    "parallelism": {"pipeline_parallel_expert_parallel_overlap": bool},
    "activation_checkpoint": {"memory_budget": float, "early_stop": bool, "preserve_rng_state": bool},
    "comm": {"save_traces_folder": str, "save_traces_file_prefix": str},
    "memory_estimation": {"disable_fake_mode": bool},
    "fault_tolerance": {
        **dict.fromkeys(["replica_id", "group_size", "min_replica_size", "process_group_timeout_ms"], int),
        **dict.fromkeys(["sync_steps", "fragment_sync_delay"], int),
        **{"process_group": str, "semi_sync_method": str, "should_quantize": bool, "fragment_update_alpha": float},
    },
    **dict.fromkeys(_FLOAT8_TABLES, _FLOAT8),
    "mx": _MX | {"use_fp8_dim1_cast_triton_kernel": bool},
    "quantize.linear.mx": _MX | {"mxfp8_dim1_cast_kernel_choice": str},
    "quantize.grouped_mm.float8": {"fqns": list[str]},
    "quantize.grouped_mm.mx": {"recipe_name": str, "fqns": list[str]},
}
TYPES = {f"{table}.{name}": kind for table, kinds in _OTHERS.items() for name, kind in kinds.items()} | {
    key: list[str] if isinstance(off, list) else type(off) for key, (off, _) in LACKING.items()
}
_MASKED_FLAVORS = ("debugmodel_flex_attn", "debugmodel_varlen_attn", "8b_flex", "8b_varlen")

Unhonoured = dict[str, tuple[Any, str | None]]
"""Key to its value and what to use instead. With no advice it is only kept, not refused."""


def our_key(key: str) -> str:
    """A flag's key in our spelling, with the `no_` of a boolean kept."""
    table, _, name = key.rpartition(".")
    if name.startswith("no_") and (new := RENAMED.get(f"{table}.{name[3:]}")):
        return ".no_".join(new.rsplit(".", 1))
    return RENAMED.get(key, key)


def read_flag(schema: type[JobConfig], key: str, text: str | None) -> tuple[str, Any]:
    """`parse_flag`, for torchtitan's keys too."""
    plain = key.replace(".no_", ".")
    if plain not in TYPES or plain in _keys(schema):
        return parse_flag(schema, key, text)
    fields: dict[str, Any] = {}
    set_key(fields, plain, (TYPES[plain] | None, None))
    return parse_flag(outside.extend(JobConfig, fields), key, text)


def rename(raw: dict[str, Any]) -> None:
    """Move values from old keys to ours, in place."""
    for old, new in RENAMED.items():
        if (value := take(raw, old)) not in (None, ""):
            if look_up(raw, new) not in (None, value):
                raise ConfigError(f"{old} is another name for {new}, and the two differ; keep one")
            set_key(raw, new, value)


def translate(raw: dict[str, Any], schema: type[JobConfig]) -> Unhonoured:
    """Leave only the schema's keys in renamed tables. Returns what was switched on and cannot be honoured."""
    theirs = {key: take(raw, key) for key in TYPES if key not in _keys(schema)}
    theirs = {key: value for key, value in theirs.items() if value is not None}
    left: Unhonoured = {
        key: (value, LACKING[key][1]) for key, value in theirs.items() if key in LACKING and value != LACKING[key][0]
    }
    for key, (values, advice) in LACKING_VALUES.items():
        if str(look_up(raw, key)).lower() in values:
            left[key] = (take(raw, key), advice)
    for name in ("seq_len", "local_batch_size"):
        ours = look_up(raw, f"training.{name}") or getattr(Training(), name)
        if look_up(raw, "validation.enable") is True and theirs.get(f"validation.{name}", ours) != ours:
            left[f"validation.{name}"] = (theirs[f"validation.{name}"], f"validation takes training.{name}")
    _honour(raw, theirs)
    return left | _deterministic(raw, theirs) | _export_dtype(raw) | _converters(raw, theirs)


def _honour(raw: dict[str, Any], theirs: Mapping[str, Any]) -> None:
    if look_up(raw, "training.global_batch_size") == -1:
        take(raw, "training.global_batch_size")
    if theirs.get("checkpoint.load_only") is True:  # A run with checkpoints off still loads them.
        set_key(raw, "checkpoint.enable", False)
    if module := theirs.get("experimental.custom_import"):
        set_key(raw, "job.imports", [*_names(look_up(raw, "job.imports")), module])
    flavor = str(look_up(raw, "model.flavor"))
    if flavor.lower() in _MASKED_FLAVORS and look_up(raw, "model.name") in (None, "llama3", "deepseek_v3"):
        set_key(raw, "model.flavor", flavor.partition("_")[0])
        if look_up(raw, "data.document_masking") is None:
            set_key(raw, "data.document_masking", True)


def _deterministic(raw: dict[str, Any], theirs: Mapping[str, Any]) -> Unhonoured:
    if not (key := next((key for key in ("debug.deterministic", "training.deterministic") if theirs.get(key)), None)):
        return {}
    set_key(raw, "training.exact", True)
    lenient = "debug.deterministic_warn_only"
    advice = "training.exact stops at a kernel that is not deterministic"
    return {key: (True, None), lenient: (True, advice)} if theirs.get(lenient) else {}


def _export_dtype(raw: dict[str, Any]) -> Unhonoured:
    """torchtitan's stock files set it beside `last_save_model_only = false`. Unset, that is true there."""
    key, model_only = "checkpoint.export_dtype", look_up(raw, "checkpoint.last_save_model_only")
    if model_only or str(look_up(raw, key)).lower() not in ("float16", "bfloat16"):
        return {}
    advice = "set checkpoint.last_save_model_only = true, or convert later with `export --dtype`"
    is_idle = model_only is not None or look_up(raw, "checkpoint.enable") is False
    return {key: (take(raw, key), None if is_idle else advice)}


def _converters(raw: dict[str, Any], theirs: Mapping[str, Any]) -> Unhonoured:
    names, left = _names(theirs.get("model.converters")), Unhonoured()
    if others := [name for name in names if name not in _FLOAT8_TABLES]:
        left["model.converters"] = (others, "only quantize.linear.float8 is built in; a plugin can make other changes")
    if len(others) == len(names) or look_up(raw, "plugins.float8") is False:
        return left
    set_key(raw, "plugins.float8", look_up(raw, "plugins.float8") or {})
    for key, value in theirs.items():
        table, _, name = key.rpartition(".")
        if table in _FLOAT8_TABLES and look_up(raw, f"plugins.float8.{name}") is None:
            if name not in _FLOAT8_LACKING:
                set_key(raw, f"plugins.float8.{name}", _names(value) if name == "filter_fqns" else value)
            elif value:
                left[key] = (value, _FLOAT8_LACKING[name])
    if left.keys() - {"model.converters"}:  # Keeps those keys switched on in the config as it is printed.
        left["model.converters"] = (names, left["model.converters"][1] if others else "")
    return left


def refuse_lacking(config: JobConfig, quiet: bool = False) -> None:
    """Called when training starts, so that other commands can still read the file."""
    lines = [f"\n  {key} = {_shown(value)}: {advice}" for key, (value, advice) in config.unhonoured.items() if advice]
    if lines:
        raise ConfigError(
            f"these torchtitan settings are not supported; remove them or switch them off:{''.join(lines)}"
        )
    if "checkpoint.export_dtype" in config.unhonoured and not quiet:
        notice("checkpoint.export_dtype has no effect while checkpoint.last_save_model_only is false.")


def look_up(raw: Any, key: str) -> Any:
    for part in key.split("."):
        raw = raw.get(part) if isinstance(raw, Mapping) else None
    return raw


def take(raw: dict[str, Any], key: str) -> Any:
    """Remove a value, and the tables on its way that are then empty."""
    name, _, rest = key.partition(".")
    if not rest:
        return raw.pop(name, None)
    if not isinstance(raw.get(name), dict):
        return None
    value = take(raw[name], rest)
    if not raw[name]:
        del raw[name]
    return value


@cache
def _keys(schema: type[JobConfig]) -> set[str]:
    return {key for key, _ in all_keys(schema)}


def _names(value: Any) -> list[Any]:
    """torchtitan also takes a list as one string with commas."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)[:200]
