"""What sparse tensors need besides convolution. The twins work through sorted keys."""

from .groups import Groups, copy_if_ascending, group_samples, group_sites
from .join import How, join
from .values import link_to_values, prune, relu, to_dense
from .voxels import cells, fill_voxels, hard_cells

__all__ = [
    "Groups",
    "How",
    "cells",
    "copy_if_ascending",
    "fill_voxels",
    "group_samples",
    "group_sites",
    "hard_cells",
    "join",
    "link_to_values",
    "prune",
    "relu",
    "to_dense",
]
