"""The way in from Hugging Face and the way out to it. See docs/huggingface.md.

start.py        the shape and the tokenizer that a run takes from a model or from another run
importing.py    the checks of that start, and the weights
origin.py       what the run keeps of it for the export
exporting.py    an export's tensors and settings
"""

from torchtitan_like.model.adapter import TableAdapter

__all__ = ["TableAdapter"]
