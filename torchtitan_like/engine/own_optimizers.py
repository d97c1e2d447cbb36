"""Trying a spec's own optimizers on made-up gradients, while the model's weights are still to be filled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from torchtitan_like.config.optim import Optimizer
from torchtitan_like.console import notice, quiet
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import brief
from torchtitan_like.model.names import local, named_parameters, offsets_of
from torchtitan_like.optim.state import OptimizerState, OptimizerTraits, Packed, maker_of
from torchtitan_like.runtime.device import seeded
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.seeding import derive_seed

_BEFORE_SAVE, _AFTER_SAVE = range(3), range(3, 6)


class OptimizerTrial:
    """Takes trial steps, which overwrite the trained parameters. All ranks call its methods together."""

    def __init__(self, run: UnsplitModel, parts: list[nn.Module], dims: ParallelDims) -> None:
        self.run, self.parts, self.dims = run, parts, dims
        self.trained = {
            name: parameter for name, parameter in named_parameters(parts).items() if parameter.requires_grad
        }
        self.builder = f"{run.config.model.name}'s build_optimizers_fn"

    def check(self) -> OptimizerTraits:
        """Refuse optimizers that miss a parameter, ignore a setting, cannot step, or would not survive a resume."""
        saving = self.run.config.checkpoint
        with quiet():
            self._fill_weights(0)
            state = self.build(self.run.config.optimizer)
            missed = [name for name in self.trained if name not in state.holders()]
            self._refuse(
                missed
                and f"{self.builder} gives {missed[0]} to no optimizer; add it to one, or freeze it with "
                "requires_grad_(False) in the model's constructor"
            )
            self._check_settings(_outline(state))
            rates = _rates(state)
            failure = self._anywhere(self._failure(state))
            if not failure and self.dims.pp > 1:
                self._check_stages()
            if not failure and (saving.enable or saving.memory_interval):
                state.traits.sets_own_rate = _rates(state) != rates
                saved, traits, expected = self._saved(state), state.traits, self._steps(state, _AFTER_SAVE)
                del state
                self._check_resume(*saved, traits, expected)
                return traits
        if failure and "DTensor" in failure:
            self._refuse(
                f"the optimizer of {self.builder} cannot step the sharded parameters of this layout ({failure}); "
                "let it handle DTensors, or train in one process"
            )
        if failure:
            notice(f"The spec's optimizer cannot step outside the run ({failure}); check its resume with `verify`.")
        return OptimizerTraits()

    def build(self, config: Optimizer, traits: OptimizerTraits | None = None) -> OptimizerState:
        with _leaving_no_hooks(self.parts):
            optimizers = self.run.spec.build_optimizers_fn(self.parts, config, self.dims)
        return OptimizerState(optimizers, self.parts, traits)

    def _check_settings(self, outline: str) -> None:
        """A setting is ignored if the optimizers look and act the same with its default in its place."""
        given, defaults = self.run.config.optimizer, Optimizer()
        changed = given.model_dump(exclude_defaults=True, exclude={"qk_clip"})  # The trainer clips by itself.
        for key in sorted(changed.keys() & Optimizer.model_fields.keys()):
            other = given.model_copy(update={key: getattr(defaults, key)})
            if not self._anywhere(_holds(self.build(given), key, getattr(given, key))) and self._alike(other, outline):
                raise ConfigError(
                    f"optimizer.{key} is set, but {self.builder} gives the same optimizers without it; let it read "
                    f"`config.{key}`, or leave optimizer.{key} at its default, {getattr(defaults, key)!r}"
                )

    def _alike(self, other: Optimizer, outline: str) -> bool:
        try:
            self._fill_weights(0)
            if self._anywhere(_outline(self.build(other)) != outline):
                return False
        except Exception:  # It has read the setting, and insists on it.
            return False
        try:
            moves = [self._steps(self.build(each), _BEFORE_SAVE) for each in (other, self.run.config.optimizer)]
        except Exception:  # It cannot step here, so its looks must do.
            return True
        return not self._anywhere(_first_difference(*moves))

    def _check_stages(self) -> None:
        """Each stage has optimizers of its own, so one parameter's gradient must not sway another's step."""
        first, results = next(iter(self.trained), ""), []
        for loud in ("", first):
            state = self.build(self.run.config.optimizer)
            moves = self._steps(state, _BEFORE_SAVE, loud)
            tables = state.pack().values if self.run.config.checkpoint.enable else {}
            shared = {key: _numbers(value) for key, value in tables.items() if len(value.get("members", ())) > 1}
            results.append(shared | {name: move for name, move in moves.items() if name != first})
        self._refuse(
            _first_difference(*results)
            and f"parallelism.pipeline_parallel_degree = {self.dims.pp}, but the optimizer of {self.builder} takes a "
            "statistic over several parameters, of which a stage has only some; use another axis"
        )

    def _failure(self, state: OptimizerState) -> str | None:
        try:
            self._steps(state, _BEFORE_SAVE)
        except Exception as error:
            return f"{type(error).__name__}: {error!s:.200}"
        return None

    def _saved(self, state: OptimizerState) -> tuple[Packed, dict[str, Tensor]]:
        """A copy on the host. A checkpoint has one value for each tensor that is not a DTensor, so ranks must agree."""
        packed = state.pack()
        offsets_of({f"the optimizer's state {key}": tensor for key, tensor in packed.tensors.items()})
        state.traits.makers = {key: maker_of(tensor) for key, tensor in packed.tensors.items()}
        marks = {
            key: [*x.shape, float(x.double().norm())] for key, x in packed.tensors.items() if not isinstance(x, DTensor)
        }
        for key, value in packed.values.items():
            marks[key] = _numbers(value)
        first_of_stage = self.dims.index("pp") * (self.dims.world_size // self.dims.pp)
        differing = _first_difference(marks, self._from_all(marks)[first_of_stage])
        self._refuse(
            differing
            and f"the optimizer's state of {differing} differs between ranks, and a checkpoint holds nothing that "
            "belongs to one; keep it as a DTensor or whole on every rank, or set checkpoint.enable = false"
        )
        shapes = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in packed.tensors.items()}
        return Packed(shapes, packed.values), {key: local(x).to("cpu", copy=True) for key, x in packed.tensors.items()}

    def _check_resume(
        self, saved: Packed, values: dict[str, Tensor], traits: OptimizerTraits, expected: dict[str, list[float]]
    ) -> None:
        state = self.build(self.run.config.optimizer, traits)
        with torch.no_grad():
            for key, target in state.unpack(saved).items():
                local(target).copy_(values.pop(key))
        differing = _first_difference(self._steps(state, _AFTER_SAVE), expected)
        self._refuse(
            differing
            and f"the optimizer of {self.builder} moves {differing} otherwise after a resume, so it has state that no "
            "checkpoint reaches; keep that in `state`, `param_groups` or an attribute, or set checkpoint.enable = false"
        )

    def _steps(self, state: OptimizerState, steps: range, loud: str = "") -> dict[str, list[float]]:
        """How far each step moves each parameter, and in which direction. One may have a `loud` gradient."""
        moves: dict[str, list[float]] = {name: [] for name in self.trained}
        for optimizer in state.optimizers:
            getattr(optimizer, "train", lambda: None)()  # Schedule-free ones refuse to step until then.
        try:
            for step in steps:
                self._fill_weights(step)
                for name, parameter in self.trained.items():
                    parameter.grad = torch.empty_like(parameter, requires_grad=False)
                    local(parameter.grad).copy_(self._noise(name, "gradient", step) * (-30 if name == loud else 1))
                with seeded(step, self.dims.device):
                    state.optimizers.step()
                for name, parameter in self.trained.items():
                    move = local(parameter.detach()) - self._noise(name, "weight", step)
                    moves[name] += [float(move.norm()), float(move.clamp(min=0).norm())]
        finally:
            for parameter in self.trained.values():
                parameter.grad = None
        return moves

    def _fill_weights(self, step: int) -> None:
        for name, parameter in self.trained.items():
            local(parameter.detach()).copy_(self._noise(name, "weight", step))

    def _noise(self, name: str, kind: str, step: int) -> Tensor:
        """Ranks that hold the same part of a parameter get the same. Gradients lean one way, as real ones do."""
        own = local(self.trained[name].detach())
        seed = derive_seed(step, name, kind, *offsets_of({name: self.trained[name]})[name])
        noise = torch.randn(own.shape, device=own.device, generator=torch.Generator(own.device).manual_seed(seed))
        return noise.add_(0.5 if kind == "gradient" else 0).mul_(0.02).to(own.dtype)

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.dims.world_size
        if self.dims.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def _anywhere(self, value: Any) -> Any:
        return next(filter(None, self._from_all(value)), None)

    def _refuse(self, problem: Any) -> None:
        if problem := self._anywhere(problem):
            raise ConfigError(problem)


@torch.no_grad()
def _numbers(value: Any) -> list[float]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, int | float)]


def _groups(state: OptimizerState) -> list[dict[str, Any]]:
    return [group for optimizer in state.optimizers for group in optimizer.param_groups]


def _rates(state: OptimizerState) -> list[float]:
    return [float(group.get("lr") or 0) for group in _groups(state)]


def _outline(state: OptimizerState) -> str:
    """The optimizers' classes, settings and groups."""
    groups = [group | {"params": [id(parameter) for parameter in group["params"]]} for group in _groups(state)]
    attributes = [
        {key: x for key, x in vars(each).items() if key not in ("state", "param_groups") and not _has_tensors(x)}
        for each in state.optimizers
    ]
    return brief([[type(each) for each in state.optimizers], groups, attributes], depth=6)


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor | torch.optim.Optimizer) for leaf in tree_leaves(value))


