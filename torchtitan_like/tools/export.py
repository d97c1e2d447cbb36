"""Writing a trained model as a folder that `transformers` or `peft` loads."""

import json
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint import keys
from torchtitan_like.config import to_toml
from torchtitan_like.console import notice
from torchtitan_like.engine.imported import ANY_FAMILY
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.card import model_card
from torchtitan_like.hub.files import CONFIG, GENERATION_CONFIG, ModelFiles
from torchtitan_like.hub.importing import differing_args, read_origin
from torchtitan_like.hub.own_code import with_own_code
from torchtitan_like.hub.shards import Parts, write_shards
from torchtitan_like.inference.sampling import is_causal
from torchtitan_like.metrics.records import FILE_NAME, each_record
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, OwnCodeAdapter, exported_weights, stored_with
from torchtitan_like.plugins import AdapterBase, export_adapter
from torchtitan_like.runtime.store import Location, StoreError

_MAKE_IT_LOADABLE = (CONFIG, "adapter_config.json")


@dataclass
class Export:
    """Everything that can be settled, and refused, before a file is written."""

    files: dict[str, bytes]
    planned: dict[str, Parts] = field(default_factory=dict)
    read: Callable[[str], Parts] = dict  # type: ignore[assignment]

    def write(self, out: Location, max_shard_bytes: int) -> None:
        """The file that makes the folder loadable comes last, and a failure removes all that was written."""
        written, existed = [], out.is_local and os.path.isdir(out.path)

        def new_file(name: str) -> Location:
            written.extend([f".{name}.draft", name])
            return out / name

        try:
            write_shards(new_file, self.planned, self.read, max_shard_bytes)
            for name in sorted(self.files, key=lambda name: name in _MAKE_IT_LOADABLE):
                new_file(name).write(self.files[name])
        except BaseException:
            with suppress(StoreError):
                for name in reversed(written):
                    (out / name).remove()
                if not existed:
                    out.remove_empty_folder()
            raise


def empty_folder(place: str) -> Location:
    out = Location.at(place)
    if not place.strip() or out.names() or out.size() is not None:
        raise ConfigError(f"{out} is not an empty folder, and export overwrites nothing; choose another, or remove it")
    return out


def plan_model(trained: TrainedModel, dtype: str = "float32", with_code: bool = False) -> Export:
    """`dtype` is that of the parameters. Buffers, such as a router's bias, keep their own."""
    _require_plain(trained)
    adapter: Any
    adapter, hf_config = (None, None) if with_code else _known_form(trained)
    files = _tokenizer_files(trained)
    if hf_config is None:
        adapter, seed = OwnCodeAdapter(trained.model_args), trained.config.training.seed
        hf_config, code = with_own_code(trained.spec.model_cls, trained.model_args, trained.blueprint, seed)
        files |= {name: text.encode() for name, text in code.items()}
        notice(f"The export carries its code ({len(code)} files), and loads with trust_remote_code=True.")
    hf_config, generation = _complete_configs(trained, {**hf_config, "dtype": dtype, "torch_dtype": dtype})
    for name, table in {CONFIG: hf_config, GENERATION_CONFIG: generation}.items():
        files[name] = (json.dumps(table, indent=2) + "\n").encode()

    def planned(weight: Tensor) -> Tensor:
        converts = isinstance(weight, nn.Parameter) and weight.is_floating_point()
        return torch.empty_like(weight, device="meta", dtype=getattr(torch, dtype) if converts else None)

    def read(name: str) -> Tensor:
        weight = trained.read(name)
        _require_finite(trained, name, weight)
        if dtype == "float16" and weight.is_floating_point() and (weight.half().isinf() & ~weight.isinf()).any():
            raise ConfigError(f"--dtype float16 cannot hold the values of {name}; use bfloat16 or float32")
        return weight

    def converted(name: str, value: Callable[[str], Tensor] = read) -> Parts:
        members = stored_with(adapter, name)
        return adapter.to_hf({member: value(member) for member in members}) if name == members[0] else {}

    weights = {names[0]: planned(weight) for weight, names in exported_weights(trained.blueprint).items()}
    layout = {name: parts for name in weights if (parts := converted(name, weights.__getitem__))}
    card = _card(trained, "auto_map" in hf_config, model_type=hf_config.get("model_type"))
    return Export(files | {"README.md": card}, layout, converted)


def plan_adapter(trained: TrainedModel, base_model: str | None) -> Export:
    _require_plain(trained)
    if trained.config.checkpoint.initial_load_in_hf:
        base_model, adapter = base_model or trained.config.checkpoint.initial_load_path, _imported_form(trained)
    else:
        adapter = _known_form(trained)[0] or OwnCodeAdapter(trained.model_args)

    def hf_name(name: str) -> str:
        names = list(adapter.to_hf({name: trained.blueprint.get_parameter(name)}))
        if len(names) != 1:
            raise ConfigError(f"--adapter: {name} is not one tensor in transformers; export the merged model")
        return names[0]

    for name in trained.checkpoint.weight_names:
        if keys.WEIGHTS + name in trained.checkpoint.manifest.tensors:  # Those that were trained.
            _require_finite(trained, name, trained.checkpoint.read_weight(name))
    ties = [names for names in exported_weights(trained.blueprint).values() if len(names) > 1]
    files = export_adapter(
        trained.checkpoint, AdapterBase(base_model or "", hf_name, is_causal(trained.blueprint), ties)
    )
    files[GENERATION_CONFIG] = (json.dumps(_generation_config(trained), indent=2) + "\n").encode()
    if not base_model:
        notice("The run did not start from a Hugging Face model, so the adapter names no base; see --base-model.")
    card = _card(trained, isinstance(adapter, OwnCodeAdapter), base_model or "THE_BASE_MODEL")
    return Export(_tokenizer_files(trained) | {"README.md": card} | files)


def _require_plain(trained: TrainedModel) -> None:
    if not trained.is_plain():
        raise ConfigError(
            f"the run's plugins made its model differ from {trained.config.model.name}, which is all that an export "
            "can describe; make the change in a spec, or give the plugin a final_weights method that undoes it"
        )


def _require_finite(trained: TrainedModel, name: str, weight: Tensor) -> None:
    """A buffer, such as a mask, may be meant to be infinite."""
    if not (weight.is_floating_point() and weight.numel()) or all(map(math.isfinite, weight.float().aminmax())):
        return
    if isinstance(trained.planned.get(name, nn.Parameter()), nn.Parameter) or weight.isnan().any():
        raise ConfigError(
            f"{name} is not finite in {trained.checkpoint.location}, so nothing is exported; give an earlier "
            "step's folder, which `torchtitan-like checkpoints` lists"
        )


def _imported_form(trained: TrainedModel) -> Any:
    """The adapter that read the run's base. `peft` builds that base, so a notice says how the run's model differs."""
    theirs, spec = read_origin(trained.checkpoint.location.parent)[CONFIG], trained.spec
    build: Any = OwnCodeAdapter if theirs.get("model_type") == OWN_MODEL_TYPE else spec.state_dict_adapter
    imported = build.args_from_hf(theirs) if theirs and hasattr(build, "args_from_hf") else {}
    changes = [f"{name} = {ours}" for name, (ours, _) in differing_args(trained.model_args, imported).items()]
    if getattr(build, "model_cls", spec.model_cls) is not spec.model_cls:
        changes.append("a model class of its own")
    if changes:
        notice(f"Unlike its base, the run had {' and '.join(changes)}. No adapter holds that; a merged export does.")
    return build(trained.model_args, trained.config.model.hf_assets_path)


