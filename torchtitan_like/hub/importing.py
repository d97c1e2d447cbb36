"""Starting a run from other weights: the checks before any long work, the weights, and what is kept for the export."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint.manifest import DTYPES
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import is_speaker, notice, quiet
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.tokenizer import token_ids
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.hub import pieces, start, vocabulary
from torchtitan_like.hub.exporting import WholeModel
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.matching import match_tensors, role_of, some
from torchtitan_like.hub.names import GENERATION_CONFIG, text_part
from torchtitan_like.hub.origin import IMPORTED_FOLDER, ModelOrigin, TokenizerRelation, copy_origin, read_origin
from torchtitan_like.hub.shards import write_shards
from torchtitan_like.model.adapter import differing_args, resized, weights_matching
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_weights
from torchtitan_like.runtime.store import Location

_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "vocab.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json"),
]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]


class ImportedWeights:
    """A Hugging Face model beside the one that is to get its weights. Making it refuses tensors that do not fit."""

    def __init__(self, files: ModelFiles, model: WholeModel) -> None:
        config, self.files, self.model = model.config, files, model
        build = start.adapter_class(files, model.spec, config)
        self.their_config = theirs = start.their_config(files, build)
        read_settings = getattr(build, "settings_from_hf", None)
        their_args = start.their_args(files, build, theirs) or {}
        imported = read_settings(theirs) if read_settings else their_args
        changed = {
            name: pair for name, pair in differing_args(model.model_args, imported).items() if name != "vocab_size"
        }
        for name, (ours, their_value) in changed.items():
            if name not in config.model.args:
                raise ConfigError(
                    f"{files.place} has {name} = {their_value}, and model.flavor = {config.model.flavor!r} has {ours}. "
                    f"Take the imported shape with --model.flavor none, or set model.args.{name} to the value you want"
                )
        self.adapter = build(model.model_args, config.model.hf_assets_path)
        size = text_part(theirs).get("vocab_size") or their_args.get("vocab_size")
        sizes, fresh = (size, fields_of(model.model_args).get("vocab_size")), fresh_weights(model)
        self._shapes = {name: weight.shape for name, weight in model.blueprint.state_dict().items()}
        self.sources, self.unread = match_tensors(files, self.adapter, model.blueprint, sizes, fresh, bool(changed))

    def read(self, name: str) -> Tensor:
        """A whole weight, by our name. A buffer that the files lack keeps its initial value."""
        if name not in self.sources:
            if (buffer := self.model.blueprint.state_dict()[name]).is_meta:
                raise ConfigError(f"{self.files.place} has no {name}; start a run from it, which draws that")
            return buffer
        return resized(self.read_as_stored(name), self._shapes[name])

    def read_as_stored(self, name: str) -> Tensor:
        """A whole weight by our name, with the rows of the stored vocabulary."""
        converted = self.adapter.from_hf({theirs: self.files.read(theirs) for theirs in self.sources[name]})
        return converted[name] if name in converted else next(iter(converted.values()))  # Or by a tied name.

    @cached_property
    def own_tokenizer(self) -> Any:
        """None if the model has none that we can read."""
        with suppress(ConfigError), quiet():
            return load_tokenizer(self.files.place) if start.has_tokenizer(self.files) else None
        return None

    @cached_property
    def _other_files(self) -> dict[str, Path]:
        return self.files.find_all(_PROCESSOR_FILES + _TOKENIZER_FILES)

    def origin(self) -> ModelOrigin:
        files, own = self.files, self.own_tokenizer
        relation = vocabulary.checked_relation(self.model, own, files.place, fresh_weights(self.model))
        is_plain = relation == "same" and not own.settings.keys() & {"auto_map", "additional_chat_templates"}
        return ModelOrigin(
            config=self.their_config,
            generation=files.read_json(GENERATION_CONFIG),
            tensors={name: (each.dtype, each.shape) for name, each in files.tensors.items()},
            carried=self.unread,
            files=[name for name in self._other_files if is_plain or name in _PROCESSOR_FILES],
            tokenizer=relation,
            token_ids=token_ids(own or self.model.tokenizer),
        )

    def keep(self, origin: ModelOrigin, checkpoints: Location) -> None:
        folder, stored = checkpoints / IMPORTED_FOLDER, self.files.tensors
        for name, path in self._other_files.items():
            if name in origin.files:
                (folder / name).write(path.read_bytes())
        planned = {
            name: {name: torch.empty(stored[name].shape, dtype=DTYPES[stored[name].dtype], device="meta")}
            for name in self.unread
        }
        write_shards(folder.__truediv__, planned, lambda name: {name: self.files.read(name)}, max_bytes=2**62)


def fresh_weights(model: WholeModel) -> set[str]:
    """Return the weights that `checkpoint.initial_fresh` names."""
    return weights_matching(model.blueprint, model.config.checkpoint.initial_fresh)


def fetch_import(config: JobConfig) -> None:
    """Download all that starting the run would."""
    if config.checkpoint.initial_load_in_hf and not stored_run_of(config).resumed:
        with start.imported_files(config) as files:
            files.read_json(GENERATION_CONFIG)
            files.find_all(_PROCESSOR_FILES + _TOKENIZER_FILES)
            len(files.tensors)


def check_import(
    config: JobConfig, spec: Any, model_args: Any, blueprint: nn.Module, tokenizer: Any = None
) -> ModelOrigin:
    """Refuse weights, or a tokenizer, that do not fit a new run. The result is what it will keep of them."""
    if stored_run_of(config).own_checkpoint:
        return ModelOrigin()
    model = SimpleNamespace(config=config, spec=spec, model_args=model_args, blueprint=blueprint, tokenizer=tokenizer)
    names = list(blueprint.state_dict())
    for pattern in config.checkpoint.initial_fresh:
        if not weights_matching(model.blueprint, [pattern]):
            levels = {level for name in names for level in name.split(".")}
            hint = did_you_mean(pattern, levels) or f"; it has {some([role_of(name) for name in names])}"
            raise ConfigError(f"checkpoint.initial_fresh has {pattern!r}, which matches no weight of the model{hint}")
    pieces.check(model)
    if not config.checkpoint.initial_load_in_hf:
        return _inherited(model)
    start.require_tokenizer(config, model.spec, fields_of(model.model_args).get("vocab_size"))
    with start.imported_files(config) as files:
        return ImportedWeights(files, model).origin()


def _inherited(model: WholeModel) -> ModelOrigin:
    """Return the origin that a run takes over from the run that it starts from."""
    config, stored_run = model.config, stored_run_of(model.config)
    if stored_run.initial_checkpoint is None:
        return ModelOrigin()
    folder = start.parent_folder(config)
    relation: TokenizerRelation = "same"
    origin, own = read_origin(folder), start.stored_tokenizer(stored_run.initial_checkpoint, folder)
    is_same = (
        getattr(model.tokenizer, "fingerprint", stored_run.initial_checkpoint.tokenizer)
        == stored_run.initial_checkpoint.tokenizer
    )
    if own is not None and not stored_run.is_branch:
        relation = vocabulary.checked_relation(model, own, str(folder), fresh_weights(model))
    elif not is_same and not stored_run.is_branch:  # A branch is refused as it loads.
        relation = vocabulary.refuse_unless_fresh(
            model, str(folder), "its ids cannot be compared", fresh_weights(model)
        )
    order: list[TokenizerRelation | None] = [None, "same", "extended", "other"]
    if relation != "same":
        origin.tokenizer = max(origin.tokenizer, relation, key=order.index)
        origin.files = [name for name in origin.files if name in _PROCESSOR_FILES]
    origin.trained_length = max(origin.trained_length, start.trained_length(stored_run.initial_checkpoint))
    return origin


@torch.no_grad()
def import_weights(trainer: TrainState) -> set[str]:
    """Load this rank's shards and return their names. Beyond its shards, a rank holds one parameter at a time."""
    config, checkpointer = trainer.config, trainer.checkpointer
    if stored_run_of(config).own_checkpoint or checkpointer.already_finished:
        return set()
    keeps_origin = trainer.parallel_dims.rank == 0 and config.checkpoint.enable
    if not config.checkpoint.initial_load_in_hf:
        if keeps_origin and stored_run_of(config).initial_checkpoint:
            copy_origin(start.parent_folder(config), checkpointer.root)
            _write(_inherited(trainer), trainer)
        if config.checkpoint.initial_new_tokenizer and not checkpointer.resumed:
            pieces.fill_from_run(trainer)
        return set()
    if checkpointer.resumed:  # From a copy in memory.
        return set()
    with start.imported_files(config) as files:
        imported = ImportedWeights(files, trainer)
        weights = {name: x for name, x in named_weights(trainer.model_parts).items() if name in imported.sources}
        for name, weight in weights.items():
            copy_shard(weight, imported.read(name))
        if config.checkpoint.initial_new_tokenizer:
            pieces.fill(trainer, imported.read_as_stored)
        if is_speaker():
            for remark in vocabulary.remarks(files, imported.sources, trainer):
                notice(remark)
        if keeps_origin:
            imported.keep(origin := imported.origin(), checkpointer.root)
            _write(origin, trainer)
    if imported.unread:
        parts = some([".".join(role_of(name).split(".")[:4]) for name in imported.unread])
        notice(f"{len(imported.unread):,} of its tensors are not used, and go to the export as they are: {parts}.")
    notice(f"Starting from the weights of {files.place}.")
    return set(weights)


def _write(origin: ModelOrigin, trainer: TrainState) -> None:
    sources = getattr(getattr(trainer.dataloader, "corpus", None), "opened", ())
    origin.has_answers |= any(source.has_answers for source in sources)
    origin.write(trainer.checkpointer.root)
