"""Starting a run from a Hugging Face model: its shape, then a check of its tensors, then its weights."""

import atexit
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint import catalog, resumed_run
from torchtitan_like.config import JobConfig
from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data import load_tokenizer
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub import vocabulary
from torchtitan_like.hub.files import CONFIG, GENERATION_CONFIG, ModelFiles
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, OwnCodeAdapter, exported_weights, stored_with
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_weights
from torchtitan_like.protocols import Spec
from torchtitan_like.runtime.store import Location

ORIGIN = "imported.json"
"""Beside the checkpoints: the settings of the imported model that training has no use for, and export puts back."""
ORIGIN_VERSION = 1
_FLOATS = ("F64", "F32", "F16", "BF16")


def resolve_import(config: JobConfig, spec: Spec) -> None:
    """Write the imported model's shape and tokenizer into the config. A resume takes both from its own run."""
    model = config.model
    if not config.checkpoint.initial_load_in_hf:
        return
    wants_tokenizer = spec.build_tokenizer_fn is not None and not (model.tokenizer or model.hf_assets_path)
    if run := resumed_run(config):
        stored = run.setting("model", "args")
        if model.flavor is None and isinstance(stored, dict):
            model.args, model.flavor = _merged(stored, model.args), run.setting("model", "flavor")
        if wants_tokenizer and run.setting("model", "tokenizer"):
            model.tokenizer = _own_tokenizer(config) or run.setting("model", "tokenizer")
        return
    with _source(config) as files:
        args = _their_args(files, spec, config)
        if model.flavor is None:
            if args is None:
                raise ConfigError(f"{model.name}'s state_dict_adapter cannot read a {CONFIG}; set model.flavor")
            model.args = _merged(args | _args_from_tensors(files, spec, config, args), model.args)
        if wants_tokenizer and (files.find("tokenizer.json") or files.find("tokenizer.model")):
            model.tokenizer = os.path.abspath(files.place) if files.is_folder else files.place
        elif wants_tokenizer:
            notice(f"{files.place} has no tokenizer.json, so the run reads bytes; model.tokenizer chooses another.")


def resolve_tokenizer(config: JobConfig, spec: Spec) -> Any:
    """The run's tokenizer, after `resolve_import`. An imported shape gets room for the tokens that were added to it."""
    is_chosen = "vocab_size" in config.model.args
    resolve_import(config, spec)
    tokenizer = spec.build_tokenizer_fn(config) if spec.build_tokenizer_fn else None
    size = config.model.args.get("vocab_size")
    if not is_chosen and tokenizer is not None and isinstance(size, int) and 0 < size < tokenizer.vocab_size:
        with _source(config) as files:
            if (own := files.find("tokenizer.json")) and not vocabulary.extends(tokenizer, load_tokenizer(own)):
                raise ConfigError(
                    f"model.tokenizer has other ids than the tokenizer of {files.place}, and not just more; remove it, "
                    f"or if that is meant, set model.args.vocab_size = {tokenizer.vocab_size}"
                )
        config.model.args = config.model.args | {"vocab_size": tokenizer.vocab_size}
    return tokenizer


def fetch_import(config: JobConfig) -> None:
    """Download all that starting the run would."""
    if config.checkpoint.initial_load_in_hf and not resumed_run(config):
        with _source(config) as files:
            files.read_json(GENERATION_CONFIG)
            len(files.tensors)


def check_import(config: JobConfig, spec: Spec, model_args: Any, blueprint: nn.Module) -> None:
    """Refuse a flavor that contradicts config.json, and any missing, extra or misshapen tensor."""
    if not config.checkpoint.initial_load_in_hf or resumed_run(config):
        return
    with _source(config) as files:
        settings = getattr(_adapter(files, spec, config), "settings_from_hf", None)
        imported = settings(files.read_json(CONFIG)) if settings else _their_args(files, spec, config) or {}
        for name, (ours, theirs) in differing_args(model_args, imported).items():
            if name not in config.model.args and not (name == "vocab_size" and ours > theirs):
                raise ConfigError(
                    f"{files.place} has {name} = {theirs}, and model.flavor = {config.model.flavor!r} has {ours}. "
                    f"Take the imported shape with --model.flavor none, or say which you mean in model.args.{name}"
                )
        _match_tensors(files, _adapter(files, spec, config)(model_args, config.model.hf_assets_path), blueprint)


