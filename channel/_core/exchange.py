"""The description of an exchange, apart from any data and any process."""

import enum
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from channel._core.abi import ANYONE, DTYPES, NOBODY
from channel._core.environment import known_place
from channel._core.group import Group
from channel._core.kinds import COLLECTIVES, Collective, Kind, ReduceOp
from channel._core.old_paths import renamed_attributes
from channel._core.util import digest, integer, source_line

_REDUCE_OP_NAMES = {
    **dict.fromkeys(("+", "sum", "add"), ReduceOp.SUM),
    **dict.fromkeys(("*", "prod", "product", "mul"), ReduceOp.PROD),
    **dict.fromkeys(("max", "maximum"), ReduceOp.MAX),
    **dict.fromkeys(("min", "minimum"), ReduceOp.MIN),
    "mean": ReduceOp.MEAN,
}
_LONGEST_NAME = 200


class Purpose(enum.IntEnum):
    """Why an exchange takes place. All but the first serve another exchange."""

    USER = 0  #: The program asked for it.
    LENGTHS = 1  #: It tells the ranks the lengths of each other's blocks.
    SHAPES = 2  #: It tells them whole shapes.
    END_OF_SCAN = 3  #: It follows a loop. A rank that is still looping mismatches with it.
    REPLICA_CHECK = 4
    GPU_SETUP = 5  #: It chooses or starts a group's GPU transport.
    GPU_HEADER = 6  #: It compares headers for arrays on GPUs, which get a last axis of length 0.
    REJECTION = 7  #: It stands in for a call with a bad argument, and its name says what was bad.
    GPU_DATA = 8  #: It carries the data of arrays on GPUs through the host.


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return np.dtype(dtype).name


def parse_reduce_op(op: object) -> ReduceOp:
    if not isinstance(op, str):
        raise TypeError(f"op must be the name of a reduction, not {op!r}.")
    if op not in _REDUCE_OP_NAMES:
        raise ValueError(f"{op!r} is no reduction. Use sum, mean, prod, max or min.")
    return _REDUCE_OP_NAMES[op]


