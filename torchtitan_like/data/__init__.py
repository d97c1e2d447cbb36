"""From the user's files to each step's batch.

A source passes through the subpackages in this order:

    listing/      which files a path or URL means
    reading/      a file's documents, records or ids
    encoding/     tokenizers and chat templates
    preparing/    the cache of tokens, with its checksums and findings
    cleaning/     the documents that the config drops or rearranges
    ordering/     samples, and which of them a step takes
    streaming/    all of that for a window of files at a time, as the run goes
    images/       what differs where records have images

`sources` says which sources a config means, `opening` takes one of them through those stages, and `corpus` mixes them.
`loader` and `validation_set` hand out the `batches`, and `resuming` goes on from a checkpoint. `migration/` is for the
runs of earlier releases alone. A format or a feature is imported only when the config or a file asks for it.
"""

from torchtitan_like.data.encoding.loading import build_tokenizer, load_tokenizer
from torchtitan_like.data.loader import build_dataloader
from torchtitan_like.data.sources import is_local
from torchtitan_like.data.validation_set import ValidationSet, open_validation_sets

__all__ = ["ValidationSet", "build_dataloader", "build_tokenizer", "is_local", "load_tokenizer", "open_validation_sets"]
