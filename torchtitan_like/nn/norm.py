"""RMSNorm, with the best kernel for the device."""

from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, self.weight, self.eps)


class ZeroCentredRMSNorm(RMSNorm):
    """The gain is 1 + `weight`, which must begin at zero. Weight decay then draws the gain to one."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)
