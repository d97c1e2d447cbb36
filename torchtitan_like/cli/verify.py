"""`verify`: compare the trainer with a plain PyTorch loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config
from torchtitan_like.errors import did_you_mean

if TYPE_CHECKING:
    from torchtitan_like.tools.verify import Findings

_COLUMNS = ("initial weights", "batches", "loss", "gradient norm", "weights", "resume", "gradients")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("verify", overrides=True)
    parser.add_config()
    parser.add_argument(
        "--layout",
        action="append",
        default=[],
        help="degrees such as dp_shard=2,tp=2, of dp_replicate, dp_shard, cp, tp, pp and ep; may be repeated "
        "(default: each axis alone, and the config's own combination)",
    )
    parser.add_argument(
        "--checks",
        metavar="A,B",
        help="the rows beside the layouts: none, or some of padding, packing, local_batch_size, recomputation, "
        "kernels, transformers, eval, export and compiling (default: all)",
    )
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.runtime.layouts import parse_layout

    layouts = [parse_layout(text) for text in options.layout]

    from torchtitan_like.tools.verify import CHECKS, verify

    checks = CHECKS if options.checks is None else options.checks.lower().replace(",", " ").split()
    for unknown in (check for check in checks if check not in (*CHECKS, "none")):
        parser.error(f"--checks has no {unknown}{did_you_mean(unknown, CHECKS)}")

    faults, remarks = [], []
    for index, (row, findings) in enumerate(verify(config, layouts, checks)):
        if index == 0:
            print(_row("run", "result", _COLUMNS))
        result = (
            "skipped" if findings.skipped else "same" if findings.same else "FAILED" if findings.error else "DIFFERS"
        )
        print(_row(str(row), result, [_cell(findings, check) for check in _COLUMNS]), flush=True)
        faults += [f"{row}: {findings.error}"] if findings.error else []
        for check, (size, where) in findings.failures.items():
            other = findings.same_bits_as or ("the unbroken run" if check == "resume" else findings.against)
            faults.append(f"{row}: {check}: {where} differs from {other} by {size:.1e}")
        if findings.skipped:
            remarks.append(f"{row} is skipped: {findings.skipped}.")
        if findings.same_bits_as and findings.same:
            remarks.append(f"{row} has the same bits as {findings.same_bits_as}.")
    sound = "Every row gives the run of the plain loop (largest relative differences shown)."
    print("", *remarks, *faults or [sound], sep="\n")
    return 1 if faults else 0


def _row(layout: str, result: str, cells: Sequence[str]) -> str:
    padded = [f"{cell:<{max(9, len(column))}}" for cell, column in zip(cells, _COLUMNS, strict=True)]
    return "  ".join([f"{layout:<22}", f"{result:<7}", *padded]).rstrip()


def _cell(findings: "Findings", check: str) -> str:
    if check not in findings.worst:
        return "-"
    size, where = findings.worst[check]
    return "identical" if size == 0 else f"{size:.1e} {where}" if check == "gradients" else f"{size:.1e}"
