"""`coordinates`: check that a model's updates keep their size as it grows from its base shape."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import load_config


def main(arguments: Sequence[str]) -> int:
    parser = Parser("coordinates", overrides=True)
    parser.add_config()
    add = parser.add_argument
    add("--doublings", type=positive_int, default=3, metavar="N", help="of each size in model.base_args (default: 3)")
    add("--steps", type=positive_int, default=4, metavar="N", help="at each size (default: 4)")
    add("--unscaled", action="store_true", help="take the same sizes, but scale nothing")
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.tools.coordinates import check_coordinates

    faults = []
    for growth in check_coordinates(config, options.doublings, options.steps, not options.unscaled):
        print(f"{growth}\n", flush=True)
        faults += [f"the {place} with the {growth.axis}" for place in growth.faults]
    if faults:
        print(f"A tuned rate will not carry over: the updates drift in {', and '.join(faults)}.")
    else:
        print("The scaling holds: the steps move each activation about equally far at every size.")
    return int(bool(faults))
