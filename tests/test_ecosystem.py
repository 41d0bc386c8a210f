"""Export, stored files, and the rest of what an ordinary Paddle layer can do."""

import copy

import models
import numpy as np
import paddle
import pytest
from helpers import ROOT, bits, close, run_python, tensor
from paddle.jit.sot.utils import strict_mode_guard

from paddle_ext import __version__, nn, sparse

CHECKS = 4 * 3  # Of each output: at four sizes, by three routes.
RELEASES = sorted(path.parent for path in (ROOT / "tests" / "stored").glob("*/schemas.json"))
OUTPUTS = {"0.1.0": 11, "0.2.0": 21, "0.3.0": 27}


def test_exports_run_in_a_fresh_process(tmp_path):
    models.store(tmp_path)
    printed = run_python(code=f"import models; print(models.verify({str(tmp_path)!r}))").stdout
    assert int(printed.split()[-1]) == OUTPUTS[__version__] * CHECKS


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_files_stored_by_each_release_still_open(release):
    assert models.verify(release) == OUTPUTS[release.name] * CHECKS


def test_a_model_with_the_patched_kl_div_loads_without_us(tmp_path):
    specs = [paddle.static.InputSpec([None, 2], "float32") for _ in range(2)]
    paddle.jit.save(paddle.nn.KLDivLoss("batchmean", log_target=True), str(tmp_path / "loss"), specs)
    assert "paddle_ext" not in (tmp_path / "loss.json").read_text()
    code = f"""
        import sys, paddle
        label = paddle.to_tensor([[0.0, -float("inf")]] * 3)
        loss = paddle.jit.load({str(tmp_path / "loss")!r})
        print(float(loss(-paddle.ones([3, 2]), label)), "paddle_ext" in sys.modules)
    """
    assert run_python(code=code).stdout.split() == ["1.0", "False"]


def test_an_exported_model_refuses_bad_ids_and_fine_tunes(tmp_path):
    layer = nn.EmbeddingBag(5, 2, "max")
    paddle.jit.save(layer, str(tmp_path / "bag"), [paddle.static.InputSpec([None, None], "int64")])
    loaded = paddle.jit.load(str(tmp_path / "bag"))
    loaded.train()
    for model in (layer, loaded):
        model(tensor([[1, 2, 4]])).sum().backward()
    close(loaded.parameters()[0].grad, layer.weight.grad)
    with pytest.raises(IndexError, match="the id 5"):
        paddle.jit.load(str(tmp_path / "bag"))(tensor([[5]]))


@pytest.mark.parametrize("name", models.MODELS)
@strict_mode_guard(False)  # Tracing leaves a Sequential's loop to run eagerly when it meets a sparse layer.
def test_deepcopy_summary_and_default_to_static(name, rng):
    model = models.MODELS[name]()
    inputs = [tensor(a) for a in model.inputs(rng, 6)]
    twin, static = copy.deepcopy(model), paddle.jit.to_static(copy.deepcopy(model))
    for each in (model, twin, static):
        for _ in range(2):
            sum(out.square().sum() for out in each(*inputs)).backward()
    for original, *copies in zip(model.parameters(), twin.parameters(), static.parameters()):
        for other in copies:
            assert original.data_ptr() != other.data_ptr()
            close(other, original)
            if original.grad is not None:
                close(other.grad, original.grad, 1e-4)
    # paddle.summary counts the layers whose forward runs, and a stream's step is not RowConv's forward.
    summarised, given = (model.lookahead, inputs[:1]) if name == "stream" else (model, inputs)
    assert paddle.summary(Spread(summarised), input=given)["total_params"] == sum(p.size for p in model.parameters())


class Spread(paddle.nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(*inputs)


def test_a_captured_function_may_close_over_eager_tensors():
    label, table = tensor([[0.5]], grad=True), tensor([[2.0]], grad=True)

    def loss(ids):
        return nn.functional.kl_div(nn.functional.embedding_bag(ids, weight=table, sparse=True), label)

    paddle.jit.to_static(loss, full_graph=True)(tensor([[0]])).backward()
    assert table.grad.tolist() == [[-0.5]] and label.grad is None


class Bags(paddle.io.Dataset):
    """Calls a threaded kernel inside the loader's forked workers."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        ones = nn.functional.row_conv(paddle.ones([400, 600]), paddle.ones([1, 600]))
        return np.full((3, 2), index % 4 * int(ones.mean())), np.array([index % 2])


def test_model_fit_with_loader_workers():
    Bags()[0]
    net = paddle.nn.Sequential(
        nn.EmbeddingBag(4, 8, sparse=True), nn.RowConv(8, 1), paddle.nn.Flatten(), paddle.nn.Linear(24, 2)
    )
    model = paddle.Model(net)
    model.prepare(
        paddle.optimizer.Adam(0.05, parameters=net.parameters()), paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy()
    )
    model.fit(paddle.io.DataLoader(Bags(), batch_size=8, num_workers=2, use_shared_memory=False), epochs=3, verbose=0)
    assert model.evaluate(Bags(), batch_size=8, verbose=0)["acc"] == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda attr: nn.EmbeddingBag(3, 2, weight_attr=attr),
        lambda attr: nn.EmbeddingBagCollection([(3, 2), (4, 1)], weight_attr=attr),
        lambda attr: nn.RowConv(3, 2, weight_attr=attr),
        lambda attr: sparse.nn.Conv3DTranspose(1, 1, 2, weight_attr=attr),
        lambda attr: sparse.nn.SyncBatchNorm(2, weight_attr=attr),
    ],
)
def test_param_attr(build, request):
    name = request.node.name
    weight = build(paddle.ParamAttr(name, paddle.nn.initializer.Constant(3), learning_rate=0.5)).parameters()[0]
    assert weight.name.startswith(name) and weight.optimize_attr["learning_rate"] == 0.5
    assert bits(weight) == bits(paddle.full(weight.shape, 3.0))
