"""Import paths and names that a release had and that have moved since. Programs that use them keep working."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "assembly": "engine",
    "assembly.draft": "engine.unsplit",
    "assembly.model": "engine.checks",
    "assembly.model_args": "engine.model_args",
    "assembly.runner": "engine.build",
    "cache": "runtime.cache",
    "checkpoint.ranks": "runtime.ranks",
    "checkpoint.store": "runtime.store",
    "cores": "runtime.cores",
    "data.bpe": "data.encoding.bpe",
    "data.chat": "data.encoding.chat",
    "data.chat_template": "data.encoding.chat_template",
    "data.convert": "data.preparing.convert",
    "data.examples": "data.ordering.examples",
    "data.files": "data.listing.files",
    "data.history": "data.ordering.history",
    "data.order": "data.ordering.order",
    "data.plan": "data.ordering.plan",
    "data.prepare": "data.preparing.prepare",
    "data.readers": "data.reading.readers",
    "data.store": "data.preparing.store",
    "data.stream": "data.ordering.stream",
    "data.token_files": "data.reading.token_files",
    "data.tokenizer": "data.encoding.tokenizer",
    "data.tokenizer_files": "data.encoding.tokenizer_files",
    "data.unpacking": "data.reading.unpacking",
    "hardware": "runtime.device",
    "hub.adapter": "model.adapter",
    "hub.expressions": "bundle.expressions",
    "hub.sampling": "inference.sampling",
    "hub.sources": "bundle.sources",
    "hub.syntax": "bundle.syntax",
    "metrics.flops": "model.flops",
    "metrics.stopwatch": "runtime.stopwatch",
    "parallel.collectives": "runtime.collectives",
    "parallel.dims": "runtime.dims",
    "parallel.init": "model.init",
    "parallel.layouts": "runtime.layouts",
    "parallel.names": "model.names",
    "parallel.spawn": "launch.spawn",
    "parallel.stages": "parallel.rules",
    "parallel.structure": "model.info",
    "parallel.world": "runtime.world",
    "parent": "runtime.parent",
    "step.chunked": "objective.chunked",
    "step.fused": "objective.fused",
    "step.loss": "objective.losses",
    "tools.trained": "engine.trained",
    "torch_private": "runtime.torch_private",
}
"""Each old module, and the one that it is now."""

NAMES = {
    "data.encoding.chat": {"holds_chats": "data.preparing.recipe.holds_chats"},
    "checkpoint.writer": {"Block": "checkpoint.writer.Slab", "Snapshot": "checkpoint.writer.Staged"},
    "data.reading.unpacking": {"Faults": "data.reading.unpacking.RecordFaults"},
    "engine.checks": {"build_blueprint": "engine.unsplit.build_blueprint", "find_spec": "engine.unsplit.find_spec"},
    "engine.model_args": {"override": "model.args.override"},
    "kernels.attention": {
        name: f"kernels.causal.{name}" for name in ("OPERATOR", "causal_attention", "use_own_attention")
    },
    "objective.losses": {"Objective": "objective.total.Objective"},
    "parallel.fsdp": {"uses_fsdp": "parallel.rules.uses_fsdp"},
    "step.runner": {"CPU_TOKENS": "runtime.device.CPU_TOKENS", "cpu_rows": "parallel.rules.microbatch_rows"},
    "tools.plan": {"Entry": "tools.plan.search.Candidate", "Job": "tools.plan.job.PlannedJob"},
    "tools.plan.job": {"Job": "tools.plan.job.PlannedJob"},
    "tools.plan.search": {"Entry": "tools.plan.search.Candidate"},
    "tools.plan.split": {
        "Anatomy": "tools.plan.split.ModelCosts",
        "Run": "tools.plan.split.Stretch",
        "Unit": "tools.plan.split.Segment",
        "Weights": "tools.plan.split.Elements",
    },
    "engine": {"Draft": "engine.unsplit.UnsplitModel"},
    "engine.unsplit": {"Draft": "engine.unsplit.UnsplitModel"},
    "model.info": {"Elsewhere": "model.info.Absent"},
    "plugins.sample": {"Sample": "plugins.sample.SamplePlugin", "Samples": "plugins.sample.SampleWriter"},
    "runtime.device": {"GarbageCollection": "engine.garbage.GarbageCollection"},
    "step.validation": {"Validation": "step.validation.ValidationCallback"},
    "tools.eject": {"Difference": "tools.eject.compare.Change"},
    "tools.eject.compare": {"Difference": "tools.eject.compare.Change"},
    "tools.sweep.runner": {"Runner": "tools.sweep.runner.Sweeper"},
}
"""For each of today's modules, the names that it has lost, and where they are now."""


class Finder:
    """On `sys.meta_path`, it applies both tables."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != __package__:
            return None
        if inner in MODULES:
            return ModuleSpec(name, _Moved(name, ""))
        spec = PathFinder.find_spec(name, path) if inner in NAMES else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


class _Moved(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(f"{__package__}.{MODULES[self.name.partition('.')[2]]}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._find
        super().exec_module(module)

    def _find(self, name: str) -> Any:
        home, _, attribute = NAMES[self.name.partition(".")[2]].get(name, "").rpartition(".")
        if not home:
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{home}"), attribute)
