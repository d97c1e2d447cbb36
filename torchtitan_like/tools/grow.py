"""A run of a larger model that computes the same function: more layers, wider feed-forward layers, or experts."""

import copy
import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint import keys
from torchtitan_like.checkpoint.capture import model_args_record
from torchtitan_like.checkpoint.record import RUN_CONFIG
from torchtitan_like.checkpoint.tensor_file import raw_bytes
from torchtitan_like.config import JobConfig, load_config, to_dict
from torchtitan_like.console import notice
from torchtitan_like.engine.model_args import resolve_model_args
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.engine.unsplit import apply_plugins
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.branches import probe_branch_ends
from torchtitan_like.model.info import ModelInfo, maskings_of, required_inputs
from torchtitan_like.model.init import initial_value
from torchtitan_like.model.names import first_names, named_weights
from torchtitan_like.model.probe_model import CPU_DEVICE
from torchtitan_like.optim.outside.instance import record_key
from torchtitan_like.plugins import Plugin, active_plugins
from torchtitan_like.tools.derived_run import appearing_whole, derived_config, require_empty, write_run

TOLERANCE = 1e-4
"""Of the logits' norm, in float32."""
_WHAT_GROWS = "grow adds layers, widens feed-forward layers, and turns dense ones into experts"
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def grow(run: str, out: Path, overrides: Sequence[str], imports: Sequence[str] | None = None) -> None:
    """`overrides` are flags for `[model.args]`. `out` appears whole or not at all."""
    require_empty(out)
    small = TrainedModel(run, imports)
    growth = Growth(small, _grown_config(small, out, overrides))
    with appearing_whole(out) as folder:
        write_run(folder, small, growth.config, growth.run(), growth.tensors())
        _require_same_function(small, TrainedModel(folder.path, small.config.job.imports))
    sizes = (sum(p.numel() for p in model.parameters()) for model in (small.blueprint, growth.large.blueprint))
    notice("Grown from {:,} to {:,} parameters.".format(*sizes))
    if not growth.keeps_optimizer:
        notice("Its weights are a merge or an average of those that were trained, so its optimizer starts anew.")
    if not small.checkpoint.run.weights_only:
        config = shlex.quote(str(out / RUN_CONFIG))
        steps = max(2 * small.step, growth.config.training.steps)
        notice(f"To go on from step {small.step}:\n  torchtitan-like train {config} --training.steps {steps}")


def _grown_config(small: TrainedModel, out: Path, overrides: Sequence[str]) -> JobConfig:
    """Plugins whose work has been merged into the weights, such as `lora` and `ema`, are left out."""
    config = derived_config(small, out, f"Grown from {small.checkpoint.location}")
    merged = [plugin for plugin in active_plugins(config) if type(plugin).final_weights is not Plugin.final_weights]
    for name in (name for plugin in merged for name in plugin.configurations):
        del config.plugins[name]
    config.model.args = small.config.model.args
    config = load_config(to_dict(config), overrides, run_code=False)
    before = fields_of(small.model_args)
    if config.model.args.get("n_experts") and before.get("n_experts") == 0 and not config.model.args.get("expert_dim"):
        config.model.args["expert_dim"] = before["ffn_dim"]  # Each expert is to be a copy of the dense layer.
    return config


