"""Using a whole, unsplit model."""
