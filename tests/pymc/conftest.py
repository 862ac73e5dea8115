from importlib.util import find_spec

# These packages are not in the test extra, and the modules import them at their top. .ci/run checks
# that each is there in the environment that is meant to test it.
NEEDS = {"test_*.py": "pymc", "test_bambi.py": "bambi", "test_extras.py": "pymc_extras"}
collect_ignore_glob = [files for files, package in NEEDS.items() if not find_spec(package)]
