import gc

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol():
    """Before each test of the session, exempt all living objects from garbage collection.

    Every training and evaluation runs a full collection to free its model. That would otherwise
    walk all the objects of torch and Transformers, and take half a second each time.
    """
    gc.collect()
    gc.freeze()
