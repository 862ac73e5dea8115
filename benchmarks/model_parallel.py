"""Split tensors on 2 ranks against 1, in float32: ``python benchmarks/model_parallel.py``."""

import numpy as np
import pytensor
import pytensor.tensor as pt

import channel
from platoon_ops import parallel as par
from timing import ONE_THREAD, forget_peak, memory, show_size, take_turns


def stencil(d):
    u = par.halo(d, 1)
    y = d.like(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return par.dot(y, y), []


def convolution(d):
    layer = par.Conv(16, 16, (3, 3), padding=1, seed=0, dtype="float32")
    y = layer(d)
    return par.dot(y, y), layer.parameters


#: name: (the graph, the input's shape, the axis that is split)
WORK = {
    "2048² stencil": (stencil, (2048, 2048), 0),
    "Convolution of 16 × 1024²": (convolution, (1, 16, 1024, 1024), 2),
}


def compile_work(name, ranks):
    """The cost and its gradients on the first ranks, for an input of any shape."""
    graph, shape, axis = WORK[name]
    group = channel.Worker().group(range(ranks))
    if group.rank is None:
        return lambda shape: lambda: None
    partition = par.Partition([ranks if k == axis else 1 for k in range(len(shape))], group=group)
    x, lengths = pt.tensor(dtype="float32", shape=(None,) * len(shape)), pt.lscalars(len(shape))
    cost, weights = graph(par.from_block(x, partition, lengths))
    function = pytensor.function([x, *lengths], [cost, *pytensor.grad(cost, [x, *weights])])

    def for_shape(shape):
        size = [part.stop - part.start for part in partition.block(shape)]
        block = np.random.default_rng(0).random(size, np.float32)
        return lambda: function(block, *shape)

    return for_shape


def speed(name):
    return take_turns([compile_work(name, n)(WORK[name][1]) for n in (1, 2)], 15, 3)


def peak_memory(name):
    """Beyond what the process holds after a call on a tiny input."""
    for_shape, shape = compile_work(name, channel.Worker().global_size), WORK[name][1]
    for_shape([min(n, 16) for n in shape])()
    before, _ = memory(), forget_peak()
    call = for_shape(shape)
    for _ in range(3):
        call()
    return memory("VmHWM") - before


def growth():
    call, sizes = compile_work("2048² stencil", 2)((256, 256)), []
    for _ in range(11):
        for _ in range(1000):
            call()
        sizes.append(memory())
    return sizes[-1] - sizes[0]


def repartition(side):
    """Rows to columns: a whole compiled call, against Alltoallw on ready types and buffers."""
    from mpi4py import MPI

    comm, half = MPI.COMM_WORLD, side // 2
    x = pt.fmatrix(shape=(half, side))
    moved = par.repartition(
        par.from_block(x, par.Partition((2, 1)), (side, side)), par.Partition((1, 2))
    )
    ours = pytensor.function([x], moved.local, trust_input=True)
    rows = np.random.default_rng(comm.rank).random((half, side), np.float32)
    columns = np.zeros((side, half), np.float32)
    sent, received = (
        [MPI.FLOAT.Create_subarray(a.shape, (half, half), at).Commit() for at in ((0, 0), second)]
        for a, second in ((rows, (0, half)), (columns, (half, 0)))
    )

    def theirs():
        comm.Alltoallw([rows, [1, 1], [0, 0], sent], [columns, [1, 1], [0, 0], received])

    times = take_turns([lambda: ours(rows), theirs], 15, max(2, 20_000 // side))
    assert np.array_equal(ours(rows), columns)
    return times


def main():
    for name in WORK:
        times = channel.run(speed, 2, [name], env=ONE_THREAD)[0]
        one, two = (max(channel.run(peak_memory, n, [name], env=ONE_THREAD)) for n in (1, 2))
        slow, fast = np.median(times, 0) * 1e3
        print(
            f"{name}, with gradients: {slow:.1f} ms on 1 rank, {fast:.1f} ms on 2",
            f"    {np.median(times[:, 0] / times[:, 1]):.2f}x faster; "
            f"peak memory a rank {two >> 20} MiB against {one >> 20} MiB, {two / one:.2f}x",
            sep="\n", flush=True,
        )  # fmt: skip
    sides = 32, 256, 2048, 4096
    results = channel.run(lambda: [repartition(side) for side in sides], 2)[0]
    for side, times in zip(sides, results, strict=True):
        ours, theirs = np.median(times, 0) * 1e6
        size = show_size(4 * side * side)
        print(f"Repartition of {size}: {ours:.1f} µs, {theirs / ours:.2f}x faster than Alltoallw")
    print(f"Growth over 10,000 steps: {max(channel.run(growth, 2)) >> 10} KiB")


if __name__ == "__main__":
    main()
