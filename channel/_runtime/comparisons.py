"""Comparing small values among ranks, apart from the exchanges.

These comparisons only ever lead to warnings, so they must not be able to break a program. A rank
that takes no part in one causes neither a mismatch nor a hang, as it would in a collective.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from channel._core.util import digest
from channel._runtime.control_messages import ControlMessages

#: Gets the values by world rank, the first rank's first.
Judge = Callable[[dict[int, Any]], None]
#: A hash of the ranks and the subject, and how many comparisons have had that hash.
Key = tuple[int, int]

_PATIENCE = 2.0  #: Seconds for which the first rank waits. It judges later if they are not enough.
_PIECE = 2000  #: MPI delivers a message of this length without more help from its sender.


@dataclass
class _Open:
    count: int  #: Of the ranks that should send a value.
    judge: Judge


class Comparisons:
    def __init__(self, rank: int, messages: ControlMessages) -> None:
        self._rank = rank
        self._messages = messages
        self._times_seen: Counter[int] = Counter()
        self._out_of_step: set[int] = set()
        self._open: dict[Key, _Open] = {}
        self._values: defaultdict[Key, dict[int, Any]] = defaultdict(dict)
        self._unfinished: defaultdict[int, str] = defaultdict(str)  #: Pieces of text, by sender.

    def compare(self, ranks: Sequence[int], subject: object, value: Any, judge: Judge) -> Key:
        """Have the first of these ranks judge all their values, which JSON must be able to hold.

        Values belong together if their ranks describe the ``subject`` alike, and have compared it
        equally often before. Only the first rank waits.
        """
        kind = digest(tuple(ranks), subject)
        previous = kind, self._times_seen[kind]
        self._times_seen[kind] += 1
        key = kind, self._times_seen[kind]
        text = json.dumps(value)
        if self._rank != ranks[0]:
            for start in range(0, len(text), _PIECE):
                is_last = start + _PIECE >= len(text)
                piece = {"key": key, "text": text[start : start + _PIECE], "is_last": is_last}
                self._messages.send(ranks[:1], "comparison", piece, confirmed=True)
            return key
        if self.is_open(previous):
            # Some rank left that one out, so from here on the counts would pair the wrong values.
            del self._open[previous]
            self._out_of_step.add(kind)
        if kind not in self._out_of_step:
            self._values[key][self._rank] = json.loads(text)
            self._open[key] = _Open(len(ranks), judge)
            limit = time.monotonic() + _PATIENCE
            while self.is_open(key) and time.monotonic() < limit:
                time.sleep(0.001)
        return key

    def is_open(self, key: Key) -> bool:
        """Whether this rank still lacks values for a comparison, after taking in the latest."""
        if key in self._open:
            self.poll()
        return key in self._open

    def poll(self) -> None:
        """Judge the comparisons that are complete."""
        for sender, piece in self._messages.take("comparison"):
            self._unfinished[sender] += piece["text"]
            if piece["is_last"]:
                kind, count = piece["key"]
                self._values[kind, count][sender] = json.loads(self._unfinished.pop(sender))
        for key, comparison in list(self._open.items()):
            if len(self._values[key]) == comparison.count:
                self._judge(key)

    def finish(self) -> None:
        """Judge the rest by the values that have come. All ranks must have ended."""
        self.poll()
        for key in list(self._open):
            self._judge(key)

    def _judge(self, key: Key) -> None:
        values = self._values.pop(key)
        self._open.pop(key).judge({self._rank: values[self._rank]} | dict(sorted(values.items())))
