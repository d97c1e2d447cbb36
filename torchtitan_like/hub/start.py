"""The shape and the tokenizer that a run takes from what it starts from: a Hugging Face model, or another run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.capabilities import can
from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig, trust
from torchtitan_like.console import notice, quiet
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.loading import as_trained
from torchtitan_like.data.encoding.tokenizer import templates_of
from torchtitan_like.data.encoding.tokenizer_files import VOCABULARY_FILES, local_copy
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.names import CONFIG, INDEX, WEIGHTS, text_part
from torchtitan_like.hub.origin import IMPORTED_FOLDER, ModelOrigin, read_origin
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, OwnCodeAdapter
from torchtitan_like.model.args import fields_of
from torchtitan_like.nn import DecoderArgs
from torchtitan_like.protocols import Spec
from torchtitan_like.runtime.store import Location

_PADDED_BYTES = 288
_SIZES = ("layers", "dim", "experts", "intermediate_size")
"""The endings of the args that `grow` raises."""


def resolve_tokenizer(config: JobConfig, spec: Spec, reads_weights: bool = False) -> Any:
    """Fill in `config.model` from the starting weights, or a resume's checkpoint, and build the tokenizer.

    Unless it `reads_weights`, which may have to be downloaded, the args lack what only those show.
    """
    chosen, stored_run, settings = set(config.model.args), stored_run_of(config), config.checkpoint
    names_tokenizer = not _wants_tokenizer(config, spec)
    if settings.initial_new_tokenizer and not stored_run.own_checkpoint and not names_tokenizer:
        raise ConfigError("checkpoint.initial_new_tokenizer needs model.tokenizer, which names the new one")
    if stored_run.own_checkpoint and (settings.initial_load_path or settings.initial_load_in_hf):
        _take_from_run(
            config, spec, stored_run.own_checkpoint, catalog.checkpoint_root(config.job.dump_folder, settings.folder)
        )
    elif settings.initial_load_in_hf:
        _take_from_model(config, spec, reads_weights)
    elif stored_run.initial_checkpoint:
        _take_from_run(config, spec, stored_run.initial_checkpoint, parent_folder(config))
    tokenizer = spec.build_tokenizer_fn(config) if spec.build_tokenizer_fn else None
    if "pad_token_id" not in chosen and not stored_run.own_checkpoint and names_tokenizer and _replaces_tokens(config):
        config.model.args = {name: value for name, value in config.model.args.items() if name != "pad_token_id"}
    if "vocab_size" not in chosen and tokenizer is not None:
        size = config.model.args.get("vocab_size")
        has_added_tokens = isinstance(size, int) and 0 < size < tokenizer.vocab_size
        has_field = getattr(spec, "build_args_fn", None) or "vocab_size" in fields_of(_any_flavor(spec))
        if has_added_tokens or (settings.initial_new_tokenizer and not stored_run.own_checkpoint and has_field):
            config.model.args = config.model.args | {"vocab_size": tokenizer.vocab_size}
    return tokenizer


def _replaces_tokens(config: JobConfig) -> bool:
    """Tell whether an id, such as that of padding, may now be another token. The head may be tied to the embedding."""
    settings, names = config.checkpoint, (".tok_embeddings.weight.", ".output.weight.")
    is_fresh = any(fnmatchcase(name, f"*.{pattern}.*") for name in names for pattern in settings.initial_fresh)
    return settings.initial_new_tokenizer or is_fresh


def _any_flavor(spec: Spec) -> Any:
    return next(iter(spec.model_args.values()), None)


def parent_folder(config: JobConfig) -> Location:
    """Return the checkpoint folder of the run that this one starts from."""
    return catalog.locate(config.checkpoint.initial_load_path or "")[0]


def unscaled_length(config: JobConfig) -> int:
    """Return the context that the starting weights had before any `rope_scaling`, or 0 if it is not known."""
    if config.checkpoint.initial_load_in_hf:
        with imported_files(config) as files:
            table = files.read_json(CONFIG)
        scalings = [table.get("rope_scaling"), table.get("rope_parameters")]
        length = ModelOrigin(config=table).length
    elif parent := stored_run_of(config).initial_checkpoint:
        scalings = [parent.model_args.get("rope_scaling")]
        length = max(read_origin(parent_folder(config)).length, trained_length(parent))
    else:
        return 0
    originals = [each.get("original_max_position_embeddings") for each in scalings if isinstance(each, dict)]
    return next(filter(None, originals), length)


def trained_length(run: SavedState) -> int:
    stages = run.setting("training", "seq_len_schedule") or []
    lengths = [stage["seq_len"] for stage in stages if stage["step"] <= run.step]
    return max([run.setting("training", "seq_len") or 0, *lengths])


def _take_from_model(config: JobConfig, spec: Spec, reads_weights: bool) -> None:
    model = config.model
    with imported_files(config) as files:
        adapter = adapter_class(files, spec, config)
        args = their_args(files, adapter, their_config(files, adapter) if reads_weights else files.read_json(CONFIG))
        if model.flavor is None:
            if args is None:
                raise ConfigError(f"{model.name}'s state_dict_adapter cannot read a {CONFIG}; set model.flavor")
            args |= _args_from_tensors(files, adapter, spec, args) if reads_weights else {}
            model.args = _merged(args, model.args)
        settings = args if adapter is OwnCodeAdapter else text_part(files.read_json(CONFIG))
        model.args = _padding_arg(settings or {}, spec) | model.args
        if _wants_tokenizer(config, spec) and has_tokenizer(files):
            model.tokenizer = os.path.abspath(files.place) if files.is_folder else files.place


def _take_from_run(config: JobConfig, spec: Spec, run: SavedState, checkpoints: Location) -> None:
    model, name = config.model, run.setting("model", "name")
    if name not in (None, model.name) and "name" not in model.model_fields_set:
        raise ConfigError(f'{checkpoints} has weights of the family {name}; set model.name = "{name}"')
    is_own, copy = run is stored_run_of(config).own_checkpoint, checkpoints / catalog.TOKENIZER
    if stored_run_of(config).is_branch and name == model.name:
        _require_same_sizes(run, config)
    if model.flavor is None and name == model.name:
        model.args = _merged(run.setting("model", "args") or {}, model.args)
        model.flavor = run.setting("model", "flavor")
        if model.flavor and "config_json" in run.model_args and not os.path.exists(model.flavor):
            model.args = {"config_json": run.model_args["config_json"]} | model.args  # The file has gone.
    elif model.flavor is None and (joined := f"{name}-{run.setting('model', 'flavor')}") in spec.model_args:
        model.flavor, model.args = joined, _merged(run.setting("model", "args") or {}, model.args)  # As `vision` has.
    elif model.flavor is None:  # Another spec, such as one that adds an encoder, takes the fields that it has too.
        known = fields_of(_any_flavor(spec))
        shared = {key: "none" if x is None else x for key, x in run.model_args.items() if key in known}
        model.args = _merged({key: x for key, x in shared.items() if not isinstance(x, dict | list)}, model.args)
        model.args = _merged({k: x for k, x in (run.setting("model", "args") or {}).items() if k in known}, model.args)
    elif name == model.name and (is_own or _has_outgrown_flavor(run, config)):  # A first launch fills some args in.
        model.args = _merged(run.setting("model", "args") or {}, model.args)
    else:
        model.args = _padding_arg(run.model_args, spec) | model.args
    if checkpoints.is_local and not is_own:
        for folder in (copy, checkpoints / IMPORTED_FOLDER):
            trust.require_own_files(Path(folder.path), [checkpoints.path])  # An export would publish what they link to.
    if not _wants_tokenizer(config, spec):
        return
    stored = stored_tokenizer(run, checkpoints)
    if run.setting("model", "tokenizer") or run.setting("model", "hf_assets_path"):
        if stored is not None and stored.fingerprint == run.tokenizer:  # Not so for tiktoken's, which was converted.
            model.tokenizer = str(stored.path.parent)
            return
        if not is_own:
            trust.StoredConfig(run.config, [str(checkpoints)]).check(("model.tokenizer", "model.hf_assets_path"))
        model.tokenizer = run.setting("model", "tokenizer") or run.setting("model", "hf_assets_path")
    if config.data.chat_template is None and stored is not None and templates_of(stored.settings):
        named = run.setting("data", "chat_template") if is_own else None  # Another name would count as a change.
        config.data.chat_template = named if named and os.path.exists(named) else str(stored.path.parent)


def _require_same_sizes(parent: SavedState, config: JobConfig) -> None:
    theirs = parent.model_args | (parent.setting("model", "args") or {})
    for name, size in config.model.args.items():
        if name.endswith(_SIZES) and size and theirs.get(name) and theirs[name] != size:
            raise ConfigError(
                f"model.args.{name} is {size}, but a branch has the shape of {config.checkpoint.initial_load_path}; "
                f"set model.args.{name} = {theirs[name]}, or first make a larger run with `grow`"
            )


def _has_outgrown_flavor(parent: SavedState, config: JobConfig) -> bool:
    """Tell whether the parent has the config's flavor with other sizes, as after `grow`, and so could not load."""
    is_same_flavor = str(parent.setting("model", "flavor")).lower() == str(config.model.flavor).lower()
    unset = (parent.setting("model", "args") or {}).keys() - config.model.args.keys()
    has_sizes = any(name.endswith(_SIZES) for name in unset)
    return is_same_flavor and has_sizes and not config.checkpoint.initial_fresh


