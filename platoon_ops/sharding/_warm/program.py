"""A serial program on its way to the ranks, with all that they need to compile it as we would."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort

from channel.extend import CodePickler
from platoon_ops._compat.pytensor import changeable_flags
from platoon_ops.sharding._registrations import register, users_registrations
from platoon_ops.sharding._request import Request
from platoon_ops.sharding._serial import Serial


class _Pickler(CodePickler):
    """Leaves out the values of shared variables, and notes the classes of the Ops that it meets."""

    def __init__(self, file: io.BytesIO, shared: Sequence[SharedVariable], **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.op_classes: set[type] = set()
        self._cells = {id(x.container.storage) for x in shared}

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, Op):
            self.op_classes.update(type(item).__mro__)
        return id(item) if id(item) in self._cells else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, **options)
        self._cells: dict[int, list[Any]] = {}

    def persistent_load(self, key: int) -> list[Any]:
        return self._cells.setdefault(key, [None])


class Program(NamedTuple):
    """It is packed once, so that ranks that are started later get the same program."""

    pickled: bytes
    buffers: list[pickle.PickleBuffer]  #: The constants' data, which all ranks map.
    flags: dict[str, Any]

    @classmethod
    def pack(
        cls,
        serial: Serial,
        request: Request,
        options: dict[str, Any],
        shared: Sequence[SharedVariable],
    ) -> "Program":
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file, shared, buffer_callback=buffers.append)
        # Inputs before their readers, or pickle would recurse as deep as the graph is.
        nodes = list(toposort([*serial.results, *serial.givens.values(), *serial.reached]))
        pickler.dump((nodes, serial, request, options, shared))
        pickler.dump(users_registrations(pickler.op_classes))
        return cls(file.getvalue(), buffers, changeable_flags())

    def unpack(self) -> tuple[Serial, Request, dict[str, Any], list[SharedVariable]]:
        """On a rank. The shared variables come without values."""
        unpickler = _Unpickler(io.BytesIO(self.pickled), buffers=self.buffers)
        _, serial, request, options, shared = unpickler.load()
        register(unpickler.load())
        return serial, request, options, shared
