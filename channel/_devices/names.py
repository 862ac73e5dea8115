"""Device names, and binding a process to its device. This loads no GPU library."""

import os
import re
import subprocess

DEVICE_VARIABLE = "PLATOON_DEVICE"


def canonical_device(name: str) -> str:
    """``cpu``, ``cudaN`` or ``openclP:D``. Platoon's ``gpuN`` is ``cudaN``."""
    text = name.strip().lower()
    if gpu := re.fullmatch(r"(?:cuda|gpu)(?::?(\d+))?", text):
        return f"cuda{int(gpu[1] or 0)}"
    if text == "cpu" or re.fullmatch(r"opencl\d+:\d+", text):
        return text
    raise ValueError(f"{name!r} is no device: use cpu, cuda0, cuda1, … or opencl0:0")


def visible_gpus() -> list[str]:
    """What ``cuda0``, ``cuda1``, … stand for in ``CUDA_VISIBLE_DEVICES``, which Slurm sets too."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        entries = [entry.strip() for entry in listed.split(",")]
        valid = [bool(re.fullmatch(r"\d+|(GPU|MIG)-.+", entry)) for entry in entries]
        return entries[: [*valid, False].index(False)]  # CUDA stops at an invalid entry.
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^GPU \d+:.*\(UUID: (GPU-[^)]+)\)", listing.stdout, re.MULTILINE)


def binding(device: str, *, shared: bool) -> dict[str, str]:
    """The variables that make ``device`` the only one that a new process's libraries use."""
    variables = {DEVICE_VARIABLE: device}
    defaults = {"JAX_PLATFORMS": "cpu"}
    if device.startswith("cuda"):
        gpus, index = visible_gpus(), int(device.removeprefix("cuda"))
        if index >= len(gpus):
            raise ValueError(f"there is no device {device}, as {len(gpus)} GPU(s) are visible")
        variables["CUDA_VISIBLE_DEVICES"] = gpus[index]
        # JAX fails if a platform that is named does not start, where it would else use the CPU.
        variables["JAX_PLATFORMS"] = "cuda,cpu"
        defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shared else {}
    return {**{k: v for k, v in defaults.items() if k not in os.environ}, **variables}
