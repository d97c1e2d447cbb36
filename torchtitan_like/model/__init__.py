"""What the trainer asks of a model, and what it finds out about one. See docs/contract.md."""
