def pytest_collection_modifyitems(items):
    """The long jobs first, so that none is left to run alone when several tests run at once."""
    items.sort(key=lambda item: item.path.name != "test_spmd.py")
