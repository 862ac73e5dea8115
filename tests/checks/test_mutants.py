"""A mark that is removed or misplaced gives the right gradient, an error or a warning."""

import collections
import itertools

import pytest

import mutants
from channel import Worker

pytestmark = pytest.mark.filterwarnings("ignore:Every rank repeats")


def check_next(count):
    """Each size of world takes seeds of its own."""
    outcomes = filter(None, map(mutants.check, itertools.count(10_000 * Worker().global_size)))
    tally = collections.Counter(itertools.islice(outcomes, count))
    print(dict(tally))
    assert tally["warned"] + tally["refused"] > count / 2, "most slips should matter"


@pytest.mark.world(2)
@pytest.mark.world(4, marks=pytest.mark.extended)
def test_a_few():
    check_next(10)


@pytest.mark.slow
@pytest.mark.rank_timeout(3600)
@pytest.mark.world(2)
@pytest.mark.world(3)
@pytest.mark.world(4)
def test_five_hundred():
    check_next({2: 300, 3: 100, 4: 100}[Worker().global_size])
