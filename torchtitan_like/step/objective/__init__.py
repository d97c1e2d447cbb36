"""What a run minimises: named terms, each a sum over the tokens of the global batch."""
