"""The three steps of starting from a Hugging Face model. A run that starts from scratch never imports `hub`."""

from typing import Any

from torch import nn

from torchtitan_like.callback import TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.train_spec import TrainSpec


def resolve_tokenizer(config: JobConfig, spec: TrainSpec) -> Any:
    """An imported model's shape and tokenizer are written into `config` first."""
    if not config.checkpoint.initial_load_in_hf:
        return spec.build_tokenizer_fn(config) if spec.build_tokenizer_fn else None
    from torchtitan_like import hub

    return hub.resolve_tokenizer(config, spec)


def check_import(config: JobConfig, spec: TrainSpec, model_args: Any, blueprint: nn.Module) -> None:
    if config.checkpoint.initial_load_in_hf:
        from torchtitan_like import hub

        hub.check_import(config, spec, model_args, blueprint)


def import_weights(trainer: TrainState) -> set[str]:
    """The names of those that were loaded. A branch of another run takes over the record of what that one imported."""
    settings = trainer.config.checkpoint
    if not (settings.initial_load_in_hf or settings.initial_load_path):
        return set()
    from torchtitan_like import hub

    return hub.import_weights(trainer)
