"""The output of a launcher, passed on through ``sys``, which is where a notebook looks."""

import codecs
import os
import sys
from typing import IO

#: With this a rank ends its output of a call, if that may take the slow way through mpiexec.
#: No UTF-8 text has the first byte, and mpiexec may hold back a line that is not ended.
END_MARK = b"\xff\n"


class Output:
    """One of the launcher's two pipes. ``name`` is ``stdout`` or ``stderr``."""

    def __init__(self, pipe: IO[bytes], name: str, has_marks: bool) -> None:
        self.pipe = pipe
        self.marks = 0
        self._name, self._has_marks = name, has_marks
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._latest = ""

    @property
    def last_line(self) -> str:
        return self._latest.strip().rpartition("\n")[2]

    def pass_on(self) -> bool:
        """Print what has arrived. Return False at the end of the pipe."""
        data = os.read(self.pipe.fileno(), 65536)
        is_open = bool(data)
        if self._has_marks:
            self.marks += data.count(END_MARK[:1])
            data = data.replace(END_MARK, b"").replace(END_MARK[:1], b"")
        text = self._decoder.decode(data, final=not is_open)
        print(text, end="", file=getattr(sys, self._name), flush=True)
        self._latest = (self._latest + text)[-4000:]
        return is_open
