"""`replay`: take a step of an exact run again, and compare it with the log."""

from collections.abc import Sequence

from torchtitan_like.cli.generate import add_imports
from torchtitan_like.cli.parser import Parser, positive_int


def main(arguments: Sequence[str]) -> int:
    parser = Parser("replay", overrides=True)
    parser.add_argument("run", help="the dump folder of a run with training.exact")
    parser.add_argument("--step", type=positive_int, required=True, metavar="N", help="the step, counted from 1")
    parser.add_argument(
        "--nproc", type=positive_int, metavar="N", help="processes on this host (default: as few as the run allows)"
    )
    add_imports(parser)
    options = parser.parse(arguments)

    from torchtitan_like.tools.replay import replay

    found = replay(options.run, options.step, options.nproc, options.imports, options.overrides)
    origin = f"the checkpoint of step {found.start}" if found.start else "the run's start"
    if not found.differences:
        later = f", the first to be logged after step {options.step}," if found.step != options.step else ""
        print(f"Replayed from {origin}, step {found.step}{later} matches the record bit for bit.")
        return 0
    print(f"Replayed from {origin}, the run first differs from the record at step {found.step}:")
    for key, (logged, replayed) in found.differences.items():
        print(f"  {key}: logged {logged!r}, replayed {replayed!r}")
    if found.matched + 1 < found.step:
        print(f"The difference may have begun at step {found.matched + 1}; the steps between were not logged.")
    if found.changed:
        print(f"The bits depend on what has changed since the run: {'; '.join(found.changed)}.")
    return 1
