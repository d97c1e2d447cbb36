"""An export's tensors and settings. Those of an imported model stay as they came, unless the run changed them."""

import copy
import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint.manifest import DTYPES
from torchtitan_like.config import JobConfig
from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data.encoding.tokenizer import token_ids
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.matching import Parts, spellings_of
from torchtitan_like.hub.names import CONFIG, text_part
from torchtitan_like.hub.origin import LENGTH_KEYS, ModelOrigin
from torchtitan_like.model.adapter import OWN_MODEL_TYPE, exported_weights, stored_with
from torchtitan_like.parallel.casts import float32_weights

_NO_CHANGE = 1e-7  # Below any step that is meant to train.
_NAMES_TOKENS = ("_token_id", "_token_ids", "_ids", "suppress_tokens", "sequence_bias")


class WholeModel(Protocol):
    """A run's unsplit model: before it starts, in the trainer, or from a checkpoint."""

    @property
    def config(self) -> JobConfig: ...
    @property
    def spec(self) -> Any: ...
    @property
    def tokenizer(self) -> Any: ...
    @property
    def model_args(self) -> Any: ...
    @property
    def blueprint(self) -> nn.Module: ...


@dataclass
class Form:
    """The class as which a model is exported."""

    adapter: Any
    config: dict[str, Any]
    is_as_imported: bool = False
    """Whether it has the names, the dtypes and the other parts of the model that the run imported."""


def known_form(model: WholeModel, origin: ModelOrigin) -> Form | None:
    """Return the `transformers` class that computes this model, if there is one."""
    build, assets = model.spec.state_dict_adapter, model.config.model.hf_assets_path
    if build is None or getattr(build, "model_cls", model.spec.model_cls) is not model.spec.model_cls:
        return None
    adapter: Any = build(model.model_args, assets)
    is_imported = bool(origin.tensors) and origin.config.get("model_type") != OWN_MODEL_TYPE
    if not hasattr(adapter, "hf_config"):  # torchtitan's kind, whose config.json is among the model's assets.
        given = ModelFiles(assets).read_json(CONFIG) if assets and os.path.isdir(assets) else None
        return Form(adapter, given) if given else None
    try:
        if is_imported and hasattr(adapter, "imported_config"):
            return Form(adapter, adapter.imported_config(copy.deepcopy(origin.config)), is_as_imported=True)
        return Form(adapter, adapter.hf_config())
    except ConfigError as error:
        notice(f"transformers cannot express this model: {error}.")
        return None


