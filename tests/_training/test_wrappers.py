"""What the first table changes in Paddle. Each test needs a process in which there has been none."""

import pytest
from helpers import ROOT, run_python

WRAPPED = [
    "DataParallel.__init__",
    "optimizer.Optimizer.set_state_dict",
    "DataParallel.init_reducer",
    *(f"amp.AmpScaler.{name}" for name in ("scale", "_unscale", "minimize")),
    "amp.GradScaler.step",
    *(f"base.core.eager.{name}" for name in ("run_backward", "run_partial_grad", "get_all_grads")),
    "nn.clip.ClipGradBase.__call__",
    *(f"optimizer.Optimizer.{name}" for name in ("__new__", "step", "minimize", "_apply_optimize")),
    "optimizer.Adam.step",
    "optimizer.AdamW.step",
]


def test_the_first_table_wraps_the_documented_names_for_good():
    code = f"""
        from paddles_names import changed_since, located, snapshot
        before = snapshot()
        import paddle, paddle_ext
        paddle_ext.unpatch()
        paddle_ext.nn.EmbeddingBag(3, 2)(paddle.to_tensor([[1]])).sum().backward()
        assert not changed_since(before)
        layer = paddle_ext.nn.EmbeddingBagCollection([(3, 2)], optimizer="sgd")
        layer(paddle.to_tensor([1]), [0, 1]).sum().backward()
        paddle_ext.unpatch()
        assert changed_since(before) == located({WRAPPED}), changed_since(before) ^ located({WRAPPED})
    """
    run_python(code=code)
    page = (ROOT / "docs" / "installing.md").read_text()
    assert [name for name in WRAPPED if f"{name.split('.')[-1]}`" not in page] == []


@pytest.mark.parametrize("name", ["amp.AmpScaler._unscale", "base.core.eager.get_all_grads"])
def test_a_paddle_without_one_of_them_gives_dense_gradients_and_refuses_to_fuse(name):
    code = f"""
        from paddles_names import changed_since, snapshot
        import paddle, paddle_ext, pytest
        del paddle.{name}
        before, ids = snapshot(), paddle.to_tensor([1])
        for layer in (paddle_ext.nn.EmbeddingBag(3, 1, sparse=True), paddle_ext.nn.EmbeddingBagCollection([(3, 1)])):
            with pytest.warns(UserWarning, match="{name}"):
                layer(ids, [0, 1]).sum().backward()
            assert layer.parameters()[0].grad.tolist() == [[0], [1], [0]]
        with pytest.raises(ValueError, match="optimizer='sgd' needs paddle.{name}"):
            paddle_ext.nn.EmbeddingBagCollection([(3, 1)], optimizer="sgd")
        assert not changed_since(before)
    """
    run_python(code=code)


def test_a_step_that_was_bound_before_the_wrappers_is_right():
    code = """
        import paddle, paddle_ext
        table = paddle.create_parameter([3, 1], "float32", default_initializer=paddle.nn.initializer.Constant(1))
        optimizer = paddle.optimizer.SGD(1.0, [table])
        step = optimizer.step
        paddle_ext.nn.functional.embedding_bag(paddle.to_tensor([[1]]), table, sparse=True).backward()
        step()
        print(table.flatten().tolist())
    """
    assert run_python(code=code).stdout.strip() == "[1.0, 0.0, 1.0]"


@pytest.mark.parametrize("passes", [1, 2])
def test_a_fused_update_that_runs_out_of_memory_changes_no_table(passes):
    """The limit rises until the update fits. The first table needs far less than the second."""
    code = f"""
        import resource, numpy as np, paddle, paddle_ext
        paddle_ext.set_num_threads(1)
        layer = paddle_ext.nn.EmbeddingBagCollection([(9, 1), (4_000_000, 1)], optimizer="adagrad")
        optimizer = paddle.optimizer.SGD(1.0, layer.parameters())
        for _ in range({passes}):
            layer(paddle.to_tensor(np.r_[0, :4_000_000]), [0, 1, 4_000_001]).sum().backward()
        before, failures = [value.numpy() for value in layer.state_dict().values()], 0
        for megabytes in range(4, 2000, 24):
            paddle_ext.empty_cache()
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, -1))
            try:
                optimizer.step()
                break
            except MemoryError:
                failures += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            assert all((value.numpy() == old).all() for value, old in zip(layer.state_dict().values(), before))
        assert failures and all((value.numpy() != old).any() for value, old in zip(layer.state_dict().values(), before))
    """
    run_python(code=code)
