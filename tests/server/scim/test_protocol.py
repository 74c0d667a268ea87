"""Conformance, authentication, filters, paging, limits and errors of the SCIM endpoint."""

import json
import re

import pytest
from scim2_client.engines.httpx2 import SyncSCIMClient
from scim2_tester import Status, check_server

from authz.errors import ServiceUnavailableError
from authz.server.store.tables import clients
from tests.support.admin_api import build_bearer_headers, create_admin_client
from tests.support.auth_server import NOTES_RESOURCE
from tests.support.clients import build_basic_auth_headers, create_machine_client
from tests.support.http import create_http_client, run_concurrently
from tests.support.scim import GROUP_SCHEMA, PATCH_SCHEMA, USER_SCHEMA

sqlite_only = pytest.mark.sqlite_only


class SingleDeletionClient(SyncSCIMClient):
    """Deletes each resource once. After every check, the tester deletes all previous resources."""

    def __init__(self, http):
        super().__init__(http)
        self._deleted_ids = set()

    def delete(self, target=None, id=None, **options):
        # Only the cleanup, which ignores the result, passes no `options`.
        if not options and id in self._deleted_ids:
            return None
        self._deleted_ids.add(id)
        return super().delete(target, id, **options)


@sqlite_only
def test_scim2_tester_passes(scim):
    headers = build_bearer_headers(scim.machine_client)
    with create_http_client(base_url=scim.base_url, headers=headers) as http:
        results = check_server(SingleDeletionClient(http), seed=1)

    assert [result for result in results if result.status != Status.SUCCESS] == []
    assert {result.resource_type for result in results} >= {"User", "Group"}


@sqlite_only
def test_only_credentials_with_scim_scope_are_accepted(scim):
    def get_status(headers):
        response = server.http.get(f"{scim.base_url}/Users", headers=headers)
        assert response.json()["schemas"][0].endswith(("ListResponse", "Error"))
        # Each challenge has a parameter, and status 401 names both schemes.
        challenges = response.headers.get_list("WWW-Authenticate")
        schemes = [re.match(r'(\w+) \w+="', challenge)[1] for challenge in challenges]
        assert schemes == {200: [], 401: ["Bearer", "Basic"], 403: ["Bearer"]}[response.status_code]
        return response.status_code

    server, client = scim.auth_server, scim.machine_client
    reader = create_admin_client(server, "admin:write")
    assert get_status(scim.headers) == 200
    assert server.container.db.run_query(clients.get_client, client.id, 0).last_used_at
    accepted_headers = [
        scim.headers,
        build_basic_auth_headers(client.id, client.secret),
        build_bearer_headers(client),
        build_bearer_headers(client, resource=scim.base_url),
        build_bearer_headers(client, resource=f"{server.issuer}/admin/v1", scope="scim"),
    ]

    assert [*map(get_status, accepted_headers)] == [200] * 5
    assert get_status({}) == 401
    assert get_status({"Authorization": f"Bearer {client.id}.{reader.secret}"}) == 401
    assert get_status({"Authorization": "Basic ???"}) == 401
    assert get_status(build_bearer_headers(create_machine_client(server))) == 401
    assert get_status(build_bearer_headers(reader)) == 403
    assert get_status(build_basic_auth_headers(reader.id, reader.secret)) == 403
    server.run_cli("clients", "block", client.id)
    server.clock.advance_time(1)
    assert [*map(get_status, accepted_headers)] == [401] * 5


@sqlite_only
def test_long_lived_credential_is_rejected_if_its_secret_has_other_permissions(scim):
    for options in (
        ["--admin-scope=admin:write"],
        ["--resource", NOTES_RESOURCE],
        ["--for-resource", NOTES_RESOURCE],
    ):
        client = create_admin_client(scim.auth_server, "scim", options=options)
        scim.headers = {"Authorization": f"Bearer {client.id}.{client.secret}"}
        assert "other permissions" in scim.send_request("GET", "/Users", status=403)["detail"]

        scim.headers = build_bearer_headers(client, scope="scim")
        scim.send_request("GET", "/Users")


