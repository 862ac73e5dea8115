"""The algorithms for arrays that stay on a GPU, run on NumPy arrays through the real MPI."""

from dataclasses import replace

import numpy as np
import pytest

from channel import PlatoonError
from channel._core import pieces
from channel._core.exchange import Exchange
from channel._core.kinds import Kind
from channel._core.util import even_sizes
from channel._gpu.cuda_mpi import MPITransport
from channel._gpu.transport import run_checked
from channel._runtime.callsites import CallSite
from channel._runtime.runtime import get_runtime
from oracle import CASES, DYNAMIC, N, R, assert_same, expected, sample

pytestmark = [
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended),
    pytest.mark.min_ranks(2),
]


def mover():
    return MPITransport(get_runtime().topology.comms.gpu, range(N), 60, lambda: None)


STAGED = {case for case, (name, _, _) in CASES.items() if name in ("sendrecv", "barrier", "prefix")}


@pytest.mark.parametrize("case", sorted(set(CASES) - DYNAMIC - STAGED))
@pytest.mark.parametrize("piece_bytes", [pieces.PIECE_BYTES, 7])
def test_values(case, piece_bytes, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    name, options, shape = CASES[case]
    values = [sample(r, shape(r)) for r in range(N)]
    exchange = Exchange.checked(Kind[name.upper()], op=options.get("op", "sum"))
    site = CallSite(replace(exchange, root=options.get("root", 0)))
    x, wanted, sizes = values[R], expected(name, values, R, **options), None
    if "axis" in options:
        x, wanted = (np.moveaxis(array, options["axis"], 0) for array in (x, wanted))
        sizes = [np.array(options.get("sizes", even_sizes(len(x), N)))]
    assert_same(run_checked(np, mover(), site, [x], sizes)[0], wanted)


def test_a_float16_mean_near_the_top_of_the_range():
    site = CallSite(Exchange.checked(Kind.ALL_REDUCE, op="mean"))
    x = np.float16([65504, 60000])
    np.testing.assert_array_equal(run_checked(np, mover(), site, [x], None)[0], x, strict=True)


@pytest.mark.slow
def test_a_transfer_past_2_gib():
    x = np.zeros(2**28 + 3, np.int64)
    marks = [0, 2**27 - 1, 2**27, 2**28 - 1, 2**28, -1]
    if R == 0:
        x[marks] = range(1, 7)
        mover().transfer([(1, x)], [])
    elif R == 1:
        mover().transfer([], [(0, x)])
        assert x[marks].tolist() == [1, 2, 3, 4, 5, 6] and x.sum() == 21


def test_headers_are_compared_first():
    with pytest.raises(PlatoonError, match=r"rank 0 has float64 \(2,\), rank 1 has float64 \(3,\)"):
        run_checked(np, mover(), CallSite(Exchange(Kind.ALL_REDUCE)), [np.ones(2 + R)], None)
