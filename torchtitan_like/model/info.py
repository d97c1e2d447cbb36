"""`ModelInfo`: what a model is made of, as far as its modules and signatures show."""

import copy
import inspect
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from types import ModuleType
from typing import Any, Literal

from torch import Tensor, nn

from torchtitan_like.model.contract import offered
from torchtitan_like.model.names import plain_name
from torchtitan_like.nn import AuxiliaryLoss, Experts, ExtraInput, Masking, Mixture, Router, Sharding, Traits

Role = Literal["embedding", "matrix", "expert", "head", "gain", "other"]
_HEAD_NAMES = ("output", "lm_head", "head")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class ModelInfo:
    """It describes the unsplit model or one stage's part. `probes.py` adds what only running a model shows."""

    def __init__(self, model: nn.Module, sharding: Sharding | None = None) -> None:
        self.model, self.name, self.sharding = model, type(model).__name__, sharding or sharding_of(model)
        self.has_head = has_head(model)
        self.modules = {plain_name(name): module for name, module in model.named_modules()}
        traits, inputs = offered(model, "traits"), offered(model, "extra_inputs")
        self.traits = traits if isinstance(traits, Traits) else Traits()
        self.extra_inputs: Mapping[str, ExtraInput] = inputs if isinstance(inputs, Mapping) else {}
        self.image_encoder = image_encoder_of(model)

    def takes(self, argument: str) -> bool:
        return accepts(self.model, argument)

    def encodes_images(self, name: str) -> bool:
        """Whether only images reach the module or parameter of this name."""
        return _is_within(name, self.image_encoder)

    def own_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of another model's inputs that this one takes. An image encoder takes all that images bring."""
        wanted = {"input", *self.extra_inputs, *filter(self.takes, inputs)}
        if self.image_encoder:
            wanted |= inputs.keys() - {"positions", "document_ids", "sample_weights"}
        return {name: x for name, x in inputs.items() if name in wanted}

    def of_type(self, kind: Any) -> dict[str, Any]:
        return {name: module for name, module in self.modules.items() if isinstance(module, kind)}

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        """The main list of blocks, which a pipeline divides between its stages."""
        return _members(self.model, [self.sharding.blocks]) if self.sharding else blocks_of(self.model)

    @cached_property
    def towers(self) -> dict[str, nn.Module]:
        return _members(self.model, self.sharding.towers if self.sharding else ())

    @cached_property
    def later_blocks(self) -> dict[str, nn.Module]:
        return _members(self.model, self.sharding.later_blocks if self.sharding else ())

    @property
    def all_blocks(self) -> dict[str, nn.Module]:
        """The blocks of every list. Each is recomputed and, outside an image encoder, sharded and compiled alone."""
        return self.towers | self.blocks | self.later_blocks

    @cached_property
    def regions(self) -> list[str]:
        """The modules within blocks that tensor parallel gives the whole sequence and a share of the features."""
        rows = self.in_blocks(self.sharding.row if self.sharding else ())
        return list(dict.fromkeys(name.rpartition(".")[0] for name in rows))

    @property
    def whole_sequence(self) -> list[str]:
        """The modules that get the whole sequence from tensor parallel, whether it splits their features or not."""
        return [*self.regions, *self.in_blocks(self.sharding.whole_sequence if self.sharding else ())]

    @cached_property
    def per_head(self) -> set[str]:
        """The parameters that `sharding.per_head` names, by themselves or by their module."""
        entries = self.sharding.per_head if self.sharding else ()
        paths = tuple(f"{block}.{entry}." for block in self.blocks | self.later_blocks for entry in entries)
        return {name for name, _ in self.model.named_parameters() if f"{name}.".startswith(paths)}

    def in_blocks(self, names: Iterable[str]) -> dict[str, nn.Module]:
        """Returns the modules that have these names within a block that works on the hidden state."""
        paths = (f"{block}.{name}" for name in names for block in self.blocks | self.later_blocks)
        return {path: self._every_name[path] for path in paths if path in self._every_name}

    @cached_property
    def _every_name(self) -> dict[str, nn.Module]:
        return dict(self.model.named_modules(remove_duplicate=False))

    def kinds(self, count_numbers: bool = True) -> dict[str, str]:
        """Maps each block's name to that of the first block with the same modules, shapes and settings.

        Without `count_numbers`, a setting that only repeats a block's number makes no difference.
        """
        first: dict[Any, str] = {}
        known: dict[int, str] = {}
        outlines = {name: _outline(block, known) for name, block in self.blocks.items()}
        settings = [(key, value == repr(n)) for n, each in enumerate(outlines.values()) for key, value in each.items()]
        # A hybrid has its number under another name in each kind of block.
        left_out = (
            set() if count_numbers else {key for key, _ in settings} - {key for key, same in settings if not same}
        )
        return {
            name: first.setdefault(tuple(item for item in outline.items() if item[0] not in left_out), name)
            for name, outline in outlines.items()
        }

    def kinds_to_probe(self) -> dict[str, str]:
        """Like `kinds`, but it ignores the blocks' numbers if the model says that they make no difference."""
        return self.kinds(count_numbers=not offered(self.model, "numbers_are_labels", False))

    @property
    def first_stage(self) -> tuple[str, ...]:
        """The modules beside the blocks that the first pipeline stage holds."""
        sharding = self.sharding or Sharding()
        return _outermost([sharding.embedding, *sharding.before, *sharding.towers])

    @property
    def last_stage(self) -> tuple[str, ...]:
        sharding = self.sharding or Sharding()
        return _outermost([sharding.output, *sharding.after, *sharding.later_blocks])

    @property
    def last_stage_with_ties(self) -> tuple[str, ...]:
        """The last stage also holds a tied embedding, so that the shared weight has one name on both stages."""
        tied = set(self.model.get_submodule((self.sharding or Sharding()).output).parameters())
        shared = (name for name in self.first_stage if tied & set(self.model.get_submodule(name).parameters()))
        return (*self.last_stage, *shared)

    @property
    def routers(self) -> dict[str, Router]:
        return self.of_type(Router)

    @cached_property
    def auxiliary_losses(self) -> dict[str, AuxiliaryLoss]:
        return self.of_type(AuxiliaryLoss)

    @cached_property
    def roles(self) -> dict[str, Role]:
        """What each parameter is for. A `gain` may also be a bias, and `other` is for such as convolutions."""
        names = ((plain_name(name), parameter) for name, parameter in self.model.named_parameters())
        declared = offered(self.model, "parameter_roles", {})
        return {name: declared.get(name) or self._role(name, parameter) for name, parameter in names}

    def _role(self, name: str, parameter: Tensor) -> Role:
        module = self.modules.get(name.rpartition(".")[0])
        if parameter.ndim < 2 or name.endswith("bias") or isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return "gain"
        if isinstance(module, nn.Embedding):
            return "embedding"
        if name.startswith(self._heads):
            return "head"
        in_numbered_block = any(level.isdigit() for level in name.split("."))
        if min(parameter.shape[-2:]) == 1 or isinstance(module, nn.Conv1d | nn.Conv2d):
            return "other"
        if isinstance(module, nn.Linear) or in_numbered_block:
            return "expert" if isinstance(module, Experts) else "matrix"
        return "other"

    @cached_property
    def _heads(self) -> tuple[str, ...]:
        """The output layer is the declared one. Otherwise it has a usual name, or is a last layer that gives logits."""
        if self.sharding:
            return (f"{self.sharding.output}.",)
        vocabularies = {module.num_embeddings for module in self.of_type(nn.Embedding).values()}
        last = [name for name, linear in [*self.of_type(nn.Linear).items()][-1:] if linear.out_features in vocabularies]
        return tuple(f"{name}." for name in (*_HEAD_NAMES, *last))


