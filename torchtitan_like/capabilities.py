"""A default builder declares what it can do, so that a run can be checked before anything is built.

A builder that declares nothing is neither trusted nor refused for that. The engine looks at the part that it has built,
and makes the same checks then.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

Capability = Literal[
    "reads_sources",  # A loader or validator reads the data that the config names.
    "loads_named_tokenizer",  # The tokenizer is the one that `model.tokenizer` names.
    "follows_sharding",  # The model is split as its `sharding` and the config say.
    "takes_microbatches",  # A pipeline's stages get whole microbatches, of any length and with every term's labels.
    "follows_optimizer_config",  # The optimizers are those of `[optimizer]`, and right in every layout.
]
Builder = TypeVar("Builder", bound=Callable[..., Any])


def declares(capability: Capability) -> Callable[[Builder], Builder]:
    def mark(builder: Builder) -> Builder:
        vars(builder)["capability"] = capability
        return builder

    return mark


def can(builder: Any, capability: Capability) -> bool:
    """`functools.partial` and `functools.wraps` pass a declaration on."""
    while isinstance(builder, partial):
        builder = builder.func
    return getattr(builder, "capability", None) == capability


def does_only(builder: Any, capability: Capability) -> bool:
    """Whether the builder declares this itself, so that no wrapper can have changed its arguments or its result."""
    return can(builder, capability) and not isinstance(builder, partial) and not hasattr(builder, "__wrapped__")