def _known_form(trained: TrainedModel) -> tuple[Any, dict[str, Any] | None]:
    """The spec's adapter and its config.json, if `transformers` has a class that computes this model."""
    build, assets = trained.spec.state_dict_adapter, trained.config.model.hf_assets_path
    if build is None or getattr(build, "model_cls", trained.spec.model_cls) is not trained.spec.model_cls:
        return None, None
    adapter: Any = build(trained.model_args, assets)
    if not hasattr(adapter, "hf_config"):  # torchtitan's kind, whose config.json is among the model's assets.
        given = ModelFiles(assets).read_json(CONFIG) if assets and os.path.isdir(assets) else None
        return (adapter, given) if given else (None, None)
    try:
        return adapter, adapter.hf_config()
    except ConfigError as error:
        notice(f"transformers cannot express this model: {error}.")
        return None, None


def _complete_configs(trained: TrainedModel, own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json and generation_config.json, with the length and the sampling settings of an imported model."""
    origin = read_origin(trained.checkpoint.location.parent)
    ids = {f"{kind}_token_id": getattr(trained.tokenizer, f"{kind}_id", None) for kind in ("bos", "eos")}
    generation = _generation_config(trained) | ({"use_cache": False} if "auto_map" in own else {})
    if "transformers_version" in own:  # The library wrote it whole, and a further key might override one of its own.
        return own, generation
    lengths = [trained.config.training.seq_len, origin[CONFIG].get("max_position_embeddings") or 0]
    scaling = own.get("rope_scaling") or {}
    before = origin[CONFIG].get("rope_scaling") or origin[CONFIG].get("rope_parameters") or {}
    if scaling.get("factor") != before.get("factor"):
        lengths.append(int(scaling.get("factor", 0) * scaling.get("original_max_position_embeddings", 0)))
    return {**ids, "max_position_embeddings": max(lengths), **own}, generation


def _generation_config(trained: TrainedModel) -> dict[str, Any]:
    """The ids with which `generate` starts and stops, over the settings of an imported model with this tokenizer."""
    bos, eos = (getattr(trained.tokenizer, f"{kind}_id", None) for kind in ("bos", "eos"))
    stops = getattr(trained.tokenizer, "stop_ids", None) or [eos]
    theirs = read_origin(trained.checkpoint.location.parent)[GENERATION_CONFIG]
    ends = theirs.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    kept = {key: value for key, value in theirs.items() if not key.startswith("_") and any(e in stops for e in ends)}
    stops = ends if sorted(map(str, ends)) == sorted(map(str, stops)) else stops
    return {"pad_token_id": eos} | kept | {"bos_token_id": bos, "eos_token_id": stops if len(stops) > 1 else stops[0]}


def _tokenizer_files(trained: TrainedModel) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(trained.tokenizer, "save"):
            trained.tokenizer.save(Path(folder))
        else:
            notice(f"The export has no tokenizer: {trained.config.model.name} has none with a save(folder) method.")
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    # GPT-2 leaves its BOS, which is its EOS, to a tokenizer class that exports do not use. A template might print one.
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    if settings.get("eos_token") and not (settings.get("bos_token") or settings.get("chat_template")):
        their_bos = read_origin(trained.checkpoint.location.parent)[CONFIG].get("bos_token_id")
        if their_bos is not None and their_bos == getattr(trained.tokenizer, "eos_id", None):
            settings["bos_token"] = settings["eos_token"]
            files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
    return files


def _card(trained: TrainedModel, has_code: bool, base_model: str | None = None, model_type: str | None = None) -> bytes:
    checkpoint, folder, name = trained.checkpoint, trained.run_folder, trained.config.model.name
    return model_card(
        title=model_type if name == ANY_FAMILY and model_type else name,
        parameters=sum(parameter.numel() for parameter in trained.blueprint.parameters()),
        step=checkpoint.step,
        tokens=checkpoint.tokens,
        config_toml=to_toml(checkpoint.config),
        records=each_record(folder.path) if folder.is_local and (folder / FILE_NAME).size() else [],
        is_causal=is_causal(trained.blueprint),
        has_code=has_code,
        base_model=base_model,
        trouble=checkpoint.run.standing.why,
        start=checkpoint.config.checkpoint.initial_load_path,
    )
