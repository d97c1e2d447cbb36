"""Writing a trained model as a folder that `transformers` or `peft` loads."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint import keys
from torchtitan_like.config import to_toml
from torchtitan_like.console import notice, quiet
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.library import PROBES
from torchtitan_like.data.encoding.tokenizer_files import VOCABULARY_FILES
from torchtitan_like.engine.hf_model import ANY_FAMILY, ImportedModel
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.card import model_card
from torchtitan_like.hub.exporting import Form, Tensors, generation_settings, known_form, settings_of
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.inference.sampling import is_causal
from torchtitan_like.hub.matching import Parts, some
from torchtitan_like.hub.names import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS
from torchtitan_like.hub.origin import IMPORTED_FOLDER, ModelOrigin, read_origin
from torchtitan_like.hub.own_code import with_own_code
from torchtitan_like.hub.shards import write_shards
from torchtitan_like.hub.start import trained_length
from torchtitan_like.metrics.records import FILE_NAME, each_record
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, OwnCodeAdapter, differing_args, exported_weights
from torchtitan_like.plugins import AdapterBase, export_adapter
from torchtitan_like.runtime.store import Location, StoreError

_TOKENIZER_CONFIG, _ADAPTER_WEIGHTS = "tokenizer_config.json", "adapter_model.safetensors"
_MAKE_IT_LOADABLE = (CONFIG, "adapter_config.json")


@dataclass
class Export:
    """An export with all of its checks done, before any file is written."""

    files: dict[str, bytes]
    planned: dict[str, Parts] = field(default_factory=dict)
    read: Callable[[str], Parts] = dict  # type: ignore[assignment]
    carried: Collection[str] = ()
    """Those of `planned` that were imported, and are no part of the model that was trained."""

    def write(self, out: Location, max_shard_bytes: int) -> None:
        """Write the files. The one that makes the folder loadable comes last, and a failure removes them all."""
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


def has_transformers_class(trained: TrainedModel) -> bool:
    """Tell whether a class of `transformers` computes this model, so that its export needs no code of its own."""
    return known_form(trained, _origin(trained)) is not None


def plan_model(trained: TrainedModel, dtype: str | None = None, with_code: bool = False) -> Export:
    """Plan the export of a model. Without a `dtype`, imported tensors keep theirs, and others are float32."""
    _require_plain(trained)
    origin, files = _origin(trained), dict[str, bytes]()
    form = None if with_code else known_form(trained, origin)
    if form is None:
        seed = trained.config.training.seed
        hf_config, code = with_own_code(trained.spec.model_cls, trained.model_args, trained.blueprint, seed)
        form, files = Form(OwnCodeAdapter(trained.model_args), hf_config), {n: x.encode() for n, x in code.items()}
        notice(f"The export carries its code ({len(code)} files), and loads with trust_remote_code=True.")
    if origin.carried and not form.is_as_imported:
        notice(f"This class has no place for the imported tensors that the run did not use: {some(origin.carried)}.")
    tensors, imported = Tensors(trained.blueprint, form, origin, dtype), _imported_folder(trained)
    carried = cache(partial(_carried_tensors, imported))

    def read(name: str) -> Tensor:
        _require_finite(trained, name, weight := trained.read(name))
        return weight

    def converted(leader: str) -> Parts:
        parts = {leader: carried()[0].read(leader)} if leader in tensors.carried else tensors.convert(leader, read)
        for name, planned in tensors.planned[leader].items():
            if planned.dtype == torch.float16 and (parts[name].half().isinf() & ~parts[name].isinf()).any():
                raise ConfigError(f"--dtype float16 cannot hold the values of {name}; use bfloat16 or float32")
        return {name: parts[name] for name in tensors.planned[leader]}

    named = tensors.dtype if dtype or not form.is_as_imported else None
    if named is None and (count := tensors.widen(read)) and tensors.dtype != torch.float32:
        narrow, named = str(tensors.dtype).removeprefix("torch."), torch.float32
        notice(f"{count:,} trained tensors are written in float32; --dtype {narrow} rounds them to the imported dtype.")
    length = trained_length(trained.checkpoint.run) if trained.step else 0
    hf_config, generation = settings_of(trained, form, origin, named, length)
    limit = ModelOrigin(**{CONFIG: hf_config}).length
    files |= _tokenizer_files(trained, origin if form.is_as_imported else ModelOrigin(), limit)
    files |= {CONFIG: _as_json(hf_config), GENERATION_CONFIG: _as_json(generation)}
    if trained.config.model.name == ANY_FAMILY and "tokenizer.json" in files.keys() - set(origin.files):
        _check_auto_tokenizer(trained, files)
    if not isinstance(trained, ImportedModel):
        has_code = isinstance(form.adapter, OwnCodeAdapter)
        files["README.md"] = _card(trained, has_code, model_type=hf_config.get("model_type"))
    return Export(files, tensors.planned, converted, tensors.carried)


def plan_adapter(trained: TrainedModel, base_model: str | None) -> Export:
    if isinstance(trained, ImportedModel):
        raise ConfigError(f"--adapter needs a run with [plugins.lora], and {trained.files.place} is a model")
    _require_plain(trained)
    origin = _origin(trained)
    if trained.config.checkpoint.initial_load_in_hf:
        base_model, adapter = base_model or trained.config.checkpoint.initial_load_path, _imported_form(trained, origin)
    else:
        form = known_form(trained, origin)
        adapter = form.adapter if form else OwnCodeAdapter(trained.model_args)
    for name in trained.checkpoint.weight_names:
        if keys.WEIGHTS + name in trained.checkpoint.manifest.tensors:  # Those that were trained.
            _require_finite(trained, name, trained.checkpoint.read_weight(name))
    ties = [names for names in exported_weights(trained.blueprint).values() if len(names) > 1]

    def files_for(convert: Callable[[Parts], Parts]) -> dict[str, bytes]:
        def as_hf(name: str, weight: Tensor) -> tuple[str, Tensor]:
            if len(parts := convert({name: weight})) != 1:
                raise ConfigError(f"--adapter: {name} is not one tensor in transformers; export the merged model")
            return next(iter(parts.items()))

        def hf_name(name: str) -> str:
            return as_hf(name, trained.blueprint.get_parameter(name))[0]

        base = AdapterBase(base_model or "", hf_name, is_causal(trained.blueprint), ties, lambda n, x: as_hf(n, x)[1])
        return export_adapter(trained.checkpoint, base)

    # peft names modules, which transformers may store under other names, and hold otherwise in each of its classes.
    ways = adapter.to_modules(origin.config, origin.tensors) if hasattr(adapter, "to_modules") else [adapter.to_hf]
    files = reduce(_joined_adapters, map(files_for, ways))
    files[GENERATION_CONFIG] = _as_json(generation_settings(trained, origin))
    if not base_model:
        notice("The run did not start from a Hugging Face model, so the adapter names no base; see --base-model.")
    card = _card(trained, isinstance(adapter, OwnCodeAdapter), base_model or "THE_BASE_MODEL")
    return Export(_tokenizer_files(trained, ModelOrigin()) | {"README.md": card} | files)


def _joined_adapters(one: dict[str, bytes], other: dict[str, bytes]) -> dict[str, bytes]:
    """Join the adapters for two classes into one. peft passes over the names that its class lacks."""
    config, more = (json.loads(files["adapter_config.json"]) for files in (one, other))
    config |= {key: sorted({*config[key], *more[key]}) for key in ("target_modules", "modules_to_save") if config[key]}
    tensors = {k: x for files in (one, other) for k, x in safetensors.torch.load(files[_ADAPTER_WEIGHTS]).items()}
    return {
        "adapter_config.json": _as_json(config),
        _ADAPTER_WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
    }


def _origin(trained: TrainedModel) -> ModelOrigin:
    if isinstance(trained, ImportedModel):
        return trained.imported.origin()
    return read_origin(trained.checkpoint.location.parent)


def _imported_folder(trained: TrainedModel) -> Location:
    """Return the folder with the tensors and files that `ModelOrigin` lists."""
    if isinstance(trained, ImportedModel):
        return Location.at(next(iter(trained.files.tensors.values())).file.parent)
    return trained.checkpoint.location.parent / IMPORTED_FOLDER


def _as_json(table: dict[str, Any]) -> bytes:
    return (json.dumps(table, indent=2) + "\n").encode()


def _carried_tensors(folder: Location) -> tuple[ModelFiles, Any]:
    """Open the imported tensors that the run did not train. The second result keeps their download alive."""
    if not {WEIGHTS, INDEX} & set(folder.names()):
        raise ConfigError(f"{folder / WEIGHTS} is missing; it holds the imported tensors that the run did not train")
    if folder.is_local:
        return ModelFiles(folder.path), None
    download = tempfile.TemporaryDirectory()
    (folder / WEIGHTS).copy(Location.at(download.name) / WEIGHTS)
    return ModelFiles(download.name), download


def _require_plain(trained: TrainedModel) -> None:
    if not trained.is_plain():
        raise ConfigError(
            f"the run's plugins made its model differ from {trained.config.model.name}, which is all that an export "
            "can describe; make the change in a spec, or give the plugin a final_weights method that undoes it"
        )


def _require_finite(trained: TrainedModel, name: str, weight: Tensor) -> None:
    """Refuse a weight that is not finite. A buffer, such as a mask, may be infinite."""
    if not (weight.is_floating_point() and weight.numel()) or all(map(math.isfinite, weight.float().aminmax())):
        return
    if not isinstance(trained, ImportedModel) and (
        isinstance(trained.planned.get(name, nn.Parameter()), nn.Parameter) or weight.isnan().any()
    ):
        raise ConfigError(
            f"{name} is not finite in {trained.checkpoint.location}, so nothing is exported; give an earlier "
            "step's folder, which `torchtitan-like checkpoints` lists"
        )


def _imported_form(trained: TrainedModel, origin: ModelOrigin) -> Any:
    """Return the adapter that read the run's base. A notice says how the run's model differs from that base."""
    theirs, spec = origin.config, trained.spec
    build: Any = OwnCodeAdapter if theirs.get("model_type") == OWN_MODEL_TYPE else spec.state_dict_adapter
    read = getattr(build, "settings_from_hf", getattr(build, "args_from_hf", None))
    imported = read(theirs) if theirs and read else {}
    changes = [f"{name} = {ours}" for name, (ours, _) in differing_args(trained.model_args, imported).items()]
    if getattr(build, "model_cls", spec.model_cls) is not spec.model_cls:
        changes.append("a model class of its own")
    if changes:
        notice(f"Unlike its base, the run had {' and '.join(changes)}. No adapter holds that; a merged export does.")
    return build(trained.model_args, trained.config.model.hf_assets_path)


def _tokenizer_files(trained: TrainedModel, origin: ModelOrigin, length: int = 0) -> dict[str, bytes]:
    """Return the tokenizer's files, as imported if the run kept that tokenizer. `length` is the context."""
    imported = _imported_folder(trained)
    files = {name: (imported / name).read() for name in imported.names() if name in origin.files}
    if not files.keys() & set(VOCABULARY_FILES):
        if not hasattr(trained.tokenizer, "save"):
            notice(f"The export has no tokenizer: {trained.config.model.name} has none with a save(folder) method.")
            return files
        with tempfile.TemporaryDirectory() as folder:
            trained.tokenizer.save(Path(folder))
            files |= {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    settings = json.loads(files.get(_TOKENIZER_CONFIG, "{}"))
    limit = settings.get("model_max_length")
    if length not in (0, origin.length) and isinstance(limit, int | float) and (limit < length or not origin.config):
        files[_TOKENIZER_CONFIG] = _as_json(settings | {"model_max_length": length})
    return files


def _check_auto_tokenizer(trained: TrainedModel, files: dict[str, bytes]) -> None:
    """Warn if `AutoTokenizer` would build its family's tokenizer, whatever our files say."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        theirs = load_tokenizer(folder)
    if any(theirs.encode(text) != trained.tokenizer.encode(text) for text in PROBES):
        notice("AutoTokenizer splits text otherwise for this model_type; load it with PreTrainedTokenizerFast instead.")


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
        trouble=checkpoint.run.health.why,
        start=checkpoint.config.checkpoint.initial_load_path,
    )
