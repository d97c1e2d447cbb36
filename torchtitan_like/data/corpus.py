"""A run's training data: its open sources, and the order over them."""

from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.data.files import is_remote
from torchtitan_like.data.opening import open_source
from torchtitan_like.data.order import Steps, visit
from torchtitan_like.data.plan import build_order, limited_sources, resumes_first_rules, weight_phases
from torchtitan_like.data.stream import Sample
from torchtitan_like.data.tokenizer import as_encoder
from torchtitan_like.errors import ConfigError


class Corpus:
    """Opening it prepares whatever the cache lacks."""

    def __init__(self, config: JobConfig, tokenizer: Any, by_first_rules: bool | None = None) -> None:
        """Unless told, it follows the rules of the run that it resumes."""
        self.config, self.encoder = config, as_encoder(tokenizer)
        self.by_first_rules = resumes_first_rules(config) if by_first_rules is None else by_first_rules
        self.sources = limited_sources(config)
        self.names = list(self.sources)
        self.opened = [
            open_source(name, source, self.encoder, config, by_first_rules=self.by_first_rules)
            for name, source in self.sources.items()
        ]
        self._samples = [opened.training for opened in self.opened]
        for source, samples in zip(self.sources.values(), self._samples, strict=True):
            if not len(samples):
                raise ConfigError(
                    f"{source.path} has {samples.tokens:,} tokens to train on, fewer than the "
                    f"{config.training.seq_len + 1:,} of one sequence; add data, or lower training.seq_len"
                )
        self.steps = Steps(config.training, config.data.skip_steps)
        self._sizes = [len(samples) for samples in self._samples]
        self.phases = weight_phases(config, self._sizes)
        self._order = build_order(self.phases, self.steps)
        self._seed = config.training.seed if config.data.shuffle else None

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index` of the run, and its number there."""
        source, count = self._order.at(index)
        return source, visit(count, self._sizes[source], source, self._seed)

    def sample(self, index: int) -> Sample:
        source, number = self.locate(index)
        return self._samples[source].sample(number, self.config.data.document_masking)

    def summary(self) -> str:
        """Each source's tokens, its share of the whole run, and how often the run goes through it."""
        counts = self._order.counts(self.steps.end(self.config.training.steps))
        width = max(len("source"), *map(len, self.names))
        lines = [f"{'source':<{width}} {'tokens':>17} {'share':>7} {'epochs':>8}"]
        remarks: list[str] = []
        for (name, source), opened, count in zip(self.sources.items(), self.opened, counts, strict=True):
            epochs = count / len(opened.training)
            shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
            lines.append(f"{name:<{width}} {opened.training.tokens:>17,} {count / sum(counts):>7.1%} {shown:>8}")
            remarks += opened.remarks
            if epochs > 1 and source.max_tokens and is_remote(source.path):
                remarks.append(f"{name} repeats within its max_tokens of {source.max_tokens:,}, which a resume keeps")
        if jumps := self.steps.jumps:
            remarks.append(f"data.skip_steps: from step {jumps[-1]} on, step N takes batch N + {len(jumps)}")
        return "\n".join(lines + remarks)
