"""The Worker's methods for asynchronous training, on top of the parameter server's store."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from channel._core.errors import PlatoonError
from channel._parameter_server.remote import RemoteStore
from channel._parameter_server.store import pack, unpack
from channel._runtime.abort import report
from channel._runtime.mpi import WARN_SECONDS
from channel._runtime.runtime import get_runtime

#: This worker's parameters that have a central copy, and so are meant to differ from the others'.
CONNECTED_PARAMETERS: list[Any] = []


def _describe(arrays: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{array.dtype} {array.shape}" for array in arrays) or "nothing"


class ParameterSharing:
    """A central copy of the parameters, which each worker reads and updates at its own pace.

    Attributes
    ----------
    shared_params : list of arrays
        The central values. On rank 0's host they are in shared memory. On other hosts, and on
        ranks that cannot see rank 0's temporary folder, they are a copy, which :meth:`lock`
        fetches and :meth:`unlock` sends back.
    local_params : list of shared variables
        This worker's parameters, as given to :meth:`init_shared_params`.
    """

    global_rank: int
    shared_params: list[np.ndarray]
    local_params: list[Any]
    _image: np.ndarray | None = None  #: The block of bytes that ``shared_params`` are views of.
    _update: Callable[[list[np.ndarray]], None]

    def init_shared_params(self, params: Sequence[Any], param_sync_rule: Any) -> None:
        """Connect this worker's parameters to the job's central copy.

        The first worker to call this gives the central copy its values. The others keep their own
        until they synchronise. No worker waits for another to call it.

        Parameters
        ----------
        params : list of PyTensor shared variables
            This worker's parameters. Their dtypes and shapes must be the same on all workers.
        param_sync_rule : platoon_ops.training.param_sync.ParamSyncRule
            How :meth:`sync_params` changes the local and the central values.

        Examples
        --------
        Each of two workers adds 1 to its parameters, and the central copy collects both changes.

        >>> from channel import Worker
        >>> from platoon_ops.training.param_sync import ASGD
        >>> worker, w = Worker(), pytensor.shared(np.zeros(2))
        >>> worker.init_shared_params([w], ASGD())
        >>> w.set_value(w.get_value() + 1)
        >>> worker.sync_params()
        >>> worker.barrier()  # Only so that the result below is certain.
        >>> worker.copy_to_local()
        >>> w.get_value()
        array([2., 2.])
        """
        params = list(params)
        values = [np.asarray(param.get_value()) for param in params]
        update = param_sync_rule.make_update_function(params)
        store = get_runtime().central.store
        with self._locked():
            if store.read() is None:
                store.write(pack(values))
            image = store.read()
        assert image is not None
        central = unpack(image)
        if _describe(central) != _describe(values):
            raise PlatoonError(
                f"init_shared_params: rank {self.global_rank} has {_describe(values)}, but the "
                f"first worker shared {_describe(central)}. Dtypes and shapes must agree."
            )
        self._image, self.shared_params = image, central
        self.local_params, self._update = params, update
        CONNECTED_PARAMETERS[:] = params

    def lock(self, timeout: float | None = None) -> None:
        """Take the lock on the central copy, waiting while another worker holds it.

        A worker that holds the lock may take it again, and must then unlock it as many times.

        Parameters
        ----------
        timeout : float, optional
            How many seconds to wait before raising ``PlatoonError``. By default, the value of
            ``PLATOON_TIMEOUT``.

        Examples
        --------
        While this worker holds the lock, no other can synchronise between its two operations.

        >>> from channel import Worker
        >>> from platoon_ops.training.param_sync import ASGD
        >>> worker, w = Worker(), pytensor.shared(np.zeros(2))
        >>> worker.init_shared_params([w], ASGD())
        >>> worker.lock()
        >>> try:
        ...     worker.sync_params()
        ...     distance = w.get_value() - worker.shared_params[0]
        ... finally:
        ...     worker.unlock()
        >>> distance
        array([0., 0.])
        """
        runtime = get_runtime()
        limit = runtime.settings.timeout if timeout is None else timeout
        began = time.monotonic()
        warned = False
        while not runtime.locks_held:
            holder = runtime.central.store.try_lock(self.global_rank)
            if holder is None:
                if self._image is not None:
                    runtime.central.store.read()  # On another host, this refreshes the copy.
                break
            waited = time.monotonic() - began
            text = f"rank {self.global_rank} has waited {waited:.1f} s for the lock"
            text += f", which rank {holder} holds"
            if waited >= limit:
                raise PlatoonError(f"lock: {text}. That is past the timeout.")
            if waited > WARN_SECONDS and not warned:
                warned = True
                report(f"platoon-ops warning: {text}.")
            time.sleep(min(waited / 10, 0.005))
        runtime.locks_held += 1

    def unlock(self) -> None:
        """Release the lock, and make any changes to ``shared_params`` visible to all workers."""
        self._unlock(changed=True)

    def _unlock(self, changed: bool) -> None:
        runtime = get_runtime()
        if not runtime.locks_held:
            raise PlatoonError(f"unlock: rank {self.global_rank} does not hold the lock.")
        runtime.locks_held -= 1
        if not runtime.locks_held:
            if changed and self._image is not None:
                runtime.central.store.write(self._image)
            runtime.central.store.unlock()

    @contextlib.contextmanager
    def _locked(self, changes: bool = False) -> Iterator[None]:
        """Hold the lock. ``changes`` says whether the central values must be written back."""
        self.lock()
        try:
            yield
        finally:
            self._unlock(changes)

    @contextlib.contextmanager
    def _central(self, synchronous: bool, changes: bool) -> Iterator[list[np.ndarray]]:
        """Yield the central arrays, under the lock if that is asked for or cannot be avoided."""
        if self._image is None:
            raise PlatoonError("Call init_shared_params first.")
        runtime = get_runtime()
        # Another host sends the whole copy back, which without the lock would undo others' updates.
        if synchronous or runtime.locks_held or isinstance(runtime.central.store, RemoteStore):
            with self._locked(changes):
                yield self.shared_params
        else:
            yield self.shared_params

    def sync_params(self, synchronous: bool = True) -> None:
        """Apply the rule given to :meth:`init_shared_params` to the local and central values.

        Parameters
        ----------
        synchronous : bool
            Hold the lock meanwhile. If False, workers on rank 0's host may read and write the
            central values at the same time. Workers on other hosts always take the lock.
        """
        with self._central(synchronous, changes=True) as central:
            self._update(central)

    def copy_to_local(self, synchronous: bool = True) -> None:
        """Set the local parameters to the central values.

        Parameters
        ----------
        synchronous : bool
            Hold the lock meanwhile, as for :meth:`sync_params`.
        """
        with self._central(synchronous, changes=False) as central:
            for param, value in zip(self.local_params, central, strict=True):
                param.set_value(value.copy(), borrow=True)
        self._note_copy()

    def copy_to_global(self, synchronous: bool = True) -> None:
        """Set the central values to the local parameters.

        Parameters
        ----------
        synchronous : bool
            Hold the lock meanwhile, as for :meth:`sync_params`.
        """
        with self._central(synchronous, changes=True) as central:
            for param, value in zip(self.local_params, central, strict=True):
                value[...] = param.get_value(borrow=True)
        self._note_copy()

    def _note_copy(self) -> None:
        """Tell a rule that tracks progress, such as ASGD, that local and central are now equal."""
        if hasattr(self._update, "after_copy"):
            self._update.after_copy()
