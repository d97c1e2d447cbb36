"""From a spec and a config to the objects that the loop uses."""

from torchtitan_like.engine.build import build_runner, build_validator, fill_weights
from torchtitan_like.engine.checks import build_blueprint, check_settings, find_spec, layout_rules
from torchtitan_like.engine.model_args import resolve_model_args, with_vocabulary
from torchtitan_like.engine.unsplit import UnsplitModel, apply_plugins, draft_model

__all__ = [
    "UnsplitModel",
    "apply_plugins",
    "build_blueprint",
    "build_runner",
    "build_validator",
    "check_settings",
    "draft_model",
    "fill_weights",
    "find_spec",
    "layout_rules",
    "resolve_model_args",
    "with_vocabulary",
]
