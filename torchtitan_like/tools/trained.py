"""A finished model from a run's checkpoint, for `generate`, `eval` and `export`."""

import copy
import importlib.machinery
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like import assembly
from torchtitan_like.assembly.model_args import override
from torchtitan_like.checkpoint import catalog, open_checkpoint
from torchtitan_like.checkpoint.capture import model_args_record
from torchtitan_like.checkpoint.store import Location
from torchtitan_like.console import notice
from torchtitan_like.data import build_tokenizer, load_tokenizer
from torchtitan_like.errors import ConfigError
from torchtitan_like.parallel.init import fill_buffers, materialise
from torchtitan_like.parallel.names import named_weights
from torchtitan_like.plugins import Weights, active_plugins, final_weights
from torchtitan_like.train_spec import TrainSpec

_IMPORTS_HINT = "name the code to load with --imports FILE_OR_MODULE"


class TrainedModel:
    """A checkpoint with its spec, tokenizer and blueprint. Weights are read when asked for, one at a time.

    `imports` takes the place of the run's own `job.imports`, and `spec` of looking its name up.
    """

    def __init__(
        self, run: str | os.PathLike[str], imports: Sequence[str] | None = None, spec: TrainSpec | None = None
    ) -> None:
        self.checkpoint = open_checkpoint(run)
        self.config = config = self.checkpoint.config
        self.run_folder = _run_folder(Location.at(run), self.checkpoint.location)
        if imports is None and spec is None:
            for source in config.job.imports:
                _check_import(source, self.run_folder)
        else:
            config.job.imports = list(imports or [])
        try:
            self.spec = spec or assembly.find_spec(config)
        except ConfigError as error:
            raise ConfigError(f"{error}. If the run's code has moved, {_IMPORTS_HINT}") from None
        self.tokenizer = self._tokenizer()
        self.model_args = self._model_args()
        self.weights, self.is_plain = final_weights(self.checkpoint), True
        self.blueprint = assembly.build_blueprint(self.spec, self.model_args)
        is_loaded = any(plugin.requires_custom_loading for plugin in active_plugins(config))
        if config.plugins and (is_loaded or self._differing()):
            self._keep_plugins_model()
        if differing := self._differing():
            raise ConfigError(f"only one of the checkpoint and today's {config.model.name} has {differing[0]}")
        self.planned = named_weights([self.blueprint])

    def read(self, name: str) -> Tensor:
        weight = self.weights.read(name)
        if weight.shape != self.planned[name].shape:
            shapes = f"{list(weight.shape)} in the checkpoint, and {list(self.planned[name].shape)}"
            raise ConfigError(f"{name} has the shape {shapes} in today's {self.config.model.name}")
        return weight

    @torch.no_grad()
    def build(self, device: torch.device) -> nn.Module:
        """The whole model with its weights, in evaluation mode."""
        seed = self.config.training.seed
        fill_buffers(self.blueprint, lambda: self.spec.model_cls(self.model_args), seed, device)
        model = copy.deepcopy(self.blueprint)
        materialise(model, self.blueprint, device, offload=False)
        for name, weight in named_weights([model]).items():
            weight.copy_(self.read(name))
        return model.eval()

    def _differing(self) -> list[str]:
        return sorted(named_weights([self.blueprint]).keys() ^ set(self.weights.names))

    def _keep_plugins_model(self) -> None:
        """A model that plugins built or changed for good is used as it trained, unless it is the spec's after all."""
        config = self.config.model_copy(deep=True)
        config.checkpoint.initial_load_in_hf = False
        drafted = assembly.draft_model(config, self.spec).blueprint
        if type(drafted) is not type(self.blueprint) or self._differing():
            self.blueprint, self.is_plain = drafted, False
            self.weights = Weights(self.checkpoint.weight_names, self.checkpoint.read_weight)

    def _tokenizer(self) -> Any:
        """The run's own copy, since the files that it came from may have changed or gone."""
        model, build = self.config.model, self.spec.build_tokenizer_fn
        is_plain = (
            model.tokenizer or model.hf_assets_path or "bytes"
        ).lower() == "bytes" and not self.config.data.chat_template
        if build is build_tokenizer and not is_plain and self.checkpoint.tokenizer_folder:
            return load_tokenizer(self.checkpoint.tokenizer_folder)
        return build(self.config) if build else None

    def _model_args(self) -> Any:
        """As they were in training, even if the flavor has been edited since."""
        args = assembly.resolve_model_args(self.spec, self.config, self.tokenizer)
        then, now = self.checkpoint.run.model_args, model_args_record(args)
        changed = {name: value for name, value in self.checkpoint.model_args.items() if now.get(name) != then[name]}
        return override(args, changed, "model.args") if changed else args


def _run_folder(given: Location, checkpoint: Location) -> Location:
    """The dump folder where there is one, or else the outermost folder that is known to belong to the run."""
    around = checkpoint.parent.parent
    if around.is_local and (around / catalog.RUN_CONFIG).size() is not None:
        return around
    return checkpoint.parent if given == checkpoint and (checkpoint.parent / catalog.TOKENIZER).names() else given


def _check_import(source: str, run_folder: Location) -> None:
    """A stored config may name code that this machine already had, never code that came with the run."""
    place = Path(source)
    if not (source.lower().endswith(".py") or os.sep in source):
        top = source.partition(".")[0]
        found = importlib.machinery.PathFinder.find_spec(top) or importlib.machinery.PathFinder.find_spec(top, ["."])
        root = next(iter(found.submodule_search_locations or [found.origin or top])) if found else os.sep
        place = Path(root, *source.split(".")[1:])
    if not run_folder.is_local or place.resolve().is_relative_to(Path(run_folder.path).resolve()):
        why = "which came with the run" if run_folder.is_local else "and a run at a URL cannot choose code to run"
        raise ConfigError(f"the run's job.imports names {source}, {why}; if you trust it, {_IMPORTS_HINT}")
    notice(f"Importing {source}, which the run's job.imports names.")
