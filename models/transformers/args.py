"""The model's args: the fields of a config.json, with those of `[model.args]` over them."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torchtitan_like.capabilities import declares
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.training import Model
from torchtitan_like.console import notice
from torchtitan_like.data import build_tokenizer
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.names import CONFIG, text_part
from torchtitan_like.models.transformers.library import (
    EXAMPLES,
    READS_IMAGES,
    ROPE_KEYS,
    check_type,
    cleaned,
    dropout_rates,
    is_image_text,
    read_config,
)
from torchtitan_like.models.transformers.survey import survey_of

_RANDOM = re.compile("drop|jitter|noise")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


class TransformersArgs:
    """Each key of config.json is an attribute. A checkpoint records them all, and so needs the file no more."""

    config_json: str
    """The file as it was read."""
    vocab_size: int
    active_rates: list[str]
    """The dropout and noise rates that `[model.args]` sets. Those of the file alone count as 0."""

    laptop_limits: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"), 4),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
        **{"hidden_size": 128, "num_attention_heads": 4},
    }

    def text(self) -> str:
        """The config.json of the model to train."""
        own, file = TransformersArgs.__annotations__, json.loads(self.config_json)
        table = _fitted(copy.deepcopy({key: value for key, value in vars(self).items() if key not in own}), file)
        inner, before = text_part(table), text_part(file)
        if inner.get("rope_parameters") != before.get("rope_parameters"):  # The earlier spellings would overrule it.
            for key in ROPE_KEYS & before.keys():
                if inner.get(key) == before[key] and key != "partial_rotary_factor":
                    del inner[key]
        elif any(inner.get(key) != before.get(key) for key in ROPE_KEYS & before.keys()):
            inner.pop("rope_parameters", None)
        if self.vocab_size and self.vocab_size != inner.get("vocab_size"):
            if table.get("vocab_size") == inner.get("vocab_size", ...):  # A composite config may repeat it.
                table["vocab_size"] = self.vocab_size
            inner["vocab_size"] = self.vocab_size
            if self.vocab_size < _vocabulary(read_config(self.config_json)):
                config = read_config(json.dumps(table)).get_text_config(decoder=True)
                ids = {key: value for key, value in vars(config).items() if key.endswith("_token_id")}
                inner |= {key: None for key, value in ids.items() if type(value) is int and value >= self.vocab_size}
        return json.dumps(table, sort_keys=True)

    def complete(self) -> None:
        if self.vocab_size < 0:
            raise ValueError(f"vocab_size = {self.vocab_size} must be more than 0, or 0 for the tokenizer's")
        for name in (name for name in self.active_rates if "layerdrop" in name):
            key = _path_to(json.loads(self.config_json), name)
            raise ValueError(f"{name} would let each rank skip other layers; set model.args.{key} = 0")

    def update_from_config(self, job_config: JobConfig) -> None:
        if self.vocab_size < 0 or "active_rates" in job_config.model.args:  # The args of a finished run have it.
            return
        if _reads_images(job_config, self):
            from torchtitan_like.models.transformers.images.examples import describe_examples

            resumed = stored_run_of(job_config).resumed
            vars(self)[EXAMPLES] = (resumed and resumed.model_args.get(EXAMPLES)) or describe_examples(
                build_processor(job_config)
            )
        survey, config = survey_of(self.text()), read_config(self.text())
        if problem := survey.problem(job_config.training.seq_len):
            raise ValueError(problem)
        if job_config.job.dump_folder == os.devnull:  # Opened by `eval` or `generate`; the rest is about training.
            return
        if off := [
            name for _, name in dropout_rates(config.get_text_config(decoder=True)) if name not in self.active_rates
        ]:
            key = _path_to(json.loads(self.config_json), off[0])
            notice(f"Dropout is off ({', '.join(dict.fromkeys(off))}); --model.args.{key} RATE turns one on.")
        if self.active_rates:
            notice(f"With {', '.join(self.active_rates)}, the run depends on the layout, since each rank draws anew.")
        elif survey.draws:
            notice("The model's training mode adds noise that would depend on the layout, so it stays in eval mode.")
        if survey.balance:
            notice("The router loss needs the whole batch's expert loads, so each step has one more forward pass.")
        elif survey.experts and survey.has_router_loss():
            key = _path_to(json.loads(self.config_json), "output_router_logits")
            notice(f"Nothing balances the experts; --model.args.{key} true adds the router loss.")


def build_args(model: Model) -> TransformersArgs:
    changes = dict(model.args)
    text, rates = changes.pop("config_json", None) or _read_flavor(model.flavor), changes.pop("active_rates", None)
    examples = changes.pop(EXAMPLES, None)
    try:
        file = cleaned(json.loads(text))
    except (ValueError, TypeError, AttributeError):
        raise ConfigError("model.args.config_json must be the text of a config.json") from None
    check_type(file)
    if not isinstance(reads := changes.pop(READS_IMAGES, False), bool):
        raise ConfigError(f"model.args.{READS_IMAGES} = {reads!r}: expected true or false")
    if reads and not is_image_text(file["model_type"]):
        raise ConfigError(f"images are asked for, and a {file['model_type']} reads only text")
    config, size = read_config(json.dumps(file)), changes.pop("vocab_size", None)
    changes = {config.attribute_map.get(key, key) if key not in file else key: x for key, x in changes.items()}
    table = _merged(file, changes, config.to_dict(), "model.args")
    if changes:
        config = read_config(json.dumps(_fitted(table, file)))
        _check_effects(config, table, file)
    if size is not None and type(size) is not int:
        raise ConfigError(f"model.args.vocab_size = {size!r}: expected a whole number")
    args = TransformersArgs()
    vars(args).update(table, config_json=json.dumps(file, sort_keys=True))
    args.vocab_size = _vocabulary(config) if size is None else size
    args.active_rates = sorted(set(_rates(changes))) if rates is None else rates
    vars(args).update({EXAMPLES: examples} if examples else {})
    return args


@declares("loads_named_tokenizer")
def build_processor(config: JobConfig) -> Any:
    """Returns the run's tokenizer. If the model is to read images, that carries its processor."""
    tokenizer = build_tokenizer(config)
    if not _reads_images(config):
        return tokenizer
    from torchtitan_like.models.transformers.images.processor import with_images

    return with_images(tokenizer, config)


