"""RMSNorm, with the best kernel for the device."""

from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, self.weight, self.eps)
