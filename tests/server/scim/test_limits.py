"""The limits on the memory and the time that one SCIM request can use."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from authz.server.scim import application
from tests.support.scim import GROUP_SCHEMA, PATCH_SCHEMA, build_members

pytestmark = pytest.mark.sqlite_only


def test_request_over_a_limit_is_rejected_and_changes_nothing(scim, monkeypatch):
    def build_patch(*operations):
        return {"schemas": [PATCH_SCHEMA], "Operations": operations}

    emails = [{"value": f"alias{index}@acme.example"} for index in range(250)]
    user_id = scim.create_user(emails=emails)
    group_id = scim.create_group("staff")
    user_path, group_path = f"/Users/{user_id}", f"/Groups/{group_id}"
    set_title = {"op": "replace", "path": "title", "value": "Editor"}
    add_role = {"op": "add", "path": "roles", "value": [{"value": "editor"}]}
    add_member = {"op": "add", "path": "members", "value": build_members(user_id)}
    long_filter = " or ".join(["type pr"] * 500)
    add_with_long_key = {"op": "add", "value": {f"emails[{long_filter}].display": "Alice"}}
    names = [f"name{index}" for index in range(101)]
    scim.patch_group(group_id, *[add_member] * 101)
    user = scim.send_request("GET", user_path)

    for method, path, body, status, expected_text in [
        ("PATCH", user_path, build_patch(*[set_title] * 101), 413, "101 Operations"),
        ("PATCH", user_path, build_patch(add_role), 400, "Shorten emails"),
        ("PATCH", user_path, build_patch(add_with_long_key), 400, "4096 characters"),
        ("PUT", user_path, user | dict.fromkeys(names), 413, "keys in one object"),
        ("PUT", user_path, user | {"active": True, "Active": False}, 400, "only in case"),
        ("PUT", group_path, {"members": [{}] * 300_000}, 413, "JSON values"),
        ("POST", "/.search", {"FILTER": "id pr", "filter": long_filter}, 400, "only in case"),
        ("POST", "/.search", {"attributes": names}, 413, "101 names in attributes"),
    ]:
        assert expected_text in scim.send_request(method, path, body, status=status)["detail"]
    scim.send_request("GET", "/Users", excludedAttributes=",".join(names), status=413)
    monkeypatch.setattr("authz.server.scim.storage.FILTER_TIMEOUT", -1)
    assert scim.send_request("GET", "/Users", filter="id pr", status=400)["scimType"] == "tooMany"

    assert scim.send_request("GET", user_path) == user
    assert scim.list_member_ids(group_id) == {user_id}


def test_large_body_is_deferred_while_other_bodies_fill_the_budget(scim, monkeypatch):
    def post_large_group(name):
        content = json.dumps({"schemas": [GROUP_SCHEMA], "displayName": name}).ljust(100_000)
        url = f"{scim.base_url}/Groups"
        return scim.auth_server.http.post(url, content=content, headers=scim.headers)

    def block_first_request(_body):
        if not is_started.is_set():
            is_started.set()
            assert is_released.wait(30)

    is_started, is_released = threading.Event(), threading.Event()
    monkeypatch.setattr("authz.server.scim.endpoint.MAX_CONCURRENT_BODY_BYTES", 150_000)
    monkeypatch.setattr(application, "check_value_count", block_first_request)
    with ThreadPoolExecutor(1) as executor:
        first_response = executor.submit(post_large_group, "staff")
        assert is_started.wait(30)
        deferred_response = post_large_group("sales")
        scim.create_group("editors")
        is_released.set()

    assert (deferred_response.status_code, deferred_response.headers["Retry-After"]) == (503, "2")
    assert first_response.result().status_code == 201
    assert post_large_group("sales").status_code == 201
