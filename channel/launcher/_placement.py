"""Which rank runs on which host and device. Every refusal here is a ValueError."""

import itertools
import os
import re
import socket
from typing import NamedTuple

from channel._devices.names import canonical_device, visible_gpus

from ._config import Config, split_values


class Place(NamedTuple):
    host: str  #: Empty when no host was named: the job stays on this one.
    device: str  #: Empty when none was named or found.


def expand_node_list(text: str) -> list[str]:
    """Slurm's ``gpu[01-03,7],login`` as single names."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        choices = []
        for index, piece in enumerate(re.split(r"[\[\]]", pattern)):
            spans = [span.partition("-") for span in piece.split(",")] if index % 2 else []
            numbers = [
                str(number).zfill(len(low))
                for low, _, high in spans
                for number in range(int(low), int(high or low) + 1)
            ]
            choices.append(numbers or [piece])
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _checked_hosts(hosts: list[str]) -> list[str]:
    for host in hosts:
        if not re.fullmatch(r"\w[\w.@-]*", host, re.ASCII):
            raise ValueError(f"{host!r} is no host name")
        if hosts.count(host) > 1:
            raise ValueError(f"the host {host} is named twice: repeat a device for more workers")
    return hosts


def _slurm_hosts() -> list[str]:
    return expand_node_list(os.environ.get("SLURM_JOB_NODELIST", ""))


def _gpus() -> list[str]:
    return [f"cuda{index}" for index in range(len(visible_gpus()))]


def _variable(name: str) -> list[str]:
    return split_values(os.environ.get(name, ""))


def experiment_places(
    hosts: list[str] | None, devices: list[str] | None, *, local: bool = False
) -> list[Place]:
    """One worker a device. ``-D`` without ``-H`` is never moved to configured hosts."""
    config = Config()
    if not hosts and not local:
        hosts = (
            _slurm_hosts()
            if devices
            else _variable("PLATOON_HOSTS") or _slurm_hosts() or config.hosts()
        )
    places = []
    for host in _checked_hosts(hosts or []) or [""]:
        name = host or socket.gethostname()
        found = devices or _variable("PLATOON_DEVICES") or config.devices(name) or _gpus()
        if not found:
            raise ValueError(
                f"no devices are named for {name}, and no GPU is visible here. Name them, as in "
                "-D cpu cpu, in PLATOON_DEVICES, or under [devices] in .platoonrc"
            )
        places += [Place(host, canonical_device(device)) for device in found]
    return places


def script_places(
    size: int, hosts: list[str] | None, devices: list[str] | None, *, local: bool = False
) -> list[Place]:
    """``size`` ranks in even blocks over the hosts. On each, they take the devices in turn."""
    if not hosts and not local:
        hosts = _variable("PLATOON_HOSTS") or _slurm_hosts()
    names = _checked_hosts(hosts or []) or [""]
    found = (
        [canonical_device(d) for d in devices or _variable("PLATOON_DEVICES")] or _gpus() or [""]
    )
    return [
        Place(host, found[index % len(found)])
        for position, host in enumerate(names)
        for index in range(size // len(names) + (position < size % len(names)))
    ]
