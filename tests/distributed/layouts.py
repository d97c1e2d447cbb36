"""Checks many (settings, layout) cases against one process, with one launch of ranks for each world size."""

from pathlib import Path

from tests.tiny import tiny_config
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.verify import Findings
from torchtitan_like.tools.verify.runs import GRADIENT_FLOOR, compare, record

SGD = {"optimizer.name": "SGD", "optimizer.lr": 0.1}
SPECS = {"job.imports": ["tests.specs"], "checkpoint.enable": False}
# Settings that only decide where and how the arithmetic happens, which the one process therefore goes without.
_LAYOUT_KEYS = ("parallelism.", "activation_checkpoint.", "compile.", "training.enable_cpu_offload")


def _compare_all(runs):
    findings = []
    for config, reference, floor in runs:
        findings.append(compare(config, reference, floor=floor))
        world.wait_for_all()
    return findings


def check_layouts(folder, cases, floor=GRADIENT_FLOOR, alone=None):
    """`cases` maps a name to (layout, settings), all of one world size. Returns each name's `Findings`."""
    references, runs = {}, []
    for index, (layout, settings) in enumerate(cases.values()):
        settings = {**SPECS, **settings}
        unsplit = {key: value for key, value in settings.items() if not key.startswith(_LAYOUT_KEYS)} | (alone or {})
        if repr(unsplit) not in references:
            reference = references[repr(unsplit)] = Path(folder) / f"reference-{index}"
            reference.mkdir(parents=True)
            record(tiny_config(folder, unsplit, f"alone-{index}"), reference)
        config = tiny_config(folder, {**settings, **parse_layout(layout).overrides()}, f"split-{index}")
        runs.append((config, references[repr(unsplit)], floor))
    (size,) = {parse_layout(layout).world_size for layout, _ in cases.values()}
    merged = {name: Findings() for name in cases}
    for of_rank in run_ranks(size, _compare_all, runs):
        for name, findings in zip(cases, of_rank, strict=True):
            merged[name].merge(findings)
    return merged


def assert_same(findings_by_case):
    assert {name: findings.failures for name, findings in findings_by_case.items() if not findings.same} == {}
    for findings in findings_by_case.values():
        assert set(findings.worst) == {"initial weights", "batches", "loss", "gradient norm", "gradients", "weights"}
