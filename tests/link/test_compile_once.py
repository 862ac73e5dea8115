"""The ranks of a host divide the compiling of a graph, and say that they are at it."""

import json
from collections import Counter

import pytest

from channel._runtime.cores import usable_cores

#: Each rank prints what it has compiled for the disk cache, as opposed to loaded from there.
PRELUDE = """
import atexit, json, os
import numpy as np, pytensor, pytensor.tensor as pt, platoon_ops as po
from numba.core import event
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS
from channel import Worker
from platoon_ops import sharding
from platoon_ops.link.numba import compile_once

worker, compiled = Worker(), []
rank, size = worker.global_rank, worker.global_size
compile_once._FIRST_NOTICE_SECONDS = 0.1

class Listener(event.Listener):
    def on_start(self, started):
        function = started.data["dispatcher"].py_func
        if key := CACHED_SRC_FUNCTIONS.get(function):
            compiled.append([function.__name__, f"{key} {started.data['args']}"])

    def on_end(self, ended):
        pass

event.register("numba:compile", Listener())
atexit.register(lambda: os.write(1, f"{json.dumps(compiled)}\\n".encode()))
"""

# The strided slice and the transposition give layouts that a guess could get wrong. The two stacks
# have one cache key in PyTensor, but not the same number of arguments.
CHAIN = """
x = pt.dmatrix()
y = pt.tanh(pt.exp(x[::2].T)[1:]).T
lengths = pt.stack([x.shape[0], y.shape[1]]), pt.stack([y.shape[0], x.shape[1], x.shape[0]])
function = pytensor.function([x], [po.all_reduce(y), *lengths], mode="NUMBA")
value = np.arange(12.0).reshape(4, 3) / 12
worker.barrier()
total, two, three = function(value)
np.testing.assert_allclose(total, size * np.tanh(np.exp(value[::2, 1:])))
assert (two.tolist(), three.tolist()) == ([4, 2], [2, 3, 4])
"""


def compiled_by_rank(result):
    assert result.returncode == 0, result.stderr
    return [[tuple(each) for each in json.loads(line)] for line in result.stdout.splitlines()]


def count_of_graphs(by_rank):
    return sum(name == "numba_funcified_fgraph" for each in by_rank for name, _ in each)


@pytest.mark.core
def test_each_piece_is_compiled_by_one_rank_and_one_says_so(run_cold):
    cold = run_cold(3, PRELUDE + CHAIN)
    by_rank = compiled_by_rank(cold)
    # A fused loop's scalar operations are compiled inside their node's piece, by whoever has that.
    nodes = ("subtensor", "dimshuffle", "makevector", "all_reduce", "elemwise", "fused")
    counts = Counter(piece for each in by_rank for piece in each if piece[0].startswith(nodes))
    assert len(counts) > 3 and set(counts.values()) == {1}
    assert count_of_graphs(by_rank) == 1
    assert sum(map(bool, by_rank)) >= min(2, usable_cores())
    line = (PRELUDE + CHAIN).splitlines().index("total, two, three = function(value)") + 1
    assert f"compiling the function that job.py:{line} calls" in cold.stderr

    warm = run_cold(3, PRELUDE + CHAIN)
    assert (compiled_by_rank(warm), warm.stderr) == ([[], [], []], "")


@pytest.mark.extended
@pytest.mark.skipif(usable_cores() < 2, reason="one rank compiles for each core")
def test_ranks_share_the_step_of_a_scan(run_cold):
    text = """
x = pt.dvector()
step = lambda u: pt.concatenate([pt.sin(u[1:]), pt.cos(u[:1])])[::-1].cumsum() / 2
last = pytensor.scan(step, outputs_info=x, n_steps=3, return_updates=False)[-1]
function = pytensor.function([x], last, mode="NUMBA")
expected = value = np.arange(4.0)
for _ in range(3):
    expected = np.concatenate([np.sin(expected[1:]), np.cos(expected[:1])])[::-1].cumsum() / 2
worker.barrier()
np.testing.assert_allclose(function(value), expected)
"""
    names = [{name for name, _ in each} for each in compiled_by_rank(run_cold(2, PRELUDE + text))]
    (helper,) = [each for each in names if "scan" not in each]
    assert helper & {"join", "cumop", "elemwise"}


@pytest.mark.extended
def test_the_ranks_of_a_sharded_function_have_one_graph(run_cold):
    text = """
x = pt.dvector()
function = sharding.function([x], pt.exp(x) + pt.arange(x.shape[0]), shard={x: 0}, mode="NUMBA")
for value in (np.arange(7.0), np.ones(2)):
    np.testing.assert_allclose(function(value), np.exp(value) + np.arange(len(value)))
"""
    assert count_of_graphs(compiled_by_rank(run_cold(3, PRELUDE + text))) == 1


@pytest.mark.extended
def test_ranks_may_compile_other_graphs_at_other_times_or_what_cannot_be_saved(run_cold):
    text = """
x, large = pt.dscalar(), np.arange(200_000.0) + rank
if rank == 1:  # The others wait for it in the barrier, and must not be needed.
    assert pytensor.function([x], x + 1, mode="NUMBA")(1.0) == 2
worker.barrier()
np.testing.assert_array_equal(pytensor.function([x], x * large, mode="NUMBA")(2.0), 2 * large)
assert pytensor.function([x], x - rank, mode="NUMBA")(2.0) == 2 - rank
in_python = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda value: np.array(value + rank))
assert pytensor.function([x], in_python(x) * 2, mode="NUMBA")(2.0) == 4 + 2 * rank
"""
    assert len(compiled_by_rank(run_cold(3, PRELUDE + text))) == 3


@pytest.mark.extended
def test_a_piece_that_does_not_compile_raises_on_every_rank(run_cold):
    text = """
import numba
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

class Faulty(pytensor.graph.Op):
    __props__, itypes, otypes = (), [pt.dscalar], [pt.dscalar]
    perform = None

@register_funcify_default_op_cache_key(Faulty)
def link(op, **kwargs):
    def faulty(x):
        return x.no_such_field
    return numba_njit(faulty)

x = pt.dscalar()
try:
    pytensor.function([x], Faulty()(x) + 1, mode="NUMBA")(1.0)
except numba.TypingError as error:
    assert worker.all_reduce("no_such_field" in str(error), "min")
else:
    raise AssertionError("It compiled.")
"""
    assert len(compiled_by_rank(run_cold(2, PRELUDE + text))) == 2
