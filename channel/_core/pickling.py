"""Pickling a user's functions for other ranks, which run the same Python."""

import marshal
from types import CodeType
from typing import Any

import cloudpickle


class CodePickler(cloudpickle.Pickler):
    """Keeps the name of a function's file, which cloudpickle replaces with ``<dynamic-code>``.

    A rank needs that name for its tracebacks, and for the source line of an exchange.
    """

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)
