import numpy as np
import paddle
import pytest
from helpers import bits, close, cloud, run_python, tensor
from paddle.jit.sot.utils import strict_mode_guard
from paddles_names import changed_since, located, snapshot

import paddle_ext

pytestmark = pytest.mark.usefixtures("stock")
GRID = (2, 9, 10, 11)

# Everything that importing the package replaces or adds, by its name within `paddle`.
ADDED = ["nn.EmbeddingBag", "nn.RowConv", "nn.functional.embedding_bag", "nn.functional.row_conv"]
WRAPPED = [
    "jit.sot.utils.paddle_api_config.break_graph_tensor_method",
    "nn.SyncBatchNorm.convert_sync_batchnorm",
    "pir.Block.kwargs",
    "sparse.nn.SyncBatchNorm.convert_sync_batchnorm",
]
ON_IMPORT = [*ADDED, *WRAPPED, "nn.functional.kl_div"]
WITH_SPARSE = [
    *(f"sparse.{name}" for name in ("add", "multiply", "sparse_coo_tensor", "subtract")),
    *(f"sparse.nn.{name}" for name in paddle_ext.sparse.nn.__all__ if name != "functional"),
    *(f"sparse.nn.functional.{name}" for name in paddle_ext.sparse.nn.functional.__all__),
]


def test_the_import_changes_only_the_listed_names():
    code = f"""
        from paddles_names import changed_since, located, snapshot
        before = snapshot()
        import paddle_ext
        assert changed_since(before) == located({ON_IMPORT}), changed_since(before) ^ located({ON_IMPORT})
        paddle_ext.unpatch()
        assert not changed_since(before), changed_since(before)
    """
    run_python(code=code)


def test_patch_and_unpatch_are_safe_to_repeat():
    before, listed = snapshot(), located([*ON_IMPORT, *WITH_SPARSE])
    for sparse in (False, True, True, False):
        paddle_ext.patch(sparse)
    assert changed_since(before) == listed
    assert paddle.nn.functional.kl_div is paddle_ext.nn.functional.kl_div and paddle.nn.RowConv is paddle_ext.nn.RowConv
    assert paddle.sparse.add is paddle_ext.sparse.add
    assert float(paddle.nn.KLDivLoss(log_target=True)(tensor([-1.0]), tensor([-float("inf")]))) == 0
    paddle_ext.unpatch()
    paddle_ext.unpatch()
    assert not changed_since(before)


def test_paddles_own_names_win(monkeypatch):
    monkeypatch.setattr(paddle.nn, "EmbeddingBag", "theirs", raising=False)
    paddle_ext.patch()
    assert paddle.nn.EmbeddingBag == "theirs" and paddle.sparse.nn.Conv3D is not paddle_ext.sparse.nn.Conv3D


def test_the_patch_works_in_a_static_program():
    paddle_ext.patch()
    with paddle.static.program_guard(program := paddle.static.Program()), paddle.base.framework._dygraph_guard(None):
        x = paddle.static.data("x", [None, 2])
        loss = paddle.nn.functional.kl_div(x, x.exp() * 2, "batchmean")
        (value,) = paddle.static.Executor().run(program, {"x": np.zeros((3, 2), "float32")}, [loss])
    close(value, 4 * np.log(2))


@pytest.mark.parametrize("name", WRAPPED)
def test_a_paddle_without_a_name_that_we_wrap_gets_all_the_others(name, monkeypatch):
    ((owner, attribute),) = located([name])
    for holder in getattr(owner, "__mro__", [owner]):
        if attribute in vars(holder):
            monkeypatch.delattr(holder, attribute)
    before, lacking = snapshot(), {pair for pair in located(WRAPPED) if not hasattr(*pair)}
    paddle_ext.patch()
    assert changed_since(before) == located(ON_IMPORT) - lacking and (owner, attribute) in lacking
    paddle_ext.unpatch()
    assert not changed_since(before)


