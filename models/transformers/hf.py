"""Import and export through the library's own conversions, between the names that it holds and those that it stores."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.matching import role_of
from torchtitan_like.hub.names import text_part
from torchtitan_like.models.transformers.args import TransformersArgs, args_for_tokenizer
from torchtitan_like.models.transformers.library import (
    as_plain_linears,
    build,
    check_type,
    cleaned,
    for_both_versions,
    read_config,
    refusing,
)
from torchtitan_like.models.transformers.survey import image_survey, survey_of
from torchtitan_like.models.transformers.wrapper import our_name

_OF_TEXT_PART = re.compile(r"\b(text_model|language_model)\.")  # Not every causal class finds itself in its composite.
# peft refuses these, since the library's fused kernels read their weights without calling them.
_NOT_FOR_PEFT = {"falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h"}, ("out_proj",)


class TransformersAdapter:
    keeps_missing_buffers = True
    """As the library does with files that are older than a buffer."""

    def __init__(self, model_args: TransformersArgs, hf_assets_path: str | None = None) -> None:
        self.text = model_args.text()
        with torch.device("meta"):
            self.model = cast(Any, build(self.text))
        self.held = self.model.state_dict()
        self.theirs = {our_name(name): name for name in self.held}
        self.transposed, self._alone = set(as_plain_linears(self.model)), dict[Any, bool]()
        limit = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.defaults = {"max_position_embeddings": limit}
        conversions = get_model_conversion_mapping(self.model, add_legacy=False)  # It would look them up each time.
        self.model._weight_conversions = [each for each in conversions if not isinstance(each, loading.PrefixChange)]

    @staticmethod
    def args_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
        check_type(config)
        text = json.dumps(cleaned(config), sort_keys=True)
        return {"config_json": text, "vocab_size": read_config(text).get_text_config(decoder=True).vocab_size}

    @staticmethod
    def settings_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
        return {key: "none" if value is None else value for key, value in cleaned(config).items()}

    @staticmethod
    def ties_head(config: Mapping[str, Any]) -> bool:
        """Some classes do not, whatever their config says."""
        check_type(config)
        with torch.device("meta"):
            model: Any = build(json.dumps(cleaned(config), sort_keys=True))
        return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight

    args_for_tokenizer = staticmethod(args_for_tokenizer)

    def hf_config(self) -> dict[str, Any]:
        """Of a model from scratch. It has the file's dropout rates, which training took for 0."""
        config, given = read_config(self.text), json.loads(self.text)
        if type(config) is not type(self.model.config) and type(self.model.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            config, given = config.get_text_config(decoder=True), text_part(given)
        table = json.loads(config.to_json_string())
        version = {"transformers_version": table["transformers_version"]}
        return for_both_versions(cleaned(table), given) | version | {"architectures": [type(self.model).__name__]}

    def imported_config(self, theirs: dict[str, Any]) -> dict[str, Any]:
        """The config.json of the model that the run imported, with what the run changed."""
        theirs = {key: value for key, value in theirs.items() if key != "quantization_config"}
        return for_both_versions(_updated(theirs, cleaned(theirs), cleaned(json.loads(self.text))), {})

    def unadaptable(self) -> dict[str, str]:
        """The linears on which LoRA would do nothing, or which `peft` refuses, with the reason."""
        seen = image_survey(self.text)
        idle = (name for name in survey_of(self.text).idle_linears if not (seen and seen.trains_linear(name)))
        found = dict.fromkeys(map(our_name, idle), "is no plain linear that the run trains")
        if self.model.config.model_type in _NOT_FOR_PEFT[0]:
            names = (our_name(name) for name, _ in self.model.named_modules() if name.endswith(_NOT_FOR_PEFT[1]))
            found |= dict.fromkeys(names, "is one that peft does not adapt in this family")
        for name in (name for name in self.held if name.endswith(".weight")):
            # peft takes an adapter's names for stored ones, and some renamings also match what they have made.
            renamed = loading.rename_source_key(name, self._transforms[0], [])[0]
            if renamed not in self.held and not name.endswith(renamed):
                found[our_name(name).removesuffix(".weight")] = "is one whose adapter peft loses as it loads"
        return found

    def _as_held(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        held = ((self.theirs[name], tensor) for name, tensor in state_dict.items())
        return {name: tensor.T.contiguous() if name in self.transposed else tensor for name, tensor in held}

    def to_hf(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `save_pretrained` stores each. One that it would join with others keeps its name, which loads too."""
        converted: dict[str, Tensor] = {}
        for name, tensor in self._as_held(state_dict).items():
            is_alone = self._converts_alone(name)
            converted |= loading.revert_weight_conversion(self.model, {name: tensor}) if is_alone else {name: tensor}
        return {name: tensor.contiguous() for name, tensor in converted.items()}

    def to_stored(self, state_dict: dict[str, Tensor], hf_names: Collection[str]) -> dict[str, Tensor]:
        """The weights that `spellings` finds in some stored tensors, as those tensors."""
        held, targets = self._as_held(state_dict), self._targets(hf_names)
        if all(pattern is None for _, _, pattern in targets):
            return {name: held[target] if len(held) > 1 else next(iter(held.values())) for name, target, _ in targets}
        reverted = loading.revert_weight_conversion(self.model, held)
        # The two sets of names may differ in a prefix, but each goes through the same pattern, in the same order.
        wanted, made = (sorted(each, key=lambda x: x[2] or "") for each in (targets, self._targets(reverted)))
        if [pattern for _, _, pattern in wanted] != [pattern for _, _, pattern in made]:
            raise ConfigError(f"transformers reads {wanted[0][0]}, but cannot write it")
        return {name: reverted[theirs].contiguous() for (name, _, _), (theirs, _, _) in zip(wanted, made, strict=True)}

    def to_modules(
        self, theirs: Mapping[str, Any], hf_names: Collection[str]
    ) -> list[Callable[..., dict[str, Tensor]]]:
        """What names our weights as the causal class holds them, and as the imported class does if that differs."""
        named = getattr(transformers, str((theirs.get("architectures") or [""])[0]), None)
        if not hf_names or "text_config" not in theirs or named in (None, type(self.model)):
            return [self._as_held]
        other = copy.copy(self)
        with torch.device("meta"), refusing(f"transformers cannot build a {named.__name__}"):
            other.model = named(read_config(self.text))
        other.held = other.model.state_dict()
        vars(other).pop("_transforms", None)
        renamed = {one[1]: two[1] for one, two in zip(self._targets(hf_names), other._targets(hf_names), strict=True)}
        return [self._as_held, lambda ours: {renamed.get(name, name): x for name, x in self._as_held(ours).items()}]

    def _converts_alone(self, name: str) -> bool:
        """Tried once for all layers, since a stack of experts may become hundreds of tensors."""
        shape = self.held[name].shape
        if (kind := (role_of(name), shape)) not in self._alone:
            self._alone[kind] = False
            with suppress(Exception):
                back = self._converted(loading.revert_weight_conversion(self.model, {name: self.held[name]}))
                self._alone[kind] = {key: tensor.shape for key, tensor in back.items()} == {name: shape}
        return self._alone[kind]

    def from_hf(self, hf_state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        converted = self._converted(hf_state_dict)
        return {our_name(name): x.T if name in self.transposed else x for name, x in converted.items()}

    def spellings(self, stored: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        """The library reads several. For each of our weights, the stored tensors that make it, rightly shaped."""
        groups, found = defaultdict[str, dict[str, Tensor]](dict), {}
        for name, target, _ in self._targets(stored):
            groups[target][name] = stored[name]
        for group in groups.values():
            with suppress(Exception):  # A part is missing or misshapen, which the check of `to_hf`'s names will say.
                for name, tensor in self._converted(group).items():
                    if tensor.shape == self.held[name].shape:
                        found[our_name(name)] = group
                    elif name in self.held and any(tensor is given for given in group.values()):
                        found[our_name(name)] = dict.fromkeys(group, self.held[name])
        return found

    def unread(self, hf_names: Collection[str]) -> set[str]:
        """Those that the library passes over without a warning."""
        ignored = [*(self.model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", "position_ids$"]
        is_ignored = re.compile("|".join(ignored)).search
        return {name for name, target, _ in self._targets(hf_names) if is_ignored(name) or is_ignored(target)}

    @cached_property
    def _transforms(self) -> tuple[list[Any], list[Any]]:
        found = get_model_conversion_mapping(self.model)
        renamings = [each for each in found if isinstance(each, loading.WeightRenaming)]
        return renamings, [each for each in found if isinstance(each, loading.WeightConverter)]

    def _targets(self, hf_names: Collection[str]) -> list[tuple[str, str, str | None]]:
        """Each stored name, the first held name that it goes into, and the pattern of a converter on the way."""
        prefix, targets = self.model.base_model_prefix, []
        for name in sorted(hf_names, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, *self._transforms, prefix, self.held)
            if target not in self.held and (inner := _OF_TEXT_PART.sub("", name, 1)) != name:
                renamed = loading.rename_source_key(inner, *self._transforms, prefix, self.held)
                target, pattern = renamed if renamed[0] in self.held else (target, pattern)
            targets.append(
                (name, name, None) if target not in self.held and name in self.held else (name, target, pattern)
            )
        return targets

    def _converted(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converters = {pattern: each for each in self._transforms[1] for pattern in each.source_patterns}
        converted, pending = {}, dict[str, Any]()
        for name, target, pattern in self._targets(stored):
            if pattern is None:
                converted[target] = stored[name]
            else:
                converter = pending.get(target) or pending.setdefault(target, copy.deepcopy(converters[pattern]))
                converter.add_tensor(target, name, pattern, stored[name])
        for target, converter in pending.items():
            results = converter.convert(target, model=self.model, config=self.model.config)
            converted |= {name: x[0] if isinstance(x, list) else x for name, x in results.items()}
        return converted


def _updated(theirs: dict[str, Any], before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json with the changes from `before` to `now`, both of which lack some of its keys."""
    table = {key: value for key, value in theirs.items() if key in now or key not in before}
    for key, value in now.items():
        if all(isinstance(each, dict) for each in (value, before.get(key))):
            table[key] = _updated(theirs[key], before[key], value)
        elif key not in before or value != before[key]:
            table[key] = value
    return table