def _holds(state: OptimizerState, key: str, value: Any) -> bool:
    """Whether the optimizers have this value anyway."""
    if key == "name":
        return any(type(optimizer).__name__ == value for optimizer in state.optimizers)
    if key in ("beta1", "beta2"):
        return any(tuple(group.get("betas", ()))[int(key[-1]) - 1 :][:1] == (value,) for group in _groups(state))
    return any(group.get(key) == value for group in _groups(state))


def _first_difference(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> str | None:
    for key in (key for key in ours if key in theirs):
        if len(ours[key]) != len(theirs[key]):
            return key
        for one, other in zip(ours[key], theirs[key], strict=True):
            if not (math.isclose(one, other, rel_tol=1e-5) or (math.isnan(one) and math.isnan(other))):
                return key
    return None


@contextmanager
def _leaving_no_hooks(parts: list[nn.Module]) -> Iterator[None]:
    """An optimizer that is only tried must not watch the run."""

    def tables() -> Iterator[dict[int, Any]]:
        for module in (module for part in parts for module in part.modules()):
            yield from (table for name, table in vars(module).items() if name.endswith("_hooks"))
            for parameter in module.parameters(recurse=False):
                yield from filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks))

    before = {number for table in tables() for number in table}
    yield
    for table in tables():
        for number in table.keys() - before:
            del table[number]
