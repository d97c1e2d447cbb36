"""The way in from Hugging Face and the way out to it, and sampling from a model. See docs/huggingface.md."""
