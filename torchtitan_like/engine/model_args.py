"""A flavor, with `[model.args]` and the tokenizer's vocabulary applied."""

from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.config.ported import show_their_keys
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.model.args import fields_of, override
from torchtitan_like.model.contract import offered
from torchtitan_like.train_spec import TrainSpec

MAX_LAYERS = 10_000


def find_flavor(spec: TrainSpec, config: JobConfig) -> str:
    flavor = config.model.flavor or next(iter(spec.model_args), "")
    for known in sorted(spec.model_args, key=lambda known: known != flavor):
        if known.lower() == flavor.lower():
            return known
    raise ConfigError(
        f"model.flavor = {flavor!r} is not a flavor of {config.model.name} ({', '.join(spec.model_args)})"
        + did_you_mean(flavor, spec.model_args)
    )


def given_args(spec: TrainSpec, config: JobConfig) -> Any:
    """Return the flavor with `[model.args]` applied, and write the flavor's name back to the config."""
    for key, value in config.model.args.items():
        if "layer" in key and isinstance(value, int) and value > MAX_LAYERS:  # Even an empty layer takes time to build.
            raise ConfigError(f"model.args.{key} = {value:,} is over the limit of {MAX_LAYERS:,} layers")
    if spec.build_args_fn:
        return spec.build_args_fn(config.model)
    config.model.flavor = find_flavor(spec, config)
    return override(spec.model_args[config.model.flavor], config.model.args, "model.args")


def resolve_model_args(spec: TrainSpec, config: JobConfig, tokenizer: Any) -> Any:
    """Return the args that the model is built from, with the tokenizer's vocabulary filled in.

    The tokenizer in turn gets the model's image processor, so that all who open the data have it.
    """
    args = given_args(spec, config)
    show_their_keys(config)
    if "vocab_size" in fields_of(args):
        size = fields_of(args)["vocab_size"]
        if tokenizer is None and not size:
            raise ConfigError("the spec has no tokenizer to take the vocabulary from; set model.args.vocab_size")
        if not size:
            args = override(args, {"vocab_size": tokenizer.vocab_size}, "model.args")
        elif tokenizer is not None and 0 < size < tokenizer.vocab_size:
            raise ConfigError(
                f"model.tokenizer has {tokenizer.vocab_size} tokens, more than the model's vocab_size of {size}; "
                f"use another tokenizer, or set model.args.vocab_size = {tokenizer.vocab_size}"
            )
    try:
        if update := offered(args, "update_from_config"):
            update(config.at_length(config.training.lengths[-1]))
        if complete := offered(args, "complete"):
            complete()
    except ValueError as error:
        raise ConfigError(
            f"model.args.{error}" if str(error).split(" ")[0] in fields_of(args) else str(error)
        ) from None
    if spec.build_image_processor_fn and tokenizer is not None:
        tokenizer.images = spec.build_image_processor_fn(args, tokenizer)
    return args


def vocabulary_of(model_args: Any) -> dict[str, Any]:
    """Return the entry of `model.args` that spells out the vocabulary, against which a loader checks token ids."""
    return {key: value for key, value in fields_of(model_args).items() if key == "vocab_size"}


def with_vocabulary(config: JobConfig, model_args: Any) -> JobConfig:
    """Return a copy of the config with that entry, for tools that open the data without `resolve`."""
    model = config.model.model_copy(update={"args": config.model.args | vocabulary_of(model_args)})
    return config.model_copy(update={"model": model})
