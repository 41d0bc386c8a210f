"""Each refusal has the right type, and names the op, the argument and the value."""

import numpy as np
import paddle
import pytest
from helpers import bits, coo, line, run_python, tensor

import paddle_ext
from paddle_ext import nn, sparse
from paddle_ext._errors import Refusal
from paddle_ext.nn import functional as F
from paddle_ext.sparse.nn import functional as SF


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, dtype)


def bag(ids, offsets=None, **options):
    return F.embedding_bag(tensor(ids), ones(4, 1), offsets, **options)


def x(width=8):
    return line([(2, 1), (3, 2)], width)[0]


def filters(*size):
    return ones(*size, 1, 1)


VALUE_ERRORS = [
    (
        lambda: bag([0, 1, 2, 3], [0, 1, 2], include_last_offset=True),
        "embedding_bag: the last of offsets is 2, .* 2 of 4 ids in no bag",
    ),
    (lambda: bag([0, 1], []), "embedding_bag: offsets is empty, with 2 ids"),
    (lambda: bag([0, 1, 2], [0, 2, 1]), r"embedding_bag: offsets must not decrease, but offsets\[2\] = 1"),
    (lambda: bag([0, 1], [1]), r"offsets\[0\] must be 0, got 1"),
    (lambda: bag([0, 1], [0, 3]), r"offsets\[1\] = 3 is past the 2 ids"),
    (lambda: bag([0, 1]), r"x must have shape \[..., bag\] .* got \[2\]"),
    (lambda: bag([[0, 1]], [0]), r"x must have shape \[ids\] .* got \[1, 2\]"),
    (lambda: bag([[0]], mode="avg"), "mode must be one of 'sum', .* got 'avg'"),
    (lambda: bag([[0]], padding_idx=4), r"padding_idx must be in \[-4, 3\], got 4"),
    (lambda: bag([[0]], max_norm=-1), "max_norm .* got -1"),
    (lambda: bag([[0]], mode="max", per_sample_weights=ones(1, 1)), "per_sample_weights .* 'max'"),
    (lambda: bag([[0]], per_sample_weights=ones(2)), r"per_sample_weights .* got \[2\]"),
    (lambda: nn.EmbeddingBag(0, 3), "EmbeddingBag: num_embeddings .* got 0"),
    (lambda: nn.EmbeddingBagCollection([(2, 2)], optimizer="lamb"), "EmbeddingBagCollection: optimizer .* got 'lamb'"),
    (
        lambda: nn.EmbeddingBagCollection([(2, 2)] * 2)(tensor([0]), [0, 1]),
        r"offsets must have 2 × batch \+ 1 .* got 2",
    ),
    (lambda: nn.QuantizedEmbeddingBag(2, 2, bits=2), "QuantizedEmbeddingBag: bits .* got 2"),
    (
        lambda: nn.QuantizedEmbeddingBag.from_float(nn.EmbeddingBag.from_pretrained(ones(1, 2) / 0)),
        r"weight\[0, 0\] = inf",
    ),
    (lambda: F.row_conv(ones(4, 2), ones(3, 5)), r"row_conv: weight .* got \[3, 5\]"),
    (lambda: F.row_conv(ones(4, 2), ones(3, 2), [3, 2]), "row_conv: lengths must sum to the 4 rows of x, got 5"),
    (lambda: F.row_conv(ones(4, 2), ones(3, 2), []), r"row_conv: lengths must sum .* got \[\]"),
    (lambda: F.row_conv(ones(1, 4, 2), ones(3, 2), [-1]), r"row_conv: lengths\[0\] = -1"),
    (lambda: F.row_conv(ones(4, 2), ones(3, 2), act="gelu"), "row_conv: act .* got 'gelu'"),
    (lambda: nn.RowConv(2, 1).step(ones(1, 1, 2), ones(1, 2, 2)), r"RowConv.step: state .* got shape \[1, 2, 2\]"),
    (
        lambda: F.kl_div(ones(2), ones(2), "batch_mean"),
        "kl_div: reduction must be one of .*'batchmean', got 'batch_mean'",
    ),
    (lambda: F.kl_div(ones(1, 2), ones(3, 2)), r"kl_div: label must have shape \[1, 2\] to match input, got \[3, 2\]"),
    (lambda: F.kl_div_with_logits(ones(2), ones(2), 0), "kl_div_with_logits: temperature .* got 0"),
    (lambda: F.kl_div_with_logits(ones(2, 2), ones(2, 2), mask=ones(2) / 2), "mask must hold only 0 and 1, got 0.5"),
    (lambda: SF.subm_conv3d(x(), filters(1, 1, 2)), r"subm_conv3d: .* centre, got kernel_size \[1, 1, 2\]"),
    (lambda: sparse.nn.SubmConv3D(1, 1, 2), "SubmConv3D: .* centre"),
    (lambda: SF.conv3d(x(), ones(1, 1, 3, 2, 1)), r"conv3d: x must have 2 channels .* \[1, 1, 1, 8, 1\]"),
    (lambda: SF.conv3d(x(), filters(1, 1, 3), stride=0), "conv3d: stride .* got 0"),
    (lambda: SF.conv3d(x(), filters(1, 1, 11)), r"conv3d: kernel_size \[1, 1, 11\] .* larger than the grid"),
    (lambda: SF.conv3d(x(), filters(1, 1, 3), padding=[1, 2]), r"padding .* got \[1, 2\]"),
    (lambda: SF.conv3d(x(), filters(1, 1, 3), ones(2)), r"bias .* got \[2\]"),
    (lambda: sparse.nn.Conv3D(4, 6, 3, groups=4), "Conv3D: groups must divide out_channels"),
    (lambda: sparse.nn.Conv3D(1, 1, 33), r"kernel_size \[33, 33, 33\] has more than 32768 taps"),
    (
        lambda: SF.conv3d_transpose(x(), filters(1, 1, 3), like=x()),
        r"conv3d_transpose: like has the grid \[1, 1, 1, 8\]",
    ),
    (lambda: sparse.nn.Conv3DTranspose(1, 1, 3, output_padding=1), "output_padding .* got 1"),
    (lambda: sparse.nn.BatchNorm(2)(x()), "BatchNorm: input must have one dense axis of 2 channels"),
    (lambda: coo(np.zeros((4, 1), int), ones(1, 1), [2**16] * 4), r"sparse_coo_tensor: shape .* more than 2\^62 cells"),
    (lambda: sparse.add(x(), x(9)), r"add: x and y .* \[1, 1, 1, 8, 1\] and \[1, 1, 1, 9, 1\]"),
    (lambda: sparse.with_values(x(), ones(3, 1)), r"with_values: values .* got \[3, 1\]"),
    (lambda: sparse.voxelize(ones(1, 3), [1, 0, 1], [0, 0, 0, 1, 1, 1]), "voxelize: .*voxel_size .* got 0"),
    (lambda: paddle_ext.set_num_threads(0), "set_num_threads: n .* got 0"),
]
TYPE_ERRORS = [
    (lambda: bag([[0.5]]), "embedding_bag: x must be int32 or int64, got float32"),
    (lambda: F.row_conv(ones(4, 2), ones(3, 2, dtype="float64")), "row_conv: weight must be float32, got float64"),
    (lambda: F.row_conv(ones(4, 2), ones(3, 2), [1.5, 2.5]), "row_conv: lengths must hold integers"),
    (lambda: F.kl_div(None, ones(2)), "kl_div: input must be a Tensor, got NoneType"),
    (lambda: F.kl_div(x(), x()), "kl_div: input must be a dense Tensor"),
    (lambda: SF.conv3d(ones(1, 1, 1, 8, 1), filters(1, 1, 3)), "conv3d: x must be a SparseCooTensor"),
    (lambda: sparse.nn.SubmConv3D(1, 1, 3)(sparse.with_values(x(), ones(2, 1, dtype="float16"))), "float16"),
    (lambda: sparse.nn.BatchNorm(1)(sparse.with_values(x(), ones(2, 1, dtype="float64"))), "float64"),
]
INDEX_ERRORS = [
    (lambda: bag([[0, 4]]), r"embedding_bag: x holds the id 4 at position 1, outside \[0, 4\)"),
    (lambda: bag([[-1]], padding_idx=-1), "the id -1"),
    (lambda: bag([[-(2**63)]]), "the id -9223372036854775808"),
    (lambda: nn.QuantizedEmbeddingBag(2, 2)(tensor([[2**32]])), "QuantizedEmbeddingBag: x holds the id 4294967296"),
    (lambda: x(3), r"sparse_coo_tensor: indices\[3, 1\] = 3 is outside the grid \[1, 1, 1, 3\]"),
    (lambda: line([(-1, 1)]), r"indices\[3, 0\] = -1"),
    (lambda: sparse.devoxelize(x(), [0, 2]), r"devoxelize: rows\[1\] = 2"),
]
CASES = [
    (kind, *case)
    for kind, cases in ((ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS), (IndexError, INDEX_ERRORS))
    for case in cases
]


