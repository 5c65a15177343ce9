"""What the compiled loops share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import event
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from formats.hashes import hash_bytes
from formats.storage import note_wait
from schemas.reporter import COMPILING_NOTE
from schemas.rules import RULES

F = TypeVar("F", bound=Callable[..., Any])
A = TypeVar("A", bound=NDArray[Any])
Hashes = NDArray[np.uint64]

ODD = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio: the multiplier of each running hash.
# numba makes a float of the sum of a signed and an unsigned number, so a loop casts what it reads from an array.
signed = cast(Callable[[Any], int], np.int64)
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_FREE = 0xFFFFFFFF
_VALUE_BITS, VALUE_MASK = np.uint64(24), np.uint64(2**24 - 1)
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
_EDITION = hash_bytes(b"".join(code for code in _SOURCES if b"curate.compiled" in code) + repr(RULES).encode())[:12]


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__qualname__.endswith(_EDITION):
            note_wait(COMPILING_NOTE)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())


def kernel(function: F, makes_arrays: bool = True) -> F:
    """Compile a function on first use, and keep the result on disk. It checks no index, and runs without the GIL."""
    # numba would notice a change to the function's own file alone, and keep old copies of what it calls in others.
    function.__qualname__ += f"_{_EDITION}"
    return cast(F, numba.njit(cache=True, nogil=True, _nrt=makes_arrays, **_OPTIONS)(function))


def kernel_in_place(function: F) -> F:
    """Compile a kernel that only fills its arguments. It counts no references, so its helpers may return views."""
    return kernel(function, makes_arrays=False)


def helper(function: F) -> F:
    """Let kernels call a function that makes no array. It is inlined, and counts no references to its arguments."""
    return cast(F, register_jitable(forceinline=True, _nrt=False, **_OPTIONS)(function))


@helper
def mixed(value: Any) -> Any:
    """Make each bit of a 64-bit value depend on all the others."""
    value = (value ^ (value >> np.uint64(32))) * ODD
    value = (value ^ (value >> np.uint64(29))) * ODD
    return value ^ (value >> np.uint64(32))


@helper
def longest_run(offsets: NDArray[np.int64]) -> int:
    """Give the most that consecutive offsets differ by. `np.diff` would take three seconds to compile."""
    longest = 0
    for run in range(len(offsets) - 1):
        longest = max(longest, offsets[run + 1] - offsets[run])
    return longest


@kernel
def first_equals(keys: Hashes) -> NDArray[np.uint32]:
    """Give, for each key, the place of the first key that equals it."""
    bits = 4
    while 1 << bits < min(4 * len(keys), 1 << 16) or 1 << bits < 2 * len(keys):
        bits += 1
    shift, last_slot = np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    table = np.full(1 << bits, _FREE, np.uint32)
    firsts = np.empty(len(keys), np.uint32)
    for place in range(len(keys)):
        key = keys[place]
        slot = (key * ODD) >> shift
        first = min(table[slot], np.uint32(place))  # A free slot gives the key's own place, with no branch.
        while keys[first] != key:
            slot = (slot + np.uint64(1)) & last_slot
            first = min(table[slot], np.uint32(place))
        table[slot] = firsts[place] = first
    return firsts


def empty_table(entries: int) -> Hashes:
    """Make a hash table with room for so many. An entry has 40 bits of its key above a value, and 0 is a free slot."""
    return np.zeros(entries * 4 // 3 + 1, np.uint64)


@helper
def entry_for(key: Any, value: Any) -> Any:
    return mixed(key) << _VALUE_BITS | np.uint64(value)


@helper
def slot_of(table: Hashes, key: Any) -> int:
    """Find a key's slot in such a table, or the free one where it belongs."""
    slot, wanted = signed((mixed(key) >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32)), entry_for(key, 0)
    while table[slot] and table[slot] & ~VALUE_MASK != wanted:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


def _lowest_bit(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return numba.uint64(numba.uint64), generate


# Gives the place of a mask's lowest bit that is set. A loop over a mask's bits spares a branch at each character.
lowest_bit: Callable[[Any], Any] = intrinsic(_lowest_bit)


def _copy_16(typing_context: Any, source: Any, source_start: Any, target: Any, target_start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def address(number: int) -> Any:
            array = context.make_array(signature.args[number])(context, builder, arguments[number])
            return builder.bitcast(builder.gep(array.data, [arguments[number + 1]]), ir.IntType(128).as_pointer())

        builder.store(builder.load(address(0), align=1), address(2), align=1)
        return context.get_dummy_value()

    return numba.void(source, numba.int64, target, numba.int64), generate


# Copies 16 bytes from one array to another in one step, where a slice would cost a loop.
copy_16: Callable[[Any, Any, Any, Any], None] = intrinsic(_copy_16)


def _unchecked(typing_context: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(values)(context, builder, arguments[0]).data

    return numba.types.CPointer(values.dtype)(values), generate


# Gives an array's items, to be read and written one at a time. It spares each index the test for being negative.
items_of = cast(Callable[[A], A], intrinsic(_unchecked))


def _count_bits(typing_context: Any, bits: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


count_bits: Callable[[Any], int] = intrinsic(_count_bits)


def _compare(typing_context: Any, count: Any, values: Any, start: Any, mask: Any, wanted: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, array, first, *operands = arguments
        lanes = count.literal_value
        vector, zeros = ir.VectorType(operands[0].type, lanes), ir.VectorType(ir.IntType(32), lanes)(None)
        masks, others = (
            builder.shuffle_vector(builder.insert_element(vector(None), each, ir.IntType(32)(0)), vector(None), zeros)
            for each in operands
        )
        address = builder.gep(context.make_array(values)(context, builder, array).data, [first])
        masked = builder.and_(builder.load(builder.bitcast(address, vector.as_pointer()), align=1), masks)
        bits = builder.bitcast(builder.icmp_unsigned("==", masked, others), ir.IntType(lanes))
        return builder.zext(bits, ir.IntType(64))

    return numba.uint64(count, values, numba.int64, values.dtype, values.dtype), generate


# `compared(count, values, start, mask, wanted)` gives a bit for each of a constant `count` of values whose `mask` bits
# are as `wanted`. It takes a few vector instructions, and reads past the array's end.
compared: Callable[[int, Any, Any, Any, Any], Any] = intrinsic(prefer_literal=True)(_compare)
PADDING = 66  # The items by which an array must go on past the end of a view that is so compared.


@helper
def bits_where(values: NDArray[Any], start: int, mask: Any, wanted: Any) -> Any:
    """Compare the 64 values from `start`, or as many as there are."""
    bits, left = compared(64, values, start, mask, wanted), len(values) - start
    return bits if left >= 64 else bits & ((np.uint64(1) << np.uint64(left * (left > 0))) - np.uint64(1))