class Absent(nn.Module):
    """Stands for a module that another pipeline stage holds."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def sharding_of(model: nn.Module) -> Sharding | None:
    sharding = offered(model, "sharding")
    return sharding if isinstance(sharding, Sharding) else None


def image_encoder_of(model: nn.Module) -> tuple[str, ...]:
    """A submodule that merely happens to be called `image_encoder` declares nothing."""
    names = offered(model, "image_encoder")
    return names if isinstance(names, tuple) else ()


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def find_module(root: nn.Module, name: str) -> nn.Module | None:
    """A submodule, if it exists and is on this pipeline stage."""
    try:
        module = root.get_submodule(name)
    except AttributeError:
        return None
    return None if isinstance(module, Absent) else module


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Returns this stage's blocks by name. Without a `sharding`, they are the list of modules with most weights."""
    if sharding := sharding_of(model):
        name = sharding.blocks
    else:
        lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList | nn.ModuleDict) and name}
        lists = {name: m for name, m in lists.items() if not _is_within(name, image_encoder_of(model))}
        if not lists:
            return {}
        # A `ModuleDict` may also be a mere namespace around the embedding and the real list.
        alike = {name: m for name, m in lists.items() if len({type(child) for child in m.children()}) == 1} or lists
        name = max(alike, key=lambda name: sum(p.numel() for p in alike[name].parameters()))
    return _members(model, [name])


