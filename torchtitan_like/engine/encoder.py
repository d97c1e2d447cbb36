"""`checkpoint.initial_encoder`: a published image encoder, from which that part of a new run's model starts."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from torchtitan_like.console import notice
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.model.adapter import weights_matching
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_parameters


def encoder_weights(run: UnsplitModel) -> Mapping[str, Callable[[], Tensor]]:
    """Return what reads each of its weights, by our name. It refuses an encoder that would not be used as it is."""
    settings, read = run.config.checkpoint, run.spec.read_encoder_fn
    if read is None:
        raise ConfigError(f'checkpoint.initial_encoder is for model.name = "vision", not {run.config.model.name!r}')
    try:
        readers = read(run.model_args, ModelFiles(settings.initial_encoder or ""))
    except ConfigError as error:
        raise ConfigError(f"checkpoint.initial_encoder: {error}") from None
    if settings.initial_load_path and readers.keys() - weights_matching(run.blueprint, settings.initial_fresh):
        raise ConfigError(
            "checkpoint.initial_encoder and initial_load_path would both give the encoder; "
            'add "encoder" to checkpoint.initial_fresh'
        )
    return readers


def load_encoder(run: UnsplitModel, parts: list[nn.Module], but: set[str]) -> set[str]:
    """Load this rank's shards, `but` for those that a copy in memory has restored, and return their names."""
    readers = {name: read for name, read in encoder_weights(run).items() if name not in but}
    for name, parameter in named_parameters(parts).items():
        if name in readers:
            copy_shard(parameter, readers[name]())
    notice(f"The encoder starts from {run.config.checkpoint.initial_encoder}.")
    return set(readers)