def _reads_images(config: JobConfig, args: TransformersArgs | None = None) -> bool:
    if resumed := stored_run_of(config).resumed:  # It keeps the class that it began with.
        return EXAMPLES in resumed.model_args
    if not is_image_text(vars(args or build_args(config.model))["model_type"]):
        return False
    from torchtitan_like.models.transformers.images.processor import reads_images

    return reads_images(config)


def args_for_tokenizer(model: Model, ids: Mapping[str, int | None], vocab_size: int) -> dict[str, Any]:
    """`model.args` of a run from scratch, with the token ids of its tokenizer in the place of the file's.

    The row of `pad_token_id` is never trained, so it must be no token that the data has.
    """
    args = build_args(model)
    args.vocab_size = args.vocab_size or vocab_size
    file, config = json.loads(args.config_json), read_config(args.text()).get_text_config(decoder=True)
    own = model.args.get("text_config", {}) if "text_config" in file else model.args
    wanted = {**ids, "pad": None if ids["pad"] in (ids["bos"], ids["eos"]) else ids["pad"]}
    changes: dict[str, Any] = {}
    for kind, id in wanted.items():
        given = getattr(config, key := f"{kind}_token_id", None)
        is_spare = kind == "pad" and given is not None and given >= vocab_size
        if (
            key not in own
            and given is not None
            and not is_spare
            and id not in (given if isinstance(given, list) else [given])
        ):
            changes[key] = "none" if id is None else id

    def with_changes() -> dict[str, Any]:
        return model.args | ({"text_config": {**own, **changes}} if "text_config" in file and changes else changes)

    if changes.get("pad_token_id") == "none":
        try:
            trial = build_args(model.model_copy(update={"args": with_changes()}))
            trial.vocab_size = args.vocab_size
            survey_of(trial.text())
        except ConfigError:
            del changes["pad_token_id"]
            notice(
                f"This model needs a pad_token_id, so the id {config.pad_token_id} is taken for padding and is not "
                "trained. Give the tokenizer a pad_token of its own."
            )
    return with_changes()