def hidden_of(value: Any) -> Tensor | None:
    """The hidden state among a block's arguments or results."""
    first = next(iter(value), None) if isinstance(value, tuple | list) else value
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def _members(model: nn.Module, lists: Iterable[str]) -> dict[str, nn.Module]:
    children = ((name, *child) for name in lists for child in (find_module(model, name) or Absent()).named_children())
    no_blocks = Absent | nn.ModuleList | nn.ModuleDict
    return {f"{name}.{key}": block for name, key, block in children if not isinstance(block, no_blocks)}


def _outermost(names: list[str]) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(names) if not any(name.startswith(f"{other}.") for other in names))


def _outline(block: nn.Module, known: dict[int, str]) -> dict[str, Any]:
    outline: dict[str, Any] = {name: (p.shape, p.requires_grad) for name, p in block.named_parameters()}
    for name, module in block.named_modules():
        settings = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
        outline[name] = type(module)
        for key, value in (settings | dict(module.named_buffers(recurse=False))).items():
            outline[f"{name}.{key}"] = known.get(id(value)) or known.setdefault(id(value), brief(value))
    return outline


def brief(value: Any, depth: int = 4) -> str:
    """Describes a setting as text. Two that are alike read the same, whatever objects or closures hold their values."""
    if isinstance(value, Tensor):
        has_few_values = value.numel() <= 256 and type(value) is Tensor and not value.is_meta
        return str(value.tolist() if has_few_values else value.shape if value.is_meta else id(value))
    if isinstance(value, nn.Module | type | ModuleType) or not depth:
        return getattr(value, "__name__", type(value).__qualname__)
    if isinstance(value, Mapping | list | tuple):
        return str([brief(each, depth - 1) for each in (value.items() if isinstance(value, Mapping) else value)])
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return f"{id(value.__code__)}{brief([*cells, *(value.__defaults__ or ())], depth)}"
    if isinstance(value, partial):
        return brief([value.func, *value.args, *value.keywords.values()], depth)
    if inspect.ismethod(value):
        return value.__qualname__
    held = getattr(value, "__dict__", None)
    return f"{type(value).__qualname__}{brief([*held.values()], depth)}" if held else repr(value).partition(" at 0x")[0]


def without(model: nn.Module, names: Collection[str]) -> nn.Module:
    """Returns a copy of the model with the same names, in which the named modules are `Absent`."""
    return copy.deepcopy(model, {id(model.get_submodule(name)): Absent() for name in names})


def accepts(model: nn.Module, argument: str) -> bool:
    """Whether the model's `forward` names an argument; `**kwargs` might swallow it unread."""
    inner = getattr(model, "_orig_mod", model)
    return argument in inspect.signature(type(inner).forward).parameters


def required_inputs(model: nn.Module) -> list[str]:
    """The arguments of `forward`, after the tokens, that have no default."""
    _, *arguments = inspect.signature(model.forward).parameters.values()
    return [a.name for a in arguments if a.default is a.empty and a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]


def has_head(model: nn.Module) -> bool:
    """A submodule that merely happens to be called `head` promises nothing about `forward`."""
    return sharding_of(model) is not None or inspect.isfunction(offered(type(model), "head"))


def is_causal(model: nn.Module) -> bool:
    """Goes by what the model says in its `traits` or its `Masking`, and runs no probe."""
    declared = getattr(offered(model, "traits"), "causal", None)
    return declared is not False and all(masking.causal for masking in maskings_of(model))


def maskings_of(model: nn.Module) -> list[Masking]:
    """Returns those for the tokens. A `Masking` in a module that `embed` uses is for something else, as an image."""
    sharding = sharding_of(model) or Sharding()
    others = tuple(f"{name}." for name in (*sharding.before, *sharding.towers))
    return [m for name, m in model.named_modules() if isinstance(m, Masking) and not name.startswith(others)]


def mixtures_of(model: nn.Module) -> list[Mixture]:
    return [module for module in model.modules() if isinstance(module, Mixture)]


def added_by_plugins(model: nn.Module) -> dict[str, nn.Parameter]:
    modules = ((path, module) for path, module in model.named_modules() if offered(module, "init_added_parameters"))
    names = (
        f"{path}.{name}".lstrip(".") for path, module in modules for name in offered(module, "added_parameters", ())
    )
    wanted = set(names)
    return {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False) if name in wanted}
