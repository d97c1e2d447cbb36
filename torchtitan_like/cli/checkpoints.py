"""`checkpoints`: list and check a run's checkpoints."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("checkpoints")
    parser.add_argument("run", help="a dump folder, a checkpoint folder or one checkpoint, as a path or URL")
    parser.add_argument("--check", action="store_true", help="check every file's checksum; exit 1 if any is damaged")
    options = parser.parse(arguments)

    from rich.filesize import decimal

    from torchtitan_like.checkpoint.inventory import take_inventory

    rows = take_inventory(options.run, options.check)
    print(f"{'checkpoint':<16} {'tokens':>18} {'size':>10}  state")
    is_damaged = False
    for row in rows:
        tokens, size = ("-", "-") if row.tokens is None else (f"{row.tokens:,}", decimal(row.size))
        print(f"{row.name:<16} {tokens:>18} {size:>10}  {row.state}", flush=True)
        is_damaged |= row.is_damaged
    return int(options.check and is_damaged)
