"""Take every family, axis and option through the null GPU, and hold each to its budget.

    python -m scripts.null_gpu.check              # About half an hour on one core, and half of that the second time.
    python -m scripts.null_gpu.check hybrid pp    # The cases whose names start so.

No case may crash, break a graph, recompile after its first step, or make the host wait more often than it must.
"""

import argparse
import sys
import tempfile
import typing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.gpu_runs import SHAPES, Settings, config_for, shape
from scripts.null_gpu.report import measure, summary
from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.nn import kernels
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.plan import Planner


@dataclass
class Case:
    settings: Settings
    base: str | None = None
    ranks: int = 1
    rank: int = 0
    waits: int = 1
    """The host reads the loss and the norm once a step, and expert parallel its counts in each layer and pass."""
    at_most: dict[str, float] = field(default_factory=dict)
    of_torchtitan: dict[str, float] = field(default_factory=dict)
    """The most for each figure, as a share of torchtitan's."""
    of_plan: tuple[float, float] | None = None
    """The least and the most memory, as a share of what `plan` gives."""
    graph_breaks: tuple[str, ...] = ()
    """Words of the reasons that are expected."""


def split(settings: Settings, layout: str, **others: Any) -> Case:
    """Each data rank has as many passes as one GPU had."""
    degrees = parse_layout(layout)
    batch = settings["training.global_batch_size"] * degrees.dp_shard * degrees.dp_replicate
    settings = settings | degrees.overrides() | {"training.global_batch_size": batch}
    return Case(settings, ranks=degrees.world_size, **others)


def of_library(model_type: str, **config: Any) -> Settings:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 8}
    flavor = {"model_type": model_type, "num_hidden_layers": 2, "vocab_size": 32_000} | sizes | config
    return shape("transformers", "", 4096, 2, passes=2) | {"model.flavor": flavor}


DENSE = shape("llama3", "1B", 4096, 2, passes=2, n_layers=2)
EXPERTS = shape("qwen3", "30B-A3B", 4096, 2, passes=2, n_layers=2)
DEEPSEEK = shape("deepseek_v3", "16B", 4096, 1, passes=2, n_layers=2) | {"data.document_masking": False}
HYBRID = shape("qwen3_next", "80B-A3B", 4096, 1, passes=2, n_layers=4, n_experts=64)
STAGES = shape("llama3", "1B", 4096, 1, passes=8, n_layers=4, tie_embeddings=False, vocab_size=8192)
MASKS, EXACT = {"data.document_masking": True}, {"training.exact": True}
FULL, SELECTIVE = ({"activation_checkpoint.mode": mode} for mode in ("full", "selective"))
LONGEST = FULL | {"training.seq_len": 131_072, "training.global_batch_size": 8, "activation_checkpoint.offload": True}
SHAPES_DRAWN = {"data.sources": [{"path": "drawn-shapes"}], "training.local_batch_size": 1}  # Rows differ in images.
IN_LIBRARY = ("torch.compiler.disable",) if kernels._HAS_FLA else ()

CASES = {
    "beside torchtitan, 1.7B": Case(SHAPES["1.7B"], of_torchtitan={"other_gb": 0.6, "peak_gib": 0.85}),
    "beside torchtitan, experts": Case(SHAPES["experts"], of_torchtitan={"other_gb": 0.45, "peak_gib": 0.95}),
    "llama3": Case(DENSE),
    "llama3, one pass": Case(DENSE | {"training.global_batch_size": 2}),
    "llama3, eager": Case(DENSE | {"compile.enable": False}),
    "deepseek_v3": Case(DEEPSEEK | {"model.args.mtp_layers": 1}),
    "gpt_oss": Case(shape("gpt_oss", "20B", 4096, 1, passes=2, n_layers=2)),
    "hybrid": Case(HYBRID, at_most={"launches": 2300}, graph_breaks=IN_LIBRARY),
    "hybrid, masks": Case(HYBRID | MASKS, graph_breaks=IN_LIBRARY),
    "diffusion": Case({}, "diffusion_debug"),
    "speedrun": Case({}, "speedrun"),
    "efficient": Case({}, "efficient"),
    "transformers": Case(of_library("llama")),
    "transformers, experts": Case(of_library("qwen3_moe", num_experts=16, moe_intermediate_size=768)),
    "images": Case(SHAPES_DRAWN, "shapes"),
    "masks": Case(DENSE | MASKS),
    "muon": Case(DENSE | {"optimizer.name": "Muon"}),
    "lora": Case(DENSE | {"plugins.lora": {}}),
    "float8": Case(DENSE | {"plugins.float8": {}}),
    "distillation": Case({"training.global_batch_size": 16}, "distill_debug"),
    "exact": Case(DENSE | EXACT),
    "selective": Case(DENSE | SELECTIVE),
    "selective, experts": Case(EXPERTS | SELECTIVE),
    "offload": Case(DENSE | FULL | {"activation_checkpoint.offload": True}),
    "fsdp": split(DENSE, "dp_shard=8"),
    "fsdp, exact": split(DENSE | EXACT, "dp_shard=8"),
    "fsdp, muon": split(DENSE | {"optimizer.name": "Muon"}, "dp_shard=8"),
    "hsdp": split(DENSE, "dp_replicate=2,dp_shard=4"),
    "tp": split(DENSE, "dp_shard=2,tp=4"),
    "cp": split(DENSE, "cp=4", rank=1),
    "cp, selective": split(DENSE | SELECTIVE, "cp=4"),
    "cp, masks": split(DENSE | MASKS, "cp=4", rank=1),
    "ep": split(EXPERTS, "dp_shard=8,ep=8", waits=1 + 2 * 2),
    "ep, selective": split(DEEPSEEK | SELECTIVE, "dp_shard=8,ep=4", waits=1 + 2),
    "8B at 131,072 tokens": Case(LONGEST, "llama3_8b", 8, at_most={"peak_gib": 0.9 * 79.6}, of_plan=(0.75, 1.05)),
    "plan, dense hybrid": Case(
        HYBRID | {"model.args.n_experts": 0, "model.args.vocab_size": 8192, "training.seq_len": 16_384},
        of_plan=(0.75, 1.05),
        graph_breaks=IN_LIBRARY,
    ),
    "plan, recomputed": Case(SHAPES["1B"] | FULL, of_plan=(0.75, 1.05)),
    "plan, experts": Case(SHAPES["experts"], of_plan=(0.75, 1.05)),
    "plan, 1B": Case(SHAPES["1B"], of_plan=(0.75, 1.05)),
}
for _schedule in typing.get_args(Parallelism.model_fields["pipeline_parallel_schedule"].annotation):
    _settings = STAGES | {"parallelism.pipeline_parallel_schedule": _schedule}
    CASES[f"pp, {_schedule}"] = split(_settings, "dp_shard=2,pp=2", rank=0 if "V" in _schedule else 2)
