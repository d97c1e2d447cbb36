"""What a run takes from the weights that it starts from. Training a shipped family from scratch never imports `hub`."""

from typing import TYPE_CHECKING, Any

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint.migrate import takes_ids_from_tokenizer
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.encoding.tokenizer import token_ids
from torchtitan_like.engine.model_args import find_flavor, given_args
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.train_spec import TrainSpec

if TYPE_CHECKING:
    from torchtitan_like.engine.unsplit import UnsplitModel

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def _has_initial_weights(config: JobConfig) -> bool:
    return bool(config.checkpoint.initial_load_in_hf or config.checkpoint.initial_load_path)


def resolve_tokenizer(config: JobConfig, spec: TrainSpec) -> Any:
    """Build the tokenizer, after writing the shape and tokenizer of the starting weights into `config`."""
    if _has_initial_weights(config):
        from torchtitan_like.hub import start

        tokenizer = start.resolve_tokenizer(config, spec, reads_weights=True)
    else:
        tokenizer = spec.build_tokenizer_fn(config) if spec.build_tokenizer_fn else None
    _fill_original_length(config, spec)
    args_for_tokenizer = getattr(spec.state_dict_adapter, "args_for_tokenizer", None)
    if args_for_tokenizer and tokenizer is not None:
        stored_run = stored_run_of(config)
        replaces_tokenizer = config.checkpoint.initial_new_tokenizer and not stored_run.own_checkpoint
        has_new_tokens = replaces_tokenizer or not _has_initial_weights(config)
        if has_new_tokens and takes_ids_from_tokenizer(stored_run.record):
            config.model.args = args_for_tokenizer(config.model, token_ids(tokenizer), tokenizer.vocab_size)
    return tokenizer


def _fill_original_length(config: JobConfig, spec: TrainSpec) -> None:
    """Fill in the length that `model.args.rope_scaling` stretches: that of the starting weights."""
    table = config.model.args.get("rope_scaling")
    if (
        not isinstance(table, dict)
        or _ORIGINAL_LENGTH in table
        or spec.build_args_fn
        or stored_run_of(config).own_checkpoint
    ):
        return
    scaling = fields_of(given_args(spec, config))["rope_scaling"]
    if not hasattr(scaling, _ORIGINAL_LENGTH):
        return
    if _has_initial_weights(config):
        from torchtitan_like.hub.start import unscaled_length

        if length := unscaled_length(config):
            config.model.args = config.model.args | {"rope_scaling": table | {_ORIGINAL_LENGTH: length}}
            return
    published = {name: fields_of(flavor).get("rope_scaling") for name, flavor in spec.model_args.items()}
    if type(published[find_flavor(spec, config)]) is type(scaling):  # The table changes the flavor's own.
        return
    factors = [each.factor for each in published.values() if each]
    if "rope_type" not in table and scaling.factor in factors:  # This is how torchtitan's configs name it.
        notice(
            f"rope_scaling is the published model's, with {_ORIGINAL_LENGTH} = {getattr(scaling, _ORIGINAL_LENGTH)}."
        )
        return
    raise ConfigError(
        f"model.args.rope_scaling needs the length to stretch; set model.args.rope_scaling.{_ORIGINAL_LENGTH}"
        f" = {config.training.seq_len}, or that of the training before this"
    )


def check_start(model: "UnsplitModel") -> None:
    """Check that a new run's weights and tokenizer fit, that its plugins will work, and that it can be exported."""
    config, spec = model.config, model.spec
    if stored_run_of(config).own_checkpoint:
        return
    if config.checkpoint.initial_fresh and not _has_initial_weights(config):
        raise ConfigError("checkpoint.initial_fresh needs checkpoint.initial_load_path, from which the rest is loaded")
    if config.checkpoint.initial_new_tokenizer and not _has_initial_weights(config):
        raise ConfigError("checkpoint.initial_new_tokenizer needs checkpoint.initial_load_path, which has the old one")
    if config.checkpoint.initial_encoder:
        from torchtitan_like.engine.encoder import encoder_weights

        encoder_weights(model)
    for plugin in model.plugins:
        plugin.check(model.probes)
    adapter = spec.state_dict_adapter
    is_shipped = getattr(spec.model_cls, "__module__", "").startswith("torchtitan_like.")
    is_known = is_shipped and (adapter is None or getattr(adapter, "model_cls", None) is spec.model_cls)
    if _has_initial_weights(config) or (config.checkpoint.enable and not is_known):
        from torchtitan_like.hub.exporting import rehearse
        from torchtitan_like.hub.importing import check_import

        origin = check_import(config, spec, model.model_args, model.blueprint, model.tokenizer)
        if config.checkpoint.enable:
            rehearse(model, origin)


def import_weights(trainer: TrainState) -> set[str]:
    """Load any Hugging Face weights, and return their names. A child run inherits what its parent imported."""
    if not _has_initial_weights(trainer.config):
        return set()
    from torchtitan_like.hub import importing

    return importing.import_weights(trainer)
