"""The instructions that `authz serve` prints for creating the first administrator."""

import os
import pty
import sys

import pytest

from tests.support.browser import PASSWORD, Browser
from tests.support.processes import Process, allocate_port
from tests.support.users import add_user

pytestmark = pytest.mark.sqlite_only


def test_banner_on_terminal_prints_setup_link_that_creates_admin(make_auth_server):
    auth_server = make_auth_server()
    master_fd, terminal_fd = pty.openpty()
    redirect_command = "sh", "-c", 'exec "$@" > "$0"', os.ttyname(terminal_fd)
    serve_command = sys.executable, "-m", "authz", "serve"

    with (
        Process(
            *redirect_command, *serve_command, port=auth_server.port, cwd=auth_server.directory
        ),
        os.fdopen(master_fd) as terminal_output,
    ):
        setup_link = next(line.strip() for line in terminal_output if "/set-up?" in line)
        browser = Browser(auth_server.issuer)
        page = browser.submit_form(
            browser.open_page(setup_link), username="root", password=PASSWORD
        )
    os.close(terminal_fd)

    assert "Signed in as root Administrator" in page.text


def test_banner_in_log_prints_only_command_until_admin_exists(make_auth_server):
    auth_server = make_auth_server()

    with auth_server.start_process() as server_process:
        server_process.wait_until(lambda: "authz users add NAME --admin" in server_process.output)
        assert "set-up" not in server_process.output
    add_user(auth_server, admin=True)

    assert "administrator" not in auth_server.start_process(port=allocate_port()).output
