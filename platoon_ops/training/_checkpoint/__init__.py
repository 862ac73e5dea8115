"""Checkpoints. ``api`` has the class that users call, and the other modules do its work.

``state`` finds what this rank holds, and ``saving`` writes it. ``loading`` has ``matching`` say
which entries a rank wants, and ``reading`` fetch them. ``archive`` is the file's format, and
``files`` its place in a folder.
"""

from platoon_ops.training._checkpoint.api import Checkpoint

__all__ = ["Checkpoint"]