@dataclass(frozen=True)
class Exchange:
    """One exchange as the user wrote it. Roots, sources and destinations count within its group.

    Ranks compare its :attr:`signature`. Its :attr:`title`, ``label`` and ``where`` are for people
    alone, and nothing may decide by them.
    """

    kind: Kind
    reduce_op: ReduceOp = ReduceOp.SUM
    root: int = 0
    ranks: tuple[int, ...] | None = None  #: The group's world ranks; None for the whole world.
    name: str | None = None
    dest: int = NOBODY
    source: int = NOBODY
    tag: int = 0
    side: int = 0  #: Of a redistribution: the side of its table that sends.
    derivative_order: int = 0  #: Each pullback adds 1, and each pushforward 2.
    started: bool = False  #: Whether it is non-blocking.
    is_float16: bool = False  #: Its uint16 arrays are the bits of float16, which Numba lacks.
    purpose: Purpose = Purpose.USER
    serves: int = 0  #: The signature of the exchange that it serves, if there is one.
    label: str = ""  #: What to call it, if not by its kind.
    #: The rank and the world's size that its graph was built on, if the graph suits no other rank.
    planned_for: tuple[int, int] | None = None
    where: str = field(default="", compare=False)  #: The user's file and line.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "role" in state:
            state = _from_first_release(state)
        vars(self).update(state)

    @classmethod
    def checked(
        cls,
        kind: Kind,
        *,
        op: object = "sum",
        group: Group | None = None,
        name: str | None = None,
        started: bool = False,
        tag: int = 0,
        **peers: int,
    ) -> "Exchange":
        """Validate a user's arguments. ``peers`` holds whichever of root, dest and source apply."""
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group must come from worker.group() or worker.mesh(), not {group!r}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}.")
        if name and len(name) > _LONGEST_NAME:
            raise ValueError(f"A name may have {_LONGEST_NAME} characters, not {len(name)}.")
        if integer(tag, "tag") < 0:
            raise ValueError(f"tag must be 0 or more, not {tag}.")
        size = group.size if group is not None else (known_place() or (0, sys.maxsize))[1]
        for role, rank in peers.items():
            if not 0 <= integer(rank, role) < size:
                within = "the world" if group is None else "the group"
                raise ValueError(f"{role} {rank} is out of range: {within} has {size} rank(s).")
        numbers: dict[str, Any] = {role: int(rank) for role, rank in peers.items()}
        return cls(
            kind,
            parse_reduce_op(op),
            ranks=None if group is None else group.ranks,
            name=name or None,
            started=started,
            tag=int(tag),
            where=source_line(),
            **numbers,
        )

    @classmethod
    def message(
        cls, *, dest: int | None = None, source: int | None = None, **rest: Any
    ) -> "Exchange":
        """Like :meth:`checked`, for a message. An end that is None is left out."""
        ends: dict[str, Any] = {"dest": dest, "source": source}
        return cls.checked(Kind.MESSAGE, **{k: v for k, v in ends.items() if v is not None}, **rest)

    def metadata_exchange(self, kind: Kind, purpose: Purpose) -> "Exchange":
        """A small collective that tells the ranks the lengths or shapes that this one needs."""
        return Exchange(
            kind,
            root=self.root,
            ranks=self.ranks,
            started=self.started,
            purpose=purpose,
            serves=self.signature,
            label=f"{self.title} [{purpose.name.lower()}]",
            where=self.where,
        )

    @property
    def collective(self) -> Collective:
        """Its row in the table of collectives."""
        return COLLECTIVES[self.kind]

    @property
    def signature(self) -> int:
        """A hash of what the ranks of the group must agree on, apart from the arrays."""
        return digest(
            int(self.kind),
            int(self.reduce_op) if self.collective.reduces else None,
            self.root if self.collective.rooted else None,
            (self.name, self.dest, self.source, self.tag, self.side),
            (self.derivative_order, self.started, int(self.purpose), self.serves),
        )

    # How it reads in errors, schedules and counters

    @property
    def arguments(self) -> list[str]:
        """The user's arguments that tell it from others of its kind."""
        arguments = []
        if self.collective.reduces:
            arguments.append(self.reduce_op.name.lower())
        if self.collective.rooted:
            arguments.append(f"root={self.root}")
        for role, rank in (("dest", self.dest), ("source", self.source)):
            if rank != NOBODY:
                arguments.append(f"{role}={'any' if rank == ANYONE else rank}")
        if self.tag:
            arguments.append(f"tag={self.tag}")
        if self.name:
            arguments.append(f"name={self.name!r}")
        return arguments

    @property
    def title(self) -> str:
        """For example ``backward reduce(sum, root=0)``."""
        if self.purpose != Purpose.USER:
            return self.label
        text = self.label or self._call_text()
        if self.derivative_order == 0:
            return text
        if self.derivative_order == 1:
            return f"backward {text}"
        return f"order-{self.derivative_order} {text}"

    def _call_text(self) -> str:
        if self.dest != NOBODY and self.source == NOBODY:
            builder = "send"
        elif self.dest == NOBODY and self.source != NOBODY:
            builder = "recv"
        else:
            builder = ("start_" if self.started else "") + self.collective.name
        return f"{builder}({', '.join(self.arguments)})" if self.arguments else builder

    def __str__(self) -> str:
        return f"{self.title} at {self.where}"

    # Checks that eager calls and graphs share

    def result_dtype(self, dtype: Any) -> str:
        """The dtype in which an input travels. The mean of integers is float64, as in NumPy."""
        name = _dtype_name(dtype)
        if name not in DTYPES:
            raise TypeError(f"{self}: {name} arrays cannot travel. Use a numeric or bool dtype.")
        if self.reduce_op in (ReduceOp.MAX, ReduceOp.MIN) and name.startswith("complex"):
            raise TypeError(f"{self}: complex numbers have no order, so {name} is refused.")
        if self.reduce_op == ReduceOp.MEAN and np.dtype(name).kind in "biu":
            return "float64"
        return name

    def needs_widening(self, dtype: np.dtype) -> bool:
        """Whether an input travels as float32, and its result is rounded back.

        That is the mean of float16, as in NumPy: the sum could overflow where the mean does not.
        """
        return self.reduce_op == ReduceOp.MEAN and dtype == np.float16

    def check_rows(self, ndims: Iterable[int]) -> None:
        if self.collective.splits and 0 in ndims:
            raise ValueError(f"{self}: x needs a first axis with a row for each rank, but is 0-d.")

    def check_axis(self, axis: Any, ndim: int) -> int:
        if not -ndim <= integer(axis, "axis") < ndim:
            raise ValueError(f"{self}: axis {axis} is out of range for {ndim} dimension(s).")
        return int(axis) % ndim

    def check_sizes(self, sizes: Iterable[int]) -> np.ndarray:
        rows = np.array([integer(size, "each of sizes") for size in sizes], np.int64)
        count = len(self.ranks) if self.ranks else (known_place() or (0, len(rows)))[1]
        if len(rows) != count or (rows < 0).any():
            raise ValueError(
                f"{self}: sizes needs a length of 0 or more for each of {count} rank(s), "
                f"not {rows.tolist()}."
            )
        return rows

    def check_size_matrix(self, sizes: Any) -> np.ndarray:
        """An all-to-all's lengths: this rank's own, or a matrix with a row for each sender.

        A rank's own lengths are judged by the header, so that all ranks learn of bad ones.
        """
        lengths = np.asarray(sizes)
        if lengths.dtype.kind not in "iu" or lengths.ndim not in (1, 2):
            raise TypeError(
                f"{self}: sizes must be a vector or a matrix of integers, not {sizes!r}."
            )
        if lengths.ndim == 2:
            for vector in (*lengths, *lengths.T):
                self.check_sizes(vector)
        return lengths.astype(np.int64)


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a pickle of 2c10a90, which has the purpose as text, and the side as the root."""
    state = renamed_attributes(
        state, fold="reduce_op", order="derivative_order", halves="is_float16", role="label"
    )
    endings = {
        "[lengths]": Purpose.LENGTHS,
        "[shapes]": Purpose.SHAPES,
        "the end of a scan": Purpose.END_OF_SCAN,
    }
    for ending, purpose in endings.items():
        if state["label"].endswith(ending):
            state["purpose"] = purpose
    if state["kind"] == Kind.REDISTRIBUTE:
        state["side"], state["root"] = state["root"], 0
    return state
