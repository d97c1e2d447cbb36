"""Setting up the plain loop for a config, and recording what it does."""

import copy
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from torchtitan_like import engine, optim
from torchtitan_like.capabilities import does_only
from torchtitan_like.config import JobConfig
from torchtitan_like.config.optim import BUILT_IN
from torchtitan_like.console import quiet
from torchtitan_like.engine.objective import sequence_loss_of
from torchtitan_like.model.dropout import stop_dropout
from torchtitan_like.model.init import materialise
from torchtitan_like.model.names import named_weights
from torchtitan_like.model.probe_model import CPU_DEVICE
from torchtitan_like.nn.kernels import on_cpu_tensors
from torchtitan_like.optim.groups import parameter_groups
from torchtitan_like.optim.outside.classes import construct
from torchtitan_like.optim.qk_clip import HeadClipper
from torchtitan_like.protocols import Batch, Optimizers
from torchtitan_like.runtime.device import seed_step
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.reference import START
from torchtitan_like.tools.verify import plain
from torchtitan_like.tools.verify.files import path_of, read_batch, write
from torchtitan_like.tools.verify.plain_kernels import PlainKernels
from torchtitan_like.tools.verify.plain_terms import PlainObjective


def record_plain(
    config: JobConfig, start: Path, folder: Path, steps: int, change: Callable[[Batch], Batch] | None = None
) -> list[str]:
    """Train from the initial weights and on the batches in `start`, and leave in `folder` what runs must match.

    `change` is applied to each batch first. Returns the terms that the loop has only from the spec's code.
    """
    with quiet():
        run = engine.resolve(config, 1)
        model = whole_model(run, load_file(path_of(start, "weights", 0))).train()
        teachers = {name: _teacher(teacher) for name, teacher in run.teachers.items() if not teacher.is_start}
        if (sequence_loss := sequence_loss_of(run)) and sequence_loss.reference == START:
            teachers[MAIN] = copy.deepcopy(model).eval()
        objective, optimizers = PlainObjective.of(run, teachers), _optimizers(run, model)
        schedulers = run.spec.build_lr_schedulers_fn(optimizers, run.config.lr_scheduler, run.config.training.steps)
    if start != folder:
        shutil.copy(path_of(start, "weights", 0), folder)

    def batches() -> Iterator[Batch]:
        for step in range(1, steps + 1):
            seed_step(run.config.training.seed, step, 0, CPU_DEVICE)
            batch = read_batch(start, step)
            yield change(batch) if change else batch

    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    with on_cpu_tensors(PlainKernels()):
        results = plain.train(model, optimizers, schedulers, batches(), run.config.training.max_norm, objective)
        if limit := run.config.optimizer.qk_clip:
            results = _with_qk_clip(results, model, limit)
        for step, (losses, gradients, norm) in enumerate(results, 1):
            for router, counts in objective.counts.items():
                if router.weight.requires_grad:
                    router.rebalance(counts)
            write(
                folder, "result", step, {name: value for name, (_, value) in losses.items()} | {"gradient norm": norm}
            )
            write(folder, "gradients", step, {name: torch.zeros_like(p) for name, p in trained.items()} | gradients)
            write(folder, "weights", step, named_weights([model]))
    return objective.borrowed(model)


def _with_qk_clip(steps: Iterator[Any], model: nn.Module, limit: float) -> Iterator[Any]:
    clipper = HeadClipper(model, [model], CPU_DEVICE)
    while True:
        with ExitStack() as hooks:
            clipper.attach(hooks)
            if (result := next(steps, None)) is None:
                return
        clipper.clip(limit)
        yield result


def whole_model(unsplit: engine.UnsplitModel, weights: dict[str, Tensor]) -> nn.Module:
    """Returns the unsplit model with these weights, on the CPU and without dropout."""
    unsplit.fill_buffers(CPU_DEVICE)
    model = copy.deepcopy(unsplit.blueprint)
    materialise(model, unsplit.blueprint, CPU_DEVICE, offload=False)
    for name, weight in named_weights([model]).items():
        if name in weights:
            weight.detach().copy_(weights[name])
    for module in model.modules():
        stop_dropout(module)
    return model


def _teacher(teacher: Any) -> nn.Module:
    model = whole_model(teacher.unsplit, {}).requires_grad_(False)
    teacher.load([model], ParallelDims())
    return model.eval()


def _optimizers(run: engine.ResolvedRun, model: nn.Module) -> Optimizers:
    """Returns a spec's own optimizers as they are, and torch's in the place of ours."""
    if not does_only(run.spec.build_optimizers_fn, "follows_optimizer_config"):
        return engine.build_optimizers(run, [model], ParallelDims())
    groups = [group for group in parameter_groups([model], run.config.optimizer, ParallelDims()) if group["params"]]
    if run.scaling:
        ours = engine.build_optimizers(run, [model], ParallelDims())
        groups = [group for optimizer in ours for group in optimizer.param_groups if group["params"]]
    outside: dict[str, list[dict[str, Any]]] = {}
    for group in (group for group in groups if group["name"] not in BUILT_IN):
        outside.setdefault(repr([group["name"], group["args"]]), []).append(group)
    built_in = [_of_torch(group) for group in groups if group["name"] in BUILT_IN]
    return optim.OptimizersContainer([*built_in, *map(construct, outside.values())])


def _of_torch(group: dict[str, Any]) -> torch.optim.Optimizer:
    parameters, settings = group["params"], {"lr": group["lr"], "weight_decay": group["weight_decay"]}
    if group["name"] == "SGD":
        return torch.optim.SGD(parameters, momentum=group["momentum"], **settings)
    if group["name"] == "Muon":
        return _Muon(parameters, {"momentum": group["momentum"], "steps": group["newton_schulz_steps"], **settings})
    algorithm = getattr(torch.optim, group["name"])
    return algorithm(parameters, betas=(group["beta1"], group["beta2"]), eps=group["eps"], **settings)


class _Muon(torch.optim.Optimizer):
    """The rule of `torch.optim.Muon` with `match_rms_adamw`. That one rounds to bfloat16, and takes no experts."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 1 - group["momentum"])
                x = p.grad.lerp(mean, group["momentum"])
                is_tall = x.shape[-2] > x.shape[-1]
                x = (x.mT if is_tall else x) / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
                for _ in range(group["steps"]):
                    gram = x @ x.mT
                    x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
                rate = group["lr"] * 0.2 * math.sqrt(max(p.shape[-2:]))
                p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(x.mT if is_tall else x, alpha=rate)
