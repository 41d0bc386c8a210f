"""Times PyTorch, or spconv where that is installed, on a case that cuda_speed.cc names, by the same method."""

import importlib.util
import statistics
import time

import torch
import torch.nn.functional as F

from . import clouds


def row_conv(draw, scaled, batch, frames, channels, taps, direction):
    """In each of its two layouts."""
    x, weight = draw(scaled(batch), frames, scaled(channels)), draw(scaled(channels), 1, taps)

    def channels_first():
        return F.conv1d(F.pad(x.transpose(1, 2), (0, taps - 1)), weight, groups=len(weight)).transpose(1, 2)

    def channels_last():
        image = F.pad(x, (0, 0, 0, taps - 1)).unsqueeze(1).permute(0, 3, 1, 2)
        return F.conv2d(image, weight.unsqueeze(2), groups=len(weight))

    if direction == "forward":
        return [torch.no_grad()(forward) for forward in (channels_first, channels_last)]
    return [backward_of(forward(), x, weight) for forward in (channels_first, channels_last)]


def backward_of(out, *inputs):
    upstream = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, inputs, upstream, retain_graph=True)


def both_directions(loss, draw, rows, classes):
    student, teacher = draw(rows, classes), draw(rows, classes).detach()
    compiled = torch.compile(loss) if student.is_cuda else loss
    return [lambda: torch.autograd.grad(compiled(student, teacher), student)]


def kl_div(draw, scaled, rows, classes, _):
    return both_directions(lambda q, p: F.kl_div(q, p, reduction="sum", log_target=True), draw, scaled(rows), classes)


def kl_div_with_logits(draw, scaled, rows, classes, _):
    def loss(student, teacher):
        return F.kl_div((student / 2).log_softmax(1), (teacher / 2).log_softmax(1), reduction="sum", log_target=True)

    return both_directions(loss, draw, scaled(rows), classes)


def kl_div_with_top_k(draw, scaled, rows, classes, _, listed=64):
    log_probs = -9 + 4 * torch.rand_like(draw(scaled(rows), listed).float())
    ids = (torch.arange(listed, device=log_probs.device) * (classes // listed)).expand_as(log_probs)
    teacher = torch.cat([log_probs, (-log_probs.exp().sum(1, keepdim=True)).log1p()], 1)

    def loss(student, _):
        log_q = (student / 2).log_softmax(1).gather(1, ids).float()
        merged = torch.cat([log_q, (-log_q.exp().sum(1, keepdim=True)).log1p()], 1)
        return F.kl_div(merged, teacher, reduction="sum", log_target=True)

    return both_directions(loss, draw, scaled(rows), classes)


def embedding_bag(draw, scaled, tables, rows, dim, batch, length, skew, kernel):
    """Nothing, where PyTorch has no such kernel."""
    rows, batch, length = scaled(rows), scaled(batch), length if batch > 1 else scaled(length)
    weights = [draw(rows, dim) for _ in range(tables)]
    share = torch.rand(batch, length, device=weights[0].device, dtype=torch.float64)
    ids = {"uniform": rows * share, "zipf": rows**share - 1, "one": 0 * share}[skew].long()

    def look_up(**options):
        return (
            torch.cat([F.embedding_bag(ids, weight, mode="sum", **options) for weight in weights], 1)
            if tables > 1
            else F.embedding_bag(ids, weights[0], mode="sum", **options)
        )

    if kernel in ("lookup", "max_norm"):
        return [torch.no_grad()(lambda: look_up(max_norm=1e3 if kernel == "max_norm" else None))]
    if kernel in ("dense", "rows"):
        return [backward_of(look_up(sparse=kernel == "rows"), *weights)]
    if kernel == "weights":
        factors, weights[0] = draw(batch, length), weights[0].detach()
        return [backward_of(look_up(per_sample_weights=factors), factors)]
    if kernel in ("sgd", "adagrad"):
        optimizer = (torch.optim.SGD if kernel == "sgd" else torch.optim.Adagrad)(weights, 1e-6)
        gradients = backward_of(look_up(sparse=True), *weights)

        def step():
            (weights[0].grad,) = gradients()
            optimizer.step()

        return [step]
    return []


def batch_norm(draw, scaled, rows, channels, direction):
    x, weight, bias = draw(scaled(rows), channels), *(draw(channels).float() for _ in range(2))

    def forward():
        return F.batch_norm(x, None, None, weight, bias, training=True)

    return [torch.no_grad()(forward) if direction == "forward" else backward_of(forward(), x, weight, bias)]


def on_sweeps(draw, scaled, sweeps, channels):
    """Features, and what makes a new sparse tensor of them."""
    from spconv.pytorch import SparseConvTensor

    sites = clouds.sweep(shrink=2**30 // scaled(2**30))
    features = draw(sweeps * len(sites), channels)
    indices = torch.tensor([(sample, *site) for sample in range(sweeps) for site in sites]).to(features.device).int()
    return features, lambda: SparseConvTensor(features, indices, clouds.GRID, sweeps)


def spconv_layer(inputs, outputs, stride, key):
    from spconv.pytorch import SparseConv3d, SubMConv3d

    if stride == 1:
        return SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key)
    return SparseConv3d(inputs, outputs, 3, stride, 1, bias=False)


def sparse_conv(draw, scaled, sweeps, inputs, outputs, stride, part):
    """spconv cannot build a map alone, nor use a strided one twice."""
    features, fresh = on_sweeps(draw, scaled, sweeps, inputs)
    layer = spconv_layer(inputs, outputs, stride, "shared").to(features)
    out, mapped = layer(fresh()), fresh()
    mapped.indice_dict = out.indice_dict
    ways = {
        "map+forward": [torch.no_grad()(lambda: layer(fresh()))],
        "forward": [torch.no_grad()(lambda: layer(mapped))] if stride == 1 else [],
        "gradients": [backward_of(out.features, features, layer.weight)],
    }
    return ways.get(part, [])


def sparse_backbone(draw, scaled, part):
    from spconv.pytorch import SparseSequential

    features, fresh = on_sweeps(draw, scaled, 1, 4)
    convs = [(4, 16, 1, "16"), (16, 16, 1, "16")]
    for stage, (inputs, outputs) in enumerate([(16, 32), (32, 64), (64, 64)]):
        convs += [(inputs, outputs, 2, None), *[(outputs, outputs, 1, str(stage))] * 2]
    blocks = [(spconv_layer(*conv), torch.nn.BatchNorm1d(conv[1]), torch.nn.ReLU()) for conv in convs]
    net = SparseSequential(*(layer for block in blocks for layer in block)).to(features).train(part == "train")
    if part == "train":
        return [lambda: backward_of(net(fresh()).features, *net.parameters())()]
    return [torch.no_grad()(lambda: net(fresh()))]


def microseconds(name, device="cuda", shrink=1):
    """The fastest of PyTorch's ways, or None."""
    op, dtype, *words = name.split()
    if op == "copy" or (op.startswith("sparse") and not (device == "cuda" and importlib.util.find_spec("spconv"))):
        return None

    def draw(*shape):
        return torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True)

    def run(work, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.zeros(1, device=device).item()
        return (time.perf_counter() - start) / repeats * 1e6

    ways = globals()[op](draw, lambda size: -(-size // shrink), *(int(w) if w.isdecimal() else w for w in words))
    repeats = 1 if shrink > 1 else 20
    return min((statistics.median([run(work, repeats) for _ in range(4)][1:]) for work in ways), default=None)
