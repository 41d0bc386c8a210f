"""Checkpoints and voxels, against spconv itself."""

import numpy as np
import paddle
import pytest
import spconv.pytorch as sp
import torch
from helpers import bits, close, cloud, coo, tensor
from spconv.pytorch.utils import PointToVoxel

from paddle_ext import sparse
from paddle_ext.sparse import nn

pytestmark = pytest.mark.xdist_group("spconv")


@pytest.fixture(autouse=True)
def _one_thread():
    """spconv's CPU results are wrong on more."""
    torch.set_num_threads(1)


class Inverse(paddle.nn.Layer):
    def __init__(self, down, up):
        super().__init__()
        self.add_sublayer("0", down)
        self.add_sublayer("1", up)

    def forward(self, x):
        down, up = self.children()
        return up(down(x), like=x)


def networks(rank):
    """The same layers, there and here. Square weights would let a wrong layout through the check of shapes."""
    Subm, Conv, Up, Back = (
        getattr(sp, f"{name}{rank}d") for name in ("SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv")
    )
    OurSubm, OurConv, OurUp = (
        getattr(nn, name.format(rank)) for name in ("SubmConv{}D", "Conv{}D", "Conv{}DTranspose")
    )
    kernel = (1, 3, 5)[-rank:]
    pairs = [
        (Subm(4, 6, kernel), OurSubm(4, 6, kernel)),
        (torch.nn.BatchNorm1d(6, 1e-3), nn.BatchNorm(6, epsilon=1e-3)),
        (torch.nn.ReLU(), nn.ReLU()),
        (Subm(6, 6, 1), OurSubm(6, 6, 1)),
        (Conv(6, 5, 1, bias=False), OurConv(6, 5, 1, bias_attr=False)),
        (torch.nn.Linear(5, 5), paddle.nn.Linear(5, 5)),
        (torch.nn.BatchNorm1d(5), paddle.nn.BatchNorm1D(5)),
        (
            sp.SparseSequential(Conv(5, 5, 3, 2, 1, indice_key="down"), Back(5, 5, 3, "down")),
            Inverse(OurConv(5, 5, 3, 2, 1), OurUp(5, 5, 3, 2, 1)),
        ),
        (Conv(5, 5, 1, 2), OurConv(5, 5, 1, 2)),
        (Up(5, 3, 2, 2), OurUp(5, 3, 2, 2)),
    ]
    theirs, ours = sp.SparseSequential(*(pair[0] for pair in pairs)), nn.Sequential(*(pair[1] for pair in pairs))
    torch.manual_seed(0)
    for key, value in theirs.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5 if "var" in key else -1, 1)
    for layer in theirs:  # In eval(), its convolutions fuse the bias, which the CPU build refuses.
        layer.train(not isinstance(layer, torch.nn.BatchNorm1d))
    ours.eval()
    return theirs, ours


@pytest.mark.parametrize("convert", [lambda value: value, torch.Tensor.numpy], ids=["tensors", "arrays"])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_loaded_network_gives_spconvs_output(rank, convert, rng):
    (theirs, ours), grid = networks(rank), (2, 7, 9, 11)[: rank + 1]
    sparse.load_spconv(ours, {key: convert(value) for key, value in theirs.state_dict().items()})
    indices, values = cloud(rng, grid, 60, 4)
    x = sp.SparseConvTensor(torch.tensor(values).float(), torch.tensor(indices.T.copy()).int(), grid[1:], grid[0])
    with torch.no_grad():
        expected = theirs(x).dense().numpy()
    out = sparse.to_dense(ours(coo(indices, values.astype("float32"), grid)), channels_first=True)
    close(out / np.abs(expected).max(), expected / np.abs(expected).max())


