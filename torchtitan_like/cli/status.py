"""`status`: say what a run is doing."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("status")
    parser.add_argument("run", help="a dump folder or a checkpoint folder, as a path or URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse(arguments)

    from torchtitan_like.tools.status import as_text, status_of

    status = status_of(options.run)
    print(status.model_dump_json(exclude={"launch", "machine", "accepts"}) if options.json else as_text(status))
    return 0
