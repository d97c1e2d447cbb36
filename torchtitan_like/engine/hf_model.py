"""A Hugging Face model in the place of a run, for `generate` and `eval`."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint.catalog import RUN_CONFIG
from torchtitan_like.config import load_config
from torchtitan_like.config.imports import import_all
from torchtitan_like.console import notice
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.engine.trained import TrainedModel, stops_of
from torchtitan_like.engine.unsplit import build_unsplit
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.importing import ImportedWeights
from torchtitan_like.hub.names import CONFIG, GENERATION_CONFIG
from torchtitan_like.hub.start import require_tokenizer
from torchtitan_like.hub.vocabulary import checked_relation
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, TableAdapter
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.names import named_weights
from torchtitan_like.train_spec import get_train_spec, shipped_families, train_spec_names

ANY_FAMILY = "transformers"
_LONGEST, _TOKENS_AT_ONCE = 2048, 4096


def open_model(
    place: str | os.PathLike[str],
    imports: Sequence[str] | None = None,
    overrides: Sequence[str] = (),
    reads_images: bool = False,
) -> TrainedModel:
    """Open a run or a checkpoint, or else a Hugging Face folder or hub id, whose encoder needs `reads_images`."""
    path = os.path.expanduser(place)
    has_config = os.path.isfile(os.path.join(path, CONFIG)) and not os.path.exists(os.path.join(path, RUN_CONFIG))
    files = None
    with suppress(ConfigError):
        files = ModelFiles(path) if has_config or not os.path.exists(path) else None
    return ImportedModel(files, imports, overrides, reads_images) if files else TrainedModel(place, imports, overrides)


class ImportedModel(TrainedModel):
    """A Hugging Face model, which has no checkpoint or data of its own. Code in its folder is never run."""

    def __init__(
        self, files: ModelFiles, imports: Sequence[str] | None, overrides: Sequence[str], reads_images: bool = False
    ) -> None:
        import_all(imports or [])
        theirs = files.read_json(CONFIG, required=True)
        positions = (theirs.get(key) for key in ("max_position_embeddings", "n_positions"))
        seq_len = min(_LONGEST, next((each for each in positions if type(each) is int and each > 0), _LONGEST))
        name = _spec_name(theirs, files.place)
        tables = {
            "job": {"dump_folder": os.devnull, "imports": list(imports or [])},  # So that no run is taken for its own.
            "model": {"name": name, "args": {"reads_images": True} if reads_images and name == ANY_FAMILY else {}},
            "training": {"seq_len": seq_len, "local_batch_size": min(8, _TOKENS_AT_ONCE // seq_len)},
            "checkpoint": {"initial_load_path": files.place, "initial_load_in_hf": True},
        }
        self.config, self.step, self.files = load_config(tables, overrides), 0, files
        has_other_tokenizer = self.config.model.tokenizer is not None
        self.unsplit = unsplit = build_unsplit(self.config)
        self.spec, self.tokenizer, self.model_args = unsplit.spec, unsplit.tokenizer, unsplit.model_args
        self.blueprint, self.planned = unsplit.blueprint, named_weights([unsplit.blueprint])
        if has_other_tokenizer:
            checked_relation(self, self.imported.own_tokenizer, files.place, fresh=())
        if isinstance(self.tokenizer, Encoder):
            self.tokenizer.stop_ids = stops_of(self.tokenizer, files.read_json(GENERATION_CONFIG))
        notice(f"Reading {files.place} as {self.config.model.name}.")

    @cached_property
    def imported(self) -> ImportedWeights:
        """The model's weights. The first use fetches them, and checks their names and shapes."""
        return ImportedWeights(self.files, self)

    @property
    def reader(self) -> Callable[[str], Tensor]:
        return self.imported.read

    def read(self, name: str) -> Tensor:
        return self.reader(name)

    def build(self, device: torch.device) -> nn.Module:
        """Build the whole model, which needs a tokenizer.

        Only a teacher can do without, and it is never built whole.
        """
        require_tokenizer(self.config, self.spec, fields_of(self.model_args).get("vocab_size"))
        return super().build(device)


def _spec_name(theirs: dict[str, Any], place: str) -> str:
    if theirs.get("model_type") == OWN_MODEL_TYPE:  # An export with its own code names the model's class.
        wanted = "".join(re.findall(r"Exported(\w*)For", str(theirs.get("architectures")))[:1])
        for name in (name for name in train_spec_names() if name != ANY_FAMILY):
            if getattr(get_train_spec(name).model_cls, "__name__", "").removesuffix("Model") == wanted:
                return name
        raise ConfigError(f"{place} was exported from a {wanted:.80}, which no spec has; name its code with --imports")
    for name in (name for name in shipped_families() if name != ANY_FAMILY):
        adapter = get_train_spec(name).state_dict_adapter
        if isinstance(adapter, type) and issubclass(adapter, TableAdapter):
            with suppress(ConfigError):
                adapter.args_from_hf(theirs)
                return name
    return ANY_FAMILY