def test_filters_and_paging(scim, monkeypatch):
    user_ids = [
        scim.create_user(name, emails=[{"type": "work", "value": f"{name}@corp.local"}])
        for name in ("ann", "Bob", "cy")
    ]
    ann, bob, _ = user_ids
    group_id = scim.create_group("Docs Team", ann, externalId="g1")
    scim.create_group("Sales", bob)

    pages = [
        scim.send_request("GET", "/Users", startIndex=index, count=2) for index in (1, 3, 10**30)
    ]
    assert [page["totalResults"] for page in pages] == [3, 3, 3]
    assert sorted(user["id"] for page in pages for user in page["Resources"]) == sorted(user_ids)
    assert len(scim.send_request("GET", "/", startIndex=3, count=2)["Resources"]) == 2
    assert scim.find_ids("/Users", 'userName sw "b" and not (title pr)') == [bob]

    # With this limit, a filter fails unless it uses an index.
    monkeypatch.setattr("authz.server.scim.storage.MAX_FILTERED_RESOURCES", 1)
    for path, scim_filter, expected_ids in [
        ("/Users", 'userName eq "BOB@acme.example"', [bob]),
        ("/Users", f'{USER_SCHEMA}:USERNAME eq "ann@acme.example" or id eq "none"', [ann]),
        ("/Users", 'externalId eq "id-Bob"', [bob]),
        ("/Users", 'externalId eq "id-bob"', []),
        ("/Users", 'emails[type eq "work"].value eq "ANN@corp.local"', [ann]),
        ("/Users", 'emails[type eq "home"].value eq "ann@corp.local"', []),
        ("/Users", r'userName eq "\u0000"', []),
        ("/Users", f'id eq "{group_id}"', []),
        ("/Groups", 'displayName eq "docs team"', [group_id]),
        ("/Groups", 'externalId eq "g1"', [group_id]),
        ("/Groups", f'id eq "{group_id}" and members eq "{ann}"', [group_id]),
        ("/Groups", f'id eq "{group_id}" and members[value eq "{bob}"]', []),
        ("/Groups", f'members.value eq "{ann}"', [group_id]),
    ]:
        assert scim.find_ids(path, scim_filter) == expected_ids, scim_filter
    error = scim.send_request("GET", "/Users", filter='userName sw "b"', status=400)
    assert error["scimType"] == "tooMany"


def test_invalid_requests_get_scim_errors_that_name_the_field(scim):
    def build_patch(**operation):
        return {"schemas": [PATCH_SCHEMA], "Operations": [{"op": "replace"} | operation]}

    user_id = scim.create_user()
    group_id = scim.create_group("staff", user_id)
    user_path, group_path = f"/Users/{user_id}", f"/Groups/{group_id}"
    user = {"schemas": [USER_SCHEMA], "userName": "bob"}

    for method, path, body, status, expected_text in [
        ("POST", "/Users", [], 400, "JSON object"),
        ("POST", "/Users", {"schemas": [USER_SCHEMA]}, 400, "userName"),
        ("POST", "/Users", user | {"userName": "a\0b"}, 400, "userName"),
        ("POST", "/Users", user | {"userName": "ALICE@acme.example"}, 409, "userName"),
        ("POST", "/Users", user | {"externalId": "id-alice"}, 409, "externalId"),
        ("POST", "/Users", user | {"externalId": "x" * 256}, 400, "externalId"),
        ("POST", "/Users", user | {"active": "maybe"}, 400, "active"),
        ("POST", "/Users", user | {"title": "x" * 70_000}, 413, "64 KiB"),
        (
            "POST",
            "/Groups",
            {"schemas": [GROUP_SCHEMA], "displayName": "STAFF"},
            409,
            "displayName",
        ),
        ("PATCH", user_path, build_patch(path="active", value="maybe"), 400, "active"),
        ("PATCH", user_path, build_patch(path="id", value="other"), 400, "id"),
        ("PATCH", group_path, build_patch(path="members", value=[{}]), 400, "members[0].value"),
        (
            "PATCH",
            group_path,
            build_patch(path="members", value=[{"value": group_id}]),
            400,
            "members",
        ),
        ("PATCH", group_path, build_patch(path="members.value", value="x"), 400, "members.value"),
        (
            "PATCH",
            group_path,
            build_patch(op="remove", path='members[type eq "User"]'),
            400,
            "type",
        ),
        ("PATCH", group_path, build_patch(path="members[", value=[]), 400, "members["),
        ("PATCH", group_path, build_patch(path="members"), 400, "value"),
        ("POST", "/Groups/.search", {"filter": "x" * 5000}, 400, "filter"),
        ("GET", f"/Users/{group_id}", None, 404, group_id),
        ("GET", "/Users/%00", None, 404, "id"),
        ("POST", "/Bulk", {}, 501, "Bulk"),
    ]:
        error = scim.send_request(method, path, body, status=status)
        assert (error["status"], expected_text in error["detail"]) == (str(status), True), error
    for scim_filter in (
        'members.value sw "u"',
        "displayName eq",
        "not (" * 600 + "id pr" + ")" * 600,
    ):
        scim.send_request("GET", "/Groups", filter=scim_filter, status=400)
    assert scim.list_member_ids(group_id) == {user_id}
    assert len(scim.app.list_users()) == 1


