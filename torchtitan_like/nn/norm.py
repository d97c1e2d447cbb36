"""RMSNorm for the inside of a block."""

import torch.nn.functional as F
from torch import Tensor, nn


class InnerNorm(nn.RMSNorm):
    """Follows a linear, which under autocast gives bfloat16. A float32 gain would rule out the fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
