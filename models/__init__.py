"""Model families. Each folder with a `get_train_spec()` is found by its name."""
