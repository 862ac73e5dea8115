"""Data for the examples: scikit-learn's digits, or a folder of MNIST-format files."""

import gzip
import math
import struct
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
