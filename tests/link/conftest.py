import pytest

from jobs import run_job


@pytest.fixture
def run_cold(tmp_path):
    """Run a script as a job whose cache of graphs is empty, but for this test's earlier jobs."""

    def run(ranks, script):
        (tmp_path / "job.py").write_text(script)
        env = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'cache'},cxx="}
        return run_job(ranks, tmp_path / "job.py", env=env)

    return run
