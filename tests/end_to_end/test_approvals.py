"""Approvals with the Python SDK client and Chromium. Requests alternate between two replicas."""

import asyncio
import itertools
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.types import ElicitResult

from tests.support.approvals import create_server_credentials
from tests.support.auth_server import AuthServer, build_notes_resource
from tests.support.chromium import submit_login_form
from tests.support.mcp_servers import build_mcp_url
from tests.support.oauth import OAuthClient
from tests.support.processes import Process, allocate_port, wait_until
from tests.support.users import add_user

ACCEPT_RESULT = ElicitResult(action="accept")


class RoundRobinAuth(httpx2.Auth):
    def __init__(self, token, ports):
        self._token, self._ports = token, itertools.cycle(ports)

    def auth_flow(self, request):
        request.url = request.url.copy_with(port=next(self._ports))
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


class Deployment:
    def __init__(self, directory, stack):
        self.ports = allocate_port(), allocate_port()
        self.url = build_mcp_url(self.ports[0])
        self.auth_server = auth_server = AuthServer(
            directory / "auth_server", resources=[build_notes_resource(self.url)]
        ).start()
        stack.callback(auth_server.close)
        self.tokens = {}
        for name in "alice", "bob":
            add_user(auth_server, name)
            self.tokens[name] = OAuthClient(auth_server, resource=self.url).obtain_tokens(name)[
                "access_token"
            ]
        command = (
            sys.executable,
            Path(__file__).with_name("approval_server.py"),
            auth_server.issuer,
        )
        environment = create_server_credentials(auth_server, self.url)
        self.replicas = [
            stack.enter_context(Process(*command, self.url, port, port=port, env=environment))
            for port in self.ports
        ]
        # Playwright occupies the event loop of the test thread, so clients run in other threads.
        self._executor = stack.enter_context(ThreadPoolExecutor())
        self.approval_urls = queue.SimpleQueue()

    def start_client(self, operation, username="alice"):
        """Run `operation(client)` in a thread and return its future. Accept every elicitation."""

        async def accept_elicitation(context, params):
            if params.mode == "url":
                self.approval_urls.put(params.url)
            return ACCEPT_RESULT

        async def run_client():
            auth = RoundRobinAuth(self.tokens[username], self.ports)
            async with Client(
                self.url, auth=auth, elicitation_callback=accept_elicitation
            ) as client:
                return await operation(client)

        return self._executor.submit(asyncio.run, run_client())

    def delete_note(self, note_id, previous_result=None, username="alice"):
        return self.start_client(
            lambda client: send_tool_call(client, note_id, previous_result), username
        ).result(60)

    def count_executions(self, name):
        return sum(replica.output.count(f"deleted {name}.") for replica in self.replicas)


def send_tool_call(client, argument, previous_result=None, tool=("delete_note", "note_id")):
    retry_options = {}
    if previous_result:
        input_responses = dict.fromkeys(previous_result.input_requests, ACCEPT_RESULT)
        retry_options = {
            "request_state": previous_result.request_state,
            "input_responses": input_responses,
        }
    tool_name, parameter_name = tool
    return client.session.call_tool(
        tool_name, {parameter_name: argument}, allow_input_required=True, **retry_options
    )


def approve_call(page, approval_url, username="alice"):
    page.goto(approval_url)
    submit_login_form(page, username)
    page.click("[name=decision][value=allow]")
    page.wait_for_selector(".notice.success")


def get_approval_url(pending_result):
    return pending_result.input_requests["authz_approval"].params.url


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        yield Deployment(tmp_path_factory.mktemp("approvals"), stack)


def test_pending_call_prompts_once_and_executes_once_after_approval(deployment, page):
    call_future = deployment.start_client(
        lambda client: client.call_tool("delete_note", {"note_id": "pending"})
    )
    approval_url = deployment.approval_urls.get(timeout=60)
    assert deployment.count_executions("pending") == 0

    approve_call(page, approval_url)

    assert call_future.result(60).content[0].text == "Deleted."
    assert (deployment.count_executions("pending"), deployment.approval_urls.empty()) == (1, True)


def test_approved_call_executes_once_under_concurrent_retries(deployment, page):
    pending_result = deployment.delete_note("concurrent")
    approve_call(page, get_approval_url(pending_result))

    async def retry_concurrently(client):
        return await asyncio.gather(
            *(send_tool_call(client, "concurrent", pending_result) for _ in range(16))
        )

    texts = [
        result.content[0].text for result in deployment.start_client(retry_concurrently).result(60)
    ]

    assert texts.count("Deleted.") == deployment.count_executions("concurrent") == 1
    assert sum("single-use approval was already used" in text for text in texts) == 15
    # Each guard writes its decisions from a background thread.
    wait_until(lambda: all("approval_used" in replica.output for replica in deployment.replicas))


def test_approval_does_not_apply_to_changed_arguments_or_other_user(deployment, page):
    pending_result = deployment.delete_note("approved")
    approve_call(page, get_approval_url(pending_result))

    assert deployment.delete_note("changed", pending_result).is_error
    assert deployment.delete_note("approved", pending_result, "bob").is_error
    assert get_approval_url(deployment.delete_note("approved", username="bob")) != get_approval_url(
        pending_result
    )
    assert (deployment.count_executions("approved"), deployment.count_executions("changed")) == (
        0,
        0,
    )


def test_call_with_expired_approval_does_not_execute(deployment, page):
    pending_result = deployment.delete_note("expired")
    approve_call(page, get_approval_url(pending_result))

    deployment.auth_server.clock.advance_time(301)

    assert "has expired" in deployment.delete_note("expired", pending_result).content[0].text
    assert deployment.count_executions("expired") == 0


def test_accepted_elicitation_without_approval_does_not_execute_call(deployment):
    deployment.auth_server.update_settings(approvals={"wait": 1})
    try:
        call_future = deployment.start_client(
            lambda client: client.call_tool("delete_note", {"note_id": "unapproved"})
        )
        result = call_future.result(60)
    finally:
        deployment.auth_server.update_settings(approvals={})

    assert deployment.approval_urls.get(timeout=60) in result.content[0].text
    assert (result.is_error, deployment.count_executions("unapproved")) == (True, 0)


def test_tool_elicitation_needs_no_second_approval_and_rejects_replay(deployment, page):
    def delete_directory(previous_result=None):
        tool = "delete_directory", "name"
        return deployment.start_client(
            lambda client: send_tool_call(client, "old", previous_result, tool)
        ).result(60)

    pending_result = delete_directory()
    approve_call(page, get_approval_url(pending_result))
    elicitation_result = delete_directory(pending_result)

    assert delete_directory(elicitation_result).content[0].text == "Deleted: accept."
    assert (
        "single-use approval was already used"
        in delete_directory(elicitation_result).content[0].text
    )
    assert deployment.count_executions("old") == 1