def _wants_tokenizer(config: JobConfig, spec: Spec) -> bool:
    return spec.build_tokenizer_fn is not None and not (config.model.tokenizer or config.model.hf_assets_path)


def stored_tokenizer(run: SavedState, checkpoints: Location) -> Any:
    """Load a run's own copy of its tokenizer, if it has one that we can read."""
    source = checkpoints / catalog.TOKENIZER
    if "tokenizer.json" not in source.names():
        return None
    with suppress(ConfigError), quiet():
        return as_trained(load_tokenizer(local_copy(source)), run.tokenizer)
    return None


def has_tokenizer(files: ModelFiles) -> bool:
    return bool(files.find("tokenizer.json") or files.find_all(VOCABULARY_FILES[1:]))


def require_tokenizer(config: JobConfig, spec: Spec, vocab_size: int | None) -> None:
    """Refuse to read bytes for an imported model whose vocabulary gives those ids other meanings."""
    if not can(spec.build_tokenizer_fn, "loads_named_tokenizer") or not _wants_tokenizer(config, spec):
        return
    with imported_files(config) as files:
        if (vocab_size or 0) > _PADDED_BYTES or files.find("tokenizer_config.json"):
            raise ConfigError(
                f"{files.place} has no tokenizer that can be read; set model.tokenizer to the one that it was trained "
                'with, or model.tokenizer = "bytes" if it reads bytes or the data are token ids'
            )
    notice(f"{files.place} has no tokenizer, so the run reads bytes; model.tokenizer chooses another.")


