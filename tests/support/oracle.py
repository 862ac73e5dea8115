"""What every exchange should give, from all ranks' arrays. It needs no PyTensor for NumPy's."""

import importlib

import numpy as np

from channel import Worker

WORKER = Worker()
R, N = WORKER.global_rank, WORKER.global_size
NEXT, PREVIOUS, LAST = (R + 1) % N, (R - 1) % N, N - 1


def sample(rank, shape, dtype="float64", seed=0):
    rng = np.random.default_rng([seed, rank])
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    values = rng.normal(size=shape) if dtype == "float64" else rng.integers(0, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values).astype(dtype)


def split(x, rank, count, axis, sizes=None):
    length = x.shape[axis]
    sizes = sizes or [length // count + (r < length % count) for r in range(count)]
    start = sum(sizes[:rank])
    return x[(slice(None),) * axis + (slice(start, start + sizes[rank]),)]


def expected(name, xs, rank, op="sum", root=0, axis=None, sizes=None, exclusive=False, **_):
    """What ``name`` gives ``rank``, from the list of all ranks' inputs."""
    xp = np if isinstance(xs[0], np.ndarray) else importlib.import_module("pytensor.tensor")

    def folded(terms=xs):
        if op == "prod" and xp is not np:  # pt.prod has no second derivative.
            return xp.mul(*terms, 1)
        keep = {"dtype": xs[0].dtype} if op in ("sum", "prod") else {}
        return getattr(xp, op)(xp.stack(terms), axis=0, **keep)

    def running():
        terms = xs[: rank if exclusive else rank + 1]
        return folded(terms) if terms else xs[0] * 0 + int(op == "prod")

    def part(x):
        return x[rank] if axis is None else split(x, rank, len(xs), axis, sizes)

    def joined():
        return xp.stack(xs) if axis is None else xp.concatenate(xs, axis)

    rules = {
        "all_reduce": folded,
        "reduce": lambda: folded() if rank == root else xp.zeros_like(folded()),
        "broadcast": lambda: xs[root],
        "gather": lambda: joined() if rank == root else split(joined(), 0, 1, axis or 0, [0]),
        "all_gather": joined,
        "scatter": lambda: part(xs[root]),
        "reduce_scatter": lambda: part(folded()),
        "all_to_all": lambda: xp.stack([x[rank] for x in xs]),
        "prefix": running,
        "sendrecv": lambda: xs[(rank - 1) % len(xs)],
        "barrier": lambda: xs[rank],
    }
    return rules[name]()


def _rows(rank):
    return (2, 0, 3, 1, 2, 4, 0, 1)[rank % 8]


#: id: (builder's name, its arguments, a rank's input shape). All of these are linear.
LINEAR = {
    "all_reduce": ("all_reduce", {}, lambda r: (2, 3)),
    "mean": ("all_reduce", {"op": "mean"}, lambda r: ()),
    "reduce": ("reduce", {"root": LAST}, lambda r: (2, 3)),
    "reduce-mean": ("reduce", {"op": "mean"}, lambda r: (3,)),
    "broadcast": ("broadcast", {"root": LAST}, lambda r: (2, 3)),
    "broadcast-dynamic": ("broadcast", {"dynamic_shape": True}, lambda r: (2 + r, 3)),
    "gather": ("gather", {"root": LAST}, lambda r: (2, 3)),
    "gather-axis": ("gather", {"axis": 1}, lambda r: (2, _rows(r))),
    "gather-sizes": (
        "gather",
        {"axis": 0, "sizes": [_rows(r) for r in range(N)]},
        lambda r: (_rows(r), 2),
    ),
    "all_gather": ("all_gather", {}, lambda r: (3,)),
    "all_gather-axis": ("all_gather", {"axis": 0}, lambda r: (_rows(r), 2)),
    "scatter": ("scatter", {"root": LAST}, lambda r: (N if r == LAST else 0, 3)),
    "scatter-axis": ("scatter", {"axis": 1}, lambda r: (2, 1 if r else 7)),
    "scatter-sizes": (
        "scatter",
        {"axis": 0, "sizes": [_rows(r) for r in range(N)]},
        lambda r: (sum(map(_rows, range(N))), 2),
    ),
    "reduce_scatter": ("reduce_scatter", {}, lambda r: (N, 3)),
    "reduce_scatter-axis": ("reduce_scatter", {"axis": 1, "op": "mean"}, lambda r: (2, 7)),
    "all_to_all": ("all_to_all", {}, lambda r: (N, 2)),
    "prefix": ("prefix", {}, lambda r: (2, 3)),
    "prefix-exclusive": ("prefix", {"exclusive": True}, lambda r: (3,)),
    "prefix-mean": ("prefix", {"op": "mean"}, lambda r: ()),
    "prefix-exclusive-mean": ("prefix", {"op": "mean", "exclusive": True}, lambda r: (2,)),
    "sendrecv": ("sendrecv", {"dest": NEXT, "source": PREVIOUS}, lambda r: (2, 3)),
    "sendrecv-dynamic": (
        "sendrecv",
        {"dest": NEXT, "source": PREVIOUS, "dynamic_shape": True},
        lambda r: (_rows(r), 3),
    ),
    "barrier": ("barrier", {}, lambda r: (r + 1,)),
}
CASES = LINEAR | {
    f"{name}-{op}": (name, {"op": op}, lambda r: (N, 2))
    for name in ("all_reduce", "reduce", "reduce_scatter", "prefix")
    for op in ("prod", "max", "min")
}
CASES["prefix-exclusive-prod"] = ("prefix", {"op": "prod", "exclusive": True}, lambda r: (2,))


#: The cases whose shapes come with the data, which JAX refuses.
DYNAMIC = {"broadcast-dynamic", "sendrecv-dynamic"}


def assert_same(actual, wanted, tolerance=1e-12):
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    assert actual.shape == wanted.shape
    np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
