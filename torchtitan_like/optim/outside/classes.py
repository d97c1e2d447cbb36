"""Finding an optimizer's class by its name, and constructing it from the config's settings."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from torchtitan_like.config.imports import import_source
from torchtitan_like.errors import ConfigError, did_you_mean

Group = dict[str, Any]


def optimizer_class(name: str) -> type[Optimizer]:
    module_name, _, class_name = name.rpartition(".")
    members = vars(import_source(module_name, "optimizer.name"))
    classes = {key: x for key, x in members.items() if isinstance(x, type) and issubclass(x, Optimizer)}
    if class_name not in classes:
        hint = did_you_mean(class_name, classes)
        raise ConfigError(f"optimizer.name: {module_name} has no torch optimizer {class_name!r}{hint}")
    return classes[class_name]


def named_arguments(name: str) -> set[str]:
    """What the constructors of the class and of its bases name. They may swallow anything else in `**kwargs`."""
    bases = [cls for cls in optimizer_class(name).__mro__ if issubclass(cls, Optimizer) and cls is not Optimizer]
    arguments = [each for cls in bases for each in inspect.signature(cls.__init__).parameters.values()]
    return {each.name for each in arguments if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def is_schedule_free(name: str) -> bool:
    """Such an optimizer trains one set of weights, and its `eval()` turns them into those to be evaluated."""
    return all(callable(getattr(optimizer_class(name), method, None)) for method in ("train", "eval"))


def construct(groups: Sequence[Group]) -> Optimizer:
    """One optimizer for groups that have the same `name` and `args`."""
    name = groups[0]["name"]
    keys = ["lr", "weight_decay"] if "weight_decay" in named_arguments(name) else ["lr"]
    settings = [{key: group[key] for key in keys} for group in groups]
    args = {key: tuple(x) if isinstance(x, list) else x for key, x in groups[0]["args"].items()}
    # An argument that the constructor does not name may be a key that it wants in each group.
    others = {key: value for key, value in args.items() if key not in named_arguments(name)}
    parameters = [{"params": group["params"], **own, **others} for group, own in zip(groups, settings, strict=True)]
    for group in parameters:
        if group["lr"] == settings[0]["lr"]:
            del group["lr"]  # It takes the constructor's, which the class may have scaled.
    cls: Any = optimizer_class(name)
    optimizer = cls(parameters, **settings[0], **args)
    if is_schedule_free(name):
        optimizer.train()
    return optimizer
