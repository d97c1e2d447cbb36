"""What happens to one batch: microbatches, the loss, and validation."""
