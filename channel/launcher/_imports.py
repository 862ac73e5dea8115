"""Whether ranks that have run before still have the code that new ones would import."""

import os
import sys
import time
from importlib.machinery import PathFinder
from typing import NamedTuple


class Source(NamedTuple):
    """The file from which a rank has imported a module."""

    name: str
    path: str
    version: tuple[int, int] | None  #: None if it may have changed since it was imported.


def _version(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:  # It has been deleted, or is in a zip file.
        return 0, 0
    return status.st_mtime_ns, status.st_size


def _attribute(name: str, attribute: str) -> object:
    """Read from a module without waking it, if it is one that loads on first use."""
    try:
        return object.__getattribute__(sys.modules.get(name), attribute)
    except AttributeError:
        return None


def new_sources(known: set[str], since_ns: int) -> list[Source]:
    """On a rank: the modules that are not yet ``known``, all imported after ``since_ns``."""
    sources = []
    for name in set(sys.modules) - known:
        known.add(name)
        if isinstance(path := _attribute(name, "__file__"), str):
            changed, size = version = _version(path)
            # What is written during a call and has no Python code in it is a compiler's output.
            was_edited = since_ns < changed <= time.time_ns() and size and path.endswith(".py")
            sources.append(Source(name, path, None if was_edited else version))
    return sources


class RanksImports:
    """In the caller: what the ranks have imported, and how things stood here at that time."""

    def __init__(self) -> None:
        self._sources: set[Source] = set()
        self._specs: dict[str, object] = {}
        self._search_path: list[str] = []

    def note(self, sources: list[Source], search_path: list[str]) -> None:
        self._sources.update(sources)
        self._search_path = search_path
        for source in self._sources:
            if self._specs.get(source.name) is None:
                self._specs[source.name] = _attribute(source.name, "__spec__")

    def are_stale(self, search_path: list[str]) -> bool:
        """Whether a module has been edited, reloaded here, or hidden by another of its name."""
        for name, path, version in self._sources:
            if _version(path) != version:
                return True
            spec = self._specs[name]  # Reloading a module gives it a new one.
            if spec is not None and spec is not _attribute(name, "__spec__"):
                return True
            is_top_level = "." not in name
            if is_top_level and search_path != self._search_path:
                before = _origin(name, self._search_path)
                if before is not None and before != _origin(name, search_path):
                    return True
        return False


def _origin(name: str, search_path: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, search_path)
    return spec.origin if spec else None
