"""A serial program, compiled for all ranks."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.basic import Container
from pytensor.link.jax import JAXLinker

from channel import Worker
from platoon_ops.sharding import _extents
from platoon_ops.sharding._lines import name_of
from platoon_ops.sharding._partitioner import ranks_at
from platoon_ops.sharding._prepare import is_dense
from platoon_ops.sharding._replicas import Unordered, assert_same_on_all_ranks
from platoon_ops.sharding._request import Request
from platoon_ops.sharding._serial import Serial
from platoon_ops.sharding._storage import Storage, storage_of
from platoon_ops.sharding._variant import Extents, Shapes, Variant

#: A shared variable's shape, if that is assumed, and its storage, if it is split.
_Held = tuple[tuple[int, ...] | None, Storage | None]


class BaseFunction(abc.ABC):
    """What ``sharding.function`` returns, whether this process is a rank or has ranks."""

    def __init__(self, serial: Serial, request: Request, options: dict[str, Any]) -> None:
        self._serial, self._request, self._options = serial, request, options

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take and return what the serial function would."""

    @abc.abstractmethod
    def _plan_text(self) -> str:
        """What ``sharding.explain`` prints."""

    def get_shared(self) -> list[SharedVariable]:
        """The serial program's shared variables that the function reads or updates."""
        variables = dict.fromkeys([*self._serial.leaves, *self._serial.updates])
        return [x for x in variables if isinstance(x, SharedVariable)]

    def copy(
        self,
        share_memory: bool = False,
        swap: Mapping[SharedVariable, SharedVariable] | None = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: Any = None,
    ) -> Self:
        """Plan and compile the program again, with the arguments of PyTensor's ``Function.copy``.

        A variable from ``swap`` is split as ``shard`` said of the one that it replaces.
        ``share_memory`` has no effect.
        """
        swap = dict(swap or {})
        for old, new in swap.items():
            if old not in self.get_shared():
                raise ValueError(f"swap names {old}, which is no shared variable of this function.")
            if not isinstance(new, SharedVariable) or not new.type.in_same_class(old.type):
                raise TypeError(f"swap needs a shared variable of the type of {old}, not {new!r}.")
        serial = self._serial.copy(swap, delete_updates)
        options = self._options | {"profile": profile}
        if name or options.get("name"):
            options["name"] = name or f"{options['name']} copy"
        if any(getattr(x, "default_update", None) is not None for x in serial.leaves):
            options["no_default_updates"] = True  # Those that apply are among its updates.
        shardings = {swap.get(x, x): each for x, each in self._request.shardings.items()}
        request = dataclasses.replace(self._request, shardings=shardings)
        return type(self)(serial, request, options)

    __copy__ = copy

    def __reduce__(self) -> Any:
        raise TypeError("A sharded function belongs to its rank. Pickle the serial graph instead.")


