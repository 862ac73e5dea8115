"""The manual builds, and its code runs as it stands, but for fewer draws."""

import re
import sys
import textwrap

import pytest

from jobs import LAUNCHER, ROOT, Job, hosts_or_skip, succeeded

QUICK = {"PYTENSOR_FLAGS": "mode=FAST_COMPILE"}
TUTORIAL = "docs/tutorial.rst"
_BLOCK = re.compile(r"code-block:: python\n(?: +:caption: (\S+)\n)?((?:\n| {4}.*\n)+)")


def blocks(page, before=None):
    text = (ROOT / page).read_text()
    found = _BLOCK.findall(text[: text.index(before)] if before else text)
    assert found
    return [(name, textwrap.dedent(code)) for name, code in found]


@pytest.mark.parametrize(
    ("pages", "ranks"),
    [
        (
            [
                "README.rst",
                "docs/sharding.rst",
                "docs/gradients.rst",
                "docs/ops.rst",
                "docs/training.rst",
                "docs/parallel.rst",
                "docs/guides/networks.rst",
                "docs/guides/grids.rst",
                "docs/timeline.rst",
            ],
            2,
        ),
        pytest.param(["docs/guides/bayesian.rst", "docs/pymc.rst"], 2, marks=pytest.mark.extended),
        pytest.param(["docs/launching.rst"], 1, marks=pytest.mark.extended),
    ],
)
def test_scripts(tmp_path, pages, ranks):
    if "docs/pymc.rst" in pages:
        pytest.importorskip("pymc")
    script = tmp_path / "manual.py"
    text = "".join(code for page in pages for _, code in blocks(page))
    script.write_text(text.replace("=100,", "=10,").replace("2, 100, 1000", "2, 10, 1000"))
    succeeded(Job([*LAUNCHER, "-n", ranks, script], QUICK, cwd=tmp_path))


def write_tutorial(folder, before=None):
    (folder / "fit.py").write_text("".join(code for _, code in blocks(TUTORIAL, before)))


def without_line_numbers(text):
    return re.sub(r"fit\.py:\d+", "fit.py", text)


@pytest.mark.extended
def test_the_tutorial_in_plain_python_prints_the_plan_that_it_shows(tmp_path):
    write_tutorial(tmp_path, before="4. Start the ranks with the launcher")
    result = succeeded(Job([sys.executable, "fit.py"], QUICK, cwd=tmp_path))
    [shown] = re.findall(r":caption: The plan\n\n((?: {4}.*\n)+)", (ROOT / TUTORIAL).read_text())
    assert without_line_numbers(result.stdout) == without_line_numbers(textwrap.dedent(shown))


@pytest.mark.extended
def test_the_tutorial_on_two_hosts(tmp_path):
    write_tutorial(tmp_path)
    with hosts_or_skip(2) as hosts:
        command = hosts.launcher("-H", *hosts.names, "-n", 4, "fit.py")
        result = succeeded(Job(command, QUICK, cwd=tmp_path))
    assert "4 ranks, cost" in result.stdout
    assert (tmp_path / "fit.npz").exists()


@pytest.mark.extended
def test_it_builds_without_warnings(tmp_path):
    pytest.importorskip("sphinx")
    pytest.importorskip("pymc")
    succeeded(Job([sys.executable, "-m", "sphinx", "-q", "-W", ROOT / "docs", tmp_path]))
    assert "all_reduce" in (tmp_path / "api.html").read_text()


@pytest.mark.extended
def test_the_ported_experiment(tmp_path):
    for name, code in blocks("docs/platoon.rst"):
        (tmp_path / name).write_text(code)
    succeeded(Job([*LAUNCHER, "count", "-D", "cpu", "cpu"], QUICK, cwd=tmp_path))
