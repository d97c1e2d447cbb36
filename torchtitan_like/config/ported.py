"""What code and files that were written for torchtitan expect of a config: its attributes, and its flavors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

from torchtitan_like.config.overrides import set_key
from torchtitan_like.config.schema import JobConfig
from torchtitan_like.config.section import THEIR_KEYS, Section
from torchtitan_like.config.torchtitan import LACKING, RENAMED, TYPES, look_up
from torchtitan_like.console import notice

_OF_0_1 = ("checkpoint.enable_checkpoint", "training.compile")
_SOFTMAX = {"score_function": "softmax", "normalise_top_k": False}
_NO_BALANCING = {"aux_loss_weight": 0.0}
# The args in which its flavors differ from ours, which follow the published models.
_THEIR_ARGS: dict[tuple[str, str], dict[str, Any]] = {
    ("llama3", "debugmodel"): {"rope_scaling": {"factor": 8.0}},
    ("qwen3", "debugmodel_moe"): _NO_BALANCING,
    ("qwen3", "30b-a3b"): _NO_BALANCING,
    ("qwen3", "235b-a22b"): _NO_BALANCING | {"rope_theta": 5e6},
    ("deepseek_v3", "debugmodel"): _SOFTMAX,
    ("deepseek_v3", "16b"): _SOFTMAX | {"route_scale": 1.0},
    ("deepseek_v3", "236b"): _SOFTMAX | {"route_scale": 16.0},
    ("deepseek_v3", "671b"): {},
}


@dataclass
class LoaderOptions:
    """`training.dataloader`, which loaders hand on with `asdict`."""

    num_workers: int = 0
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int | None = None


def show_their_keys(config: JobConfig) -> None:
    """Let builders read the renamed keys, and the lacking ones as switched off. None is stored, or can be set."""
    values: dict[str, Any] = {key: kind() if kind in (bool, list[str]) else None for key, kind in TYPES.items()}
    values |= {key: off for key, (off, _) in LACKING.items()}
    values |= {old: reduce(_member, new.split("."), config) for old, new in RENAMED.items()}
    values |= {f"validation.{name}": getattr(config.training, name) for name in ("seq_len", "local_batch_size")}
    values["debug.deterministic"] = values["training.deterministic"] = config.training.exact
    tables: dict[str, Any] = {}
    for key, value in values.items():
        set_key(tables, key, [value])  # In a list, since None would remove the key.
    tables["training"]["dataloader"] = [LoaderOptions(config.data.num_workers or 0)]
    tables["validation"]["dataloader"] = [LoaderOptions()]
    _show(config, tables)


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _show(section: Section, tables: Mapping[str, Any]) -> None:
    vars(section)[THEIR_KEYS] = vars(_namespace(tables))
    for name, own in section:
        if isinstance(own, Section) and isinstance(tables.get(name), dict):
            _show(own, tables[name])


def _namespace(tables: Mapping[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(**{name: _namespace(x) if isinstance(x, dict) else x[0] for name, x in tables.items()})


def torchtitan_version(raw: Mapping[str, Any]) -> str | None:
    """Return the version of torchtitan that a file is for, or None for a file of ours.

    One of ours may borrow a key that we honour, such as `debug.seed`. It has no use for one that we lack.
    """
    theirs = {key for key in (*TYPES, *RENAMED) if look_up(raw, key) is not None}
    if len(theirs) < 2 and theirs.isdisjoint(LACKING):
        return None
    return "0.1" if any(look_up(raw, key) is not None for key in _OF_0_1) else "0.2"


def implied_settings(raw: Mapping[str, Any], version: str | None) -> dict[str, Any]:
    """Return the settings that the tables imply in torchtitan, except those that are set explicitly.

    Without a `version` the file is one of ours, in which only the masks go with a flavor's name.
    """
    name = str(look_up(raw, "model.name") or "llama3")
    flavor = str(look_up(raw, "model.flavor") or "debugmodel").lower().removesuffix("_attn")
    flavor = flavor.removesuffix("_flex").removesuffix("_varlen")
    implied: dict[str, Any] = {}
    if name == "deepseek_v3" and flavor in ("16b", "236b", "671b"):
        implied["data.document_masking"] = True
    if version and not look_up(raw, "checkpoint.initial_load_in_hf"):  # Imported weights need their own model.
        args = _their_args(name, flavor, version, look_up(raw, "training.seq_len"))
        implied |= {f"model.args.{key}": value for key, value in args.items()}
    if version and look_up(raw, "validation.enable") is True:
        implied["validation.freq"] = 10
        if not any(look_up(raw, f"validation.{key}") for key in ("dataset_path", "sources", "fraction")):
            implied["validation.dataset"] = "c4_validation"
    return {key: value for key, value in implied.items() if look_up(raw, key) is None}


def imply(raw: dict[str, Any], implied: dict[str, Any], version: str, begun: Mapping[str, Any]) -> None:
    """Write the implied settings into `raw`, except those that a run began without. `begun` is that run's config."""
    if lacked := {key: implied.pop(key) for key in list(implied) if _did_without(begun, raw, key, implied[key])}:
        notice(f"The run goes on as it began. For a new one, this file would also mean {_listed(lacked)}.")
    imports = look_up(raw, "job.imports") or look_up(raw, "experimental.custom_import")
    if imports and (args := {key: implied.pop(key) for key in list(implied) if key.startswith("model.")}):
        name = look_up(raw, "model.name") or "llama3"  # The imported code may register another model under it.
        notice(f"If {name} is the built-in model here, set {_listed(args)} to make it torchtitan {version}'s.")
    if implied:
        notice(f"As in torchtitan {version}, this file also means {_listed(implied)}.")
    for key, value in implied.items():
        set_key(raw, key, value)


def _did_without(begun: Mapping[str, Any], raw: Mapping[str, Any], key: str, value: Any) -> bool:
    """Tell whether a stored run began without a setting. A resume must not change its model or its batches."""
    if key.startswith("validation."):
        return look_up(begun, "validation.enable") is True and look_up(begun, key) != value
    is_same_family = look_up(begun, "model.name") == (look_up(raw, "model.name") or "llama3")
    flavors = {str(look_up(each, "model.flavor")).lower().partition("_")[0] for each in (begun, raw)}
    return is_same_family and len(flavors) == 1 and look_up(begun, key) is (False if key.startswith("data.") else None)


def _their_args(name: str, flavor: str, version: str, seq_len: Any) -> dict[str, Any]:
    if (name, version) == ("llama3", "0.1"):
        return {"rope_scaling": "none"} if flavor in ("8b", "70b", "405b") else {}
    if name != "deepseek_v3" or (name, flavor) not in _THEIR_ARGS:
        return _THEIR_ARGS.get((name, flavor), {})
    mscale = 0.7 if flavor in ("debugmodel", "16b") else 1.0
    is_long = isinstance(seq_len, int | float) and seq_len > 4096
    yarn = {"factor": 40.0, "mscale": mscale, "mscale_all_dim": mscale} if is_long else "none"
    return _THEIR_ARGS[name, flavor] | {"norm_eps": 1e-5, "rope_scaling": yarn}


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {str(value).lower()}" for key, value in settings.items())
