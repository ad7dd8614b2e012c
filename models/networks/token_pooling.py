"""Make a vision transformer pool both its class token and the mean of its patches."""

from typing import Any

import torch
from torch import Tensor, nn


class ClassTokenAndMean(nn.Module):
    """Pools as Virchow and Midnight do: the class token, and then the mean of the patches."""

    def __init__(self, prefix_count: int) -> None:
        super().__init__()
        self._prefix_count = prefix_count  # the class token and the registers

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, self._prefix_count :].mean(1)], dim=1)


def set_token_average_pooling(network: Any) -> None:
    """Change a class-token network in place to `token_avg`, with a new head of twice the width."""
    if not hasattr(network, "pool_include_prefix"):
        raise ValueError("it does not pool its features")
    network.attn_pool = ClassTokenAndMean(network.num_prefix_tokens)
    network.global_pool, network.pool_include_prefix = "token_avg", True
    network.head = nn.Linear(2 * network.embed_dim, network.num_classes)
