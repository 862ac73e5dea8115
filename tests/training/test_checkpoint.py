"""Checkpoints on several ranks: any layout to any other, in bounded memory, and failures."""

import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytensor
import pytensor.tensor as pt
import pytest

from channel import PlatoonError
from grids import random_partition
from linkers import PYTHON
from oracle import LAST, WORKER, N, R, assert_same, sample
from platoon_ops import parallel as par
from platoon_ops import sharding
from platoon_ops import training as tr
from platoon_ops.training._checkpoint import archive, boxes, files, loading, reading, saving

pytestmark = pytest.mark.world(3, marks=pytest.mark.core)
MB = 1 << 20


@pytest.fixture
def path():
    name = np.frombuffer((tempfile.mkdtemp() if R == 0 else "").encode(), np.uint8)
    folder = Path(WORKER.broadcast(name, dynamic_shape=True).tobytes().decode())
    yield folder / "run.npz"
    WORKER.barrier()
    if R == 0:
        shutil.rmtree(folder)


def make_state(value):
    """``checkpoints/format-1.npz`` holds this for 1, from 2 ranks, after one batch."""
    (_,), updates = tr.average_gradients([pt.dvector()], tr.TopK(0.5))
    (residual,) = [variable for variable, _ in updates if "residual" in variable.name]
    residual.set_value(np.full(3, value * (R + 1.0)))
    field = value * np.arange(14.0).reshape(2, 7)
    return {
        "weights": [pytensor.shared(np.float32(value)), pytensor.shared(np.full((2, 2), value))],
        "compression": updates,
        "own": tr.per_rank(pytensor.shared(np.int64(value * (R + 1)))),
        "field": tr.split(pytensor.shared(np.array_split(field, N, 1)[R]), axis=1),
        "random": {"numpy": np.random.default_rng([value, R])},
        "batches": tr.Batches(10, 4),
    }


def test_a_file_of_format_1_on_any_number_of_ranks():
    state = make_state(0)
    assert tr.Checkpoint(Path(__file__).with_name("checkpoints") / "format-1.npz", **state).load()
    assert [w.get_value().tolist() for w in state["weights"]] == [1, [[1, 1], [1, 1]]]
    assert state["own"].get_value() == (R + 1) * (R < 2)
    assert_same(
        WORKER.all_gather(state["field"].get_value(), axis=1), np.arange(14.0).reshape(2, 7)
    )
    (residual,) = [variable for variable, _ in state["compression"] if "residual" in variable.name]
    assert_same(residual.get_value(), [R + 1 if N == 2 else 1.5] * 3)
    assert state["random"]["numpy"].random() == np.random.default_rng([int(R < 2), R]).random()
    assert (state["batches"].epoch, state["batches"].offset) == (0, 4)


def test_damage_is_refused_and_the_last_good_file_is_kept(path):
    state = make_state(5)
    checkpoint, previous = tr.Checkpoint(path, **state), path.with_name("run.npz.previous")
    assert not checkpoint.load()
    checkpoint.save()
    checkpoint.save()
    good = path.read_bytes()
    flipped = good.replace(np.full(3, 5.0).tobytes(), np.full(3, 6.0).tobytes())
    for data in (good[:-50], b"", flipped):
        WORKER.barrier()
        if R == 0:
            path.write_bytes(data)
        with pytest.raises(PlatoonError, match=r"run.npz is damaged.*run.npz.previous"):
            checkpoint.load()
    checkpoint.save()
    fresh = make_state(0)
    assert tr.Checkpoint(previous, **fresh).load() and fresh["own"].get_value() == 5 * (R + 1)


