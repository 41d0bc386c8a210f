"""What sparse tensors need besides convolution. The twins work through sorted keys."""

from .groups import Groups, group_samples, group_sites, try_copies_if_ascending
from .join import How, join
from .points import check_rows, corners, find_rows, group_points, pool
from .values import as_subclass, copy_of_indices, link_to_values, prune, relu, to_dense
from .voxels import cells, fill_voxels, hard_cells

__all__ = [
    "Groups",
    "How",
    "as_subclass",
    "cells",
    "check_rows",
    "copy_of_indices",
    "corners",
    "fill_voxels",
    "find_rows",
    "group_points",
    "group_samples",
    "group_sites",
    "hard_cells",
    "join",
    "link_to_values",
    "pool",
    "prune",
    "relu",
    "to_dense",
    "try_copies_if_ascending",
]
