"""The small collectives on the host by which a group sets up its GPU transport."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from channel._core.exchange import Exchange, Purpose
from channel._core.kinds import Kind
from channel._runtime.callsites import CallSite
from channel._runtime.dispatch import run_collective


def setup_site(site: CallSite, kind: Kind) -> CallSite:
    """A blocking collective on the same group."""
    exchange = Exchange(
        kind,
        ranks=site.exchange.ranks,
        purpose=Purpose.GPU_SETUP,
        label="the choice of a GPU transport",
        where=site.exchange.where,
    )
    return CallSite(exchange)


def gather_values(site: CallSite, value: Any) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
    gather = setup_site(site, Kind.ALL_GATHER)
    (lengths,) = run_collective(gather, [np.array(len(line))])
    (text,) = run_collective(gather, [line], [lengths])
    return [json.loads(each) for each in text.tobytes().splitlines()]


def first_problem(site: CallSite, problems: Sequence[str]) -> str:
    """Name a rank that has a problem, and say what it is; or return nothing.

    When one rank fails, the others often run out of time. So any other problem comes first.
    """
    found = [(rank, text) for rank, text in zip(site.ranks, problems, strict=True) if text]
    found.sort(key=lambda each: "did not end" in each[1])
    return f"on rank {found[0][0]}, {found[0][1]}" if found else ""
