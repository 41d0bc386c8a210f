"""Between points and voxels. The common tests check these ops' values and gradients at large sizes."""

import numpy as np
import paddle
import pytest
from helpers import bits, close, coo, line, tensor

from paddle_ext import sparse

pytestmark = pytest.mark.usefixtures("backend")


def test_find_rows_outside_the_grid_and_on_a_huge_one():
    last = 2**30 - 1
    x = coo(np.array([[1, 0], [last, 0], [last, 1]]), np.ones((2, 1), "float32"), (2, 2**30, 2**30))
    cells = [[0, 0, 1], [1, last, last], [1, last, last - 1], [0, -1, 2**30 + 1], [2, 0, 1], [0, 2**62, 1]]
    assert sparse.find_rows(x, cells).tolist() == [1, 0, -1, -1, -1, -1]


def test_no_sites_and_no_points():
    (empty, _), (x, _) = line([]), line([(2, 1)])
    cells, none = tensor([[0, 0, 0, 2]]), tensor(np.zeros((0, 4), "int64"))
    assert sparse.find_rows(empty, cells).tolist() == [-1] and sparse.find_rows(x, none).shape == [0]
    assert sparse.interpolate(empty, cells.astype("float32")).tolist() == [[0]]
    assert sparse.interpolate(x, none.astype("float32")).shape == [0, 1]
    for reduce in ("mean", "max", "sum"):
        assert sparse.pool_points(paddle.ones([1, 2]), [-1], empty, reduce).values().shape == [0, 2]
        assert sparse.pool_points(paddle.ones([0, 2]), [], x, reduce).values().tolist() == [[0, 0]]


def test_interpolate_at_edges_and_beside_values_that_are_not_finite():
    x, _ = line([(0, 10), (1, 20), (2, np.nan), (7, 30)])
    along = [-0.5, -0.25, 0.5, 1.0, 1.5, 3.5, 8.25, 8.5, np.nan, np.inf, 1e30]
    out = sparse.interpolate(x, tensor([[0, 0.5, 0.9, place] for place in along], "float32"))
    close(out.flatten(), [0, 10, 10, 15, 20, 0, 30, 0, 0, 0, 0])
    assert sparse.interpolate(x, tensor([[sample, 0.5, 0.5, 0.5] for sample in (1, -1, 0.5)])).sum() == 0


@pytest.mark.parametrize("reduce", ["mean", "max", "sum"])
def test_pool_points_gives_what_voxelize_does(reduce, rng):
    points = tensor(rng.random((400, 3)) * 3 + [206_490, 0, 0], "float32")
    x, rows = sparse.voxelize(points, 1, [206_490, 0, 0, 206_493, 2, 3], reduce=reduce)
    out = sparse.pool_points(points, rows, x, reduce)
    assert bits(out.values()) == bits(x.values()) and out.indices().tolist() == x.indices().tolist()


@pytest.mark.parametrize("row", [-2, 1])
def test_pool_points_names_a_bad_row(row):
    with pytest.raises(IndexError, match=rf"pool_points: rows\[1\] = {row} is outside \[-1, 1\)"):
        sparse.pool_points(paddle.ones([2, 1]), [0, row], line([(2, 1)])[0])


def test_rows_that_were_found_among_other_sites_are_refused():
    points = tensor([[0.5, 0.5, 0.5], [2.5, 0.5, 0.5], [2.5, 0.5, 0.5]])
    fine, rows = sparse.voxelize(points, 1, [0, 0, 0, 4, 2, 2])
    coarse = sparse.nn.MaxPool3D(2)(fine)
    assert coarse.nnz() == fine.nnz()
    for call in (lambda: sparse.devoxelize(coarse, rows), lambda: sparse.pool_points(points, rows, coarse)):
        with pytest.raises(ValueError, match=r"rows were found among 2 sites of the grid \[1, 2, 2, 4\]"):
            call()
    with pytest.raises(ValueError, match="use find_rows"):
        sparse.devoxelize(fine, sparse.find_rows(coarse, [[0, 0, 0, 0]]))
    again = sparse.sparse_coo_tensor(fine.indices().numpy(), fine.values(), fine.shape)
    close(sparse.devoxelize(again, rows), points)