@torch.no_grad()
def import_weights(trainer: TrainState) -> set[str]:
    """Load this rank's shards and return their names. Beyond its shards, a rank holds one parameter at a time."""
    config, checkpointer = trainer.config, trainer.checkpointer
    if checkpointer.resumed or checkpointer.already_finished:
        return set()
    keeps_origin = trainer.parallel_dims.rank == 0 and config.checkpoint.enable
    if not config.checkpoint.initial_load_in_hf:
        if keeps_origin and (start := config.checkpoint.initial_load_path):  # That run may have imported a model.
            earlier = catalog.locate(start)[0] / ORIGIN
            if earlier.size():
                (checkpointer.root / ORIGIN).write(earlier.read())
        return set()
    with _source(config) as files:
        adapter = _adapter(files, trainer.spec, config)(trainer.model_args, config.model.hf_assets_path)
        sources = _match_tensors(files, adapter, trainer.blueprint)
        weights = {name: weight for name, weight in named_weights(trainer.model_parts).items() if name in sources}
        for name, weight in weights.items():
            copy_shard(weight, _converted(files, adapter, name, sources[name], weight.shape))
        if is_speaker():
            for remark in vocabulary.remarks(files, sources, trainer.blueprint, trainer.tokenizer):
                notice(remark)
        if keeps_origin:
            origin = {"version": ORIGIN_VERSION} | {name: files.read_json(name) for name in (CONFIG, GENERATION_CONFIG)}
            (checkpointer.root / ORIGIN).write(json.dumps(origin).encode())
    notice(f"Starting from the weights of {files.place}.")
    return set(weights)


def weight_reader(config: JobConfig, spec: Spec, model_args: Any, blueprint: nn.Module) -> Callable[[str], Tensor]:
    """What gives each whole weight of the imported model, by our name."""
    files, planned = ModelFiles(config.checkpoint.initial_load_path or ""), named_weights([blueprint])
    adapter = _adapter(files, spec, config)(model_args, config.model.hf_assets_path)
    sources = _match_tensors(files, adapter, blueprint)

    def read(name: str) -> Tensor:
        if name in sources:
            return _converted(files, adapter, name, sources[name], planned[name].shape)
        if (buffer := named_weights([blueprint])[name]).is_meta:  # One that the files lack keeps its initial value.
            raise ConfigError(f"{files.place} has no {name}; start a run from it, which draws that")
        return buffer

    return read


def _converted(files: ModelFiles, adapter: Any, name: str, sources: list[str], shape: torch.Size) -> Tensor:
    converted = adapter.from_hf({theirs: files.read(theirs) for theirs in sources})
    whole = converted[name] if name in converted else next(iter(converted.values()))  # Or by a tied name.
    return vocabulary.grown(whole, shape)


def read_origin(checkpoints: Location) -> dict[str, Any]:
    """The config.json and generation_config.json of the model that a run imported; empty if it imported none."""
    file, origin = checkpoints / ORIGIN, {"version": ORIGIN_VERSION, CONFIG: {}, GENERATION_CONFIG: {}}
    try:
        origin |= json.loads(file.read()) if file.size() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} is damaged ({error}); remove it to export without it") from None
    if origin["version"] != ORIGIN_VERSION:
        raise ConfigError(
            f"{file} has version {origin['version']}, and this release reads {ORIGIN_VERSION}; upgrade it"
        )
    return origin


@contextmanager
def _source(config: JobConfig) -> Iterator[ModelFiles]:
    place = config.checkpoint.initial_load_path or config.model.hf_assets_path
    if place is None:
        raise ConfigError("checkpoint.initial_load_in_hf needs checkpoint.initial_load_path, a folder or a hub id")
    try:
        yield ModelFiles(place)
    except ConfigError as error:
        raise ConfigError(f"checkpoint.initial_load_path: {error}") from None


def _adapter(files: ModelFiles, spec: Spec, config: JobConfig) -> Any:
    if files.read_json(CONFIG, required=True).get("model_type") == OWN_MODEL_TYPE:
        return OwnCodeAdapter
    if spec.state_dict_adapter is None:
        raise ConfigError(f"model.name = {config.model.name!r} has no state_dict_adapter to read {files.place} with")
    return spec.state_dict_adapter


def _their_args(files: ModelFiles, spec: Spec, config: JobConfig) -> dict[str, Any] | None:
    read, table = getattr(_adapter(files, spec, config), "args_from_hf", None), files.read_json(CONFIG)
    try:
        return read(table) if read else None
    except ConfigError as error:
        raise ConfigError(f"{files.place}/{CONFIG}: {error}") from None


