import os
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings
from support.bucket import serve_bucket
from support.files import rain_file

import vstore
from vstore.builder import workers

# No client may look for credentials on the network, and nothing reports its use.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="vstore-test-user",
    AWS_SECRET_ACCESS_KEY="vstore-test-secret",
    AWS_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def warm_workers(tmp_path_factory):
    """In-process builds share one real helper, which keeps what it has imported and parsed.

    Builds on a cluster, and those of the command line's tests, start their own.
    """
    shared, start = workers.Workers(1), workers.start_workers
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(
            workers,
            "start_workers",
            lambda jobs, scheduler: start(jobs, scheduler) if scheduler else nullcontext(shared),
        )
        yield start
    shared.close()


@pytest.fixture
def own_workers(warm_workers, monkeypatch):
    """Each build starts its own helpers, which see the test's environment variables."""
    monkeypatch.setattr(workers, "start_workers", warm_workers)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    return folder


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def built(source, store):
    """A store of three days of hourly rain, one file a day."""
    for day in range(3):
        rain_file(source, day)
    vstore.build(source, store)
    return store


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder, and the server that has it as s3://bucket, for one module's tests."""
    folder = tmp_path_factory.mktemp("bucket")
    with serve_bucket(folder) as bucket:
        yield folder, bucket


@pytest.fixture
def bucket(served):
    served[1].reset()
    return served[1]
