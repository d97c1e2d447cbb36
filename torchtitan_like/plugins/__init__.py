"""Plugins change any spec's run from the config alone. docs/plugins.md gives the contract and the built-in ones."""

from torchtitan_like.plugins.contract import AdapterBase, Plugin, PluginConfigError, Weights
from torchtitan_like.plugins.record import plugin_callbacks
from torchtitan_like.plugins.registry import (
    active_plugins,
    layout_dependent_keys,
    provider,
    register_plugin,
    registrations,
)
from torchtitan_like.plugins.trained import export_adapter, final_weights, lasting_plugins

__all__ = [
    "AdapterBase",
    "Plugin",
    "PluginConfigError",
    "Weights",
    "active_plugins",
    "export_adapter",
    "final_weights",
    "lasting_plugins",
    "layout_dependent_keys",
    "plugin_callbacks",
    "provider",
    "register_plugin",
    "registrations",
]
