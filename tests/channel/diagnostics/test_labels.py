"""pandas and xarray objects travel by position, so their labels must agree where that matters."""

import numpy as np
import pytest

from channel import PlatoonError
from oracle import LAST, WORKER, N, R, assert_same

pd = pytest.importorskip("pandas")

pytestmark = [
    pytest.mark.world(3),
    pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended),
]


def last_has(odd, usual):
    return odd if R == LAST else usual


def table(columns="ab", index=None):
    return pd.DataFrame(np.arange(2.0 * N).reshape(N, 2), index, list(columns))


CALLS = {
    "all_reduce": lambda x: WORKER.all_reduce(x),
    "dest": lambda x: WORKER.all_reduce(x, dest=np.empty(x.shape)),
    "list": lambda x: WORKER.reduce([np.ones(2), x], "mean"),
    "stacked list": lambda x: WORKER.all_reduce([x, x]),
    "started": lambda x: WORKER.start_all_reduce(x).wait(),
    "prefix": lambda x: WORKER.prefix(x),
    "reduce_scatter": lambda x: WORKER.reduce_scatter(x, axis=0),
    "gather": lambda x: WORKER.gather(x),
    "all_gather": lambda x: WORKER.all_gather(x, axis=0),
    "all_to_all": lambda x: WORKER.all_to_all(x, axis=0),
    "assert_replicated": lambda x: WORKER.assert_replicated({"x": x}),
}


@pytest.mark.parametrize("call", CALLS)
def test_columns_must_agree(call):
    for odd, how in (("ba", "are in another order"), ("ac", "differ")):
        text = rf"{how}: rank 0 has the columns \['a', 'b'\], rank {LAST} has the columns"
        with pytest.raises(PlatoonError, match=text):
            CALLS[call](table(last_has(odd, "ab")))
    CALLS[call](table())
    assert WORKER.all_reduce(1) == N


@pytest.mark.parametrize("values", [list("ab"), [0, 1]])
def test_counts_in_another_order(values):
    counts = pd.Series([values[R == LAST]] * 3 + [values[R != LAST]]).value_counts()
    for call in (WORKER.all_reduce, WORKER.all_gather):
        with pytest.raises(PlatoonError, match=r"another order.*sort_index"):
            call(counts)
    assert_same(WORKER.all_reduce(counts.sort_index()), [3 * N - 2, N + 2])


def test_each_rank_may_bring_its_own_rows():
    share = table(index=10 * R + np.arange(N)) + R
    wholes = [table().to_numpy() + r for r in range(N)]
    assert_same(WORKER.all_gather(share, axis=0), np.concatenate(wholes))
    assert_same(WORKER.all_gather(share), wholes)
    assert_same(WORKER.start_all_gather(share).wait(), wholes)
    assert_same(WORKER.broadcast(share, LAST), wholes[LAST])
    with pytest.raises(PlatoonError, match="differ: rank 0 has the index"):
        WORKER.all_gather(share, axis=1)


def test_a_plain_array_goes_with_any_labels():
    plain = table().to_numpy()
    mixed = last_has(plain, table())
    assert_same(WORKER.all_reduce(mixed), N * plain)
    WORKER.assert_replicated(mixed)
    assert_same(WORKER.start_all_reduce(last_has(np.ones(2), pd.Series([1.0, 1]))).wait(), [N, N])
    with pytest.raises(PlatoonError, match=f"rank 0 has labels, and rank {LAST} has none"):
        WORKER.start_all_reduce(mixed).wait()
    with pytest.raises(PlatoonError, match="Shapes must agree"):
        WORKER.all_reduce(last_has(plain[1:], table()))
    with pytest.raises(PlatoonError, match=f"rank 1 has the columns.*rank {LAST} has"):
        WORKER.all_reduce(plain if R == 0 else table(last_has("ba", "ab")))


def test_xarray():
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(np.arange(4.0).reshape(2, 2), {"city": ["a", "b"]}, ("city", "day"))
    assert_same(WORKER.all_reduce(x), N * x.values)
    with pytest.raises(PlatoonError, match="another order: rank 0 has the dimensions"):
        WORKER.all_reduce(last_has(x.T, x))
    with pytest.raises(PlatoonError, match="another order: rank 0 has the coordinate 'city'"):
        WORKER.all_reduce(last_has(x[::-1], x))
