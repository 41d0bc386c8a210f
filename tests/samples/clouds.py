"""The grids and clouds of the sparse samples."""

import emulated_gpu
import oracles
from helpers import cloud, coo

# Every sample has one of these grids, so that a graph can hold it.
GRID, PLANE = (3, 9, 16, 21), (3, 40, 45)
SLAB = (PLANE[0], 1, *PLANE[1:])


def draw_cloud(rng, large, channels, grid=GRID):
    """With duplicates."""
    corner, points = ((2, 3, 3, 4) if grid == GRID else (2, 4, 5)), 14
    if large:  # On the emulator, several warps are enough.
        corner, points = ((2, 4, 5, 9) if grid == GRID else (2, 12, 15), 110) if emulated_gpu.ACTIVE else (grid, 2500)
    indices, values = cloud(rng, corner, points, channels, duplicates=True)
    return {"indices": indices, "values": values}


def on_grid(indices, values, grid=None):
    return coo(indices, values, grid or GRID, grad=not values.stop_gradient)


def flat(oracle, indices, values, **parameters):
    """A 3-D oracle, for a 2-D tensor."""
    if "weight" in parameters:
        parameters["weight"] = parameters["weight"][None]
    return oracle(oracles.at_depth_one(indices), values, **parameters)
