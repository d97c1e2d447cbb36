"""A spec that reads a data set which the caller holds, in place of the config's files."""

from dataclasses import replace
from functools import partial
from typing import Any

from torchtitan_like.capabilities import can
from torchtitan_like.console import notice
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.train_spec import TrainSpec


def with_dataset(run: UnsplitModel, dataset: Any) -> TrainSpec:
    """Return the run's spec with a loader that reads `dataset`. The spec's `transform` still applies.

    If validation has no data of its own, it holds out some of the rows.
    """
    from torchtitan_like.data.dataset import RowLoader, split_rows

    spec, config = run.spec, run.config
    for_files = {
        "training.dataset_path": config.training.dataset_path,
        "training.seq_len_schedule": config.training.seq_len_schedule,
        **{f"data.{key}": getattr(config.data, key) for key in ("sources", "weight_schedule", "num_workers", "pairs")},
    }
    for key, value in for_files.items():
        if value:
            raise ConfigError(f"{key} is for files, and this Trainer has a dataset=; remove one of them")

    holds_out = (
        config.validation.enable and can(spec.build_validator_fn, "reads_sources") and not validation_sources(config)
    )
    vocab_size = fields_of(run.model_args).get("vocab_size") or getattr(run.tokenizer, "vocab_size", None)
    training, held_out = split_rows(dataset, config, vocab_size, holds_out)
    instead = f", in place of {config.training.dataset}" if config.training.dataset else ""
    notice(f"Training on {len(training):,} rows of the given data set{instead}; {len(held_out):,} more are held out.")

    transform = (
        getattr(spec.build_dataloader_fn, "keywords", {}).get("transform")
        if can(spec.build_dataloader_fn, "reads_sources")
        else None
    )
    spec = replace(spec, build_dataloader_fn=partial(RowLoader, training, transform))
    validate: Any = spec.build_validator_fn
    return replace(spec, build_validator_fn=partial(validate, held_out=held_out)) if holds_out else spec
