"""``channel.run``, from a process and from a real Jupyter kernel."""

import os
import sys
import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import channel


def test_results_and_output(capsys):
    offset = 10

    def work(scale, *, word):
        worker = channel.Worker()
        print(word, worker.global_rank)
        return float(worker.all_reduce(scale)) + offset + worker.global_rank

    assert channel.run(work, 2, [3], {"word": "rank"}) == [16, 17]
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1"]


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: {}["lost"], KeyError, "lost"),
        (lambda: os.kill(os.getpid(), 9), channel.PlatoonError, "rank 1 was killed by SIGKILL"),
    ],
)
def test_a_failure(action, error, words):
    def work():
        worker = channel.Worker()
        action() if worker.global_rank else worker.barrier()

    with pytest.raises(error, match=words) as caught:
        channel.run(work, 2)
    assert error is not KeyError or "in work" in str(caught.value.__cause__)


def test_a_rank_can_quote_the_source_of_the_function_that_it_was_sent():
    def work():
        raise KeyError("lost")

    with pytest.raises(KeyError) as caught:
        channel.run(work, 1)
    place = f'File "{__file__}", line {work.__code__.co_firstlineno + 1}, in work'
    assert f'{place}\n    raise KeyError("lost")' in str(caught.value.__cause__)


CELL = """
import channel, time
def work(seconds):
    print("up", channel.Worker().global_rank)
    time.sleep(seconds)
    return int(channel.Worker().all_reduce(1))
print(channel.run(work, 2, [{}]))
"""


@pytest.mark.extended
def test_in_a_notebook(tmp_path):
    manager, client = start_new_kernel(startup_timeout=120, cwd=tmp_path)
    shown = []

    def collect(message):
        shown.append(message["content"].get("text", ""))
        if interrupting and "".join(shown).count("up") == 2:
            shown.clear()
            manager.interrupt_kernel()

    def execute(code):
        return client.execute_interactive(code, timeout=120, output_hook=collect)["content"]

    try:
        interrupting = False
        assert execute(f"import sys; assert sys.prefix == {sys.prefix!r}")["status"] == "ok"
        assert execute(CELL.format(0))["status"] == "ok"
        assert sorted("".join(shown).splitlines()) == ["[2, 2]", "up 0", "up 1"]
        shown.clear()
        interrupting = True
        assert execute(CELL.format(600))["ename"] == "KeyboardInterrupt"
        time.sleep(0.2)
        assert psutil.Process(manager.provisioner.pid).children(recursive=True) == []
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
