"""A model's inference cost. Operations are counted, because a clock would also time the trials running beside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count


def count_gflops(work: Callable[[], object]) -> float:
    """Count the GFLOPs of the convolutions, matrix products and attention in `work`. A multiply-add counts as two."""
    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}  # torch counts only the GPU's
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        work()
    return counter.get_total_flops() / 1e9


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, key, value)
