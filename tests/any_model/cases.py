"""One type through the trainer in one process, against plain `transformers`; and a step on two ranks, against that.

Each check gives `ok`, or a text that begins with `refused`, `WRONG` or `CRASH`.
"""

import json
import math
import signal
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.any_model.published import Published
from tests.any_model.shrink import tiny_folder
from tests.tiny import SETTINGS, tiny_config
from torchtitan_like import engine
from torchtitan_like.console import quiet
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import local, named_parameters, named_weights
from torchtitan_like.models.transformers.library import dropout_rates
from torchtitan_like.models.transformers.wrapper import our_name
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.export import empty_folder, plan_model
from torchtitan_like.tools.verify.runs import GRADIENT_FLOOR, _relative, _share, _sizes, record
from torchtitan_like.trainer import Trainer

TOLERANCE = 1e-4
PATIENCE = 180  # Seconds, after which ranks count as hung.
DOCUMENTS = {"data.document_masking": True, "model.args.output_router_logits": None}
AXES = {"fsdp": "dp_shard=2", "pipeline": "pp=2", "context": "cp=2", "tensor": "tp=2", "experts": "dp_shard=2,ep=2"}
MANNERS = {mode: {"activation_checkpoint.mode": mode} for mode in ("selective", "full")}
MANNERS |= {"exact": {"training.exact": True}}
CHECKS = ("scratch", "export", "published", "casts", "lora", "documents", *MANNERS, *AXES)
UNFINISHED = "CRASH: it did not finish"
BASE = {key: None for key in SETTINGS if key.startswith("model.args.")} | {
    "model.name": "transformers",
    "model.tokenizer": "bytes",
    "training.steps": 1,
    "training.seq_len": 32,
    "training.local_batch_size": 2,
    "optimizer.name": "SGD",
    "optimizer.lr": 0.1,
    "checkpoint.enable": False,
}


def outcome(check, *arguments):
    try:
        with quiet():
            fault = check(*arguments)
    except ConfigError as error:
        return f"refused: {str(error).splitlines()[0]}"
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "/torch/" not in each.filename]
        places = [f"{Path(each.filename).name}:{each.lineno}" for each in frames[:-5:-1]]
        return f"CRASH: {type(error).__name__}: {error!s:.300} ({' < '.join(places)})"
    return f"WRONG: {fault}" if fault else "ok"


def plain_model(config_folder):
    """With the library's initial weights, and without dropout."""
    config = AutoConfig.from_pretrained(config_folder)
    for owner, name in dropout_rates(config):
        setattr(owner, name, 0.0)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def is_transposed(model, name):
    return name.endswith(".weight") and type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"


