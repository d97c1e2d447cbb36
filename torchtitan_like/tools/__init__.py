"""Users of the trainer: everything that a command does beyond parsing and printing."""
