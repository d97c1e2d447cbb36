"""`sweep`: search over config keys."""

import shlex
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import JobConfig
from torchtitan_like.config.overrides import parse_flag, split_flags
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError, require_extra


def main(arguments: Sequence[str]) -> int:
    parser = Parser("sweep", overrides=True)
    parser.epilog = "Any `--section.key value` applies to every trial, as under [set]. docs/sweeps.md has the format."
    parser.add_argument("sweep", help="a TOML file, or a shipped sweep's name (lr)")
    parser.add_argument("--folder", help="where the sweep lives, in place of the file's")
    parser.add_argument("--trials", type=positive_int, metavar="N", help="trials in all, in place of the file's")
    parser.add_argument("--parallel", type=positive_int, metavar="N", help="trials at a time, in place of the file's")
    parser.add_argument("--storage", metavar="URL", help="where the study is kept, in place of the file's")
    parser.add_argument("--check", action="store_true", help="check the sweep and prepare its data, but run no trial")
    options = parser.parse(arguments)
    names = ("folder", "trials", "parallel", "storage")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    overrides = dict(parse_flag(JobConfig, key, text) for key, text in split_flags(options.overrides))
    require_extra("optuna", "sweep", "sweep")

    from torchtitan_like.tools.sweep.results import table
    from torchtitan_like.tools.sweep.settings import load_sweep
    from torchtitan_like.tools.sweep.training import Sweep

    settings = load_sweep(options.sweep, given, overrides)
    sweep = Sweep(settings)
    if options.check:
        varied = [*sweep.space, *sweep.study.repeats[0]]
        print(f"The sweep can run: {sweep.study.size} trials over {', '.join(varied)}.")
        return 0
    result = sweep.run()
    print(table(result, settings.metric), flush=True)
    if result.best_trial is None:
        what = "trial" if settings.seeds == 1 else "setting's seeds all"
        raise RunError(f"no {what} completed; each has a log.txt under {result.folder / 'trials'}")
    files, chosen = "trials.csv, sweep.png and best.toml", "best"
    if sweep.ladder:
        print(f"\n{sweep.ladder.report(result)}", flush=True)
        files, chosen = "trials.csv, ladder.json, ladder.png and predicted.toml", "predicted"
    notice(f"\n{files} are in {result.folder}. To train the {chosen} one:")
    notice(f"  torchtitan-like train {shlex.quote(str(result.folder / f'{chosen}.toml'))}")
    if len(settings.arms) > 1 and not sweep.ladder:
        notice(f"For the differences between the arms:\n  torchtitan-like compare {shlex.quote(str(result.folder))}")
    return 0
