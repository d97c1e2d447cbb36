"""`TableAdapter`: a model's tensors and shape in the terms of `transformers`, and back, from a few tables."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered

OWN_MODEL_TYPE, OWN_FORMAT_VERSION = "torchtitan_like", 1
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")

DECODER_NAMES = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "layers.{}.attention_norm.weight": "model.layers.{}.input_layernorm.weight",
    "layers.{}.attention.wq.weight": "model.layers.{}.self_attn.q_proj.weight",
    "layers.{}.attention.wk.weight": "model.layers.{}.self_attn.k_proj.weight",
    "layers.{}.attention.wv.weight": "model.layers.{}.self_attn.v_proj.weight",
    "layers.{}.attention.wo.weight": "model.layers.{}.self_attn.o_proj.weight",
    "layers.{}.ffn_norm.weight": "model.layers.{}.post_attention_layernorm.weight",
    "layers.{}.feed_forward.w1.weight": "model.layers.{}.mlp.gate_proj.weight",
    "layers.{}.feed_forward.w2.weight": "model.layers.{}.mlp.down_proj.weight",
    "layers.{}.feed_forward.w3.weight": "model.layers.{}.mlp.up_proj.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
DECODER_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
DECODER_FIXED = {"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0.0}
_ALWAYS_FIXED = {
    "quantization_config": None,
    "partial_rotary_factor": 1.0,
    "is_causal": True,
    "original_max_position_embeddings": None,
}


class TableAdapter:
    """The base of a `state_dict_adapter`, which converts a model to and from `transformers` by tables.

    For a setting that no table can express, extend its methods `args_from_hf` and `hf_config`.
    """

    model_cls: ClassVar[type]
    """Your model's class. A spec with any other class is exported with its own code instead."""
    architectures: ClassVar[dict[str, str]]
    """Each `model_type` of `transformers`, with the name of its causal class. With several, override `model_type()`."""
    names: ClassVar[dict[str, str]] = DECODER_NAMES
    """The name of each weight in `transformers`, by ours. `{}` stands for a layer's number. The default is Llama's.

    A further `{}` in their name counts along our first dimension, as for experts. If several of our weights are one
    tensor there, define `pack` and `unpack` to convert them.
    """
    settings: ClassVar[dict[str, str]] = DECODER_SETTINGS
    """The key of config.json for each of the model's args."""
    defaults: ClassVar[dict[str, Any]] = {}
    """What `transformers` assumes for a key of `settings` that is absent or null. Other keys are required."""
    fixed: ClassVar[dict[str, Any]] = DECODER_FIXED
    """Keys of config.json of which the model implements only one value. An import with another value is refused."""
    rope_scalings: ClassVar[dict[str, type]] = {}
    """Each `rope_type` that the `rope_scaling` arg can hold, as a dataclass whose fields have their names."""

    def __init__(self, model_args: Any, hf_assets_path: str | None = None) -> None:
        self.args = model_args

    def model_type(self) -> str:
        return next(iter(self.architectures))

    def ignores(self, hf_name: str) -> bool:
        """Whether a stored tensor is one that `transformers` leaves unread too."""
        return hf_name.endswith(".rotary_emb.inv_freq")

    def unread(self, hf_names: Collection[str]) -> set[str]:
        """Returns the stored tensors that have no place in our model, and need none."""
        return set(filter(self.ignores, hf_names))

    def together(self, name: str) -> list[str]:
        """Our weights that are stored in one tensor with this one."""
        pattern, numbers = _split(name)
        return [ours.format(*numbers) for ours in self._ours.get(self.names.get(pattern, ""), ())] or [name]

    def pack(self, hf_name: str, *ours: Tensor) -> Tensor:
        return ours[0]

    def unpack(self, hf_name: str, theirs: Tensor) -> Sequence[Tensor]:
        return [theirs]

    @cached_property
    def _ours(self) -> dict[str, list[str]]:
        """Without a `pack`, names that share one of theirs are alternatives."""
        if type(self).pack is TableAdapter.pack:
            return {}
        return {theirs: [ours for ours in self.names if self.names[ours] == theirs] for theirs in self.names.values()}

    def to_hf(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """The last step's load serves only the balancing loss. An import starts from an even one."""
        converted: dict[str, Tensor] = {}
        for name, tensor in state_dict.items():
            pattern, numbers = _split(name)
            if pattern not in self.names and name.endswith(".excess_load"):
                continue
            if pattern not in self.names:
                raise ConfigError(f"{type(self).__name__} has no Hugging Face name for {name}; add it to `names`")
            theirs, members = self.names[pattern], self.together(name)
            if theirs.count("{}") > len(numbers):
                converted |= {theirs.format(*numbers, index): part for index, part in enumerate(tensor)}
            elif not all(member in state_dict for member in members):
                raise ConfigError(f"{' and '.join(members)} are one tensor in transformers; convert them together")
            elif name == members[0]:
                converted[theirs.format(*numbers)] = self.pack(
                    theirs.format(*numbers), *map(state_dict.__getitem__, members)
                )
        return converted

    def from_hf(self, hf_state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        patterns, unread = {theirs: ours for ours, theirs in self.names.items()}, self.unread(hf_state_dict)
        converted: dict[str, Tensor] = {}
        stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for name, tensor in hf_state_dict.items():
            pattern, numbers = _split(name)
            if name in unread:
                continue
            if pattern not in patterns:
                raise ConfigError(f"{type(self).__name__} has no place for the tensor {name}")
            ours = patterns[pattern]
            if len(numbers) > ours.count("{}"):
                stacks[ours.format(*numbers)][numbers[-1]] = tensor
            else:
                converted.update(zip(self.together(ours.format(*numbers)), self.unpack(name, tensor), strict=True))
        return converted | {name: torch.stack([parts[i] for i in range(len(parts))]) for name, parts in stacks.items()}

    @classmethod
    def ties_head(cls, config: Mapping[str, Any]) -> bool:
        return bool(config.get("tie_word_embeddings", cls.defaults.get("tie_word_embeddings")))

    @classmethod
    def args_from_tensors(cls, args: Mapping[str, Any], hf_names: Callable[[], list[str]]) -> dict[str, Any]:
        """Beside those of `args_from_hf`, the args that only the names of the stored tensors show."""
        return {}

    @classmethod
    def args_from_hf(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """A config.json as `[model.args]`. What we do not implement is a `ConfigError` that starts with its key."""
        if config.get("model_type") not in list(cls.architectures):
            raise ConfigError(
                f"model_type = {json.dumps(config.get('model_type'))} is not {' or '.join(cls.architectures)}; "
                'set model.name = "transformers", which takes any family, or the spec of that one'
            )
        given = cls.defaults | {key: value for key, value in config.items() if value is not None}
        for key, only in (_ALWAYS_FIXED | cls.fixed).items():
            require(key, given.get(key, only), only)
        if missing := [key for key in cls.settings.values() if key not in given]:
            raise ConfigError(f"{missing[0]} is missing")
        return {ours: given[theirs] for ours, theirs in cls.settings.items()} | cls._rope_args(given)

    def hf_config(self) -> dict[str, Any]:
        """The model's part of config.json. A `ConfigError` says that `transformers` cannot express these args."""
        model_type = self.model_type()
        config: dict[str, Any] = {"model_type": model_type, "architectures": [self.architectures[model_type]]}
        config |= {key: value for key, value in self.fixed.items() if value is not None}
        config |= {theirs: getattr(self.args, ours) for ours, theirs in self.settings.items()}
        config["rope_theta"] = self.args.rope_theta  # The spelling that both transformers 4 and 5 read.
        if (padding := getattr(self.args, "pad_token_id", None)) is not None and padding < self.args.vocab_size:
            config["pad_token_id"] = padding
        if scaling := getattr(self.args, "rope_scaling", None):
            kinds = {kind: name for name, kind in self.rope_scalings.items()}
            if type(scaling) not in kinds:
                raise ConfigError(f"rope_scaling is a {type(scaling).__name__}")
            fields = {key: value for key, value in dataclasses.asdict(scaling).items() if value is not None}
            # To us and to transformers, YaRN's 0 means unset. vLLM would compute with it.
            fields = {key: value for key, value in fields.items() if value or not key.startswith("mscale")}
            config["rope_scaling"] = {"rope_type": kinds[type(scaling)], **fields}
        return config

    def imported_config(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        """The config.json of the model that the run imported, with what the run changed."""
        own, config = self.hf_config(), {key: value for key, value in theirs.items() if key != "quantization_config"}
        if own["model_type"] != theirs["model_type"] or differing_args(self.args, self.args_from_hf(theirs)):
            respelled = ("rope_parameters", "rope_scaling", "layer_types", "num_local_experts")
            return {key: value for key, value in config.items() if key not in respelled} | own
        sizes = {key: own[key] for key in self.settings.values() if config.get(key) is not None and key in own}
        experts = {key: own[key] for key in own.keys() & {"num_experts"}}  # transformers 4 reads no other spelling.
        return config | sizes | experts | earlier_rope_keys(config)

    def copies(self) -> dict[str, str]:
        """Tensors that a published model stores a second time: their names there, and ours."""
        return {}

    @classmethod
    def _rope_args(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """transformers 5 has `rope_parameters`; before it, there were `rope_theta` and `rope_scaling`."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        if not isinstance(config.get(key, {}), dict):
            raise ConfigError(f"{key} is not an object")
        rope = {name: value for name, value in config.get(key, {}).items() if value is not None}
        args = {"rope_theta": rope.pop("rope_theta", config.get("rope_theta", 10_000.0))}
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        require(f"{key}.rope_type", kind, "default", *cls.rope_scalings)
        require(f"{key}.partial_rotary_factor", rope.pop("partial_rotary_factor", 1.0), 1.0)
        if kind == "default":
            return args | ({"rope_scaling": "none"} if cls.rope_scalings else {})  # TOML has no null.
        rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
        for name in ("factor", "original_max_position_embeddings"):
            if rope.get(name) is None:
                raise ConfigError(f"{key}.{name} is missing")
        known = {field.name for field in dataclasses.fields(cls.rope_scalings[kind])}
        for name in rope.keys() - known:
            require(f"{key}.{name}", rope[name], None)
        return args | {"rope_scaling": ({"rope_type": kind} if "rope_type" in known else {}) | rope}


class OwnCodeAdapter:
    """For a model that travels with its code. It keeps its names, inside a wrapper that holds it as `model`."""

    def __init__(self, model_args: Any, hf_assets_path: str | None = None) -> None:
        self.args = model_args

    def to_hf(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"model.{name}": tensor for name, tensor in state_dict.items()}

    def from_hf(self, hf_state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name.removeprefix("model."): tensor for name, tensor in hf_state_dict.items()}

    @staticmethod
    def args_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
        if (version := config.get("format_version")) != OWN_FORMAT_VERSION:
            raise ConfigError(f"format_version = {version}, and this release reads {OWN_FORMAT_VERSION}; upgrade it")
        if not isinstance(config.get("model_args"), dict):
            raise ConfigError("model_args is missing")
        return _without_nulls(config["model_args"])


def earlier_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers 4 needs beside `rope_parameters`, which it passes over without an error."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope or config.get("rope_scaling"):
        return {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {key: value for key, value in rope.items() if key not in keys}
    return keys


def differing_args(model_args: Any, imported: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns our value and theirs, by name. A 0 of theirs leaves a size open, and the tensors then check it."""
    own = model_args.get if isinstance(model_args, Mapping) else lambda name: getattr(model_args, name, None)
    pairs = {name: (own(name), value) for name, value in imported.items() if type(value) is not int or value}
    return {name: pair for name, pair in pairs.items() if not _agrees(*pair)}


def _agrees(ours: Any, theirs: Any) -> bool:
    if dataclasses.is_dataclass(ours) and isinstance(theirs, dict):
        defaults = {each.name: each.default for each in dataclasses.fields(ours) if each.default is not None}
        wanted = {name: value for name, value in (defaults | theirs).items() if value is not dataclasses.MISSING}
        return all(_agrees(getattr(ours, name, None), value) for name, value in wanted.items())
    return theirs == ("none" if ours is None else list(ours) if isinstance(ours, tuple) else ours)


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else "none" if value is None else value
        for name, value in table.items()
    }


def exported_weights(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each stored weight with all of its names, but for what plugins added and the model's `skip_parameters` match."""
    added = {part.get_parameter(name) for part in model.modules() for name in offered(part, "added_parameters", ())}
    skipped = getattr(model, "skip_parameters", ())
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight not in added and not any(fnmatchcase(name, pattern) for pattern in skipped):
            names.setdefault(weight, []).append(name)
    return names


def weights_matching(model: nn.Module, patterns: Collection[str]) -> set[str]:
    """All names of the weights of which one name has a pattern as a run of whole levels, such as `layers.*.wq`."""
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.state_dict(keep_vars=True).items() if patterns else ():
        names.setdefault(weight, []).append(name)
    found = (tied for tied in names.values() if any(fnmatchcase(f".{n}.", f"*.{p}.*") for n in tied for p in patterns))
    return {name for tied in found for name in tied}


def vocabulary_dim(stored: Sequence[int], wanted: Sequence[int], sizes: tuple[Any, Any]) -> int | None:
    """The one dimension in which two shapes differ, if there they have the `sizes` of two vocabularies."""
    pairs = list(zip(stored, wanted, strict=True)) if len(stored) == len(wanted) else []
    differing = [dim for dim, (one, other) in enumerate(pairs) if one != other]
    return differing[0] if len(differing) == 1 and pairs[differing[0]] == sizes else None


def resized(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the weight for another vocabulary. A new row is the others' mean, as in `resize_token_embeddings`."""
    for dim, (size, wanted) in enumerate(zip(weight.shape, shape, strict=True)):
        if size < wanted:
            is_float = weight.is_floating_point()
            row = weight.mean(dim, keepdim=True, dtype=torch.float32) if is_float else weight.narrow(dim, 0, 1)
            weight = torch.cat([weight, row.to(weight.dtype).repeat_interleave(wanted - size, dim)], dim)
        weight = weight.narrow(dim, 0, wanted)
    return weight


def stored_with(adapter: Any, name: str) -> list[str]:
    """`TableAdapter.together`, for an adapter of any kind."""
    return adapter.together(name) if isinstance(adapter, TableAdapter) else [name]


def in_layers(names: Mapping[str, str]) -> dict[str, str]:
    """Entries for `names`, from those within a layer."""
    return {f"layers.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in names.items()}


def layer_pattern(config: Mapping[str, Any], types: Mapping[str, str], default: str) -> str:
    """The shortest run of the letters of `types` that repeats to give the `layer_types` of a config.json."""
    if (given := config.get("layer_types")) is None:
        return default
    if not isinstance(given, list) or not given or len(given) != config.get("num_hidden_layers"):
        raise ConfigError("layer_types must be a list with one entry for each of num_hidden_layers")
    for kind in given:
        require("layer_types", kind, *types.values())
    whole = "".join(next(letter for letter in types if types[letter] == kind) for kind in given)
    return next(whole[:size] for size in range(1, len(whole) + 1) if whole.startswith(whole[size:]))


def require(key: str, value: Any, *implemented: Any) -> None:
    """Refuse a value in config.json that is none of those we implement."""
    if value not in implemented:
        only = " or ".join(map(json.dumps, implemented))
        raise ConfigError(f"{key} = {json.dumps(value):.200} is not implemented, only {only}")


def _split(name: str) -> tuple[str, list[int]]:
    return _NUMBER.sub("{}", name), [int(number) for number in _NUMBER.findall(name)]
