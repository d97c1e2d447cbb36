"""The check that context parallel makes of a GPU's attention kernel before it relies on it."""

import pytest
import torch

from tests.gpu_rules.stand_in import StandInKernels
from torchtitan_like.nn.kernels import kernels_for, on_cpu_tensors
from torchtitan_like.parallel.context import can_attend_in_parts


class InParts(StandInKernels):
    def has_parts(self, q, v):
        return True


class InBaseTwo(InParts):
    def attention_part(self, *arguments):
        out, log_totals = super().attention_part(*arguments)
        return out, 1.4427 * log_totals


@pytest.mark.parametrize(("kernels", "is_used"), [(InParts(), True), (InBaseTwo(), False), (StandInKernels(), False)])
def test_only_a_kernel_that_gives_plain_attention_is_used(kernels, is_used):
    with on_cpu_tensors(kernels):
        assert can_attend_in_parts(kernels, torch.device("cpu")) == is_used


@pytest.mark.gpu
def test_cudnn_passes_from_hopper_on():
    device = torch.device("cuda")
    assert can_attend_in_parts(kernels_for(device), device) == (torch.cuda.get_device_capability() >= (9, 0))
