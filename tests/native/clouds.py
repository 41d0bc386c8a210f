"""A generated LiDAR sweep, for timing the sparse kernels. It needs only the standard library."""

import array
import math
import random

GRID = (32, 1504, 1504)  # z, y, x, in voxels of 0.15 × 0.1 × 0.1 m.


def sweep(shrink=1):
    """Sorted (z, y, x) sites: 64 beams meet the ground, or rough walls. `shrink` keeps only a sector of them."""
    rng, sites, steps = random.Random(0), set(), 3600
    for step in range(math.ceil(steps / shrink)):
        if step % 40 == 0:
            wall, roughness = rng.uniform(24, 74), rng.choice([0.02, 0.02, 0.3])
        turn = 2 * math.pi * step / steps
        for beam in range(64):
            slope = 0.03 - 0.3 * (beam / 63) ** 2
            distance = min(wall + rng.gauss(0, roughness), 2 / -slope if slope < 0 else math.inf)
            position = 2.1 + slope * distance, 75.2 + distance * math.sin(turn), 75.2 + distance * math.cos(turn)
            sites.add(tuple(int(along / size) for along, size in zip(position, (0.15, 0.1, 0.1))))
    return sorted(sites)


def write(path, shrink=1):
    """As int32: the grid, and then each site."""
    path.write_bytes(array.array("i", [number for site in (GRID, *sweep(shrink)) for number in site]).tobytes())
    return path
