"""`snapshot`: copy the project's source, by itself or ahead of a run."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config
from torchtitan_like.console import notice


def main(arguments: Sequence[str]) -> int:
    parser = Parser("snapshot", overrides=True)
    parser.epilog = "With --config, any `--section.key value` applies to that config, as for `train`."
    parser.add_argument("root", nargs="?", help="the project (default: this git repository, or this folder)")
    parser.add_argument("--folder", help="a folder or fsspec URL to keep it under (default: outputs/snapshots)")
    parser.add_argument("--id", dest="run_id", help="the id whose hash names the copy (default: the time)")
    parser.add_argument("--reuse", action="store_true", default=None, help="accept an existing copy of that id")
    parser.add_argument("--max-mb", type=float, help="refuse to copy more megabytes than this (default: 100)")
    parser.add_argument("--config", help="take the copy that this config's run will use under job.snapshot")
    parser.add_argument("--list", action="store_true", help="print the copied files in place of the copy's location")
    options = parser.parse(arguments)
    names = ("root", "folder", "run_id", "reuse", "max_mb")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if not given.get("max_mb", 1) > 0:
        parser.error("--max-mb must be above 0")
    if options.config and given:
        parser.error("with --config, the job.snapshot_* settings say what to copy where")
    if options.overrides and not options.config:
        parser.error(f"{options.overrides[0]} needs --config")

    from torchtitan_like.snapshot import snapshot_of_run, take_snapshot

    if options.config:
        config = load_config(options.config, options.overrides)
        snapshot = snapshot_of_run(config)
        if not config.job.snapshot:
            notice("The run uses this copy only when it is started with --job.snapshot.")
    else:
        snapshot = take_snapshot(**given)
    print("\n".join(snapshot.files) if options.list else snapshot.location)
    return 0