def test_a_newer_file_and_another_model(path):
    tr.Checkpoint(path, a=pytensor.shared(1.0), b=pytensor.shared(np.ones(2))).save()
    a = pytensor.shared(7.0)
    with pytest.raises(PlatoonError, match=r"b is float64 \(2,\) in the file"):
        tr.Checkpoint(path, a=a, b=pytensor.shared(np.ones(3))).load()
    with pytest.raises(PlatoonError, match="b is only in the file"):
        tr.Checkpoint(path, a=a).load()
    assert a.get_value() == 7
    if R == 0:
        np.savez(path, manifest=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    for action in (tr.Checkpoint(path, a=a).load, tr.Checkpoint(path, a=a).save):
        with pytest.raises(PlatoonError, match="run.npz has format 2"):
            action()


@pytest.mark.min_ranks(2)
def test_an_unmarked_variable_that_differs(path):
    with pytest.raises(PlatoonError, match="mine, unless per_rank"):
        tr.Checkpoint(path, mine=pytensor.shared(float(R))).save()


def test_pairs_and_dicts_of_updates_and_narrowed_values(path):
    variables = w, b, count = [pytensor.shared(value) for value in (1.0, 2.0, np.int64(3))]
    checkpoint = tr.Checkpoint(path, layers=[(w, b)], updates={count: count + 1})
    count.container.storage[0] = np.int32(3)  # As JAX leaves it without 64-bit types.
    checkpoint.save()
    for variable in variables:
        variable.set_value(0)
    assert checkpoint.load() and [variable.get_value() for variable in variables] == [1, 2, 3]


@pytest.fixture(params=["each rank", "rank 0"])
def access(request, monkeypatch):
    """Who touches the file. Between hosts only rank 0 does."""
    if request.param == "rank 0":
        monkeypatch.setattr(files, "spans_hosts", lambda: True)


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Send small arrays the ways of large ones: in many pieces, in runs, and loaded in place."""
    monkeypatch.setattr(boxes, "PIECE_BYTES", 96)
    monkeypatch.setattr(loading, "STAGING_BYTES", 0)
    monkeypatch.setattr(saving, "_LONG_RUN_BYTES", 24)
    monkeypatch.setattr(reading, "_LONG_RUN_BYTES", 24)


def on_rank_0(action):
    WORKER.barrier()
    if R == 0:
        action()
    WORKER.barrier()


def warns_on_rank_0(match):
    return pytest.warns(RuntimeWarning, match=match) if R == 0 else contextlib.nullcontext()


def write_by_numpy(path, ranks, members, marks, save=np.savez):
    """Write format 1 as the first release did. ``marks`` has a mark and an axis for each name."""
    entries = {
        k: {"mark": mark, "axis": axis, "generator": False} for k, (mark, axis) in marks.items()
    }
    text = json.dumps({"format": 1, "ranks": ranks, "entries": entries})
    on_rank_0(lambda: save(path, manifest=np.frombuffer(text.encode(), np.uint8), **members))


@pytest.mark.world(4)
@pytest.mark.world(4, hosts=2, marks=pytest.mark.extended)
def test_any_blocks_load_on_any_other_grid(path, access, tiny_pieces):
    rng = np.random.default_rng(0)
    wholes, saved, loaded = [], [], []
    for index in range(40):
        shape = rng.choice([0, 1, 2, 3, 5, 9, 14], rng.integers(1, 4), p=[0.04] + [0.16] * 6)
        dtype = rng.choice(["bool", "int8", "float16", "float32", "float64", "complex128"])
        wholes.append(sample(index, shape, dtype))
        saved.append(par.shared(wholes[-1], random_partition(rng, len(shape))))
        loaded.append(par.shared(np.ones(shape, dtype), random_partition(rng, len(shape))))
        if index % 3 == 0:
            for x in (saved[-1].local, loaded[-1].local):
                x.set_value(np.asfortranarray(x.get_value()))
    tr.Checkpoint(path, x=saved).save()

    if R == 0:
        with np.load(path) as file:
            assert file.zip.testzip() is None
            for index, whole in enumerate(wholes):
                np.testing.assert_array_equal(file[f"x.{index}@0"], whole, strict=True)
    plain = [pytensor.shared(np.ones_like(whole)) for whole in wholes]
    assert tr.Checkpoint(path, x=loaded).load() and tr.Checkpoint(path, x=plain).load()
    for whole, tensor, variable in zip(wholes, loaded, plain, strict=True):
        block = whole[tensor.partition.block(whole.shape)]
        np.testing.assert_array_equal(tensor.local.get_value(), block, strict=True)
        np.testing.assert_array_equal(variable.get_value(), whole, strict=True)


def stored(value, spec):
    """A variable that a sharded function stores on a 2 x 2 mesh, and that function."""
    w = pytensor.shared(value.copy(), "w")
    mesh = WORKER.mesh(a=2, b=2)
    return w, sharding.function([], updates={w: 2 * w}, shard={w: spec}, mesh=mesh, mode=PYTHON)


@pytest.mark.world(4)
@pytest.mark.min_ranks(4)
@pytest.mark.filterwarnings("error:Ranks")
def test_variables_stored_by_sharded_functions(path, access, tiny_pieces):
    value = sample(0, (3, 11))
    specs = [("a", "b"), (None, "b"), (("a", "b"), None), ("b", None)]
    for old, new in zip(specs, specs[1:] + specs[:1], strict=True):
        (first, _), (second, double) = stored(value, old), stored(0 * value, new)
        tr.Checkpoint(path, w=first).save()
        assert tr.Checkpoint(path, w=second).load()
        double()
        assert_same(sharding.get_value(second), 2 * value)


def test_copies_of_a_block_that_differ_are_warned_of(path):
    w = par.shared(np.full(3, float(R)), par.Partition(1, [R]), name="kernel")
    with warns_on_rank_0("Ranks 0 and 1 hold the same block of kernel at w"):
        tr.Checkpoint(path, w=w).save()


@pytest.mark.min_ranks(3)
def test_groups_that_cut_their_copies_differently(path, access, tiny_pieces):
    whole = sample(0, (30,))
    group = WORKER.group([1] if R == 1 else [rank for rank in range(N) if rank != 1])
    w = par.shared(whole, par.Partition(group.size, group=group))
    tr.Checkpoint(path, w=w).save()
    plain = pytensor.shared(0 * whole)
    assert tr.Checkpoint(path, w=plain).load()
    assert_same(plain.get_value(), whole)


@pytest.mark.min_ranks(2)
def test_blocks_that_leave_a_gap_are_not_saved(path):
    w = par.shared(np.ones(4), par.Partition(2, [1, 0] if R == 1 else [0, 1]))
    with pytest.raises(PlatoonError, match="w cannot be saved.* disagree on its partition"):
        tr.Checkpoint(path, w=w).save()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_files_by_numpy_from_five_ranks_in_fortran_order(path, access, tiny_pieces, save):
    whole = np.asfortranarray(sample(0, (4, 13, 3)))
    members = {"w@0": whole, "plain@0": whole}
    for rank, block in enumerate(np.split(whole, [2, 2, 9, 10], axis=1)):
        members[f"split@{rank}"] = np.asfortranarray(block)
        members[f"own@{rank}"] = np.arange(rank + 20.0)
    marks = {"w": ("replicated", 0), "plain": ("replicated", 0), "split": ("split", -2)}
    write_by_numpy(path, 5, members, marks | {"own": ("per-rank", 0)}, save)
    block = np.split(whole, [0, 8], axis=1)[R]
    w, plain = par.shared(0 * whole, par.Partition((1, 1, N))), pytensor.shared(0 * whole)
    split, own = tr.split(pytensor.shared(0 * block), -2), tr.per_rank(pytensor.shared(np.zeros(0)))
    assert tr.Checkpoint(path, w=w, plain=plain, split=split, own=own).load()
    assert_same(w.local.get_value(), whole[..., R : R + 1])
    assert_same(plain.get_value(), whole)
    assert_same(split.get_value(), block)
    assert_same(own.get_value(), np.arange(R + 20.0))


def test_a_split_variable_of_another_length(path):
    tr.Checkpoint(path, x=tr.split(pytensor.shared(np.ones((2, 4))))).save()
    with pytest.raises(PlatoonError, match=r"\(6, 4\) in the file, and float64 \(3, 4\)"):
        tr.Checkpoint(path, x=tr.split(pytensor.shared(np.ones((R, 4))))).load()


def test_saving_and_loading_hold_no_copy_of_the_state(path, access, monkeypatch):
    monkeypatch.setattr(loading, "STAGING_BYTES", MB)
    whole = np.broadcast_to(np.arange(768.0), (4096, 768))  # 24 MB
    state = [
        par.shared(whole, par.Partition((1, N))).local,
        pytensor.shared(np.asfortranarray(whole)),
        tr.per_rank(pytensor.shared(whole + R)),
    ]
    wanted = [x.get_value() for x in state]
    checkpoint = tr.Checkpoint(path, state=state)
    tracemalloc.start()
    try:
        checkpoint.save()
        checkpoint.save()
        for x in state:
            x.get_value(borrow=True)[...] = 0
        checkpoint.load()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * boxes.PIECE_BYTES
    assert all(map(np.array_equal, (x.get_value(borrow=True) for x in state), wanted))


def test_arrays_that_must_not_be_overwritten(path, tiny_pieces, tmp_path):
    values = [np.full(20, float(number)) for number in range(1, 6)]
    tr.Checkpoint(path, x=[pytensor.shared(value) for value in values]).save()
    zeros, mapped = np.zeros(30), np.memmap(tmp_path / f"map{R}", "float64", "w+", shape=20)
    arrays = [zeros[:20], zeros[:20], zeros[10:], np.asarray(mapped), np.broadcast_to(0.0, 20)]
    state = [pytensor.shared(array, borrow=True) for array in arrays]
    assert tr.Checkpoint(path, x=state).load()
    assert_same([x.get_value() for x in state], values)
    assert not mapped.any()


def test_a_refused_load_changes_nothing(path, access, tiny_pieces):
    def state(value, rows):
        return {
            "a": pytensor.shared(np.full(50, value)),
            "b": tr.per_rank(pytensor.shared(np.ones(50 * int(value == 1)))),
            "c": np.random.default_rng(int(value)),
            "d": tr.Batches(rows, 2),
        }

    tr.Checkpoint(path, **state(1.0, 10)).save()
    other = state(2.0, 11 if R == LAST else 10)
    with pytest.raises(PlatoonError, match=f"had 10 rows.*rank {LAST}"):
        tr.Checkpoint(path, **other).load()
    assert_same(other["a"].get_value(), np.full(50, 2.0))
    assert other["b"].get_value().size == 0
    assert other["c"].random() == np.random.default_rng(2).random()


def test_no_flipped_byte_loads_wrong_values(path, access, tiny_pieces):
    whole = sample(0, (3, 7))
    w = par.shared(whole, par.Partition((1, N)))
    checkpoint, block = tr.Checkpoint(path, w=w), w.local.get_value()
    checkpoint.save()
    good = path.read_bytes()
    data_start = good.index(whole.tobytes())
    for offset in range(0, len(good), 11):
        flipped = good[:offset] + bytes([good[offset] ^ 0x44]) + good[offset + 1 :]
        on_rank_0(lambda data=flipped: path.write_bytes(data))
        w.local.set_value(0 * block)
        try:
            checkpoint.load()
        except PlatoonError as error:
            assert "is damaged" in str(error) and not w.local.get_value().any()
        else:  # Some bytes, such as dates, mean nothing.
            assert not data_start <= offset < data_start + whole.nbytes
            assert_same(w.local.get_value(), block)


@contextlib.contextmanager
def limit_on(rank, kind, value):
    before = resource.getrlimit(kind)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank == R:
        resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_lack_of_memory_is_not_damage(path):
    def state(size):
        return {"big": tr.per_rank(pytensor.shared(np.ones(size, "int8"))), "small": small}

    small = pytensor.shared(1.0)
    tr.Checkpoint(path, **state(96 * MB * (R == LAST))).save()
    small.set_value(2.0)
    checkpoint = tr.Checkpoint(path, **state(0))
    room = psutil.Process().memory_info().vms + 24 * MB
    with (
        limit_on(LAST, resource.RLIMIT_AS, room),
        pytest.raises(PlatoonError, match=f"rank {LAST} ran out of memory") as caught,
    ):
        checkpoint.load()
    assert "damaged" not in str(caught.value) and small.get_value() == 2


@pytest.mark.parametrize(("rank", "grid"), [(0, "rows"), (0, "columns"), (-1, "rows")])
def test_a_failure_to_write_raises_on_all_ranks_and_keeps_the_files(path, rank, grid):
    partition = par.Partition((N, 1) if grid == "rows" else (1, N))
    checkpoint = tr.Checkpoint(path, w=par.shared(np.ones((1024, 768)), partition))
    checkpoint.save()
    checkpoint.save()
    before = {file: file.stat().st_ino for file in path.parent.iterdir()}
    with (
        limit_on(rank % N, resource.RLIMIT_FSIZE, MB),
        pytest.raises(PlatoonError, match=f"on rank {rank % N}: .*File too large"),
    ):
        checkpoint.save()
    WORKER.barrier()
    assert {file: file.stat().st_ino for file in path.parent.iterdir()} == before
    assert checkpoint.load()


def test_a_failure_to_read_says_what_became_of_the_state(path, access, tiny_pieces, monkeypatch):
    w = pytensor.shared(np.ones(500))
    checkpoint = tr.Checkpoint(path, w=w)
    checkpoint.save()
    read_into, verify = archive.read_into, reading.Reader.verify

    def failing_disk(*args):
        if R == 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        read_into(*args)

    def verify_and_then_fail(reader):
        verify(reader)
        monkeypatch.setattr(archive, "read_into", failing_disk)

    monkeypatch.setattr(reading.Reader, "verify", verify_and_then_fail)
    with pytest.raises(PlatoonError, match="rank 0: .*Input/output error.* partly loaded"):
        checkpoint.load()
    with pytest.raises(PlatoonError, match=r"cannot be used: .*Input/output error\.$"):
        checkpoint.load()


def test_a_file_that_is_replaced_during_a_load(path, monkeypatch):
    """The ranks must not mix two files."""
    w, other = pytensor.shared(2.0), path.with_name("other.npz")
    tr.Checkpoint(other, w=w).save()
    w.set_value(1.0)
    tr.Checkpoint(path, w=w).save()
    read_index = archive.read_index

    def replace_once_open(*args):
        other.replace(path)
        return read_index(*args)

    monkeypatch.setattr(archive, "read_index", replace_once_open)
    w.set_value(0.0)
    assert tr.Checkpoint(path, w=w).load() and w.get_value() == 1


def test_state_that_differs_between_ranks_is_named(path):
    state = {"a": pytensor.shared(1.0)} | ({"b": pytensor.shared(1.0)} if R == LAST else {})
    with pytest.raises(PlatoonError, match=f"b is missing on rank 0, and .* on rank {LAST}"):
        tr.Checkpoint(path, **state).save()
    with pytest.raises(PlatoonError, match=r"bn_mean at s\.0, unless per_rank"):
        tr.Checkpoint(path, s=[pytensor.shared(float(R), "bn_mean")]).save()
    tr.Checkpoint(path, rounded=pytensor.shared(1 + R * 1e-15)).save()


def test_running_statistics_of_pytensor_ml(path):
    params = pytest.importorskip("pytensor_ml.params")
    mean, frozen = params.non_trainable(np.full(2, R + 1.0)), params.non_trainable(np.ones(2))
    checkpoint = tr.Checkpoint(path, mean=mean, frozen=frozen)
    checkpoint.save()
    mean.set_value(np.zeros(2))
    assert checkpoint.load()
    assert_same(mean.get_value(), [R + 1, R + 1])
    with zipfile.ZipFile(path) as file:
        assert "frozen@1.npy" not in file.namelist()


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_an_accumulator_of_the_first_release_on_other_ranks(path, access, tiny_pieces, ranks):
    rows, more = sample(0, (7, 20)), sample(1, (4, 20))
    members = {}
    for rank, share in enumerate(np.array_split(rows, ranks)):
        members |= {f"s.0@{rank}": share.sum(0), f"s.1@{rank}": np.float64(len(share))}
    write_by_numpy(path, ranks, members, dict.fromkeys(["s.0", "s.1"], ("residual", 0)))
    x, accumulator = pt.dmatrix(), tr.Accumulator([pytensor.shared(np.zeros(20))])
    assert tr.Checkpoint(path, s=accumulator.state).load()
    add = pytensor.function([x], updates=accumulator.add([x.mean(0)], x.shape[0]), mode=PYTHON)
    add(np.array_split(more, N)[R])
    assert_same(accumulator.average()[0][0].eval(mode=PYTHON), np.vstack([rows, more]).mean(0))


@pytest.mark.world(4)
@pytest.mark.min_ranks(4)
@pytest.mark.parametrize("old", [None, (2, 1), (1, 4)])
@pytest.mark.parametrize("new", [None, (1, 2), (1, 4)])
def test_an_accumulator_of_split_parameters_on_another_mesh(path, old, new):
    shape = (4, 6)

    def accumulate(grid, gradients, load):
        """Each copy of the model takes a share of the gradients. A bias is whole on all ranks."""
        parts = int(np.prod(grid or 1))
        mesh = WORKER.mesh(data=N // parts, model=parts)
        w, box = pytensor.shared(np.zeros(shape)), ...
        if grid:
            partition = par.Partition(grid, group=mesh.model)
            w, box = par.shared(np.zeros(shape), partition).local, partition.block(shape)
        x, accumulator = pt.dmatrix(), tr.Accumulator([w, pytensor.shared(0.0)])
        checkpoint = tr.Checkpoint(path, s=accumulator.state)
        assert not load or checkpoint.load()
        add = pytensor.function([x], updates=accumulator.add([x[box], x.sum()]), mode=PYTHON)
        for gradient in np.array_split(gradients, N // parts)[R // parts]:
            add(gradient)
        checkpoint.save()
        means, _ = accumulator.average(group=mesh.data)
        return box, pytensor.function([], means, mode=PYTHON)()

    gradients = sample(0, (9, *shape))
    accumulate(old, gradients[:6], load=False)
    box, (mean, bias) = accumulate(new, gradients[6:], load=True)
    assert_same(mean, gradients.mean(0)[box])
    assert_same(bias, gradients.mean(0).sum())


def test_a_mean_of_float16_statistics_near_the_top_of_the_range(path, tiny_pieces):
    members = {f"v@{rank}": np.full(2, 40000 + 320 * rank, "float16") for rank in range(5)}
    write_by_numpy(path, 5, members, {"v": ("residual", 0)})
    variance = par.BatchNorm(2, dtype="float16", over="rank").variance
    assert tr.Checkpoint(path, v=variance).load()
    np.testing.assert_array_equal(variance.get_value(), np.full(2, 40640, "float16"), strict=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_generator_that_the_ranks_hold_alike_stays_so_on_more_ranks(path, access, ranks):
    def as_saved(seed):
        state = np.random.default_rng(seed).bit_generator.state
        return np.frombuffer(json.dumps(state).encode(), np.uint8)

    entry = {"mark": "per-rank", "axis": 0, "generator": True}
    text = json.dumps({"format": 1, "ranks": ranks, "entries": {"common": entry, "own": entry}})
    members = {f"{name}@{r}": as_saved(7) for name in ("common", "own") for r in range(ranks)}
    on_rank_0(lambda: np.savez(path, manifest=np.frombuffer(text.encode(), np.uint8), **members))
    common, own = pytensor.shared(np.random.default_rng(0)), np.random.default_rng(R)
    assert tr.Checkpoint(path, common=common, own=own).load()
    assert common.get_value().random() == np.random.default_rng(7).random()
    assert own.random() == np.random.default_rng(7 if ranks > R else R).random()
