"""A run's whole objective for the plain loop: each term at once, over the whole batch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.engine import UnsplitModel
from torchtitan_like.engine.objective import sequence_loss_of
from torchtitan_like.model.ends import shadowing, through
from torchtitan_like.model.info import ModelInfo, is_causal
from torchtitan_like.nn import BatchTotal, Ends, Router
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.batches import LOSS_KEYS, real_tokens, with_padding_apart, without_padding
from torchtitan_like.step.objective.losses import CrossEntropy
from torchtitan_like.step.objective.sequences import SequenceLoss, Sequences
from torchtitan_like.step.objective.terms import MAIN, LastStage, Term
from torchtitan_like.tools.verify.plain import Losses, next_token_loss


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | float = 1) -> Tensor:
    return (F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels) * weights).sum()


def _z_loss(logits: Tensor, labels: Tensor, weights: Tensor | float = 1) -> Tensor:
    return (logits.logsumexp(-1).square() * weights)[labels != IGNORE_INDEX].sum()


def _divergence(heat: float, logits: Tensor, labels: Tensor, teacher: Tensor, weights: Tensor | float = 1) -> Tensor:
    losses = F.kl_div((logits / heat).log_softmax(-1), (teacher / heat).softmax(-1), reduction="none").sum(-1)
    return (losses * weights)[labels != IGNORE_INDEX].sum() * heat**2


def forward_inputs(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """What `forward` gets of a batch, with the tokens as `input`."""
    info = ModelInfo(model)
    if not is_causal(model) and "token_mask" in batch[0] and info.takes("document_ids"):
        batch = with_padding_apart(batch)
    inputs = {name: x for name, x in batch[0].items() if name not in LOSS_KEYS}
    if "document_ids" in inputs and not info.takes("positions"):
        inputs.pop("positions", None)
    return inputs


@dataclass
class PlainObjective:
    terms: dict[str, Term]
    """With the main one under `MAIN`."""
    teachers: dict[str, nn.Module] = field(default_factory=dict)
    sequence_loss: SequenceLoss | None = None
    """It takes the main term's place. Its reference is the teacher under `MAIN`."""
    counts: dict[Router, Tensor] = field(default_factory=dict)
    """Of the latest batch: each router's real tokens for each expert."""

    @classmethod
    def of(cls, run: UnsplitModel, teachers: dict[str, nn.Module]) -> "PlainObjective":
        spec, config, dims, taught = run.spec, run.config, ParallelDims(), run.config.distillation
        built = spec.build_loss_fn(config, parallel_dims=dims)
        main = cross_entropy if type(built) is CrossEntropy else built
        terms = {MAIN: Term(main, 1 - taught.weight if taught.teacher else 1)}
        terms |= spec.build_terms_fn(config, dims, run.model_args) if spec.build_terms_fn else {}
        if config.training.z_loss:
            terms["z"] = Term(_z_loss, config.training.z_loss)
        if taught.teacher:
            terms["distill"] = Term(partial(_divergence, taught.temperature), taught.weight, teacher=taught.teacher)
        return cls(terms, teachers, sequence_loss_of(run))

    def borrowed(self, model: nn.Module) -> list[str]:
        """The terms that only the spec's own code defines. The plain loop calls that code, and cannot vouch for it."""
        info, written_here = ModelInfo(model), ("z", "distill")
        found = [] if self.terms[MAIN].loss is cross_entropy else ["loss, from build_loss_fn"]
        found += ["loss, as a plugin's function of log-probabilities"] if self.sequence_loss else []
        found += [f"loss/{name}, from build_terms_fn" for name in self.terms if name and name not in written_here]
        found += [f"loss/{module.name}, from the model's AuxiliaryLoss" for module in info.auxiliary_losses.values()]
        for router in info.routers.values():
            found += [f"the balancing state, from {type(router).__name__}.rebalance"]
        return list(dict.fromkeys(found))

    def __call__(self, model: nn.Module, batch: Batch) -> Losses:
        info, inputs = ModelInfo(model), forward_inputs(model, batch)
        real = real_tokens(batch, is_causal(model))
        if info.takes("sample_weights"):
            inputs["sample_weights"] = real / real.sum().clamp(min=1)
        has_only_labels = batch[0].keys().isdisjoint(LOSS_KEYS) and batch[1].ndim == 2 and real.any()
        with self._inside_blocks(info, inputs) as inside:
            if self.sequence_loss:
                losses = self._of_sequences(self.sequence_loss, model, inputs, batch[1])
            elif has_only_labels and len(self.terms) == 1 and self.terms[MAIN].loss is cross_entropy:
                losses = next_token_loss(model, (inputs, batch[1]))
            else:
                losses = self._at_the_head(model, inputs, batch, real)
        modules = Counter(module.name for module in info.auxiliary_losses.values())
        for name, count in modules.items():  # The log has the mean over the modules, without their weights.
            logged = sum((value.detach() for _, value in inside[name]), torch.zeros(())) / count
            weighted = sum((weight * value for weight, value in inside[name]), torch.zeros(()))
            losses[f"loss/{name}"] = (1.0, logged + weighted - weighted.detach())
        return losses

    def _of_sequences(self, loss: SequenceLoss, model: nn.Module, inputs: dict[str, Tensor], labels: Tensor) -> Losses:
        is_in = F.one_hot(inputs["document_ids"], loss.size) * (labels != IGNORE_INDEX)[..., None]

        def log_probs(logits: Tensor) -> Tensor:
            picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
            return (picked.double() * is_in).sum(1)

        ours = log_probs(_call(model, inputs))
        theirs = log_probs(self._taught(self.teachers[MAIN], inputs)) if loss.reference else torch.zeros_like(ours)
        return {"loss": (1.0, loss.function(Sequences(ours, theirs, is_in.sum(1).double()))["loss"].float().mean())}

    def _at_the_head(self, model: nn.Module, inputs: dict[str, Tensor], batch: Batch, real: Tensor) -> Losses:
        labels = {name: term.labels(batch) for name, term in self.terms.items() if term.labels}
        labels = {name: without_padding(own, batch, real) for name, own in labels.items()} | {MAIN: batch[1]}
        last = LastStage(model, nn.Identity(), {}, None, inputs, labels, batch[0].get("loss_weights"), SequenceSplit())
        with ExitStack() as stack:
            needs_hidden = not all(term.needs_only_predictions for term in self.terms.values())
            ends = stack.enter_context(through(model, _Noting(last), enters=False)) if needs_hidden else {}
            logits = _call(model, inputs | ends)

        losses = {}
        for name, term in self.terms.items():
            predictions, own, given = logits, labels.get(name, batch[1]), {}
            if term.hidden or term.head != "head":
                last.hidden[name] = term.hidden(last) if term.hidden else last.hidden[MAIN]
                predictions = (last.head if term.head == "head" else getattr(model, term.head))(last.hidden[name])
            if term.teacher:
                given["teacher"] = self._taught(self.teachers[name], inputs)
            if last.weights is not None and not term.labels:
                given["weights"] = last.weights
            trained = own != IGNORE_INDEX
            count = float((trained if term.labels else batch[0].get("loss_denominator", trained)).sum())
            loss = cross_entropy if type(term.loss) is CrossEntropy else term.loss
            losses[f"loss/{name}".rstrip("/")] = (term.weight, loss(predictions, own, **given) / (count or 1))
        return losses

    @torch.no_grad()
    def _taught(self, teacher: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return _call(teacher, ModelInfo(teacher).own_inputs(inputs))

    @contextmanager
    def _inside_blocks(self, info: ModelInfo, inputs: dict[str, Tensor]) -> Iterator[dict[str, list[Any]]]:
        """Collects each `AuxiliaryLoss` as a weight and a value that autograd follows, and each router's choices."""
        inside: dict[str, list[Any]] = defaultdict(list)

        def add(name: str, x: Tensor, losses: Tensor, sample_weights: Tensor | None, weight: float = 1.0) -> Tensor:
            if sample_weights is not None and losses.requires_grad:
                inside[name].append((weight, (losses * sample_weights.reshape(len(losses), -1)).sum()))
            return x

        def count(router: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: tuple[Tensor, Tensor]) -> None:
            weights = args[1] if len(args) > 1 else kwargs.get("sample_weights")
            if weights is not None and torch.is_grad_enabled():
                chosen = result[1][(weights != 0).reshape(len(weights), -1).expand(result[1].shape[:2])]
                self.counts[router] += chosen.flatten().bincount(minlength=router.n_experts)

        self.counts = {router: torch.zeros(router.n_experts, dtype=torch.long) for router in info.routers.values()}
        with ExitStack() as stack:
            for module in info.auxiliary_losses.values():
                stack.enter_context(shadowing(module, forward=partial(add, module.name)))
            for router in info.routers.values():
                stack.enter_context(router.register_forward_hook(count, with_kwargs=True))
            totals = {each: torch.zeros(each.size, dtype=torch.float64) for each in info.of_type(BatchTotal).values()}
            if totals:
                for module, total in totals.items():
                    stack.enter_context(module.adding_to(total))
                with torch.no_grad():
                    _call(info.model, inputs)
                for module, total in totals.items():
                    stack.enter_context(module.holding(total))
            yield inside


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return model(inputs["input"], **{name: x for name, x in inputs.items() if name != "input"})


@dataclass
class _Noting(Ends):
    """Keeps what further heads start from."""

    last: LastStage

    def leave(self, head: Callable[[Tensor], Tensor], hidden: Tensor, context: Any = None) -> Tensor:
        self.last.head, self.last.hidden[MAIN], self.last.context = head, hidden, context
        return head(hidden)
