"""Functions, named as in `paddle.nn.functional`."""

from ._embedding_bag import embedding_bag
from ._kl_div import kl_div, kl_div_with_logits
from ._row_conv import row_conv

__all__ = ["embedding_bag", "kl_div", "kl_div_with_logits", "row_conv"]