def test_a_backbone_within_a_detectors_checkpoint():
    theirs = sp.SparseSequential(sp.SubMConv3d(2, 3, 3), torch.nn.PReLU(3, 0.125), sp.SubMConv3d(3, 3, 3))
    state = {f"backbone_3d.{key}": value for key, value in theirs.state_dict().items()}
    state |= {"backbone_3d_head.0.weight": np.ones(1), "global_step": np.ones(1)}
    ours = nn.Sequential(nn.SubmConv3D(2, 3, 3), paddle.nn.PReLU(3), nn.SubmConv3D(3, 3, 3))
    for prefix in ("backbone_3d", "backbone_3d."):
        assert sparse.load_spconv(ours, state, prefix=prefix) == ([], [])
    assert ours[1]._weight.tolist() == [0.125] * 3
    state["backbone_3d.3.bias"], before = state.pop("backbone_3d.2.bias"), bits(ours[2].bias)
    state["backbone_3d.0.bias"] = np.full(3, 7)
    assert sparse.load_spconv(ours, state, prefix="backbone_3d", strict=False) == (["2.bias"], ["backbone_3d.3.bias"])
    assert ours[0].bias.tolist() == [7] * 3 and bits(ours[2].bias) == before
    with pytest.raises(ValueError, match=r"'backbone_3d.0.weight'\] must have shape \[3, 3, 3, 2, 3\]"):
        sparse.load_spconv(ours, state, prefix="backbone_3d", strict=False, version=1)


@pytest.mark.parametrize("kernel", [(1, 1, 1), (1, 3, 5)])
def test_a_weight_of_version_1_is_as_ours(kernel, rng):
    layer, weight = nn.SubmConv3D(3, 3, kernel, bias_attr=False), rng.random((*kernel, 3, 3), np.float32)
    sparse.load_spconv(layer, {"weight": weight}, version=1)
    close(layer.weight, weight, 0)


def test_parameters_of_a_half_type_load():
    layer, model = sp.SubMConv3d(2, 3, 3).bfloat16(), nn.SubmConv3D(2, 3, 3)
    sparse.load_spconv(model, dict(layer.named_parameters()))
    close(model.weight, layer.weight.detach().float().permute(1, 2, 3, 4, 0).numpy(), 0)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda state: state.pop("9.bias"), ValueError, r"lacks the model's \['9.bias'\]"),
        (lambda state: state.update(extra=np.ones(1)), ValueError, r"lacks its \['extra'\]"),
        (
            lambda state: state.update({"9.weight": np.ones((2, 2, 2, 5, 3))}),
            ValueError,
            r"'9.weight'.*\[3, 2, 2, 2, 5\]",
        ),
        (lambda state: state.update({"9.bias": "text"}), TypeError, r"'9.bias'.*'text'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(spoil, error, message):
    theirs, ours = networks(3)
    state, before = theirs.state_dict(), list(map(bits, ours.parameters()))
    spoil(state)
    with pytest.raises(error, match=f"load_spconv: .*{message}"):
        sparse.load_spconv(ours, state)
    assert list(map(bits, ours.parameters())) == before


@pytest.mark.parametrize(
    ("size", "bounds"),
    [
        ([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1]),
        ([0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1]),
        ([0.32, 0.3, 0.7], [-50, -51.2, -5, 50, 51.2, 3]),
    ],
)
@pytest.mark.parametrize("max_voxels", [500, 20000])
def test_hard_voxelize_gives_spconvs_voxels(size, bounds, max_voxels, rng, backend):
    centres = rng.uniform(np.array(bounds[:3]) - 1, np.array(bounds[3:]) + 1, (300, 3))
    points = centres[rng.integers(0, 300, 3000)] + rng.standard_normal((3000, 3)) * 0.1
    points = np.column_stack([points.round(2), rng.random(3000)]).astype(
        "float32"
    )  # Scanners round, onto cells' edges.
    expected = PointToVoxel(size, bounds, 4, max_voxels, 3)(torch.tensor(points))
    for ours, theirs in zip(sparse.hard_voxelize(tensor(points), size, bounds, 3, max_voxels), expected, strict=True):
        close(ours, theirs.numpy(), 0)
