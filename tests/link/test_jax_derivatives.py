"""JAX's own derivatives and batches of functions with exchanges, against PyTensor's and NumPy's."""

import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.graph.fg import FunctionGraph

import platoon_ops as po
from channel import PlatoonError
from linkers import PLAIN
from oracle import CASES, DYNAMIC, LAST, NEXT, PREVIOUS, N, R, assert_same, expected, sample
from platoon_ops import parallel as par

pytestmark = [
    pytest.mark.world(2, linkers=["jax"], marks=pytest.mark.extended),
    pytest.mark.world(3, jax_callbacks=True, linkers=["jax"], marks=pytest.mark.slow),
    pytest.mark.world(3, stand_in=True, linkers=["jax"], marks=pytest.mark.slow),
]

ALWAYS = ("reduce-mean", "scatter-axis", "sendrecv", "all_reduce-max", "prefix-prod")
EACH_CASE = [
    pytest.param(case, marks=() if case in ALWAYS else pytest.mark.slow)
    for case in CASES
    if case not in DYNAMIC
]


@pytest.fixture
def jax():
    """Only the jobs that run these tests import it."""
    return pytest.importorskip("jax")


def jaxified(inputs, output, mode):
    """The function for JAX to transform, made as PyMC makes it."""
    from pytensor.link.jax.dispatch import jax_funcify

    fgraph = FunctionGraph(inputs, [output], clone=True)
    get_mode(mode).optimizer.rewrite(fgraph)
    function = jax_funcify(fgraph)
    return lambda *values: function(*values)[0]


def call(function, *values):
    """Each is jitted and finished apart, as nothing orders two independent uses of a function."""
    import jax

    return jax.block_until_ready(jax.jit(function)(*values))


@pytest.mark.parametrize("case", EACH_CASE)
def test_each_exchange(case, mode, jax):
    name, options, shape = CASES[case]
    x = pt.tensor(shape=shape(R))
    function = jaxified([x], getattr(po, name)(x, **options), mode)
    points, directions = ([sample(r, shape(r), seed=seed) for r in range(N)] for seed in (0, 1))

    def oracle(step, rank=R):
        moved = [np.asarray(p + step * d) for p, d in zip(points, directions, strict=True)]
        return expected(name, moved, rank, **options)

    value, tangent = call(lambda p: jax.jvp(function, [p], [directions[R]]), points[R])
    assert_same(value, oracle(0))
    assert_same(tangent, (oracle(1e-6) - oracle(-1e-6)) / 2e-6, 1e-7)

    def cost(p):
        y = function(p)
        return jax.numpy.sin(y * (R + 1) / 3).sum(), y

    xs = [pt.tensor(shape=(None,) * p.ndim) for p in points]
    total = sum(pt.sin(expected(name, xs, r, **options) * (r + 1) / 3).sum() for r in range(N))
    serial = pytensor.grad(total, xs[R], disconnected_inputs="ignore")
    serial = pytensor.function(xs, serial, mode=PLAIN, on_unused_input="ignore")
    batch = np.stack([points[R], points[R] + directions[R]])
    gradients, values = call(jax.vmap(jax.grad(cost, has_aux=True)), batch)
    assert_same(values, [oracle(0), oracle(1)])
    assert_same(gradients, [serial(*points), serial(*map(np.add, points, directions))], 1e-10)


def replicated_results(x):
    shared = po.replicate(po.all_reduce(x, "mean", replicated=True))
    results = [
        po.all_reduce(pt.sin(shared * x).sum(), replicated=True),
        po.all_reduce(x, "prod", replicated=True),
        po.all_gather(x[: R + 1] ** 2, axis=0, replicated=True),
        po.all_gather(x**3, replicated=True),
        po.broadcast(x, LAST, replicated=True),
    ]
    return sum(pt.sin(y).sum() for y in results)


def pipeline(x):
    """Rank 1 receives before it uses its input, and the others leave their results unused."""
    if R == 1:
        return po.consume(0.0, po.send(pt.sin(po.recv(pt.zeros(3), None)[0]) * x, 0))
    if R == 0:
        return (po.recv(po.send(x**2, 1), 1) ** 2).sum()
    return (x**3).sum()


def mixed(x):
    """Constants, integers, lists, a barrier and a started exchange."""
    first = po.all_reduce(x if R == 0 else np.ones(3))
    handle = po.start_reduce([pt.sin(first), pt.constant([R]), x**2], "mean")
    count, y = po.all_reduce([pt.constant(R), po.barrier(x) ** 2])
    arrived, _ = po.all_to_all(y * count, axis=0, sizes=[[1, 2] + [0] * (N - 2)] * N)
    a, _, b = po.wait(handle)
    return po.consume((a * b).sum() + pt.sin(arrived).sum(), po.all_reduce(pt.constant(1)))


