"""Checkpoints. ``api`` has the class that users call, and the other modules do its work.

``state`` finds what this rank holds, and ``saving`` and ``loading`` move it between the ranks and
the file, a piece at a time. ``archive`` is the file's format, and ``files`` its place in a folder.
"""

from platoon_ops.training._checkpoint.api import Checkpoint

__all__ = ["Checkpoint"]
