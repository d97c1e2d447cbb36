"""RMSNorm, with the best kernel for the device."""

from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the fastest kernel for the device."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, self.weight, self.eps)


class ZeroCentredRMSNorm(RMSNorm):
    """An RMSNorm whose gain is 1 + `weight`. That must begin at zero, and weight decay draws the gain to one."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)