def loop(x):
    weight = pt.dscalar()
    scaled = OpFromGraph([weight], [po.replicate(weight) * (R + 1)])

    def step(state):
        total = po.all_reduce(state.sum(), replicated=True)
        return pt.sin(po.sendrecv(state, NEXT, PREVIOUS) * po.replicate(total))

    states = pytensor.scan(step, None, [x], n_steps=2, return_updates=False)
    return states.sum() * scaled(po.all_reduce(x.sum(), replicated=True))


def distributed_tensor(x):
    tensor = par.from_block(x, par.Partition(N), shape=(3 * N,))
    wide = par.halo(tensor, 1, periodic=True)
    whole = par.assemble(par.from_block(wide[2:] * wide[:-2], tensor.partition, shape=(3 * N,)))
    return pt.sin(whole).sum()


@pytest.mark.parametrize(
    "program",
    [
        replicated_results,
        pytest.param(pipeline, marks=pytest.mark.slow),
        pytest.param(mixed, marks=pytest.mark.slow),
        pytest.param(loop, marks=pytest.mark.slow),
        pytest.param(distributed_tensor, marks=pytest.mark.slow),
    ],
)
def test_programs(program, mode, jax):
    """The first two derivatives, in each way that JAX has, against ``platoon_ops.grad``."""
    x, value = pt.tensor(shape=(3,)), sample(R, 3)
    cost = program(x)
    direction = sample(R, value.shape, seed=1)
    gradient = pytensor.function([x], po.grad(cost, x), mode=PLAIN)
    curvature = (gradient(value + 1e-6 * direction) - gradient(value - 1e-6 * direction)) / 2e-6
    slope = jax.grad(jaxified([x], cost, mode))
    assert_same(call(slope, value), gradient(value), 1e-10)
    assert_same(call(jax.grad(lambda v: (slope(v) * direction).sum()), value), curvature, 1e-7)
    assert_same(call(lambda v: jax.jvp(slope, [v], [direction])[1], value), curvature, 1e-7)


def test_ties_zeros_and_nans(mode, jax):
    x = pt.dvector()
    cost = po.all_reduce(x[:2], "max", replicated=True)[0] + po.reduce(x[2], "min")
    cost += po.all_reduce(x[3], "prod", replicated=True)
    value = np.array([1, np.nan if R else 0, 5, 2.0 * R])
    found = call(jax.grad(jaxified([x], cost, mode)), value)
    assert_same(found, [1 / N, 0, 1 / N, np.prod(2.0 * np.arange(1, N)) * (R == 0)])


@pytest.mark.slow
def test_a_hessian_of_shared_parameters_with_and_without_jit(mode, jax):
    x = pt.dvector()
    data = [sample(r, (4, 3)) for r in range(N)]
    cost = po.all_reduce(((data[R] @ po.replicate(x)) ** 2).sum(), replicated=True)
    function = jaxified([x], cost + (x**2).sum(), mode)
    wanted = sum(2 * d.T @ d for d in data) + 2 * np.eye(3)
    assert_same(call(jax.hessian(function), np.ones(3)), wanted)
    assert_same(call(jax.jacrev(jax.jacfwd(function)), np.ones(3)), wanted)
    assert_same(jax.grad(function)(np.ones(3)), wanted.sum(1))


def test_an_unmarked_replicated_value_is_refused(mode, jax):
    x = pt.dscalar()
    function = jaxified([x], x / po.all_reduce(x, replicated=True), mode)
    with pytest.raises(PlatoonError, match=r"backward replicate.*Wrap it in replicate\("):
        jax.grad(function)(R + 1.0)


def chain_of_exchanges(text):
    """For each exchange in a compiled module, how many others it waits for."""
    waits_for = {}
    counts = []
    entry = text[text.index("ENTRY") :]
    for name, definition in re.findall(r"^\s+(?:ROOT )?(%\S+) = (.*)$", entry, re.MULTILINE):
        operands = re.findall(r"%[\w.-]+", definition)
        waits_for[name] = set().union(*(waits_for.get(x, ()) for x in operands))
        if "custom_call_has_side_effect=true" in definition:
            counts.append(len(waits_for[name]))
            waits_for[name].add(name)
    return sorted(counts)


@pytest.mark.parametrize(
    "names", ["grad", "jacfwd", "jacfwd-jacrev", "jacrev-jacrev", "jacfwd-jacfwd", "jacrev-jacfwd"]
)
def test_xla_has_no_choice_of_order(names, mode, jax):
    """No data flows between these exchanges, nor from any of them to its derivative."""
    x = pt.dvector()
    cost = po.all_reduce(x[0]) + po.broadcast(x[1]) + po.all_reduce(pt.constant(1))
    function = jaxified([x], cost, mode)
    for name in reversed(names.split("-")):
        function = getattr(jax, name)(function)
    text = jax.jit(function).lower(np.ones(2)).compile().as_text()
    count = 1 + 2 * 2 ** len(names.split("-"))  # Each derivative doubles the two of floats.
    assert chain_of_exchanges(text) == list(range(count))
