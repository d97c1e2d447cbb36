"""What the library's image-text types need beyond its language models. Only a run with images imports it."""
