"""The manual's code runs as it stands."""

import re
import textwrap
from pathlib import Path

import pytest

from experiments import LAUNCHER, succeeded
from jobs import Job

ROOT = Path(__file__).parents[1]
QUICK = {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"}
_BLOCK = re.compile(r"code-block:: python\n(?: +:caption: (\S+)\n)?((?:\n| {4}.*\n)+)")


def blocks(page):
    found = _BLOCK.findall((ROOT / page).read_text())
    assert found
    return [(name, textwrap.dedent(code)) for name, code in found]


@pytest.mark.parametrize(
    ("pages", "ranks"),
    [
        (["README.rst", "docs/gradients.rst", "docs/ops.rst", "docs/training.rst"], 2),
        (["docs/launching.rst"], 1),
    ],
)
def test_scripts(tmp_path, pages, ranks):
    script = tmp_path / "manual.py"
    script.write_text("".join(code for page in pages for _, code in blocks(page)))
    succeeded(Job([*LAUNCHER, "-n", ranks, script], QUICK, cwd=tmp_path))


def test_the_ported_experiment(tmp_path):
    for name, code in blocks("docs/platoon.rst"):
        (tmp_path / name).write_text(code)
    succeeded(Job([*LAUNCHER, "count", "-D", "cpu", "cpu"], QUICK, cwd=tmp_path))
