"""Copying the Python source that a model needs, for `export` and `eject`."""
