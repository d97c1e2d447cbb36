"""A finished model from a run's checkpoint, for `generate`, `eval`, `export` and distillation."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.capabilities import can
from torchtitan_like.checkpoint import catalog, open_checkpoint
from torchtitan_like.checkpoint.capture import model_args_record
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_verified
from torchtitan_like.checkpoint.record import class_name
from torchtitan_like.checkpoint.stored_run import StoredRun
from torchtitan_like.config import load_config, to_dict, trust
from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.config.load import given_keys
from torchtitan_like.config.trust import StoredConfig, existing_cache
from torchtitan_like.data.encoding.loading import as_trained
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.engine.model_args import resolve_model_args
from torchtitan_like.engine.unsplit import apply_plugins, build_blueprint, find_spec, outline
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.origin import IMPORTED_FOLDER, read_origin
from torchtitan_like.model.args import override
from torchtitan_like.model.init import materialise
from torchtitan_like.model.names import named_weights
from torchtitan_like.plugins import final_weights, lasting_plugins
from torchtitan_like.runtime.store import Location


class TrainedModel:
    """A checkpoint with its spec, tokenizer and blueprint. Weights are read when asked for, one at a time.

    `imports` takes the place of the run's own `job.imports`. `overrides` are flags, as for `train`. A given
    `checkpoint` of the run is the caller's to verify.
    """

    stored: StoredConfig | None = None

    def __init__(
        self,
        run: str | os.PathLike[str] | Location,
        imports: Sequence[str] | None = None,
        overrides: Sequence[str] = (),
        checkpoint: SavedCheckpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint or (open_verified(run) if isinstance(run, Location) else open_checkpoint(run))
        stored, self.step = self.checkpoint.config, self.checkpoint.step
        stored = stored.at_length(stored.training.seq_len_at(self.step))
        self.config = config = load_config(to_dict(stored), overrides, run_code=False)
        config.attach(stored_run=StoredRun.of_checkpoint(self.checkpoint))
        self.record = config.stored_run.record
        self.run_folder = _run_folder(run if isinstance(run, Location) else Location.at(run), self.checkpoint.location)
        folders = [str(self.run_folder), str(self.checkpoint.location)]
        self.stored = StoredConfig(to_dict(stored), folders, given_keys(overrides), imports)
        self.stored.check(trust.MODEL)
        if (root := self.checkpoint.location.parent).is_local:
            for name in (catalog.TOKENIZER, IMPORTED_FOLDER):
                trust.require_own_files(Path(root.path, name), [self.run_folder.path, root.path])
        config.job.imports = config.job.imports if imports is None else list(imports)
        if config.data.cache_folder == stored.data.cache_folder:
            config.data.cache_folder = existing_cache(stored.data.cache_folder)
        try:
            self.spec = find_spec(config)
        except ConfigError as error:
            raise ConfigError(f"{error}. If the run's code has moved, {trust.IMPORTS_HINT}") from None
        if self.record.model_class not in (None, found := class_name(self.spec.model_cls)):
            raise ConfigError(
                f"the run trained {self.record.model_class}, and model.name = {config.model.name!r} is {found} here. "
                f"Write a file that calls register_train_spec({config.model.name!r}, ...) with the run's spec, and "
                f"{trust.IMPORTS_HINT}"
            )
        self.tokenizer = self._tokenizer()
        self.model_args = self._model_args()
        self.weights = final_weights(self.checkpoint)
        self.unsplit = apply_plugins(config, self.spec, self.tokenizer, self.model_args, lasting_plugins(config))
        self.blueprint = self.unsplit.blueprint
        self.planned = named_weights([self.blueprint])
        if differing := sorted(self.planned.keys() ^ set(self.weights.names)):
            raise ConfigError(
                f"{config.model.name}'s code has changed since the run: {differing[0]} was added or removed"
            )

    def check_data(self) -> None:
        """Refuse untrusted paths in the run's config. Call this before opening its validation data or tasks."""
        if self.stored:
            self.stored.check(trust.DATA + trust.TASKS)

    def is_plain(self) -> bool:
        """Tell whether the spec's own model, with these weights, computes what was trained, whatever plugins did."""
        if not self.unsplit.plugins:
            return True
        unsaved = self.unsplit.given.keys() - self.blueprint.state_dict().keys()
        return not unsaved and outline(self.blueprint) == outline(build_blueprint(self.spec, self._model_args()))

    def read(self, name: str) -> Tensor:
        weight = self.weights.read(name)
        if weight.shape != self.planned[name].shape:
            shapes = f"{list(weight.shape)} in the checkpoint, and {list(self.planned[name].shape)}"
            raise ConfigError(f"{name} has the shape {shapes} in today's {self.config.model.name}")
        return weight

    @torch.no_grad()
    def build(self, device: torch.device) -> nn.Module:
        """Build the whole model with its weights, in evaluation mode."""
        self.unsplit.fill_buffers(device)
        model = copy.deepcopy(self.blueprint)
        materialise(model, self.blueprint, device, offload=False)
        for name, weight in named_weights([model]).items():
            weight.copy_(self.read(name))
        return model.eval()

    def _tokenizer(self) -> Any:
        """Load the run's own copy of the tokenizer, since the files that it came from may have changed or gone."""
        config, build = self.config.model_copy(deep=True), self.spec.build_tokenizer_fn
        model, template = config.model, self.checkpoint.config.data.chat_template
        is_named = can(build, "loads_named_tokenizer")
        has_files = template or (model.tokenizer or model.hf_assets_path or "bytes").lower() != "bytes"
        if is_named and has_files and self.checkpoint.tokenizer_folder:
            model.tokenizer = str(self.checkpoint.tokenizer_folder)
            if config.data.chat_template == template:  # The copy holds it.
                config.data.chat_template = None
        elif is_named and template and config.data.chat_template == template and os.path.exists(template):
            raise ConfigError(
                f"{self.checkpoint.location.parent / catalog.TOKENIZER} is missing, and the run cannot name {template} "
                "in the place of its chat template there; copy that folder along with the checkpoint"
            )
        tokenizer = as_trained(build(config), self.checkpoint.run.tokenizer) if build else None
        if is_named and has_files and not self.checkpoint.tokenizer_folder:
            self._require_unchanged(tokenizer)
        if isinstance(tokenizer, Encoder):
            tokenizer.stop_ids = stops_of(tokenizer, read_origin(self.checkpoint.location.parent).generation)
        return tokenizer

    def _require_unchanged(self, tokenizer: Any) -> None:
        """Refuse the files that the run's config names, if they have changed. A user's own choice is not checked."""
        stored, trained_with = self.checkpoint.config.model, self.checkpoint.run.tokenizer
        if self.config.model.tokenizer == stored.tokenizer and trained_with not in (None, tokenizer.fingerprint):
            raise ConfigError(
                f"{stored.tokenizer or stored.hf_assets_path} is no longer the tokenizer that the run was trained "
                f"with; put the run's own copy back at {self.checkpoint.location.parent / catalog.TOKENIZER}"
            )

    def _model_args(self) -> Any:
        """Return the args as they were in training, even if the flavor has been edited since."""
        if self.spec.build_args_fn:  # What it read the flavor from may be gone.
            self.config.model.args = dict(self.checkpoint.model_args)
        args = resolve_model_args(self.spec, self.config, self.tokenizer)
        then, now = self.checkpoint.run.model_args, model_args_record(args)
        changed = {name: value for name, value in self.checkpoint.model_args.items() if now.get(name) != then[name]}
        return override(args, changed, "model.args") if changed else args


def stops_of(tokenizer: Encoder, generation_config: dict[str, Any]) -> list[int]:
    """Return the tokenizer's stop ids, with those of an imported model unless they are another tokenizer's."""
    ends = generation_config.get("eos_token_id")
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)]
    return list(dict.fromkeys([*tokenizer.stop_ids, *(ends if set(ends) & set(tokenizer.stop_ids) else [])]))


def _run_folder(given: Location, checkpoint: Location) -> Location:
    """Find the dump folder, or without one the outermost folder that is known to belong to the run."""
    around = checkpoint.parent.parent
    if around.is_local and (checkpoint.parent.name == Checkpoint().folder or catalog.stored_config(around)):
        return given if given.is_local and not given.is_inside(around) else around
    return checkpoint.parent if given == checkpoint and (checkpoint.parent / catalog.TOKENIZER).names() else given
