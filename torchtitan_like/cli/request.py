"""`request`: ask a live run to save, validate or stop after its present step."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.console import printable
from torchtitan_like.runtime.live import KINDS
from torchtitan_like.tools.status import send_request


def main(arguments: Sequence[str]) -> int:
    parser = Parser("request")
    parser.add_argument("run", help="a dump folder or a checkpoint folder, as a path or URL")
    parser.add_argument("what", choices=KINDS, type=str.lower, help="`stop` saves first")
    options = parser.parse(arguments)
    job = send_request(options.run, options.what)
    print(printable(f"Asked the job ({job.holder()}) to {options.what} after its present step."))
    return 0
