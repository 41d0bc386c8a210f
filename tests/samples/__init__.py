"""One record per op and option. The common tests run each through outputs, gradients, dtypes, back ends, graphs,
instruction sets and thread counts."""

from . import embedding_bag, kl_div, row_conv, sparse_conv, sparse_tensor

SAMPLES = [*row_conv.SAMPLES, *kl_div.SAMPLES, *embedding_bag.SAMPLES, *sparse_conv.SAMPLES, *sparse_tensor.SAMPLES]