def _args_from_tensors(files: ModelFiles, spec: Spec, config: JobConfig, args: dict[str, Any]) -> dict[str, Any]:
    """A spec may borrow the adapter of a family whose args have more fields than its own."""
    read = getattr(_adapter(files, spec, config), "args_from_tensors", None)
    found, flavor = read(args, files.tensor_names) if read else {}, next(iter(spec.model_args.values()), None)
    return {name: value for name, value in found.items() if name in fields_of(flavor)}


def _merged(imported: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The user's args over the imported ones. Setting one field of `rope_scaling` leaves its others as they were."""
    tables = [name for name in own if isinstance(own[name], dict) and isinstance(imported.get(name), dict)]
    return imported | own | {name: _merged(imported[name], own[name]) for name in tables}


def differing_args(model_args: Any, imported: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Our value and theirs, by name. Their whole number 0 leaves a size to the others, and the tensors check it."""
    own = model_args.get if isinstance(model_args, Mapping) else lambda name: getattr(model_args, name, None)
    pairs = {name: (own(name), value) for name, value in imported.items() if type(value) is not int or value}
    return {name: pair for name, pair in pairs.items() if not _agrees(*pair)}


def _agrees(ours: Any, theirs: Any) -> bool:
    if dataclasses.is_dataclass(ours) and isinstance(theirs, dict):
        defaults = {each.name: each.default for each in dataclasses.fields(ours) if each.default is not None}
        wanted = {name: value for name, value in (defaults | theirs).items() if value is not dataclasses.MISSING}
        return all(_agrees(getattr(ours, name, None), value) for name, value in wanted.items())
    return theirs == ("none" if ours is None else list(ours) if isinstance(ours, tuple) else ours)


def _own_tokenizer(config: JobConfig) -> str | None:
    source = catalog.checkpoint_root(config.job.dump_folder, config.checkpoint.folder) / catalog.TOKENIZER
    if source.is_local or not source.names():
        return source.path if source.names() else None
    copy = tempfile.TemporaryDirectory()
    atexit.register(copy.cleanup)
    for name in source.names():
        Path(copy.name, name).write_bytes((source / name).read())
    return copy.name


def _match_tensors(files: ModelFiles, adapter: Any, blueprint: nn.Module) -> dict[str, list[str]]:
    """The stored tensors that make each of our weights. A tied weight may be stored under any of its names."""
    stored = files.tensors
    sources: dict[str, list[str]] = {}
    faults: dict[str, list[str]] = {"missing": [], "extra": [], "misshapen": [], "unusable": []}
    expected: set[str] = set()
    weights = exported_weights(blueprint)
    empty = {name: torch.empty_like(weight, device="meta") for weight, names in weights.items() for name in names}
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in stored.items()}
    known = adapter.spellings(shapes) if hasattr(adapter, "spellings") else {}

    def spelled(name: str) -> dict[str, Tensor]:
        return known.get(name) or adapter.to_hf({each: empty[each] for each in stored_with(adapter, name)})

    for weight, names in weights.items():
        spellings = [spelled(name) for name in names]
        present = [parts for parts in spellings if parts.keys() & stored.keys()] or spellings[:1]
        for parts in present:
            expected.update(parts)
            for name, part in parts.items():
                if name not in stored:
                    faults["missing"].append(name)
                elif stored[name].shape != part.shape and not vocabulary.can_grow(
                    weight, stored[name].shape, blueprint, files
                ):
                    faults["misshapen"].append(f"{name} is {list(stored[name].shape)}, not {list(part.shape)}")
                elif weight.is_floating_point() and stored[name].dtype not in _FLOATS:
                    faults["unusable"].append(f"{name} is quantised to {stored[name].dtype}")
        if not any(faults.values()):
            faults["unusable"] += _broken_ties(files, present)
        sources |= {name: list(present[0]) for name in names}
    ignores = getattr(adapter, "ignores", lambda name: False)
    expected |= adapter.unread(stored) if hasattr(adapter, "unread") else set(filter(ignores, stored))
    faults["extra"] = [name for name in stored if name not in expected]
    if any(faults.values()):
        lines = [f"  {kind}: {_some(list(dict.fromkeys(names)))}" for kind, names in faults.items() if names]
        raise ConfigError("\n".join([f"the tensors of {files.place} do not fit the model:", *lines]))
    return {name: theirs for name, theirs in sources.items() if theirs}


def _broken_ties(files: ModelFiles, spellings: list[dict[str, Tensor]]) -> Iterable[str]:
    for other in spellings[1:]:
        for one, two in zip(spellings[0], other, strict=True):
            if not torch.equal(files.read(one), files.read(two)):
                yield f"{two} differs from {one}, to which it is tied (set model.args.tie_embeddings = false)"


def _some(names: list[str]) -> str:
    return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")