class Tensors:
    """The tensors of an export, in groups that are made of the same weights."""

    def __init__(self, blueprint: nn.Module, form: Form, origin: ModelOrigin, dtype: str | None) -> None:
        """Without a `dtype`, an imported tensor has its own, and any other float32."""
        self.adapter, self.stored = form.adapter, origin.tensors if form.is_as_imported else {}
        sizes = Counter[torch.dtype]()
        for kind, shape in origin.tensors.values():
            sizes[DTYPES[kind]] += torch.Size(shape).numel() if DTYPES[kind].is_floating_point else 0
        self._usual = max(sizes, key=sizes.__getitem__) if self.stored else torch.float32
        self.dtype: torch.dtype = getattr(torch, dtype) if dtype else self._usual
        weights, self._wide = exported_weights(blueprint), float32_weights(blueprint)
        self._first = {name: names[0] for names in weights.values() for name in names}
        self._members, self.planned = dict[str, list[str]](), dict[str, Parts]()
        """By the first weight of each group: its weights, and its tensors on the meta device."""

        spellings = spellings_of(self.adapter, blueprint, {name: shape for name, (_, shape) in self.stored.items()})
        leaders: dict[tuple[str, ...], str] = {}
        for weight, names in weights.items():
            for name in [name for name in names if spellings[name].keys() & self.stored.keys()] or names[:1]:
                leader = leaders.setdefault(tuple(spellings[name]), name)
                self._members.setdefault(leader, []).append(name)
                if leader == name and spellings[name]:
                    self.planned[name] = {key: self._typed(key, x, weight) for key, x in spellings[name].items()}
        copies: dict[str, str] = getattr(self.adapter, "copies", dict)()
        self._copies = {key: name for key, name in copies.items() if key in self.stored or not self.stored}
        for key, name in self._copies.items():
            self.planned[key] = {key: self._typed(key, weight := blueprint.get_parameter(name), weight)}
        self.carried = dict.fromkeys(name for name in origin.carried if self.stored and name not in self._copies)
        for name in self.carried:
            self.planned[name] = {name: self._typed(name, torch.empty(self.stored[name][1], device="meta"), None)}

    def _typed(self, name: str, part: Tensor, weight: Tensor | None) -> Tensor:
        """Plan a tensor with its exported dtype. Buffers, and what the model keeps in float32, are not narrowed."""
        if name in self.stored:
            own = DTYPES[self.stored[name][0]]
            dtype = self.dtype if own == self._usual else own
        elif isinstance(weight, nn.Parameter) and part.is_floating_point():
            dtype = torch.float32 if weight in self._wide else self.dtype
        else:
            dtype = part.dtype
        return torch.empty(part.shape, dtype=dtype, device="meta")

    def widen(self, read: Callable[[str], Tensor]) -> int:
        """Plan float32 for the tensors whose imported dtype would round what was trained. Returns their number."""
        count = 0
        for leader, planned in self.planned.items():
            narrow = [name for name, part in planned.items() if part.is_floating_point() and part.element_size() < 4]
            if not narrow or leader in self.carried:
                continue
            parts = self.convert(leader, read)
            for name in narrow:
                rounded = parts[name].to(planned[name].dtype).to(parts[name].dtype)
                if not torch.allclose(rounded, parts[name], rtol=0, atol=_NO_CHANGE):
                    planned[name], count = planned[name].float(), count + 1
        return count

    def convert(self, leader: str, read: Callable[[str], Tensor]) -> Parts:
        """Compute one group of `planned` that is not `carried`. `read` gives a weight by its first name."""
        if leader in self._copies:
            return {leader: read(self._first[self._copies[leader]])}
        members = dict.fromkeys([*stored_with(self.adapter, leader), *self._members[leader]])
        ours = {name: read(self._first[name]) for name in members}
        if hasattr(self.adapter, "to_stored"):
            return self.adapter.to_stored(ours, self.planned[leader])
        return self.adapter.to_hf(ours)


def settings_of(
    model: WholeModel, form: Form, origin: ModelOrigin, dtype: torch.dtype | None, length: int
) -> tuple[Any, Any]:
    """Return config.json and generation_config.json. `length` is the longest trained, and no `dtype` leaves it."""
    config, generation = copy.deepcopy(form.config), generation_settings(model, origin)
    tables = [config, *(value for key, value in config.items() if isinstance(value, dict) and key.endswith("config"))]
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        for table in tables:
            keys = table.keys() & {"dtype", "torch_dtype"} or ({"dtype", "torch_dtype"} if table is config else ())
            table |= dict.fromkeys(sorted(keys), name)
    if form.is_as_imported:
        changed = _changed_ids(model, origin)
        for table in (config, text_part(config)):
            table |= {key: id for key, id in changed.items() if key in table or table is text_part(config)}
    elif "transformers_version" not in config:  # The library's own config has them, and a model may compute with them.
        ids = token_ids(model.tokenizer)
        config = {f"{kind}_token_id": id for kind, id in ids.items() if id is not None or kind != "pad"} | config
    before, now = _follow_length(text_part(config), form, origin, max(length, origin.length))
    if before and before != now and generation.get("max_length") == before:
        generation["max_length"] = now
    return config, generation | ({"use_cache": False} if config.get("model_type") == OWN_MODEL_TYPE else {})


def _changed_ids(model: WholeModel, origin: ModelOrigin) -> dict[str, int | None]:
    ids = token_ids(model.tokenizer) if model.tokenizer is not None and origin.tokenizer != "same" else {}
    is_other = origin.tokenizer == "other"
    return {f"{kind}_token_id": id for kind, id in ids.items() if is_other or id != origin.token_ids.get(kind)}


