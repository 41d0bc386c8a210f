"""What every op means, in NumPy float64 and plain loops. Nothing here shares code with the package."""

import itertools

import numpy as np

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "silu": lambda z: z / (1 + np.exp(-z)),
}


def row_conv(x, weight, lengths=None, act=None, bias=0, past_context_size=0):
    out = np.zeros(x.shape)
    if x.ndim == 3:
        spans = [(b, slice(0, n)) for b, n in enumerate([x.shape[1]] * len(x) if lengths is None else lengths)]
    else:
        bounds = np.cumsum([0, *([len(x)] if lengths is None else lengths)])
        spans = list(map(slice, bounds, bounds[1:]))
    for span in spans:
        frames = x[span].astype(np.float64)
        for shift, tap in enumerate(weight, -past_context_size):
            first, last = max(0, -shift), min(len(frames), len(frames) - shift)
            if first < last:
                out[span][first:last] += tap * frames[first + shift : last + shift]
        out[span] = ACTIVATIONS[act](out[span] + bias)
    return out


def push(chunk, history, weight, bias, lengths, act):
    """The output and the next history, joined along time."""
    held, out = len(weight) - 1, np.zeros((len(chunk), chunk.shape[1] + len(weight) - 1, chunk.shape[2]))
    for b, length in enumerate(lengths):
        frames = np.concatenate([history[b], chunk[b, :length]])
        out[b, :length] = row_conv(frames, weight, None, act, bias)[:length]
        out[b, chunk.shape[1] :] = frames[len(frames) - held :]
    return out


def kl_div(input, label, reduction="mean", log_target=False):
    input, label = input.astype(np.float64), label.astype(np.float64)
    with np.errstate(all="ignore"):
        log_p = label if log_target else np.log(np.maximum(label, 0))
        loss = np.where(log_p == -np.inf, 0, np.exp(log_p) * (log_p - input))
        divisor = {"sum": 1, "mean": loss.size, "batchmean": (*loss.shape, 1)[0]}
        return loss if reduction in ("none", None) else loss.sum() / divisor[reduction]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_div_with_logits(input, label, temperature=1.0, reduction="mean", mask=None):
    return js_div_with_logits(input, label, 0, temperature, reduction, mask)


def js_div_with_logits(input, label, beta=0.5, temperature=1.0, reduction="mean", mask=None):
    def kl(first, second):
        return kl_div(second, first, "none", log_target=True).sum(-1)

    with np.errstate(all="ignore"):
        log_q, log_p = (log_softmax(z.astype(np.float64) / temperature) for z in (input, label))
        if beta in (0, 1):
            rows = kl(log_q, log_p) if beta else kl(log_p, log_q)
        else:
            log_m = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
            rows = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    kept = np.ones(input.shape[:-1], bool) if mask is None else mask.astype(bool)
    rows = np.where(kept, rows, 0)
    return rows if reduction == "none" else rows.sum() / (max(1, kept.sum()) if reduction == "mean" else 1)


def kl_div_with_top_k(input, ids, log_probs, temperature=1.0, reduction="mean", mask=None):
    kept = np.ones(input.shape[:-1], bool) if mask is None else mask.astype(bool)
    rows = np.zeros(kept.shape)
    for row in filter(kept.__getitem__, np.ndindex(kept.shape)):
        used = (ids[row] != -1) & (log_probs[row] != -np.inf)
        log_q, log_p = log_softmax(input[row].astype(np.float64) / temperature), log_probs[row][used].astype(np.float64)
        rest, others = 1 - np.exp(log_p).sum(), np.delete(log_q, ids[row][used])
        rows[row] = (np.exp(log_p) * (log_p - log_q[ids[row][used]])).sum()
        rows[row] += rest * (np.log(rest) - np.logaddexp.reduce(others)) if rest > 0 and others.size else 0
    return rows if reduction == "none" else rows.sum() / (max(1, kept.sum()) if reduction == "mean" else 1)


def top_k(logits, k, temperature=1.0):
    """A teacher's ids and log-probabilities."""
    ids = np.argsort(-logits, -1)[..., :k]
    return ids, np.take_along_axis(log_softmax(logits.astype(np.float64) / temperature), ids, -1)


