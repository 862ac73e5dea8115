"""A bad argument on one rank raises on all ranks of the group, which stay in step."""

import numpy as np
import pytest

from channel import PlatoonError
from oracle import LAST, WORKER, N, R

pytestmark = [
    pytest.mark.world(3, marks=pytest.mark.core),
    pytest.mark.world(3, transport="mpi", marks=pytest.mark.extended),
    pytest.mark.world(4, hosts=2, marks=pytest.mark.extended),
    pytest.mark.min_ranks(2),
]

X = np.ones(N)
OBJECTS = np.array([None] * N)

#: The method, its good arguments, what one rank passes in their place, and that rank's error.
CALLS = [
    ("all_reduce", {"src": X}, {"src": OBJECTS}, TypeError, "cannot travel"),
    ("all_reduce", {"src": np.ones(10**5)}, {"op": "median"}, ValueError, "no reduction"),
    ("all_reduce", {"src": X, "dest": X.copy()}, {"dest": X[1:]}, ValueError, "dest must"),
    ("reduce", {"x": X}, {"root": N}, ValueError, "out of range"),
    ("broadcast", {"x": X, "dynamic_shape": True}, {"x": OBJECTS}, TypeError, "cannot travel"),
    ("all_gather", {"x": X, "axis": 0}, {"axis": 1}, ValueError, "axis 1"),
    ("scatter", {"x": X, "axis": 0, "sizes": [1] * N}, {"sizes": [1]}, ValueError, "sizes needs"),
    ("all_to_all", {"x": X, "axis": 0}, {"sizes": "even"}, TypeError, "sizes must"),
    ("barrier", {}, {"name": 3}, TypeError, "name must"),
]


def outcome(kind, words):
    if R == LAST:
        return pytest.raises(kind, match=words)
    return pytest.raises(PlatoonError, match=f"on rank {LAST}, with {kind.__name__}: .*{words}")


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(("method", "good", "bad", "kind", "words"), CALLS)
def test_one_rank_has_a_bad_argument(method, good, bad, kind, words, started):
    arguments = good | bad if R == LAST else good
    with outcome(kind, words):
        if started:
            getattr(WORKER, f"start_{method}")(**arguments).wait()
        else:
            getattr(WORKER, method)(**arguments)
    assert WORKER.all_reduce(10) == WORKER.start_all_reduce(10).wait() == 10 * N


def test_one_except_clause_serves_all_ranks():
    with pytest.raises(TypeError, match="cannot travel"):
        WORKER.all_reduce(OBJECTS if R == LAST else X)
    with pytest.raises(ValueError, match="no reduction"):
        WORKER.all_reduce(X, "median" if R == LAST else "sum")


def test_values_that_cannot_be_compared():
    with outcome(TypeError, "cannot travel"):
        WORKER.assert_replicated(OBJECTS if R == LAST else X)


def test_a_rejected_start_does_not_wait_and_keeps_its_own_report():
    if R == LAST:
        with outcome(TypeError, "cannot travel"):
            WORKER.start_all_reduce(OBJECTS)
    else:
        handle = WORKER.start_all_reduce(X)
    with pytest.raises(PlatoonError, match="Shapes must agree"):
        WORKER.all_reduce(np.ones(R))
    if R != LAST:
        with outcome(TypeError, "cannot travel"):
            handle.wait()


def test_only_the_group_is_told():
    if R in (0, LAST):
        with outcome(TypeError, "cannot travel"):
            WORKER.all_reduce(OBJECTS if R == LAST else X, group=WORKER.group([LAST, 0]))
    assert WORKER.all_reduce(1) == N