def test_the_old_static_programs():
    code = """
        import numpy as np, paddle, paddle_ext, pytest
        from paddle_ext import nn, sparse
        paddle.enable_static()
        x, ids = paddle.static.data("x", [3, 2]), paddle.static.data("ids", [1, 3], "int64")
        losses = [paddle.nn.functional.kl_div(x, x + 2, "mean", log) for log in (False, True)]
        feed = {"x": np.zeros((3, 2), "float32"), "ids": np.zeros((1, 3), "int64")}
        print(*paddle.static.Executor().run(feed=feed, fetch_list=losses))
        for call in (
            lambda: nn.functional.row_conv(x, x),
            lambda: nn.functional.embedding_bag(ids, x),
            lambda: nn.functional.kl_div_with_logits(x, x),
            lambda: nn.RowConv(2, 1).step(x.unsqueeze(0)),
            lambda: sparse.sparse_coo_tensor(ids, x, [4, 2]),
        ):
            with pytest.raises(ValueError, match="old static"):
                call()
    """
    printed = run_python(code=code, FLAGS_enable_pir_api="0").stdout.split()
    close(np.array(printed, float), [2 * np.log(2), 2 * np.exp(2)])


def encoder():
    """In the style of Paddle3D's encoders: it knows only `paddle.sparse`."""
    from paddle.sparse import nn

    class Residual(paddle.nn.Layer):
        def __init__(self, width, key):
            super().__init__()
            self.conv = nn.SubmConv3D(width, width, 3, padding=1, bias_attr=False, key=key)
            self.norm, self.relu = nn.BatchNorm(width, epsilon=1e-3, momentum=0.01), nn.ReLU()

        def forward(self, x):
            return self.relu(paddle.sparse.add(self.norm(self.conv(x)), x))

    class Encoder(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            down = nn.Conv3D(8, 8, (3, 1, 1), stride=(2, 1, 1), padding=(1, 0, 0), bias_attr=False)
            self.body = paddle.nn.Sequential(
                nn.SubmConv3D(4, 8, 3, key="a"), Residual(8, "a"), down, nn.BatchNorm(8), Residual(8, "b")
            )
            self.convolutions = [layer for layer in self.sublayers() if isinstance(layer, (nn.Conv3D, nn.SubmConv3D))]
            self.norms = [layer for layer in self.sublayers() if isinstance(layer, nn.BatchNorm)]

        def forward(self, features, coordinates):
            x = paddle.sparse.sparse_coo_tensor(
                coordinates.transpose((1, 0)), features, [*GRID, 4], stop_gradient=False
            )
            return self.body(x).to_dense().transpose([0, 4, 1, 2, 3])

    return Encoder()


def inputs(rng):
    indices, values = cloud(rng, GRID, 300, 4)
    order = np.lexsort(indices[::-1])
    return tensor(values[order], "float32"), tensor(indices.T[order].copy(), "int32")


@pytest.mark.parametrize("static", [False, True])
@strict_mode_guard(False)  # Tracing leaves a Sequential's loop to run eagerly when it meets a sparse layer.
def test_a_paddle3d_encoder_trains_unchanged(rng, static):
    paddle_ext.patch(sparse=True)
    model, batch = encoder(), inputs(rng)
    assert (len(model.convolutions), len(model.norms)) == (4, 3)
    optimizer, losses = paddle.optimizer.AdamW(0.03, parameters=model.parameters()), []
    model = paddle.jit.to_static(model) if static else model
    for _ in range(25):
        loss = model(*batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 10


def test_checkpoints_load_from_stock_paddle_and_into_it(rng, tmp_path):
    theirs, again, batch = encoder(), encoder(), inputs(rng)
    theirs.eval()
    expected = theirs(*batch)
    paddle.save(theirs.state_dict(), str(tmp_path / "theirs"))
    paddle_ext.patch(sparse=True)
    ours = encoder()
    ours.eval()
    assert ours.set_state_dict(paddle.load(str(tmp_path / "theirs"))) == ([], [])
    close(ours(*batch), expected, 1e-4)
    assert again.set_state_dict(ours.state_dict()) == ([], [])
    assert list(map(bits, again.parameters())) == list(map(bits, theirs.parameters()))
