"""Collecting the ranks' ReplicaWarnings."""

import contextlib
import itertools
import json
import time
import warnings

import numpy as np

from channel import Worker
from channel.extend import running_comparisons
from platoon_ops import ReplicaWarning


@contextlib.contextmanager
def collected():
    """Yield a list, which ends up with the texts that any rank has warned of."""
    worker, texts = Worker(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReplicaWarning)
        yield texts
        worker.barrier()
        # On a busy machine, a rank's readings can come late. All are sent by now, but MPI may need
        # more than one look to deliver them.
        comparisons = running_comparisons()
        for _ in range(20):
            if any(map(comparisons.is_open, list(comparisons._open))):
                time.sleep(0.01)
    own = [str(each.message) for each in caught if each.category is ReplicaWarning]
    lines = worker.all_gather(np.frombuffer(f"{json.dumps(own)}\n".encode(), np.uint8), axis=0)
    texts += itertools.chain(*map(json.loads, lines.tobytes().splitlines()))


@contextlib.contextmanager
def quiet():
    with collected() as texts:
        yield
    assert texts == [], texts


@contextlib.contextmanager
def warned_once(*phrases):
    with collected() as texts:
        yield
    assert len(texts) == 1, texts
    assert all(phrase in texts[0] for phrase in phrases), texts
