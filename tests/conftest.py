import os
import tempfile

# Set before JAX or a cloud client loads. These libraries ask a metadata server unless told not to.
os.environ.update(TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
# One cache for the whole suite, apart from the user's, so that tests share compiled programs.
# Windows cannot delete the lock file that this process holds in it.
_cache = tempfile.TemporaryDirectory(prefix="onchip-tests-", ignore_cleanup_errors=True)
os.environ["ONCHIP_CACHE"] = _cache.name

from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.register_profile(
    "long", deadline=None, database=None, max_examples=5000, derandomize=False
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="takes long: add --long"))


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which is not part of the project."""
    usual = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ONCHIP_TEST_DATA", usual))
    if not folder.is_dir():
        pytest.skip("needs real data sets: set ONCHIP_TEST_DATA to their folder")
    return folder