# Two passes have the peak of any number. `always` keeps gathered weights from taking what memory is left.
for _name, _ranks, _batch, _waits in [
    ("llama3_8b", 64, 128, 1),
    ("llama3_70b", 256, 128, 1),
    ("llama3_405b", 512, 128, 1),
    ("deepseek_v3_671b", 1024, 4096, 1 + 2 * 58),
]:
    _settings = {"training.global_batch_size": _batch, "parallelism.fsdp_reshard_after_forward": "always"}
    CASES[f"plan, {_name}"] = Case(_settings, _name, _ranks, waits=_waits, of_plan=(0.75, 1.05))


def faults(case: Case, figures: dict[str, Any]) -> Iterator[str]:
    """It also adds to `figures` what they were compared with."""
    for reason in figures["graph_breaks"]:
        if not any(word in reason for word in case.graph_breaks):
            yield f"a graph breaks: {reason}"
    limits = {"recompiles": 0, "waits": case.waits} | case.at_most
    if case.of_torchtitan:
        theirs = measure(case.settings, trainer="torchtitan")
        figures["beside"] = f"torchtitan: {summary(theirs)}"
        limits |= {key: share * theirs[key] for key, share in (case.of_torchtitan | {"product_tflop": 1.001}).items()}
    if case.of_plan:
        planned = planned_gib(case)
        figures["beside"] = f"plan: {planned:.1f} GiB"
        limits["peak_gib"] = min(limits.get("peak_gib", float("inf")), case.of_plan[1] * planned)
        if figures["peak_gib"] < case.of_plan[0] * planned:
            yield "plan asks for far more memory than the step takes"
    for key, limit in limits.items():
        if figures[key] > limit:
            yield f"{key} is {figures[key]:g}, above its budget of {limit:g}"


def planned_gib(case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = config_for(case.settings, Path(folder), case.base, device="auto")
        return Planner(config, case.ranks, "h100").as_configured().memory.total / 2**30


def attempt(case: Case) -> dict[str, Any] | RuntimeError:
    try:
        return measure(case.settings, case.base, ranks=case.ranks, rank=case.rank)
    except RuntimeError as error:
        return error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("starts", nargs="*", default=[""], help="of the cases' names")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--without", nargs="+", default=[], metavar="START", help="cases to leave out")
    options = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if name.startswith(tuple(options.starts))}
    cases = {name: case for name, case in cases.items() if not name.startswith(tuple(options.without))}
    if not cases:
        parser.error(f"no case starts so; there are: {'; '.join(CASES)}")
    failed = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for (name, case), figures in zip(cases.items(), pool.map(attempt, cases.values()), strict=True):
            if isinstance(figures, RuntimeError):
                lines, found = [f"{name}:", *str(figures).splitlines()[-14:]], ["it crashes"]
            else:
                found = list(faults(case, figures))
                lines = [f"{name}: {summary(figures)}", *filter(None, [figures.get("beside")])]
            print(*lines, *(f"FAILED: {line}" for line in found), sep="\n    ", flush=True)
            failed += [name] if found else []
    print(f"{len(failed)} of {len(cases)} cases failed.", *failed, sep="\n    ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
