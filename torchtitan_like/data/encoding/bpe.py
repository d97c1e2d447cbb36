"""Byte-level BPE in the `tokenizers` library: converted from tiktoken's ranks, or trained anew."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)

# A byte-level vocabulary spells each byte as one character: itself where that is visible, else the next from U+0100.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_INVISIBLE)}
_BYTES = {character: byte for byte, character in _SPELLING.items()}


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def bytes_of(token: str) -> bytes:
    """Undo a byte-level vocabulary's spelling of a token."""
    return token.translate(_BYTES).encode("latin-1", errors="replace")


def _around(model: models.Model, pattern: str | None) -> Tokenizer:
    tokenizer = Tokenizer(model)
    split = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_level_bpe(
    ranks: dict[bytes, int], specials: dict[str, int], pattern: str | None, bos: str | None
) -> Tokenizer:
    """Build the tokenizer that gives tiktoken's ids for these ranks."""
    merges = [
        (_spell(token[:cut]), _spell(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    special_of = {id: token for token, id in reversed(specials.items())}
    vocabulary = {_spell(token): id for token, id in ranks.items()}
    for id in sorted(set(range(max(special_of) + 1)) - set(ranks.values())):  # `transformers` expects no gaps.
        vocabulary[special_of.setdefault(id, f"<|unused_{id}|>")] = id
    # Oniguruma reads `{1,3}+` as a repeated group, not as possessive, and `$` as the end of any line.
    pattern = pattern and pattern.replace(",3}+", ",3}").replace("+$", r"+\z")
    tokenizer = _around(models.BPE(vocabulary, merges, ignore_merges=bool(merges)), pattern)
    tokenizer.add_special_tokens([special_of[id] for id in sorted(special_of)])
    if bos:
        tokenizer.post_processor = starting_with(bos, specials[bos])
    return tokenizer


def starting_with(bos: str | None, id: int) -> processors.PostProcessor:
    """Return a post-processor that puts BOS before a text, and nothing after it."""
    start = [bos] if bos else []
    return processors.TemplateProcessing([*start, "$A"], [*start, "$A", *start, "$B"], [(bos, id)] if bos else [])


def train_bpe(texts: Iterable[str], vocab_size: int, specials: list[str], progress: bool = False) -> Tokenizer:
    """Train a tokenizer that splits text as Llama 3 does. The special tokens take the last ids."""
    tokenizer = _around(models.BPE(), LLAMA3_PATTERN)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(specials), initial_alphabet=alphabet, show_progress=progress
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer
