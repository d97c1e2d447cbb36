"""Cutting tokens into samples, and which comes when, also in a resume or a branch. Start at `stream` and `order`."""
