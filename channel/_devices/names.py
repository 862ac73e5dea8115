"""Device names, and binding a process to its device. This loads no GPU library."""

import os
import re
import subprocess

DEVICE_VARIABLE = "PLATOON_DEVICE"
#: The launcher sets it to 1 if some ranks of this host have no CUDA device, and else to nothing.
SOME_WITHOUT_GPU_VARIABLE = "PLATOON_SOME_WITHOUT_GPU"


def canonical_device(name: str) -> str:
    """Normalise a name to ``cpu``, ``cudaN`` or ``openclP:D``. Platoon's ``gpuN`` is ``cudaN``."""
    text = name.strip().lower()
    if gpu := re.fullmatch(r"(?:cuda|gpu)(?::?(\d+))?", text):
        return f"cuda{int(gpu[1] or 0)}"
    if text == "cpu" or re.fullmatch(r"opencl\d+:\d+", text):
        return text
    raise ValueError(f"{name!r} is no device: use cpu, cuda0, cuda1, … or opencl0:0")


def visible_gpus() -> list[str]:
    """List the GPUs that this process may use. Entry N is the index or UUID of ``cudaN``.

    They come from ``CUDA_VISIBLE_DEVICES``, which Slurm sets too, or else from ``nvidia-smi``.
    """
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for entry in map(str.strip, listed.split(",")):
            if not re.fullmatch(r"\d+|(GPU|MIG)-.+", entry):
                break  # CUDA stops at an invalid entry.
            gpus.append(entry)
        return gpus
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    devices = []
    # Each GPU has a line, and under it an indented line for each of its MIG instances. A GPU that
    # has instances cannot be used as a whole.
    for lines in re.split(r"^(?=GPU \d+:)", listing.stdout, flags=re.MULTILINE):
        instances = re.findall(r"\(UUID: (MIG-[^)]+)\)", lines)
        devices += instances or re.findall(r"\(UUID: (GPU-[^)]+)\)", lines)
    return devices


def all_on_gpus() -> bool:
    """Whether every rank of this host has a CUDA device. They all get the same answer."""
    has_gpu = os.environ.get(DEVICE_VARIABLE, "").startswith("cuda")
    return has_gpu and not os.environ.get(SOME_WITHOUT_GPU_VARIABLE)


def binding(device: str, *, shared: bool) -> dict[str, str]:
    """Return the environment variables that restrict a new process to ``device``.

    ``shared`` says that other ranks use the same GPU, so JAX must not reserve most of its memory.
    """
    variables = {DEVICE_VARIABLE: device}
    defaults = {"JAX_PLATFORMS": "cpu"}
    if device.startswith("cuda"):
        gpus, index = visible_gpus(), int(device.removeprefix("cuda"))
        if index >= len(gpus):
            raise ValueError(f"there is no device {device}, as {len(gpus)} GPU(s) are visible")
        variables["CUDA_VISIBLE_DEVICES"] = gpus[index]
        # Naming the platform makes JAX fail if CUDA does not start, and not fall back to the CPU.
        variables["JAX_PLATFORMS"] = "cuda,cpu"
        defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shared else {}
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset | variables
