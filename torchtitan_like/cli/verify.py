"""`verify`: compare layouts with one process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config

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
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.runtime.layouts import parse_layout

    layouts = [parse_layout(text) for text in options.layout]

    from torchtitan_like.tools.verify import verify

    faults, against = [], []
    for index, (layout, findings) in enumerate(verify(config, layouts)):
        if index == 0:
            print(_row("layout", "result", _COLUMNS))
        result = "same" if findings.same else "FAILED" if findings.error else "DIFFERS"
        print(_row(str(layout), result, [_cell(findings, check) for check in _COLUMNS]), flush=True)
        faults += [f"{layout}: {findings.error}"] if findings.error else []
        other = findings.same_bits_as or "one process"
        for check, (size, where) in findings.failures.items():
            faults.append(f"{layout}: {check}: {where} differs from {other} by {size:.1e}")
        against += [f"{layout} has the same bits as {other}."] if findings.same_bits_as else []
    sound = ["Every layout gives the run of one process (largest relative differences shown).", *against]
    print("", *faults or sound, sep="\n")
    return 1 if faults else 0


def _row(layout: str, result: str, cells: Sequence[str]) -> str:
    padded = [f"{cell:<{max(9, len(column))}}" for cell, column in zip(cells, _COLUMNS, strict=True)]
    return "  ".join([f"{layout:<22}", f"{result:<7}", *padded]).rstrip()


def _cell(findings: "Findings", check: str) -> str:
    if check not in findings.worst:
        return "-"
    size, where = findings.worst[check]
    return "identical" if size == 0 else f"{size:.1e} {where}" if check == "gradients" else f"{size:.1e}"