def embedding_bag(
    x, weight, offsets=None, per_sample_weights=None, mode="mean", padding_idx=None, include_last_offset=False, **_
):
    ids = x.ravel()
    if offsets is None:
        shape = x.shape[:-1]
        bounds = np.arange(int(np.prod(shape)) + 1) * x.shape[-1]
    else:
        bounds = list(offsets) if include_last_offset else [*offsets, len(ids)]
        shape = (len(bounds) - 1,)
    factors = np.ones(len(ids)) if per_sample_weights is None else per_sample_weights.ravel().astype(np.float64)
    out = np.zeros((len(bounds) - 1, weight.shape[1]))
    for bag, (begin, end) in enumerate(zip(bounds, bounds[1:])):
        used = [i for i in range(begin, end) if padding_idx is None or ids[i] != padding_idx % len(weight)]
        rows, w = weight[ids[used]].astype(np.float64), factors[used]
        if mode in ("max", "min"):
            out[bag] = getattr(rows, mode)(0) if used else 0
        elif divisor := {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt(w @ w)}[mode]:
            out[bag] = w @ rows / divisor
    return out.reshape(*shape, weight.shape[1])


def collection(ids, offsets, tables, per_sample_weights=None, mode="sum", features=None, padding_idx=None):
    features = range(len(tables)) if features is None else features
    modes = [mode] * len(features) if isinstance(mode, str) else mode
    batch, columns = (len(offsets) - 1) // len(features), []
    for f, t in enumerate(features):
        own = offsets[f * batch : (f + 1) * batch + 1]
        span, padding = slice(own[0], own[-1]), padding_idx and padding_idx[t]
        weights = None if per_sample_weights is None else per_sample_weights[span]
        columns.append(embedding_bag(ids[span], tables[t], own - own[0], weights, modes[f], padding, True))
    return np.concatenate(columns, 1)


def dequantize(packed, dim, bits):
    """Reads the documented row format."""
    codes = packed[:, :-8]
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], 2).reshape(len(packed), -1)[:, :dim]
    scale, offset = packed[:, -8:].copy().view("<f4").astype(np.float64).T
    return codes * scale[:, None] + offset[:, None]


def batch_norm(values, weight=1.0, bias=0.0, mean=None, variance=None, epsilon=1e-5):
    values = values.astype(np.float64)
    if mean is None:
        mean, variance = values.mean(0), values.var(0)
    return (values - mean) / np.sqrt(variance + epsilon) * weight + bias


def merge_duplicates(indices, values):
    rows = {}
    for site, row in zip(map(tuple, indices.T), values.astype(np.float64)):
        rows[site] = rows.get(site, 0) + row
    sites = np.array(list(rows), indices.dtype).reshape(-1, len(indices)).T
    return sites, np.array(list(rows.values())).reshape(len(rows), *values.shape[1:])


def densify(indices, values, grid):
    """The dense tensor, and where it has stored points."""
    dense, stored = np.zeros((*grid, *values.shape[1:])), np.zeros(grid, bool)
    np.add.at(dense, tuple(indices), values)
    stored[tuple(indices)] = True
    return dense, stored


def triple(value):
    return np.broadcast_to(value, 3)


def windows(dense, kernel, stride, pairs, dilation, fill=0):
    """Yields each tap, and the strided view of the padded tensor that it meets."""
    padded = np.pad(dense, [(0, 0), *pairs] + [(0, 0)] * (dense.ndim - 4), constant_values=fill)
    sizes = (padded.shape[1:4] - (triple(kernel) - 1) * dilation - 1) // triple(stride) + 1
    for tap in itertools.product(*map(range, triple(kernel))):
        spans = (slice(k, k + (n - 1) * s + 1, s) for k, n, s in zip(tap * triple(dilation), sizes, triple(stride)))
        yield tap, padded[(slice(None), *spans)]


def grouped_product(features, matrix, groups):
    blocks = zip(np.split(features, groups, -1), np.split(matrix.astype(np.float64), groups, -1))
    return np.concatenate([block @ own for block, own in blocks], -1)


def conv3d(indices, values, grid, weight, bias=0, stride=1, pairs=((0, 0),) * 3, dilation=1, groups=1, sites=None):
    """A dense convolution. Returns its sites (the reached ones, unless given), their values, and its grid."""
    dense, stored = densify(indices, values, grid)
    window = (weight.shape[:3], stride, pairs, dilation)
    out = sum(grouped_product(view, weight[tap], groups) for tap, view in windows(dense, *window)) + bias
    if sites is None:
        sites = np.argwhere(sum(view for _, view in windows(stored, *window))).T
    return sites, out[tuple(sites)], out.shape[:4]


