import os
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-extras", action="store_true", help="fail, not skip, where an import fails"
    )


def pytest_configure(config):
    if config.getoption("--require-extras"):
        pytest.importorskip = lambda name, *_, **__: import_module(name)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, laid out as docs/reproduction.md describes."""
    if "FACTORLOOM_DATA" not in os.environ:
        pytest.skip("FACTORLOOM_DATA is not set, so the public data sets are not at hand")
    return Path(os.environ["FACTORLOOM_DATA"])


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """Tests run side by side, where BLAS threads only get in each other's way."""
    import scipy.linalg  # noqa: F401  (loads the BLAS libraries that the limit applies to)
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        yield
