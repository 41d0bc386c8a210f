"""Functions, named as in `paddle.nn.functional`."""

from ._embedding_bag import embedding_bag
from ._kl_div import js_div_with_logits, kl_div, kl_div_with_logits, kl_div_with_top_k
from ._linear_distillation import linear_distillation_loss
from ._row_conv import row_conv

__all__ = [
    "embedding_bag",
    "js_div_with_logits",
    "kl_div",
    "kl_div_with_logits",
    "kl_div_with_top_k",
    "linear_distillation_loss",
    "row_conv",
]
