"""Data for the examples: scikit-learn's digits, a folder of MNIST-format files, or CIFAR-10."""

import gzip
import io
import math
import pickle
import struct
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"


class DataError(Exception):
    """A data file is missing or damaged. The message names it."""


@dataclass(frozen=True)
class Images:
    """One flattened image a row, with pixel values from 0 to `brightest`."""

    pixels: np.ndarray
    labels: np.ndarray
    brightest: int

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """The chosen images, scaled to [0, 1], and their labels."""
        x = np.divide(self.pixels[rows], self.brightest, dtype=dtype)
        return x, self.labels[rows].astype(np.int64)


def load_digits() -> tuple[Images, Images]:
    """The 8x8 digits that ship with scikit-learn, every fifth one held out for testing."""
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    pixels = pixels.astype(np.uint8)
    held_out = np.arange(len(labels)) % 5 == 0
    return (
        Images(pixels[~held_out], labels[~held_out], brightest=16),
        Images(pixels[held_out], labels[held_out], brightest=16),
    )


def load_mnist(folder: Path) -> tuple[Images, Images]:
    """The training and the test set from MNIST's four files, gzipped or not."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a directory")
    train = _load_part(folder, "train")
    return train, _load_part(folder, "t10k", width=train.pixels.shape[1])


def load_cifar10(path: Path) -> tuple[Images, Images]:
    """CIFAR-10's binary or Python version: its .tar.gz, or the folder that unpacks from it."""
    try:
        if path.is_dir():
            files = {
                file.name: _read_bytes(file) for file in path.rglob("*_batch*") if file.is_file()
            }
        else:
            with tarfile.open(path) as archive:
                members = [m for m in archive if m.isfile() and "_batch" in Path(m.name).name]
                files = {Path(m.name).name: archive.extractfile(m).read() for m in members}
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None

    def part(names: list[str]) -> Images:
        table = np.concatenate([_cifar_batch(path, files, name) for name in names])
        return Images(table[:, 1:], table[:, 0], brightest=255)

    return part([f"data_batch_{number}" for number in range(1, 6)]), part(["test_batch"])


class _ArrayUnpickler(pickle.Unpickler):
    """Makes NumPy arrays and plain values, and runs nothing else that a file may name."""

    def find_class(self, module: str, name: str) -> object:
        makers = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
        }
        if module.partition(".")[0] == "numpy" and name in makers:
            return makers[name]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _cifar_batch(path: Path, files: dict[str, bytes], name: str) -> np.ndarray:
    """Rows of a label and 3,072 pixels."""
    try:
        if f"{name}.bin" in files:
            table = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, 3073)
        elif name in files:
            batch = _ArrayUnpickler(io.BytesIO(files[name]), encoding="bytes").load()
            table = np.column_stack([np.uint8(batch[b"labels"]), batch[b"data"].reshape(-1, 3072)])
        else:
            raise DataError(f"{path} has no {name} or {name}.bin")
    except (ValueError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise DataError(f"{name} in {path} is truncated or corrupt: {error}") from None
    if not len(table) or table[:, 0].max() > 9:
        raise DataError(f"{name} in {path} is empty, or has a label above 9")
    return table


def _load_part(folder: Path, part: str, width: int | None = None) -> Images:
    images_path = _find(folder, f"{part}-images", "idx3-ubyte")
    labels_path = _find(folder, f"{part}-labels", "idx1-ubyte")
    images, labels = _read_idx(images_path, ndim=3), _read_idx(labels_path, ndim=1)
    if images.size == 0:
        raise DataError(f"{images_path} holds no images")
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} holds {len(images)} images, but {labels_path} {len(labels)} labels"
        )
    pixels = images.reshape(len(images), -1)
    if width not in (None, pixels.shape[1]):
        raise DataError(
            f"{images_path} has {pixels.shape[1]} pixels an image, but the training set {width}"
        )
    return Images(pixels, labels, brightest=255)


def _find(folder: Path, stem: str, kind: str) -> Path:
    names = [f"{stem}{joint}{kind}{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder / names[0]} is missing (also tried {', '.join(names[1:])})")


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    data = _read_bytes(path)
    header = struct.Struct(f">4s{ndim}I")
    if len(data) < header.size:
        raise DataError(f"{path} is truncated: {len(data)} bytes do not hold a header")
    magic, *shape = header.unpack_from(data)
    if magic != _UNSIGNED_BYTES + bytes([ndim]):
        raise DataError(f"{path} is not an idx{ndim}-ubyte file: it starts with {magic.hex(' ')}")
    found, expected = len(data) - header.size, math.prod(shape)
    if found != expected:
        fault = "truncated" if found < expected else "corrupt"
        raise DataError(f"{path} is {fault}: it holds {found} values, its header says {expected}")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape)


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        # By content, since browsers unpack downloads and keep the name.
        return gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is corrupt: {error}") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
