import pytest

from tests.support.console import AdminBrowser


@pytest.fixture
def admin_browser(auth_server):
    return AdminBrowser(auth_server)
