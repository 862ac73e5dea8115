"""What comes through mpiexec: output to pass on, and news from supervisors on other hosts."""

import os
import re
import time
from collections.abc import Callable

from ._protocol import ALIVE, ENDED, NEWS_MARK
from ._runner import record_failure

_NEWS = re.compile(re.escape(NEWS_MARK.encode()) + rb"(\d+) ([^\n]*)\n")


class Relay:
    def __init__(self, directory: str, size: int, is_muted: Callable[[], bool]) -> None:
        self._directory = directory
        self._is_muted = is_muted
        self._unfinished = {1: b"", 2: b""}
        #: When each rank that has not ended was last heard of.
        self.heard = dict.fromkeys(range(size), time.monotonic())
        self.any_news = False

    def take(self, stream: int, data: bytes) -> None:
        data, self._unfinished[stream] = self._unfinished[stream] + data, b""
        while news := _NEWS.search(data):
            self._pass_on(stream, data[: news.start()])
            self._note(int(news[1]), news[2].decode(errors="replace"))
            data = data[news.end() :]
        cut = data.rfind(NEWS_MARK[0].encode())
        if cut >= 0 and data[cut : cut + len(NEWS_MARK)] in NEWS_MARK.encode():
            data, self._unfinished[stream] = data[:cut], data[cut:]
        self._pass_on(stream, data)

    def _pass_on(self, stream: int, data: bytes) -> None:
        while data and not self._is_muted():
            data = data[os.write(stream, data) :]

    def _note(self, rank: int, news: str) -> None:
        self.any_news = True
        if news == ALIVE:
            self.heard[rank] = time.monotonic()
        elif news == ENDED:
            self.heard.pop(rank, None)
        else:
            record_failure(self._directory, rank, news)