class Case:
    """The folder has the type's config.json in `config`, and a model with noisy weights in `model`."""

    def __init__(self, folder, kind, settings=None, **changes):
        self.folder, self.kind, self.resolved = Path(folder), kind, {}
        self.flavor = tiny_folder(self.folder / "config", kind, **changes)
        self.settings = BASE | {
            "checkpoint.initial_load_path": str(self.folder / "model"),
            "checkpoint.initial_load_in_hf": True,
            **(settings or {}),
        }

    def config(self, run, settings=None):
        return tiny_config(self.folder, self.settings | (settings or {}), run)

    def run(self, checks):
        """The results so far, and for each axis that is not refused, its run and the record to match."""
        results, runs = {"scratch": outcome(self._scratch)} if "scratch" in checks else {}, {}
        if (alone := outcome(self._one_process, "export" in checks)) != "ok":
            is_refused = results.get("scratch", "").startswith("refused")  # The library may not even build it.
            return results | {"one process": results["scratch"] if is_refused else alone}, runs
        results["one process"] = alone
        if {"documents", "context"} & set(checks):
            results["documents"] = outcome(self._against_plain, "documents", DOCUMENTS)
        results |= {name: outcome(self._against_plain, name, MANNERS[name]) for name in MANNERS if name in checks}
        if "export" in checks:
            results["export"] = outcome(self._export)
        published = Published(self.folder, self.flavor, self.settings)
        as_published = {"published": published.comes_back, "casts": published.casts, "lora": published.adapts}
        results |= {name: outcome(check) for name, check in as_published.items() if name in checks}
        for axis in (axis for axis in AXES if axis in checks):
            name = "documents" if axis == "context" and results["documents"] == "ok" else "alone"
            run = self._split(name, axis)
            results[axis] = outcome(allowed, run)
            if results[axis] == "ok":
                results[axis], runs[self.kind, axis] = UNFINISHED, (run, self.folder / f"{name}-record")
        return results, runs

    def _split(self, name, axis):
        layout = parse_layout(AXES[axis])
        if name not in self.resolved:
            with quiet():
                self.resolved[name] = engine.resolve(self.config(axis, DOCUMENTS if name == "documents" else {}))
        whole, parallelism = self.resolved[name], self.config(axis, layout.overrides()).parallelism
        return replace(whole, config=whole.config.model_copy(update={"parallelism": parallelism}), layout=layout)

    def _scratch(self):
        """Each initial weight has the spread and the mean that the library gives it."""
        flavor = self.flavor
        settings = {"model.flavor": str(flavor), "checkpoint.initial_load_path": None}
        trainer = Trainer(self.config("scratch", settings | {"checkpoint.initial_load_in_hf": None}))
        trainer.close()
        ours = named_parameters(trainer.model_parts)
        for name, theirs in plain_model(flavor).named_parameters():
            own, theirs = ours[our_name(name)].detach().double(), theirs.detach().double()
            spread = theirs.std(correction=0) + own.std(correction=0)
            slack = 4 * spread / theirs.numel() ** 0.5 + 1e-6 * theirs.abs().max()
            if spread and theirs.numel() < 8:  # Too few draws to show their spread.
                continue
            if not max(abs(own.mean() - theirs.mean()), abs(own.std(correction=0) - theirs.std(correction=0))) <= slack:
                return (
                    f"{name} starts at {own.mean():.3g} ± {own.std():.3g}, not {theirs.mean():.3g} ± {theirs.std():.3g}"
                )

    def save(self):
        self.plain = plain_model(self.flavor)
        with torch.no_grad():
            for name, weight in self.plain.named_parameters():
                weight += 0.05 * torch.randn_like(weight) if weight.is_floating_point() else 0
                # A new recurrence forgets within a token, so its state would hardly show, and its gradient be rounding.
                weight -= 4 if name.endswith("A_log") else 0
        self.plain.save_pretrained(self.folder / "model")
        (self.folder / "model" / "config.json").write_bytes((self.folder / "config" / "config.json").read_bytes())
        return self

    def _one_process(self, saves):
        """With the router loss, if the type has one that is not refused."""
        self.save()
        if "output_router_logits" in vars(self.plain.config) and not self.plain.config.sub_configs:
            balanced = {"model.args.output_router_logits": True}
            if outcome(_resolves, self.config("trial", balanced)) == "ok":
                self.settings |= balanced
        return self._against_plain("alone", {"checkpoint.enable": saves})

    def _against_plain(self, run, settings):
        config, folder = self.config(run, settings), self.folder / f"{run}-record"
        folder.mkdir(exist_ok=True)
        record(config, folder)
        batch, result = load_file(folder / "batch-1.safetensors"), load_file(folder / "result-1.safetensors")
        losses = self._plain_losses(batch, config.model.args.get("output_router_logits"))
        assert losses.keys() == result.keys() - {"gradient norm"}
        expected = {}
        for name, weight in self.plain.named_parameters():
            if weight.requires_grad:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                expected[our_name(name)] = gradient.T if is_transposed(self.plain, name) else gradient
        ours = load_file(folder / "gradients-1.safetensors")
        errors = {name: abs(float(result[name]) / loss - 1) for name, loss in losses.items()}
        errors |= {n: _relative(ours[n], expected[n], size) for n, size in _sizes(expected, GRADIENT_FLOOR).items()}
        return worst(errors)

    def _plain_losses(self, batch, balanced):
        """The whole batch at once, or each document by itself. It leaves the gradients."""
        plain, tokens, labels = self.plain.train(), batch["input"], batch["labels"]
        run, count = partial(plain, use_cache=False), (labels != -100).sum()
        if not torch.equal(run(tokens).logits, run(tokens).logits):
            plain.eval()
        plain.zero_grad()
        if "document_ids" in batch:
            rows = zip(tokens, batch["document_ids"], strict=True)
            pieces = [
                piece
                for row, ids in rows
                for piece in row.split(ids.unique_consecutive(return_counts=True)[1].tolist())
            ]
            logits = torch.cat([run(piece[None]).logits[0] for piece in pieces])
        else:
            output = run(tokens, **({"output_router_logits": True} if balanced else {}))
            logits = output.logits.flatten(0, 1)
        losses = {"loss": F.cross_entropy(logits, labels.flatten(), reduction="sum") / count}
        total = losses["loss"]
        if balanced:
            weight = next(value for name, value in vars(plain.config).items() if name.endswith("aux_loss_coef"))
            losses["loss/balance"], total = output.aux_loss, total + weight * output.aux_loss
        total.backward()
        return {name: loss.item() for name, loss in losses.items()}

    def _export(self):
        """The native class loads it whole, with the weights that the step left."""
        out = self.folder / "export"
        plan_model(TrainedModel(self.folder / "alone")).write(empty_folder(str(out)), 10**9)
        loaded, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        if (
            any(info.values())
            or type(loaded) is not type(self.plain)
            or "auto_map" in (out / "config.json").read_text()
        ):
            return f"it loads as {type(loaded).__name__} with {info!s:.200}"
        ours = load_file(self.folder / "alone-record" / "weights-1.safetensors")
        for name, weight in loaded.named_parameters():
            if not torch.equal(weight.T if is_transposed(loaded, name) else weight, ours[our_name(name)]):
                return f"{name} is not the trained weight"
        self.plain.load_state_dict(loaded.state_dict())
        tokens = torch.arange(64).view(2, 32)
        logits = (model.eval()(tokens, use_cache=False).logits for model in (loaded, self.plain))
        return None if torch.allclose(*logits, atol=1e-6) else "its config gives other logits"