class Growth:
    """Works out each tensor of the large model's checkpoint when it is asked for."""

    def __init__(self, small: TrainedModel, config: JobConfig) -> None:
        self.small, self.saved, self.config = small, small.checkpoint, config
        args = resolve_model_args(small.spec, config, small.tokenizer)
        self.large = apply_plugins(config, small.spec, small.tokenizer, args, small.unsplit.plugins)
        self.large.fill_buffers(CPU_DEVICE)
        before, after = fields_of(small.model_args), fields_of(args)
        for name in (name for name in before if name.startswith("rope_") and before[name] != after[name]):
            raise ConfigError(f"model.args.{name} would give another function; change it in the run that goes on")
        self.planned = named_weights([self.large.blueprint])
        self.sources = {name: source for name in self.planned if (source := self._source_of(name))}
        for name in sorted(small.planned.keys() - self.sources.values()):
            raise ConfigError(f"the larger model has no place for {name}; {_WHAT_GROWS}")
        if all(name in small.planned and small.planned[name].shape == x.shape for name, x in self.planned.items()):
            raise ConfigError(f"those args leave the model as large as it was; {_WHAT_GROWS}")
        # The optimizer's state belongs to the weights that were trained, and not to an average or a merge of them.
        has_others = self.saved.callback_tensor_names(keys.EVALUATION_WEIGHTS)
        self.keeps_optimizer = config.plugins == self.saved.config.plugins and not has_others

    def _source_of(self, name: str) -> str | None:
        """The weight of the small model that this one begins with. An expert begins as the dense layer."""
        dense = name.replace(".experts.", ".") + ".weight"
        source = next((each for each in (name, dense) if each in self.small.planned), None)
        if source is None:
            return None
        old, new = self.small.planned[source].shape, self.planned[name].shape
        if any(before > after for before, after in zip(reversed(old), reversed(new), strict=False)):
            raise ConfigError(f"{source} would shrink from {list(old)} to {list(new)}; {_WHAT_GROWS}")
        return source

    def run(self) -> Any:
        """The source's record of its step, schedule and data position, less the callbacks that keep tensors."""
        run = self.saved.run
        callbacks = {name: state for name, state in run.callbacks.items() if not self.saved.callback_tensor_names(name)}
        return run.model_copy(update={"model_args": model_args_record(self.large.model_args), "callbacks": callbacks})

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.planned:
            yield keys.WEIGHTS + name, self._weight(name)
        for key in self.saved.index:
            if key.startswith(keys.DATALOADER_JSON):
                yield key, self.saved.read(key)
        if self.keeps_optimizer:
            yield from self._optimizer_state()

    def _weight(self, name: str) -> Tensor:
        planned, source = self.planned[name], self.sources.get(name)
        if source and self.small.planned[source].shape == planned.shape:
            return self.small.read(source)
        if not isinstance(planned, nn.Parameter):
            return planned
        weight = initial_value(self.large.blueprint, name, self.config.training.seed, CPU_DEVICE)
        if self.large.scaling:
            self.large.scaling.scale_weights({name: weight}, self.config.training.seed, CPU_DEVICE)
        if source is None:
            return weight.zero_() if self._adds_to_the_hidden_state(name) else weight
        old = self.small.read(source)
        if old.ndim > 1:  # The old outputs take nothing from the new inputs, until training teaches them to.
            weight[..., : old.shape[-2], :] = 0
        weight[_corner(old)] = old
        return weight

    def _adds_to_the_hidden_state(self, name: str) -> bool:
        """Whether a new parameter is the last of a new block's branch, or of a new shared expert."""
        block = next((block for block in self._new_blocks if name.startswith(f"{block}.")), None)
        return name.removeprefix(f"{block}.") in self._branch_ends if block else name.endswith(".shared.w2.weight")

    @cached_property
    def _new_blocks(self) -> set[str]:
        return ModelInfo(self.large.blueprint).blocks.keys() - ModelInfo(self.small.blueprint).blocks.keys()

    @cached_property
    def _branch_ends(self) -> set[str]:
        ends, detail = probe_branch_ends(self.large.probes)
        if not ends:
            raise ConfigError(f"a new layer of this model cannot start as the identity ({detail}); keep its depth")
        return ends

    def _optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """That of each unchanged parameter, and the built-in optimizers' of each that has only become wider."""
        same = {name for name, x in self.small.planned.items() if name in self.sources and self._has_shape(name, x)}
        wider, tables = self.small.planned.keys() & self.sources.keys(), set[str]()
        for key in self.saved.names_under(keys.OPTIMIZER):
            name, _, part = key.partition("/")
            if part not in (*_MOMENTS, "step"):  # We cannot tell how such state would widen, so all of it starts anew.
                wider.discard(name)
        for key in self.saved.names_under(keys.OPTIMIZER_JSON):
            tensor = self.saved.read(keys.OPTIMIZER_JSON + key)
            members = json.loads(bytes(raw_bytes(tensor)))["members"] if "/" in key else [key]
            is_of_class = key.startswith(record_key([""]))
            if is_of_class:
                wider -= set(members)
            # An instance that couples parameters has seen none of the new ones, and would miss their state.
            if same.issuperset(members) and not (is_of_class and len(members) > 1):
                tables.add(f"{key}/")
                yield keys.OPTIMIZER_JSON + key, tensor
        for key in self.saved.names_under(keys.OPTIMIZER):
            name, _, part = key.partition("/")
            if name in same or key.startswith(tuple(tables)) or (name in wider and part == "step"):
                yield keys.OPTIMIZER + key, self.saved.read(keys.OPTIMIZER + key)
            elif name in wider and part in _MOMENTS:
                old = self.saved.read(keys.OPTIMIZER + key)
                # Adam's bias correction is long over, so a mean square of zero would make the first steps large.
                moment = old.new_full(self.planned[name].shape, float(old.mean()) if part == "exp_avg_sq" else 0.0)
                moment[_corner(old)] = old
                yield keys.OPTIMIZER + key, moment

    def _has_shape(self, name: str, like: Tensor) -> bool:
        return self.planned[name].shape == like.shape


def _corner(old: Tensor) -> tuple[Any, ...]:
    """Where a tensor lies in a larger one, which may be a stack of them."""
    return ..., *map(slice, old.shape)


def _require_same_function(small: TrainedModel, large: TrainedModel) -> None:
    if needed := required_inputs(small.blueprint):
        raise ConfigError(f"grow checks its result on tokens alone, and this model also needs {needed[0]}")
    vocabulary = fields_of(small.model_args).get("vocab_size") or small.tokenizer.vocab_size
    windows = [window or 0 for masking in maskings_of(small.blueprint) for window in masking.windows]
    windows += [window or 0 for masking in maskings_of(large.blueprint) for window in masking.windows]
    length = min(64 + max(windows, default=0), small.config.training.seq_len)  # A window shows only past its end.
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    before, after = _logits(small, tokens), _logits(large, tokens)
    if before.shape != after.shape or not (after - before).norm() <= TOLERANCE * before.norm():
        raise ConfigError(f"with those args the model would compute another function; {_WHAT_GROWS}")


@torch.no_grad()
def _logits(trained: TrainedModel, tokens: Tensor) -> Tensor:
    """Only one block's weights are in memory at a time, beside those of the embedding and the head."""
    trained.unsplit.fill_buffers(CPU_DEVICE)
    model = copy.deepcopy(trained.blueprint).eval()
    names, blocks = first_names(model), ModelInfo(model).all_blocks

    @contextmanager
    def loaded(module: nn.Module, prefix: str, but: tuple[str, ...] = ()) -> Iterator[None]:
        own = [name for name in module.state_dict() if not name.startswith(but)]
        empty = {name: x for name, x in module.state_dict().items() if name in own}
        module.load_state_dict({name: trained.read(names[prefix + name]) for name in own}, strict=False, assign=True)
        yield
        module.load_state_dict(empty, strict=False, assign=True)

    def run_block(name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with loaded(blocks[name], f"{name}."):
            return forward(*args, **kwargs)

    for name, block in blocks.items():
        vars(block)["forward"] = partial(run_block, name, block.forward)
    with loaded(model, "", but=tuple(f"{name}." for name in blocks)):
        return model(tokens)
