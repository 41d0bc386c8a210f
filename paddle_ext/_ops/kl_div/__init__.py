"""The distillation losses, and the matrix products of the one that includes the last Linear."""

from .losses import as_flags, from_logits, kl_div, slopes_from_logits
from .product import as_factor, multiply, plus_product
from .top_k import slopes_with_top_k, with_top_k

__all__ = [
    "as_factor",
    "as_flags",
    "from_logits",
    "kl_div",
    "multiply",
    "plus_product",
    "slopes_from_logits",
    "slopes_with_top_k",
    "with_top_k",
]