def subm_conv3d(indices, values, grid, weight, bias=0, dilation=1, groups=1):
    pairs = [(half, half) for half in np.array(weight.shape[:3]) // 2 * dilation]
    return conv3d(indices, values, grid, weight, bias, 1, pairs, dilation, groups, merge_duplicates(indices, values)[0])


def conv3d_transpose(indices, values, fine, weight, bias=0, stride=1, before=0, dilation=1, groups=1, sites=None):
    out, reached = np.zeros((*fine, weight.shape[4])) + bias, np.zeros(fine, bool)
    for site, row in zip(indices.T, values):
        for tap in np.ndindex(weight.shape[:3]):
            target = site[1:] * stride - before + tap * triple(dilation)
            if ((target >= 0) & (target < fine[1:])).all():
                out[(site[0], *target)] += grouped_product(row, weight[tap], groups)
                reached[(site[0], *target)] = True
    sites = np.argwhere(reached).T if sites is None else sites
    return sites, out[tuple(sites)], tuple(fine)


def max_pool3d(indices, values, grid, kernel, stride, pairs):
    dense, stored = densify(indices, values, grid)
    dense[~stored] = -np.inf
    out = np.max([view for _, view in windows(dense, kernel, stride, pairs, 1, -np.inf)], 0)
    sites = np.argwhere(sum(view for _, view in windows(stored, kernel, stride, pairs, 1))).T
    return sites, out[tuple(sites)], out.shape[:4]


def avg_pool3d(indices, values, grid, kernel, stride, pairs):
    sums, counts = (
        sum(view for _, view in windows(t, kernel, stride, pairs, 1)) for t in densify(indices, values, grid)
    )
    sites = np.argwhere(counts).T
    return sites, sums[tuple(sites)] / counts[tuple(sites)][:, None], counts.shape


def at_depth_one(indices):
    """NHWC sites as NDHWC ones."""
    return np.insert(indices, 1, 0, axis=0)


def global_pool(indices, values, batch, reduce):
    indices, values = merge_duplicates(indices, values)
    samples = [values[indices[0] == n] for n in range(batch)]
    return np.array([reduce(rows, 0) if len(rows) else np.zeros(values.shape[1]) for rows in samples])


def join(first, second, grid, how):
    """Each operand is (indices, values)."""
    (x, in_x), (y, in_y) = densify(*first, grid), densify(*second, grid)
    sites = merge_duplicates(*first)[0]
    if not np.array_equal(sites, merge_duplicates(*second)[0]):
        sites = np.argwhere(in_x & in_y if how == "multiply" else in_x | in_y).T
    return sites, (np.concatenate([x, y], -1) if how == "concat" else getattr(np, how)(x, y))[tuple(sites)]


def hard_voxelize(points, size, bounds, max_points, max_voxels):
    size, low, high = (np.array(numbers, points.dtype) for numbers in (size, bounds[:3], bounds[3:]))
    extents, held = np.floor((high - low) / size + 0.5), {}
    for point in points:
        cell = np.floor((point[:3] - low) / size)
        if (cell >= 0).all() and (cell < extents).all():
            held.setdefault(tuple(cell[::-1].astype(int)), []).append(point)
    cells, voxels = list(held)[:max_voxels], np.zeros((min(len(held), max_voxels), max_points, points.shape[1]))
    for voxel, cell in zip(voxels, cells):
        voxel[: len(held[cell])] = held[cell][:max_points]
    return voxels, np.array(cells, int).reshape(-1, 3), np.array([min(len(held[c]), max_points) for c in cells], int)


def voxelize(clouds, size, bounds, features, reduce):
    low, high = np.array(bounds[:3], float), np.array(bounds[3:], float)
    extents, cells = np.round((high - low) / size), []
    for sample, cloud in enumerate(clouds):
        for point in cloud[:, :3].astype(np.float64):
            cell = np.floor((point - low) / size)
            inside = (point >= low).all() and (point < high).all() and (cell < extents).all()
            cells.append((sample, *cell[::-1].astype(int)) if inside else None)
    sites = sorted(set(cells) - {None})
    rows = np.array([-1 if cell is None else sites.index(cell) for cell in cells], int)
    values = [getattr(features[rows == row].astype(np.float64), reduce)(0) for row in range(len(sites))]
    return np.array(sites, int).reshape(-1, 4).T, np.array(values).reshape(len(sites), features.shape[1]), rows


def find_rows(sites, cells):
    rows = {tuple(site): row for row, site in enumerate(sites.T.tolist())}
    return np.array([rows.get(tuple(cell), -1) for cell in cells.tolist()], np.int64)


def pool_points(features, rows, count, reduce):
    groups = [features[rows == row].astype(float) for row in range(count)]
    pooled = [getattr(group, reduce)(0) if len(group) else np.zeros(features.shape[1]) for group in groups]
    return np.reshape(pooled, (count, features.shape[1]))


def interpolate(sites, values, positions):
    """Each site weighs the product of its tent functions."""
    distances = np.abs(positions[:, None, 1:].astype(float) - 0.5 - sites.T[:, 1:])
    weights = np.maximum(0, 1 - distances).prod(2) * (positions[:, :1] == sites[0])
    totals = weights.sum(1, keepdims=True)
    return weights @ values / np.where(totals > 0, totals, 1)
