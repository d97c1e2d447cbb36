"""Sweeps that run as they are: `torchtitan-like sweep NAME`."""