def generation_settings(model: WholeModel, origin: ModelOrigin) -> dict[str, Any]:
    """Return generation_config.json, with the ids at which `generate` starts and stops."""
    ids = {f"{kind}_token_id": id for kind, id in token_ids(model.tokenizer).items()}
    stops = list(getattr(model.tokenizer, "stop_ids", None) or [ids["eos_token_id"]])
    tables = (origin.config, text_part(origin.config))
    theirs = origin.generation or {key: table[key] for table in tables for key in ids if table.get(key) is not None}
    ends = theirs.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    is_kin = origin.tokenizer in ("same", "extended") or (origin.tokenizer is None and set(ends) & set(stops))
    if is_kin and origin.config:
        changed = _changed_ids(model, origin) if origin.tokenizer else {}
        new = stops if origin.has_answers or origin.tokenizer is None or "eos_token_id" in changed else []
        settings = theirs | {key: id for key, id in changed.items() if key != "eos_token_id"}
        if set(new) <= set(ends):
            return settings
        stops = list(dict.fromkeys([*ends, *new]))
    else:
        settings = {key: value for key, value in theirs.items() if not key.endswith(_NAMES_TOKENS)} | ids
        settings["pad_token_id"] = ids["eos_token_id"] if ids["pad_token_id"] is None else ids["pad_token_id"]
    settings.pop("_from_model_config", None)  # It would let config.json overrule this file.
    return settings | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def _follow_length(
    table: dict[str, Any], form: Form, origin: ModelOrigin, length: int
) -> tuple[int | None, int | None]:
    """Raise a config's length limit to what was trained or scaled to. Return the limits before and after."""
    key = next((key for key in LENGTH_KEYS if key in table), LENGTH_KEYS[0])
    is_ours = not form.is_as_imported and "transformers_version" not in form.config
    before = table.get(key, None if is_ours else getattr(form.adapter, "defaults", {}).get(LENGTH_KEYS[0]))
    rope, earlier = _rope_of(table), _rope_of(text_part(origin.config))
    if rope.get("factor") != earlier.get("factor"):
        length = max(length, int(rope.get("factor", 0) * (rope.get("original_max_position_embeddings") or before or 0)))
    # These rules compute with the limit, so another would change the model.
    kind = rope.get("rope_type", rope.get("type"))
    is_fixed = kind in ("dynamic", "longrope", "su") or (kind == "yarn" and not rope.get("factor"))
    if (before is None and not is_ours) or (before is not None and (not 0 < before < length or is_fixed)):
        return before, before
    for each in (table.get(name) for name in ("rope_scaling", "rope_parameters") if kind in ("yarn", "llama3")):
        if isinstance(each, dict) and before:
            each.setdefault("original_max_position_embeddings", before)
    table[key] = length
    return before, length


def _rope_of(table: dict[str, Any]) -> dict[str, Any]:
    rope = table.get("rope_scaling") or table.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def rehearse(model: WholeModel, origin: ModelOrigin) -> None:
    """Plan the export of a run that has not begun, so that what would fail does so now."""
    from torchtitan_like.hub.own_code import with_own_code

    config = model.config
    if (form := known_form(model, origin)) is None:
        try:
            if is_speaker():
                with_own_code(model.spec.model_cls, model.model_args, model.blueprint, config.training.seed)
        except ConfigError as error:
            notice(f"This run will train and generate, but `export` will refuse it: {error}.")
        return
    try:
        tensors, weights = Tensors(model.blueprint, form, origin, None), model.blueprint.state_dict()
        unlike = {tuple(x.shape for x in parts.values()): name for name, parts in tensors.planned.items()}
        for name in set(unlike.values()) - set(tensors.carried):
            tensors.convert(name, lambda each: torch.empty_like(weights[each], device="meta"))
        json.dumps(settings_of(model, form, origin, tensors.dtype, config.training.lengths[-1]))
    except Exception as error:  # An adapter may be anyone's code.
        raise ConfigError(
            f"this run could not be exported ({error!s:.300}); mend {config.model.name}'s state_dict_adapter, or give "
            "the spec none, so that it is exported with its own code"
        ) from error
