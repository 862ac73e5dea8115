"""What each rank does during ``sample``: it runs its group's chains, and follows the others'.

The groups never wait for each other while they sample. The first rank of each, its *leader*, sends
control messages: reports to rank 0, and to all ranks the news that its group has ended.
"""

import secrets
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import xarray as xr

from channel import Group, Worker
from channel.extend import control_messages, rank_and_size
from platoon_ops._compat.samplers import sample_chains
from platoon_ops._compat.supervisor import POLL_SECONDS, ChainProgress, DrawsFrom
from platoon_ops.pymc._agreement import Agreement, agree_on_signal
from platoon_ops.pymc._calls import child_seed
from platoon_ops.pymc._groups import all_gather_objects, common_generator
from platoon_ops.pymc._interrupts import Interrupts, interrupts_of_rank
from platoon_ops.pymc._progress import Display, Screen, describe

if TYPE_CHECKING:
    from platoon_ops.pymc._store import Store
    from platoon_ops.pymc._stream import BlockStream, ChainStream

_REPORT_SECONDS = 0.5
#: Ranks that wait for this share of their time are said to do little else.
_MOSTLY_WAITING = 0.45
_SECONDS_TO_JUDGE = 0.25
_SECONDS_TO_JUDGE_EARLY = 5


@dataclass(frozen=True)
class Request:
    """The arguments of ``sample`` that the ranks act on. ``options`` are for PyMC."""

    chains: int
    draws: int
    random_seed: Any
    screen: Screen | None
    store: "Store | None"
    options: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What the ranks return.

    Attributes
    ----------
    chains : dict
        The result of each chain that got past tuning, by its number.
    seconds : float
        How long the slowest group has sampled.
    stopped_by : signal.Signals or None
        The signal that came to any rank.
    complaint : str or None
        A warning that ranks have mostly waited for each other.
    """

    chains: dict[int, xr.DataTree]
    seconds: float
    stopped_by: signal.Signals | None
    complaint: str | None


class _Run:
    """The supervisor of one rank's chains."""

    def __init__(self, model: Any, request: Request, interrupts: Interrupts) -> None:
        self._request = request
        self._interrupts = interrupts
        self._rank, self._size = rank_and_size()
        self._shards = model.group.size
        groups = self._size // self._shards
        self._is_leader = self._rank % self._shards == 0
        #: Dealt in turn, so that the chains that run at one time have consecutive numbers.
        self.numbers = range(self._rank // self._shards, request.chains, groups)
        self.display = Display(request.screen if self._rank == 0 else None)
        self._agreement = Agreement(model.group, interrupts)
        self._groups_running = groups
        self.seconds = 0.0
        self._said: set[str] = set()
        # A call that failed may have left messages behind, so each call has a topic of its own.
        self._topic = f"chains {Worker().broadcast(secrets.randbits(62), name='chains')}"
        self._names = [rv.name for rv in model.free_RVs]
        self._stored = [0] * request.chains
        self._stream: ChainStream | None = None
        self._block: BlockStream | None = None
        if request.store is not None and self._rank == 0:
            from platoon_ops.pymc import _stream

            side_by_side = min(groups, request.chains)
            self._block = _stream.BlockStream(request.store, side_by_side, request.draws)

    def begin(self, index: int) -> None:
        self._chain = self.numbers[index]
        self._agreement.restart()
        self._began = self._reported_at = time.monotonic()
        self._reported = ChainProgress(0, 0)
        store = self._request.store
        if store is not None and self._is_leader:
            from platoon_ops.pymc import _stream

            self._stream = _stream.ChainStream(store, self._chain, self._request.draws, self._names)
        self._interrupts.defer()

    def draws_allowed(self) -> int:
        return self._agreement.draws_allowed()

    def poll(self, progress: ChainProgress, draws_from: DrawsFrom) -> None:
        if self._stream is not None and progress.done > progress.tune + self._stream.length:
            self._stream.write(draws_from, has_ended=False)
        now = time.monotonic()
        if now > self._reported_at + _REPORT_SECONDS and progress.done > self._reported.done:
            self._report(progress, self._reported, now - self._reported_at, has_ended=False)
            self._reported, self._reported_at = replace(progress), now
        self._read_messages()

    def end(self, progress: ChainProgress, draws_from: DrawsFrom) -> None:
        seconds = time.monotonic() - self._began
        self.seconds += seconds
        if self._stream is not None:
            self._stream.write(draws_from, has_ended=True)
        self._report(progress, ChainProgress(0, 0), seconds, has_ended=True)
        self._read_messages()

    def _report(
        self, now: ChainProgress, before: ChainProgress, seconds: float, has_ended: bool
    ) -> None:
        report = {
            "chain": self._chain,
            "line": describe(self._chain, now, before, seconds),
            "has_ended": has_ended,
            "stored": 0 if self._stream is None else self._stream.length,
            "is_waiting": self.complaint(_SECONDS_TO_JUDGE_EARLY) is not None,
        }
        self._send([0], report)

    def _send(self, ranks: Sequence[int], message: dict[str, Any]) -> None:
        if self._is_leader:
            control_messages().send([r for r in ranks if r != self._rank], self._topic, message)
            if self._rank in ranks:
                self._take(message)

    def _take(self, message: dict[str, Any]) -> None:
        if "chain" not in message:
            self._groups_running -= 1
            if message["stopped_by"]:
                self._interrupts.note(signal.Signals(message["stopped_by"]))
            return
        self._stored[message["chain"]] = message["stored"]
        self.display.update(message["chain"], message["line"], message["has_ended"])
        if message["is_waiting"]:
            self._say_once("The ranks mostly wait for each other. Do other jobs use the cores?")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.display.say(text)

    def _read_messages(self) -> None:
        for _, message in control_messages().take(self._topic):
            self._take(message)
        if self._interrupts.received is not None:
            self._say_once(f"{self._interrupts.received.name}: stopping, with the draws so far.")
        if self._block is not None:
            self._block.write(self._stored)
        self.display.redraw()

    def announce_end(self) -> None:
        self._send(range(self._size), {"stopped_by": self._agreement.stopped_by})

    def await_other_groups(self) -> None:
        """Sleep until all have ended. In an exchange, a wait of hours would count as a hang."""
        self._interrupts.defer()
        pause = 0.001
        while self._groups_running:
            time.sleep(pause)
            pause = min(2 * pause, POLL_SECONDS)
            self._read_messages()

    def complaint(self, after_seconds: float = _SECONDS_TO_JUDGE) -> str | None:
        """Say so if this group's ranks have mostly waited for each other."""
        seconds, waited = self._agreement.seconds, self._agreement.waited
        if seconds < after_seconds or waited < _MOSTLY_WAITING * seconds:
            return None
        return (
            f"The {self._shards} ranks of a chain waited for each other {waited / seconds:.0%} of "
            "the time, so fewer may be faster. Either other jobs use the cores, or there are more "
            "ranks than cores, or the model has too little work to divide evenly."
        )


def _own_chains(model: Any, request: Request, run: _Run) -> dict[int, xr.DataTree]:
    rank, _ = rank_and_size()
    # The ranks of a group must make the same draws, and different groups different ones.
    seed = child_seed(common_generator(request.random_seed), rank // model.group.size)
    if not run.numbers:
        return {}
    options: dict[str, Any] = dict(request.options)
    options.update(draws=request.draws, chains=len(run.numbers), random_seed=seed)
    options["quiet"] = options.get("quiet", False) or rank > 0
    if isinstance(options.get("initvals"), list | tuple):
        options["initvals"] = [options["initvals"][number] for number in run.numbers]
    run.display.say("Compiling the model.")
    trees = zip(run.numbers, sample_chains(model, run, **options), strict=True)
    own = {number: tree for number, tree in trees if tree is not None}
    if model.source is None:  # The caller's model has the data, so it need not travel.
        for tree in own.values():
            for group in {"observed_data", "constant_data"}.intersection(tree.children):
                del tree[group]
    return own


def run_chains(model: Any, request: Request) -> Outcome:
    """Run this group's share of the chains, one after another, and return all groups' chains."""
    rank, size = rank_and_size()
    shards = model.group.size
    interrupts = interrupts_of_rank()
    run = _Run(model, request, interrupts)
    try:
        own = _own_chains(model, request, run)
    finally:
        run.announce_end()
    run.await_other_groups()
    found = [(own, run.seconds, run.complaint())]
    if size > shards:
        same_shard = Group(tuple(range(rank % shards, size, shards)))  # One of each group.
        found = all_gather_objects(found[0], "chains", same_shard)
    agree_on_signal(interrupts)
    trees, seconds, complaints = zip(*found, strict=True)
    chains = dict(sorted(item for own in trees for item in own.items()))
    complaint = next(filter(None, complaints), None)
    return Outcome(chains, max(seconds), interrupts.received, complaint)