class ShardedFunction(BaseFunction):
    """This rank's part of the program. It can be inspected as a compiled function can."""

    def __init__(self, serial: Serial, request: Request, options: dict[str, Any]) -> None:
        super().__init__(serial, request, options)
        self._shared = list(filter(is_dense, self.get_shared()))
        self._local = [x for x in serial.inputs if x in request.local]
        self._needs_shapes = isinstance(get_mode(options.get("mode")).linker, JAXLinker)
        self._variants: dict[Hashable, Variant] = {}
        self._first_shapes: dict[Variable, tuple[int, ...]] = {}
        self._changing: set[Variable] = set()
        self._last_shapes: Hashable = None
        self._is_first_call = True
        self._store_named()
        self._variant = self._variant_for({}, {}, is_hopeful=True)
        self._variant.report.warn(stacklevel=4)
        if not self._needs_shapes:
            self._variant.compiled()

    def __getattr__(self, name: str) -> Any:
        if name not in ("name", "maker", "profile", "dprint"):
            raise AttributeError(f"A sharded function has no attribute {name!r}.")
        return getattr(self._variant.compiled(), name)

    def _plan_text(self) -> str:
        return str(self._variant.report)

    def _compile(self, *args: Any, **options: Any) -> Any:
        return pytensor.function(*args, **options)

    def _store_named(self) -> None:
        grid = self._request.grid
        for x in self._shared:
            sharding = self._request.shardings.get(x)
            if sharding and sharding.split_axes and not storage_of(x):
                Storage(x, grid, sharding)

    def _state(self) -> tuple[_Held, ...]:
        """How each shared variable is stored, and its shape unless that is known to change."""
        state: list[_Held] = []
        for x in self._shared:
            if storage := storage_of(x):
                if storage.grid != self._request.grid:
                    raise ValueError(
                        f"{name_of(x)} is stored in blocks on the mesh {storage.grid}, and this "
                        f"function was made for {self._request.grid}. Give all functions one mesh."
                    )
                storage.refresh()
                state.append((storage.shape, storage))
                continue
            shape = x.container.storage[0].shape
            if self._first_shapes.setdefault(x, shape) != shape and not self._needs_shapes:
                self._changing.add(x)
            state.append((None if x in self._changing else shape, None))
        return tuple(state)

    def _variant_for(self, shapes: Shapes, extents: Extents, is_hopeful: bool) -> Variant:
        if not self._needs_shapes:
            shapes, extents = {}, {}
        state = self._state()
        inputs = tuple(shapes.values()), tuple(each.tobytes() for each in extents.values())
        if (state, inputs, is_hopeful) not in self._variants:
            assumed = {
                x: shape
                for x, (shape, _) in zip(self._shared, state, strict=True)
                if shape is not None
            }
            variant = Variant(
                self._serial,
                self._request,
                self._options,
                assumed | dict(shapes),
                extents,
                is_hopeful,
                self._compile,
            )
            state = self._state()  # The variant may have split more variables.
            self._variants[state, inputs, is_hopeful] = variant
        return self._variants[state, inputs, is_hopeful]

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Variable, Any]:
        specs = self._serial.specs
        if len(args) > len(specs):
            raise TypeError(
                f"The function takes {len(specs)} arguments, and was given {len(args)}."
            )
        values = dict(zip(self._serial.inputs, args, strict=False))
        for spec in specs[len(args) :]:
            if spec.name in kwargs:
                values[spec.variable] = kwargs[spec.name]
            elif isinstance(spec.value, Container):
                values[spec.variable] = spec.value.value
            else:
                raise TypeError(f"The input {name_of(spec.variable)} is missing.")
        for x, value in values.items():
            if isinstance(value, Variable):
                raise TypeError(f"The input {name_of(x)} needs an array, not the variable {value}.")
        return values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = self._bound(args, kwargs)
        shapes = {x: np.shape(value) for x, value in values.items() if hasattr(x.type, "shape")}
        for x, shape in shapes.items():
            if len(shape) != x.type.ndim:
                raise TypeError(
                    f"The input {name_of(x)} has {x.type.ndim} axes, "
                    f"and its value has the shape {shape}."
                )
        if self._is_first_call:
            self._check_replicas(values)
        extents = self._measure_local(shapes) if self._local else {}
        variant = self._variant_for(shapes, extents, is_hopeful=True)
        seen = variant, tuple(shapes.values())
        if seen != self._last_shapes or extents:
            if not variant.hopes_hold(shapes, extents):
                variant = self._variant_for(shapes, extents, is_hopeful=False)
            variant.check_shapes(shapes)
            self._last_shapes = variant, tuple(shapes.values())
        self._variant = variant
        return variant(extents, args, kwargs)

    def _check_replicas(self, arguments: Mapping[Variable, Any]) -> None:
        in_blocks = [x for x in self._local if self._request.shardings[x].split_axes]
        values = {x: value for x, value in arguments.items() if x not in in_blocks}
        for x in self._serial.leaves:
            if isinstance(x, SharedVariable) and not storage_of(x):
                values[x] = x.container.storage[0]
        named = [(name_of(x), value) for x, value in values.items()]
        named.append(("a constant", Unordered([x.data for x in self._serial.constants()])))
        assert_same_on_all_ranks(named)
        self._is_first_call = False

    def _measure_local(self, shapes: dict[Variable, tuple[int, ...]]) -> Extents:
        """Return the extents of the local inputs, and put their whole shapes into ``shapes``."""
        grid, extents = self._request.grid, {}
        own = np.array([n for x in self._local for n in shapes[x]], np.int64)
        rows = Worker().all_gather(own, name="the shapes of local inputs")
        for x in self._local:
            split, whole = self._request.shardings[x].split_axes, []
            of_x, rows = np.hsplit(rows, [x.type.ndim])
            for axis, static in enumerate(x.type.shape):
                ranks = ranks_at(grid, split.get(axis, ()))
                try:
                    length, blocks = _extents.of_blocks.py_func(of_x, ranks, axis)
                except ValueError as error:
                    text = f"The local input {name_of(x)} does not fit. {error}"
                    raise ValueError(text) from None
                whole.append(int(length))
                if static not in (None, whole[-1]):
                    raise ValueError(
                        f"On axis {axis}, the blocks of {name_of(x)} add up to {whole[-1]}, "
                        f"and its type has {static}."
                    )
                if axis in split:
                    extents[x, axis] = blocks
            shapes[x] = tuple(whole)
        return extents
