"""`faults.audit_every` catches one flipped bit, names the rank, and otherwise changes nothing."""

import socket

import torch

from tests.exact.runs import AWKWARD, check_exact
from tests.families import QWEN3_MOE
from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.info import blocks_of
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.step.audit import suspects

AUDITED = AWKWARD | {"faults.audit_every": 2, "training.global_batch_size": 8, "checkpoint.enable": False}


def flipped(x):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(torch.uint8).view(-1)[0] ^= 1  # The lowest bit of one element, which the sum may even round away.
    return x


class Flip(Callback):
    """On one rank, spoils the nth result of one kind in step 2."""

    def __init__(self, rank, kind, nth):
        self.rank, self.kind, self.left = rank, kind, nth

    def spoil(self, x):
        self.left -= 1
        return flipped(x) if self.left == 0 else x

    def before_step(self, trainer):
        self.weights = [local(p.detach()).clone() for p in named_parameters(trainer.model_parts).values()]
        if trainer.step != 2 or trainer.parallel_dims.rank != self.rank:
            return
        linear = next(iter(blocks_of(trainer.model_parts[0]).values())).attention.wo
        if self.kind == "gradient":
            vars(linear)["forward"] = lambda x: x @ self.watched(linear.weight.clone()).T
        elif self.kind == "activation":
            linear.register_forward_hook(lambda _, args, y: y + (self.spoil(y.detach()) != y) * 1e-3)
        else:
            finish = trainer.gradients.finish
            trainer.gradients.finish = lambda: [finish(), (own := local(linear.weight.grad)).copy_(self.spoil(own))]

    def watched(self, weight):
        weight.register_hook(self.spoil)
        return weight


def _alarms(runs):
    alarms = []
    for config, flip in runs:
        trainer = Trainer(config, [flip])
        try:
            trainer.train()
            alarms.append("no alarm")
        except RunError as error:
            now = [local(p.detach()) for p in named_parameters(trainer.model_parts).values()]
            alarms.append(str(error) if all(map(torch.equal, now, flip.weights)) else "the step was applied")
        world.wait_for_all()
    return alarms


def assert_named(folder, cases):
    configs = [
        tiny_config(folder, AUDITED | parse_layout(each).overrides(), f"{n}") for n, (each, _) in enumerate(cases)
    ]
    flips = [flip for _, flip in cases]
    for alarms in run_ranks(parse_layout(cases[0][0]).world_size, _alarms, list(zip(configs, flips, strict=True))):
        start = "step 2: the audit found silent corruption on rank {} on {}, "
        assert [alarm.partition("whose")[0] for alarm in alarms] == [
            start.format(flip.rank, socket.gethostname()) for flip in flips
        ]


def test_a_flipped_bit_is_traced_to_its_rank_in_either_deal(tmp_path):
    assert_named(tmp_path, [("dp_shard=3", Flip(1, "gradient", 1)), ("dp_shard=3", Flip(2, "gradient", 3))])


def test_two_ranks_and_two_stages_are_told_apart(tmp_path):
    shards = [Flip(1, "gradient", 2), Flip(0, "gradient", 3), Flip(1, "sum", 1)]
    assert_named(tmp_path, [*(("dp_shard=2", flip) for flip in shards), ("pp=2", Flip(1, "activation", 2))])


def test_clean_audits_raise_no_alarm_and_leave_no_trace(tmp_path):
    assert check_exact(tmp_path, {"experts": ("dp_shard=2", AWKWARD | QWEN3_MOE | {"faults.audit_every": 1})}) == {}


def test_two_ranks_that_each_repeat_themselves_are_both_named():
    key = ((3, "weight"), 0)
    assert suspects([[{key: 1}, {}, {key: 1}, {}], [{}, {key: 2}, {}, {key: 2}], [{}] * 4]) == [0, 1]