@pytest.mark.parametrize(
    ("kind", "call", "message"), CASES, ids=lambda value: value[:40] if isinstance(value, str) else ""
)
def test_refusal(backend, kind, call, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, Refusal)


def test_a_refused_batch_leaves_the_statistics_alone():
    layer, bad = sparse.nn.BatchNorm(1), x()
    bad.indices()[3, 0] = 99
    before = list(map(bits, layer.parameters()))
    for given in (bad, sparse.with_values(x(), ones(2, 1, dtype="float64"))):
        with pytest.raises((IndexError, TypeError)):
            layer(given)
    assert list(map(bits, layer.parameters())) == before


def test_too_many_bags_are_refused_before_any_work():
    with pytest.raises(ValueError, match="at most 2147483647 bags, got 1099511627776"):
        F.embedding_bag(paddle.zeros([2**40, 0], "int64"), ones(1, 1))


def test_a_failed_allocation_is_a_memory_error():
    with pytest.raises(MemoryError, match="embedding_bag: out of memory"):
        F.embedding_bag(paddle.zeros([2**22, 0], "int64"), ones(1, 2**24))
    with pytest.raises(MemoryError, match="EmbeddingBag"):
        nn.EmbeddingBag(2**31, 2**40)


def test_limits_are_refused_under_a_cap_on_memory_and_time():
    code = """
        import resource, paddle
        from paddle_ext import nn, sparse

        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**29, -1))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        x = sparse.sparse_coo_tensor([[0]] * 4, [[1.0]], [1, 2**31, 2**31, 1, 1])
        for call in (
            lambda: sparse.voxelize(paddle.ones([1, 3]), 1e-9, [0, 0, 0, 9, 9, 9]),
            lambda: sparse.nn.SubmConv3D(1, 1, 3)(x),
            lambda: sparse.nn.MaxPool3D(1000)(x),
            lambda: nn.EmbeddingBag(2**32, 1),
            lambda: nn.EmbeddingBag(2**30, 1),
            lambda: nn.functional.embedding_bag(paddle.zeros([2**20, 0], "int64"), paddle.ones([1, 2**10])),
        ):
            try:
                call()
            except (ValueError, MemoryError) as error:
                print("ValueError" if isinstance(error, ValueError) else "MemoryError")
    """
    assert run_python(code=code).stdout.split() == ["ValueError"] * 4 + ["MemoryError"] * 2
