"""Hypothesis profiles, pytest options, and the fixtures that all test packages share."""

import gc
import itertools
import os
import secrets
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from authz.server.admin.activity import calls, filters, usage
from tests.support import caches
from tests.support.auth_server import AuthServer
from tests.support.chromium import chromium, page  # noqa: F401
from tests.support.databases import PostgresCluster
from tests.support.metadata_host import MetadataHost
from tests.support.oauth import OAuthClient
from tests.support.users import add_user

# The tests that cover the creation, the migration or the absence of the database schema.
_SCHEMA_CREATION_TESTS = (
    "tests/cli/test_new_installation.py",
    "tests/doctor/",
    "tests/server/approvals/test_released_requests.py",
    "tests/server/connections/test_storage.py",
    "tests/server/keys/test_startup_checks.py",
    "tests/server/maintenance/",
    "tests/server/store/",
)

# At the default threshold, the collector traverses the objects of each test's server many times.
gc.set_threshold(50_000)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile("quick")

for variable_name in [name for name in os.environ if name.startswith("AUTHZ_")]:
    del os.environ[variable_name]
os.environ |= {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail instead of skipping when a required program is missing",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "sqlite_only: run on SQLite only, because the result does not depend on the backend",
    )


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection traverses all imported modules and test items.


def pytest_generate_tests(metafunc):
    if "database_backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("sqlite_only")
        backends = ["sqlite"] if marker else ["sqlite", "postgresql"]
        metafunc.parametrize("database_backend", backends)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", str(report.longrepr[2])
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_state(tmp_path_factory):
    """Keep the state of shared fixtures out of the home directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def _share_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_COMPILE_CACHE", str(tmp_path_factory.mktemp("node-cache")))
        caches.cache_password_verification(patch)
        caches.cache_compiled_routes(patch)
        caches.cache_compiled_statements(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def _extend_activity_timeouts():
    """Keep a loaded machine from shortening the period that an activity query counts."""
    start_timer = calls.start_timer
    with pytest.MonkeyPatch.context() as patch:
        for module in calls, filters, usage:
            patch.setattr(module, "start_timer", lambda timeout: start_timer(100 * timeout))
        yield


@pytest.fixture(autouse=True)
def _isolate_test_state(tmp_path_factory, monkeypatch):
    """Give each test its own rate limit counts. The directory is created only if it is used."""
    state_directory = tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_STATE_HOME", str(state_directory))


@pytest.fixture
def _disable_settings_revocation(monkeypatch):
    """Keep tokens unrevoked after a settings change, as the tokens from release 0.1.0 are."""
    monkeypatch.setattr(
        "authz.server.revocation.service.RevocationService.publish_revocations", lambda *_: None
    )


@pytest.fixture(scope="session")
def postgres():
    cluster = PostgresCluster()
    yield cluster
    cluster.close()


@pytest.fixture
def make_auth_server(database_backend, tmp_path, request):
    """Yield an AuthServer factory for `database_backend`. The servers are not started.

    A PostgreSQL database has the current schema and no rows, or is empty in _SCHEMA_CREATION_TESTS.
    """
    server_indexes = itertools.count()
    cluster = request.getfixturevalue("postgres") if database_backend == "postgresql" else None
    tests_schema_creation = request.node.nodeid.startswith(_SCHEMA_CREATION_TESTS)
    with ExitStack() as cleanup:

        def make_server(**settings):
            if cluster and "database" not in settings:
                template_url = None if tests_schema_creation else cluster.schema_template_url
                settings["database"] = cluster.create_database(template_url)
                cleanup.callback(cluster.drop_database, settings["database"])
            auth_server = AuthServer(tmp_path / f"server{next(server_indexes)}", **settings)
            cleanup.callback(auth_server.close)
            return auth_server

        yield make_server


@pytest.fixture
def auth_server(make_auth_server):
    """Return a running server with the default resources and client, and the user alice."""
    auth_server = make_auth_server().start()
    add_user(auth_server)
    return auth_server


@pytest.fixture
def metadata_host(tmp_path):
    with MetadataHost(tmp_path) as host:
        yield host


@pytest.fixture
def client(auth_server):
    return OAuthClient(auth_server)