def allowed(run):
    if problem := run.rules.problem(run.layout):
        raise ConfigError(problem)


def _resolves(config):
    engine.resolve(config)


def on_two_ranks(runs, log, on_a_rank=None):
    """In one launch, and another after each crash. A result goes into the log as soon as both ranks have theirs."""
    while runs:
        try:
            return run_ranks(2, on_a_rank or _on_a_rank, runs, log, timeout=PATIENCE * len(runs), from_here=True)
        except RunError as error:
            results = read_log(log)
            crashed, *others = (key for key in runs if results[key[0]][key[1]] == UNFINISHED)
            write_log(log, *crashed, f"CRASH: {str(error).partition('CRASH: ')[2] or error}")
            runs = {key: runs[key] for key in others}


def _on_a_rank(runs, log):
    meshes = {}
    for key, (run, folder) in runs.items():
        signal.alarm(PATIENCE)
        dims = meshes.get(run.layout) or meshes.setdefault(run.layout, engine.join(run.config, run.layout))
        if (result := outcome(_step, run, dims, folder)).startswith(("CRASH", "refused")):  # The other may be waiting.
            raise RunError(result)
        if dims.rank == 0:
            write_log(log, *key, result)


def _step(run, dims, folder):
    """The trainer's forward and backward, on the recorded weights and batch. Each rank compares its own shards."""
    weights, batch = load_file(folder / "weights-0.safetensors"), load_file(folder / "batch-1.safetensors")
    expected, result = load_file(folder / "gradients-1.safetensors"), load_file(folder / "result-1.safetensors")
    firsts = {weight: name for name, weight in run.blueprint.named_parameters()}
    same = {name: firsts[weight] for name, weight in run.blueprint.named_parameters(remove_duplicate=False)}
    runner = engine.build_runner(run, dims)
    for name, weight in named_weights(runner.parts).items():
        copy_shard(weight, weights[same.get(name, name)])
    gradients = engine.Gradients(runner.parts, run.blueprint, dims)
    losses = runner.accumulate(_share(batch, dims.size("batch"), dims.index("batch")), step=1)
    gradients.finish()
    ours = {"loss": losses.loss, "gradient norm": gradients.norm()}
    ours |= {f"loss/{name}": value for name, value in losses.terms.items()}
    errors, sizes = (
        {name: abs(float(ours[name] / x) - 1) for name, x in result.items()},
        _sizes(expected, GRADIENT_FLOOR),
    )
    for name, weight in named_parameters(runner.parts).items():
        if weight.requires_grad:
            copy_shard(wanted := torch.empty_like(weight), expected[same[name]])
            own = torch.zeros_like(wanted) if weight.grad is None else weight.grad
            errors[same[name]] = _relative(local(own), local(wanted), sizes[same[name]])
    dist.all_gather_object(both := [None, None], errors)
    assert both[0].keys() | both[1].keys() == expected.keys() | result.keys()
    return worst({name: math.hypot(*(each.get(name, 0) for each in both)) for name in (*expected, *result)})


def worst(errors):
    name = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    return None if errors[name] <= TOLERANCE else f"{name} differs by {errors[name]:.1e}"


def write_log(log, kind, check, result):
    with open(log, "a") as file:
        file.write(json.dumps([kind, check, result]) + "\n")


def read_log(log):
    """By type and check. `begun` drops all of a type's earlier results."""
    results = {}
    for kind, check, result in map(json.loads, log.read_text().splitlines() if log.exists() else ()):
        results[kind] = {} if check == "begun" else results.get(kind, {}) | {check: result}
    return results
