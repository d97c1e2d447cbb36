"""Configs that run as they are. Commands accept their names in place of a path."""