@sqlite_only
def test_unchanged_user_keeps_modification_time_but_is_deactivated_again(scim):
    user_id, server = scim.create_user(), scim.auth_server
    user = scim.set_active(user_id, False)
    server.clock.advance_time(60)

    for send_update in (
        lambda: scim.set_active(user_id, False),
        lambda: scim.send_request("PUT", f"/Users/{user_id}", user),
    ):
        server.run_cli("users", "enable", user_id)
        assert send_update() == user
        assert scim.get_account(user_id).disabled


@sqlite_only
def test_malformed_url_does_not_prevent_deactivation(scim):
    user_id = scim.create_user()
    user = scim.send_request("GET", f"/Users/{user_id}")
    changes = {"active": False, "profileUrl": "see wiki", "photos": [{"value": "my photo.png"}]}

    scim.send_request("PUT", f"/Users/{user_id}", user | changes)

    assert scim.get_account(user_id).disabled


def test_concurrent_patches_lose_no_change(scim):
    user_ids = [scim.create_user(f"user{index}") for index in range(6)]
    group_id = scim.create_group("staff")

    def send_patches(index):
        scim.change_members(group_id, "add", user_ids[index])
        scim.patch_user(
            user_ids[0], {"op": "add", "path": "roles", "value": [{"value": str(index)}]}
        )

    run_concurrently(6, send_patches)

    assert scim.list_member_ids(group_id) == {*user_ids}
    assert len(scim.send_request("GET", f"/Users/{user_ids[0]}")["roles"]) == 6
    assert {user.groups for user in scim.app.list_users()} == {("staff",)}


def test_repeated_request_completes_interrupted_change_to_large_group(scim, monkeypatch):
    def raise_outage(*_):
        raise ServiceUnavailableError("The database is unavailable.")

    monkeypatch.setattr("authz.server.scim.user_sync.SYNC_BATCH_SIZE", 2)
    group_id = scim.create_group("staff", *(scim.create_user(f"user{index}") for index in range(5)))
    assert {user.groups for user in scim.app.list_users()} == {("staff",)}

    with monkeypatch.context() as patch:
        patch.setattr("authz.server.store.tables.scim_members.consume_pending_users", raise_outage)
        response = scim.auth_server.http.delete(
            f"{scim.base_url}/Groups/{group_id}", headers=scim.headers
        )
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
    scim.send_request("DELETE", f"/Groups/{group_id}", status=404)

    assert {user.groups for user in scim.app.list_users()} == {()}


@sqlite_only
def test_group_body_may_exceed_usual_limit_only_with_credentials(scim, monkeypatch):
    user_id = scim.create_user()
    members = [{"value": user_id, "display": "alice@acme.example"}] * 5000
    content = json.dumps({"schemas": [GROUP_SCHEMA], "displayName": "staff", "members": members})
    http, url = scim.auth_server.http, f"{scim.base_url}/Groups"

    assert http.post(url, content=content).status_code == 401
    group_id = http.post(url, content=content, headers=scim.headers).json()["id"]
    assert scim.list_member_ids(group_id) == {user_id}
    monkeypatch.setattr("authz.server.scim.endpoint.MAX_GROUP_BODY_BYTES", 128 * 1024)
    assert "128 KiB" in http.post(url, content=content, headers=scim.headers).json()["detail"]