@contextmanager
def imported_files(config: JobConfig) -> Iterator[ModelFiles]:
    place = config.checkpoint.initial_load_path or config.model.hf_assets_path
    if place is None:
        raise ConfigError("checkpoint.initial_load_in_hf needs checkpoint.initial_load_path, a folder or a hub id")
    try:
        yield ModelFiles(place)
    except ConfigError as error:
        raise ConfigError(f"checkpoint.initial_load_path: {error}") from None


def adapter_class(files: ModelFiles, spec: Spec, config: JobConfig) -> Any:
    if files.read_json(CONFIG, required=True).get("model_type") == OWN_MODEL_TYPE:
        return OwnCodeAdapter
    if spec.state_dict_adapter is None:
        raise ConfigError(f"model.name = {config.model.name!r} has no state_dict_adapter to read {files.place} with")
    return spec.state_dict_adapter


def their_config(files: ModelFiles, adapter: Any) -> dict[str, Any]:
    """Read config.json. As in `transformers`, a head whose values differ from the embedding's is not tied."""
    config = files.read_json(CONFIG, required=True)
    may_tie = text_part(config).get("tie_word_embeddings", config.get("tie_word_embeddings", True))
    has_weights = may_tie and hasattr(adapter, "ties_head") and (files.find(INDEX) or files.find(WEIGHTS))
    names = files.tensor_names() if has_weights else []
    heads = [name for name in names if name.endswith("lm_head.weight")]
    embeddings = [name for name in names if name.endswith(("embed_tokens.weight", "wte.weight"))]
    if len(heads) == len(embeddings) == 1 and adapter.ties_head(config):
        head, embedding = (files.read(name)[:: files.tensors[name].shape[0] // 999 + 1] for name in heads + embeddings)
        if not torch.equal(head, embedding):
            text_part(config)["tie_word_embeddings"] = config["tie_word_embeddings"] = False
    return config


def their_args(files: ModelFiles, adapter: Any, table: dict[str, Any]) -> dict[str, Any] | None:
    read = getattr(adapter, "args_from_hf", None)
    try:
        return read(table) if read else None
    except ConfigError as error:
        is_our_limit = "is not implemented" in str(error) and "quantization" not in str(error)
        fix = '; model.name = "transformers" runs the library\'s own code' if is_our_limit else ""
        raise ConfigError(f"{files.place}/{CONFIG}: {error}{fix}") from None


def _args_from_tensors(files: ModelFiles, adapter: Any, spec: Spec, args: dict[str, Any]) -> dict[str, Any]:
    """Return the args that only the tensors show. A borrowed adapter may give more than the spec has."""
    read = getattr(adapter, "args_from_tensors", None)
    found = read(args, files.tensor_names) if read else {}
    return {name: value for name, value in found.items() if name in fields_of(_any_flavor(spec))}


def _padding_arg(settings: dict[str, Any], spec: Spec) -> dict[str, int]:
    """Name the embedding that `transformers` does not train as an input. It often is a real token's, such as EOS."""
    padding, size = settings.get("pad_token_id"), settings.get("vocab_size")
    if not (isinstance(_any_flavor(spec), DecoderArgs) and isinstance(padding, int) and isinstance(size, int)):
        return {}
    return {"pad_token_id": padding % size} if -size <= padding < size else {}


def _merged(imported: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Lay the user's args over the imported ones.

    Setting one field of `rope_scaling` leaves its others as they were, unless it names another rule.
    """
    if len({str(each["rope_type"]).lower() for each in (imported, own) if "rope_type" in each}) > 1:
        return own
    tables = [name for name in own if isinstance(own[name], dict) and isinstance(imported.get(name), dict)]
    return imported | own | {name: _merged(imported[name], own[name]) for name in tables}
