"""Import and export through the library's own conversions, between the names that it holds and those that it stores."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchtitan_like.models.transformers.args import TransformersArgs
from torchtitan_like.models.transformers.library import as_plain_linears, build, check_type, cleaned, read_config
from torchtitan_like.models.transformers.wrapper import our_name


class TransformersAdapter:
    def __init__(self, model_args: TransformersArgs, hf_assets_path: str | None = None) -> None:
        self.text = model_args.text()
        with torch.device("meta"):
            self.model: Any = build(self.text)
        self.held = self.model.state_dict()
        self.theirs = {our_name(name): name for name in self.held}
        self.transposed = set(as_plain_linears(self.model))

    @staticmethod
    def args_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
        check_type(config)
        text = json.dumps(cleaned(config), sort_keys=True)
        return {"config_json": text, "vocab_size": read_config(text).get_text_config(decoder=True).vocab_size}

    @staticmethod
    def settings_from_hf(config: Mapping[str, Any]) -> dict[str, Any]:
        return {key: "none" if value is None else value for key, value in cleaned(config).items()}

    def hf_config(self) -> dict[str, Any]:
        """With the file's dropout rates, which training took for 0."""
        config = read_config(self.text)
        if type(config) is not type(self.model.config) and type(self.model.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            config = config.get_text_config(decoder=True)
        table = json.loads(config.to_json_string())
        version = {"transformers_version": table["transformers_version"]}
        return cleaned(table) | version | {"architectures": [type(self.model).__name__]}

    def to_hf(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `save_pretrained` stores each. One that it would join with others keeps its name, which loads too."""
        converted: dict[str, Tensor] = {}
        for name, tensor in ((self.theirs[name], tensor) for name, tensor in state_dict.items()):
            tensor = tensor.T if name in self.transposed else tensor
            is_alone = self._converts_alone(name)
            converted |= loading.revert_weight_conversion(self.model, {name: tensor}) if is_alone else {name: tensor}
        return {name: tensor.contiguous() for name, tensor in converted.items()}

    def _converts_alone(self, name: str) -> bool:
        try:
            back = self._converted(loading.revert_weight_conversion(self.model, {name: self.held[name]}))
        except Exception:
            return False
        return {key: tensor.shape for key, tensor in back.items()} == {name: self.held[name].shape}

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
                    elif any(tensor is given for given in group.values()):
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
