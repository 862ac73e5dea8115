"""Memory for the results of exchanges in compiled graphs.

Faulting in a fresh large array takes longer than filling it from another rank, and ``malloc`` hands
large blocks back to the system at once. So large results are mapped on huge pages, and the last
few that were dropped are kept as spares. A spare is marked free meanwhile, so the system takes its
pages back when it needs memory.

Any thread may drop an array at any time, and the table of spares has no lock. Its invariant is that
each block has one owner: an array, an entry of the table, or the thread that swapped it out of an
entry. An entry is a single word, the block's address plus its size in huge pages, or 0 if it is
empty. So one atomic swap hands over a whole block.
"""

import mmap
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from channel._core.abi import SPARE_BLOCKS, WORD
from channel._native.support.intrinsics import (
    I64,
    as_state,
    external,
    load,
    routine,
    state_address,
    store,
    swap_word,
    symbol_of,
)

_LARGE_BYTES = 2 << 20  #: A huge page. The size of a block is a multiple of it.
_HEADER_BYTES = 64  #: Precedes a block's data, and holds its size in huge pages.
_PAGES_MASK = mmap.PAGESIZE - 1  #: The bits of an entry for the size. A block's address has none.
_MAP_FAILED = -1
_NO_FILE = -1
_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
#: conda-forge builds Python against Linux headers that lack the name, so the default is its value.
_LAZY_FREE = getattr(mmap, "MADV_FREE", 8)
_MANAGE_MEMORY = 2  #: The index of ``manage_memory`` in Numba's table ``NRT_api_functions``.

_mmap = external("mmap", 6)
_munmap = external("munmap", 2)
_madvise = external("madvise", 3)


@routine
def take_block(size: int) -> int:
    """Return the address of ``size`` bytes in a spare or a new block, or 0 if there is no room."""
    pages = (size + _HEADER_BYTES) // _LARGE_BYTES + 1
    spares = as_state(state_address()).spare_blocks
    block = 0
    for entry in range(spares, spares + SPARE_BLOCKS * WORD, WORD):
        if load(entry) & _PAGES_MASK != pages:
            continue
        # The load was only a hint, since another thread may have changed the entry after it. This
        # thread owns whatever the swap returns, and so must unmap a block of the wrong size.
        spare = swap_word(entry, 0)
        if spare & _PAGES_MASK == pages:
            block = spare - pages
            break
        if spare:
            _munmap(spare & ~_PAGES_MASK, (spare & _PAGES_MASK) * _LARGE_BYTES)
    if not block:
        block = _mmap(0, pages * _LARGE_BYTES, _ACCESS, _PRIVATE, _NO_FILE, 0)
        if block == _MAP_FAILED:
            return 0
        _madvise(block, pages * _LARGE_BYTES, _HUGE_PAGES)
    store(block, pages)  # In a spare too: the system may have taken the page and zeroed it.
    return block + _HEADER_BYTES


@routine
def drop_block(data: int) -> int:
    """Keep a large result's block as the newest spare. This is the destructor of its array."""
    block = data - _HEADER_BYTES
    pages = load(block)
    if pages > _PAGES_MASK:  # Its size does not fit in an entry.
        _munmap(block, pages * _LARGE_BYTES)
        return 0
    # This comes before the swap, after which another thread may already be writing to the block.
    _madvise(block, pages * _LARGE_BYTES, _LAZY_FREE)
    # Each spare pushes the next one down the table, until one lands in an empty entry.
    spare = block + pages
    spares = as_state(state_address()).spare_blocks
    for entry in range(spares, spares + SPARE_BLOCKS * WORD, WORD):
        spare = swap_word(entry, spare)
        if not spare:
            return 0
    _munmap(spare & ~_PAGES_MASK, (spare & _PAGES_MASK) * _LARGE_BYTES)  # The oldest fell out.
    return 0


@intrinsic
def _adopt(_: Any, data: Any, shape: Any, dtype: Any) -> Any:
    """Make a C-ordered array on a block. Numba calls ``drop_block`` when the array dies."""
    result = types.Array(dtype.instance_type, len(shape), "C")

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        module = builder.module
        manage = ir.FunctionType(cgutils.voidptr_t, [I64, I64]).as_pointer()
        table = builder.bitcast(context.nrt.get_nrt_api(builder), manage.as_pointer())
        destructor = cgutils.get_or_insert_function(
            module, ir.FunctionType(I64, [I64]), symbol_of(drop_block)
        )
        owner = builder.call(
            builder.load(builder.gep(table, [I64(_MANAGE_MEMORY)])),
            [values[0], builder.ptrtoint(destructor, I64)],
        )
        lengths = cgutils.unpack_tuple(builder, values[1])
        strides = [I64(context.get_abi_sizeof(context.get_data_type(result.dtype)))]
        for length in reversed(lengths[1:]):
            strides.insert(0, builder.mul(strides[0], length))
        array = context.make_array(result)(context, builder)
        start = builder.inttoptr(values[0], array.data.type)
        populate_array(array, start, lengths, strides, strides[-1], owner)
        return array._getvalue()

    return result(types.int64, types.UniTuple(types.int64, len(shape)), dtype), codegen


def fresh(shape: tuple[int, ...], dtype: type, itemsize: int) -> np.ndarray:
    """Allocate a result as ``np.empty`` does, but in a reusable block if it is large."""
    raise NotImplementedError("Only compiled code calls this.")


@overload(fresh, strict=False)
def _fresh(shape: Any, dtype: Any, itemsize: Any) -> Any:
    if not len(shape):
        return lambda shape, dtype, itemsize: np.empty((), dtype)

    def allocate(shape: Any, dtype: Any, itemsize: Any) -> Any:
        size = itemsize
        for length in shape:
            size *= length
        data = take_block(size) if size >= _LARGE_BYTES else 0
        return _adopt(data, shape, dtype) if data else np.empty(shape, dtype)

    return allocate
