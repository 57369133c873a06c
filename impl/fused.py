"""What `fused=True` switches on: the same numbers in less time and memory. The tutorial needs none of it."""

import torch.nn.functional as F
from torch import Tensor


def fused_attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_prob: float) -> Tensor:
    """The heads of `attend`, from one kernel of torch's that never stores the weights."""
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_prob)


def lean_relu(x: Tensor) -> Tensor:
    """ReLU that works in place where no gradient is wanted, on the widest tensor of the layer."""
    return x.relu() if x.requires_grad else x.relu_()
