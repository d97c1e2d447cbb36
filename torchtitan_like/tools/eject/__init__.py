"""A run's config, model and loop as one file, made from the installed source. See docs/extending.md."""

from torchtitan_like.tools.eject.assemble import assemble
from torchtitan_like.tools.eject.compare import Change, compare, with_record

__all__ = ["Change", "assemble", "compare", "with_record"]