def _path_to(file: Mapping[str, Any], key: str) -> str:
    return f"text_config.{key}" if isinstance(file.get("text_config"), dict) else key


def _read_flavor(flavor: str | None) -> str:
    if flavor is None:
        raise ConfigError(
            f'model.name = "transformers" needs model.flavor, a folder or a hub id with a {CONFIG}, or else '
            "checkpoint.initial_load_in_hf"
        )
    try:
        table = ModelFiles(flavor.removesuffix(CONFIG) or ".").read_json(CONFIG, required=True)
        check_type(table)
    except ConfigError as error:
        raise ConfigError(f"model.flavor: {error}") from None
    return json.dumps(table)


def _vocabulary(config: Any) -> int:
    return getattr(config.get_text_config(decoder=True), "vocab_size", 0)


def _merged(table: Mapping[str, Any], changes: Mapping[str, Any], known: Mapping[str, Any], at: str) -> dict[str, Any]:
    """`known` has every field of the config class, with the value that the file gives it."""
    merged, known = dict(table), cleaned({**table, **known})
    for key, value in changes.items():
        if key not in known and at.endswith(("args", "config")):
            hint = did_you_mean(key, known)
            if key in (known.get("text_config") or ()) or (key == "rope_theta" and "text_config" in known):
                hint = f"; set {at}.text_config.{key} instead"
            elif key in (known.get("rope_parameters") or ()):
                hint = f"; set {at}.rope_parameters.{key} = {value} instead"
            raise ConfigError(f"{at}.{key} is not a field of this model's config{hint}")
        current = known.get(key)
        if isinstance(value, Mapping) and isinstance(current, dict):
            value = _merged(table.get(key) or current, value, current, f"{at}.{key}")
        elif type(value) is int and type(current) is float:
            value = float(value)
        elif isinstance(value, str) and value.lower() == "none" and not isinstance(current, str):  # TOML has no null.
            value = None
        merged[key] = value
    return merged


def _fitted(table: dict[str, Any], file: Mapping[str, Any]) -> dict[str, Any]:
    """With another number of layers, the file's lists that have an entry for each are cut, or repeated."""
    before, now = next(((file[key], table[key]) for key in _DEPTHS if key in file), (0, 0))
    fitted = dict(table)
    for key, value in table.items():
        if isinstance(value, dict) and isinstance(file.get(key), dict):
            fitted[key] = _fitted(value, file[key])
        elif isinstance(value, list) and "layer" in key and value == file.get(key) and len(value) == before:
            fitted[key] = [value[index % before] for index in range(now)] if before and type(now) is int else value
    return fitted


def _check_effects(config: Any, table: dict[str, Any], file: Mapping[str, Any]) -> None:
    """A config class may let another key overrule one, without a word."""
    for key in [key for key, value in table.items() if value != file.get(key) and value != getattr(config, key, None)]:
        without = {name: value for name, value in table.items() if name != key} | {
            k: file[k] for k in file.keys() & {key}
        }
        try:
            is_idle = read_config(json.dumps(_fitted(without, file))).to_dict() == config.to_dict()
        except ConfigError:
            continue
        if is_idle and not isinstance(table[key], dict):
            raise ConfigError(f"model.args.{key} has no effect, since {config.model_type} derives it from other keys")


def _rates(changes: Mapping[str, Any]) -> Iterator[str]:
    for key, value in changes.items():
        if isinstance(value, Mapping):
            yield from _rates(value)
        elif _RANDOM.search(key) and isinstance(value, float) and value > 0:
            yield key
