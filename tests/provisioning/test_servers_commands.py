"""`authz servers add`, `list`, `show` and `remove`."""

import codecs
import json
import shutil
import socket
import stat
import tomllib
from pathlib import Path

import pytest

from authz.cli.gateway import print_gateway_banner
from authz.errors import ServiceUnavailableError, StorageError
from authz.gateway.settings import load_gateway_settings
from authz.gateway.status_file import StatusFile
from authz.gateway.stdio.homes import HomeDirectories
from authz.http.listener import ListenAddress
from authz.provisioning import activation, adding
from authz.provisioning.files import lock_directory
from authz.server.settings import load_settings
from tests.support import stdio_gateway
from tests.support.gateway import StubUpstream
from tests.support.processes import allocate_port
from tests.support.stdio_gateway import PEER_COMMAND
from tests.support.tools import require_program

CONNECTION_TOML = '\n[[connections]]\nname = "vendor"\nkind = "api_key"\nresources = []\n'


@pytest.fixture
def upstream():
    """An HTTP server of revision 2026-07-28, which lists `tool_names`."""

    def respond(handler):
        request = json.loads(handler.request_body)
        results = {
            "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": name} for name in server.tool_names]},
        }
        message = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        handler.start_stream("application/json")
        handler.write_chunk(json.dumps(message).encode())
        handler.write_chunk(b"")

    with StubUpstream() as server:
        server.responder, server.tool_names = respond, ["list_notes"]
        yield server


@pytest.fixture
def installation(installation, tmp_path):
    installation.get_output("init", "--issuer", installation.issuer)
    (tmp_path / "gateway.toml").write_text(
        f'# Ours.\nissuer = "{installation.issuer}"\nport = {installation.gateway_port}\n'
    )
    return installation


def add_url(installation, name, upstream, *options):
    return installation.get_output(
        "servers", "add", name, "--json", "--url", upstream.url, *options
    )


def append_text(path, text):
    path.write_text(path.read_text() + text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if "authz.db" not in path.name)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def list_served_resources(installation):
    client = load_gateway_settings(installation.directory / "gateway.toml").client
    return installation.get_output("clients", "show", client.client_id, "--json")["for_resources"]


def test_add_writes_everything_and_replaces_unused_placeholder(installation, upstream, tmp_path):
    urls = [f"{installation.gateway_url}/{name}" for name in ("all", "notes")]

    item = add_url(installation, "notes", upstream, "--group", "editors")

    assert (item["id"], item["resource"], item["approved_tools"]) == ("notes", urls[1], 1)
    assert installation.get_output("servers", "list", "--json") == [item]
    assert installation.get_output("servers", "show", "notes", "--json") == item
    settings = load_settings(tmp_path / "authz.toml")
    assert [(entry.url, entry.groups) for entry in settings.resources] == [
        (urls[0], None),
        (urls[1], ("editors",)),
    ]
    assert settings.default_resource.url == urls[0]
    assert tomllib.loads((tmp_path / item["policy"]).read_text()) == {
        "rules": [{"tools": ["list_notes"]}]
    }
    assert item["virtual_servers"] == urls[:1]
    assert list_served_resources(installation) == urls


def test_add_keeps_placeholder_that_is_in_use_as_default(installation, upstream, tmp_path):
    url = "http://127.0.0.1:8000/mcp"
    installation.get_output("clients", "create", "--name", "hello", "--for-resource", url)

    add_url(installation, "notes", upstream)

    assert load_settings(tmp_path / "authz.toml").default_resource.url == url


def test_add_in_empty_directory_creates_installation(installation, upstream, tmp_path):
    for name in "keys", "data", "metadata":
        shutil.rmtree(tmp_path / name)
    (tmp_path / "authz.toml").unlink()

    add_url(installation, "notes", upstream)

    settings = load_settings(tmp_path / "authz.toml")
    assert (settings.issuer, len(settings.resources)) == (installation.issuer, 2)


def test_remove_restores_files_with_their_encoding_and_mode(installation, upstream, tmp_path):
    append_text(tmp_path / "authz.toml", CONNECTION_TOML)
    add_url(installation, "first", upstream)
    paths = tmp_path / "authz.toml", tmp_path / "gateway.toml"
    for path in paths:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
        path.chmod(0o640)
    original_files = read_files(tmp_path)

    item = add_url(installation, "second", upstream, "--connection", "vendor")
    assert load_settings(paths[0]).connections[0].resources == (item["resource"],)
    installation.get_output("users", "add", "ada")
    installation.get_output("token", "--user", "ada", "--resource", item["resource"])
    (homes_directory := HomeDirectories(item["resource"]).parent).mkdir(parents=True)
    assert installation.get_output("servers", "diff", "second", "--json")["changes"] == []
    output = installation.get_output("servers", "remove", "second")

    assert read_files(tmp_path) == original_files
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o640}
    assert installation.get_output("grants", "list", "--json") == []
    assert item["resource"] not in list_served_resources(installation)
    assert not homes_directory.exists()
    [archive_directory] = homes_directory.parent.glob(f"{homes_directory.name}.removed-*")
    assert str(archive_directory) in output


def test_last_server_can_be_removed_with_its_data_and_added_again(installation, upstream):
    homes_directory = HomeDirectories(add_url(installation, "notes", upstream)["resource"]).parent
    homes_directory.mkdir(parents=True)

    installation.get_output("servers", "remove", "notes", "--delete-data")

    assert installation.get_output("servers", "list", "--json") == []
    assert list(homes_directory.parent.glob(f"{homes_directory.name}*")) == []
    assert add_url(installation, "notes", upstream)["virtual_servers"]


def test_virtual_server_has_union_of_member_scopes(installation, upstream, tmp_path):
    def get_virtual_scopes():
        entry = load_settings(tmp_path / "authz.toml").find_resource(f"{base_url}/all")
        return set(entry.scopes), set(entry.default_scopes)

    base_url = installation.gateway_url
    for name in "notes", "wiki":
        append_text(
            tmp_path / "authz.toml",
            f'\n[[resources]]\nurl = "{base_url}/{name}"\ndefault_scopes = ["{name}:read"]\n'
            f'scopes = {{ "{name}:read" = {{ description = "Read" }}, shared = {{}} }}\n',
        )
        add_url(installation, name, upstream)

    assert get_virtual_scopes() == (
        {"notes:read", "wiki:read", "shared"},
        {"notes:read", "wiki:read"},
    )
    installation.get_output("servers", "remove", "notes")
    assert get_virtual_scopes() == ({"wiki:read", "shared"}, {"wiki:read"})


def test_new_member_does_not_widen_scopes_of_other_members(installation, upstream, tmp_path):
    base_url = installation.gateway_url
    scopes = "scopes.read = {}\nscopes.write = {}\n"
    append_text(
        tmp_path / "authz.toml",
        f'[[resources]]\nurl = "{base_url}/all"\n{scopes}'
        f'[[resources]]\nurl = "{base_url}/bank"\n{scopes}scopes.admin = {{}}\n'
        f'[[resources]]\nurl = "{base_url}/wiki"\n{scopes}scopes.edit = {{}}\n'
        'default_scopes = ["write", "edit"]\n',
    )
    add_url(installation, "bank", upstream)
    text = (tmp_path / "authz.toml").read_text()
    (tmp_path / "authz.toml").write_text(text.replace("scopes.admin = {}\n", "", 1))

    add_url(installation, "wiki", upstream)

    entry = load_settings(tmp_path / "authz.toml").find_resource(f"{base_url}/all")
    assert (set(entry.scopes), entry.default_scopes) == ({"read", "write", "edit"}, ("edit",))
    installation.get_output("servers", "remove", "wiki")
    entry = load_settings(tmp_path / "authz.toml").find_resource(f"{base_url}/all")
    assert (set(entry.scopes), entry.default_scopes) == ({"read", "write"}, ())


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ('[resources]\nurl = "URL"', "resources must be a list"),
        ('[[resources]]\nurl = "URL"\nscopes = ["read"]', "scopes must be a table"),
        ('[[resources]]\nurl = "URL/"\ngroups = ["staff"]', "but the gateway would serve"),
    ],
)
def test_add_names_mistake_in_resource(installation, upstream, tmp_path, table, expected_message):
    table = table.replace("URL", f"{installation.gateway_url}/notes")
    (tmp_path / "authz.toml").write_text(f'issuer = "{installation.issuer}"\n{table}')

    result = installation.invoke_command("servers", "add", "notes", "--url", upstream.url)

    assert (result.exit_code, expected_message in result.stderr) == (1, True)


def test_add_edits_utf16_files_through_symbolic_links(installation, upstream, tmp_path):
    paths = tmp_path / "authz.toml", tmp_path / "gateway.toml"
    (tmp_path / "..data").mkdir()
    for path in paths:
        target = tmp_path / "..data" / path.name
        target.write_text(path.read_text().rstrip(), "utf-16", newline="\r\n")
        path.unlink()
        path.symlink_to(target)

    assert add_url(installation, "notes", upstream)["policy"] == "policies/notes.toml"

    for path in paths:
        assert path.is_symlink()
        assert '/notes"\r\n' in path.read_text("utf-16", newline="")


def test_command_gets_its_directories_and_secrets_stay_in_keys(
    installation, tmp_path, tmp_path_factory, monkeypatch
):
    require_program("bwrap")
    shutil.copy(Path(stdio_gateway.__file__).with_name("stdio_peer.py"), tmp_path)
    writable, read_only = tmp_path_factory.mktemp("docs"), tmp_path_factory.mktemp("archive")
    monkeypatch.setenv("SECOND", "secret-2")
    options = "--env", "FIRST=secret-1", "--env", "SECOND", "--read", read_only

    output = installation.get_output(
        "servers", "add", "peer", *options, "--", *PEER_COMMAND, writable, read_only
    )

    assert f"{writable}: read and write" in output
    assert f"{read_only}: read only" in output
    assert "secret-" not in output + installation.get_output("servers", "show", "peer")
    [path] = (path for path, data in read_files(tmp_path).items() if data and b"secret-" in data)
    assert (path.parents[1], stat.S_IMODE(path.stat().st_mode)) == (tmp_path / "keys", 0o600)
    [server] = load_gateway_settings(tmp_path / "gateway.toml").servers
    assert server.sandbox.write == (str(writable),)
    assert server.env == {"FIRST": "secret-1", "SECOND": "secret-2"}


def test_add_names_local_upstream_that_a_command_can_call(installation, upstream, tmp_path, capsys):
    require_program("bwrap")
    shutil.copy(Path(stdio_gateway.__file__).with_name("stdio_peer.py"), tmp_path)

    def has_warning(*arguments):
        result = installation.invoke_command("servers", "add", *arguments)
        assert result.exit_code == 0
        return "stdio servers can call notes" in result.output

    assert not has_warning("notes", "--url", upstream.url)
    assert not has_warning("offline", "--no-network", "--", *PEER_COMMAND)
    assert has_warning("online", "--", *PEER_COMMAND)
    assert has_warning("notes2", "--url", upstream.url)
    print_gateway_banner(load_gateway_settings(tmp_path / "gateway.toml"), "127.0.0.1:8000")
    assert capsys.readouterr().err.count("stdio servers can call notes") == 2


def test_upstream_token_is_sent_and_stored_in_keys(installation, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "secret-1")

    add_url(installation, "notes", upstream, "--upstream-token-env", "NOTES_TOKEN")

    monkeypatch.delenv("NOTES_TOKEN")
    [server] = load_gateway_settings(tmp_path / "gateway.toml").servers
    assert upstream.requests[0].headers["authorization"] == "Bearer secret-1"
    assert server.read_secret("upstream_token_env") == "secret-1"


def test_connection_that_needs_user_starts_with_empty_lock(installation, upstream, tmp_path):
    append_text(tmp_path / "authz.toml", CONNECTION_TOML)
    upstream.responder = lambda handler: handler.send_result({}, 401)

    assert add_url(installation, "notes", upstream, "--connection", "vendor")["approved_tools"] == 0


def test_invalid_add_names_cause_and_changes_nothing(installation, upstream, tmp_path):
    add_url(installation, "notes", upstream)
    original_files, url_option = read_files(tmp_path), f"--url={upstream.url}"
    cases = {
        ("Notes", url_option): "already has a server named 'notes'",
        ("../up", url_option): "'../up' is invalid",
        ("notes_2", url_option): "could belong to either server",
        ("all", url_option): "is reserved",
        ("a", url_option, "--connection=missing"): "no connection named 'missing'",
        ("a", url_option, "--group="): "groups",
        ("a", f"--url=http://127.0.0.1:{allocate_port()}/mcp"): "is unavailable",
        ("a", "--url=ftp://notes.example"): "must start with http://",
        ("a", "--", "missing-program"): "'missing-program'",
        ("a", "--", "npx -y @example/server"): "each argument as separate strings",
        ("a", "--", "~missing-user/program"): "is not an executable file",
        ("a", "--no-sandbox", "--", "sh", "-c", "echo broken >&2"): "broken",
        ("a", "--env=UNSET_VARIABLE", "--", "sh"): "UNSET_VARIABLE is not set",
        ("a", url_option, "--", "sh"): "either --url",
        ("a", url_option, "--shared"): "--shared requires",
    }

    for arguments, expected_message in cases.items():
        result = installation.invoke_command("servers", "add", *arguments)

        assert result.exit_code != 0
        assert expected_message in result.stderr
        assert read_files(tmp_path) == original_files


def test_failure_in_last_step_restores_files(installation, upstream, tmp_path, monkeypatch):
    def raise_storage_error(*_, **__):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(adding, "ensure_gateway_client", raise_storage_error)
    original_files = read_files(tmp_path)

    result = installation.invoke_command("servers", "add", "notes", "--url", upstream.url)

    assert (result.exit_code, read_files(tmp_path)) == (1, original_files)


@pytest.mark.parametrize(("other_name", "expected_status"), [("wiki", 0), ("notes", 1)])
def test_add_that_overlaps_another_keeps_its_server(
    installation, upstream, monkeypatch, other_name, expected_status
):
    add_server = adding.add_server

    def add_after_other_server(*arguments):
        monkeypatch.setattr(adding, "add_server", add_server)
        add_url(installation, other_name, upstream)
        add_server(*arguments)

    monkeypatch.setattr(adding, "add_server", add_after_other_server)

    result = installation.invoke_command("servers", "add", "notes", "--url", upstream.url)

    names = [item["id"] for item in installation.get_output("servers", "list", "--json")]
    assert (result.exit_code, sorted(names)) == (expected_status, sorted({"notes", other_name}))


def test_add_reports_why_running_gateway_refuses_server(
    installation, upstream, tmp_path, monkeypatch
):
    monkeypatch.setattr(activation, "RETRY_INTERVAL", 0)
    monkeypatch.setattr(activation, "_ISSUER_POLL_INTERVAL", 0)
    file, address = tmp_path / "gateway.toml", ListenAddress("127.0.0.1", installation.gateway_port)
    StatusFile(file).write_status(address, load_gateway_settings(file), "npx is not in PATH.")

    with socket.create_server((address.host, address.port)):
        result = installation.invoke_command("servers", "add", "notes", "--url", upstream.url)

    assert result.exit_code == 1
    assert "npx is not in PATH." in result.stderr


def test_locked_directory_excludes_second_editor(tmp_path):
    with (
        lock_directory(tmp_path),
        pytest.raises(ServiceUnavailableError, match="Another authz command"),
        lock_directory(tmp_path, timeout=0),
    ):
        pass


def test_approval_extends_drafted_policy_only_while_it_has_no_restriction(
    installation, upstream, tmp_path
):
    def approve_new_tool(name):
        upstream.tool_names.append(name)
        installation.get_output("servers", "diff", "notes")
        return installation.invoke_command("servers", "approve", "notes").stderr

    policy_path = tmp_path / add_url(installation, "notes", upstream)["policy"]

    approve_new_tool("add_note")
    assert tomllib.loads(policy_path.read_text())["rules"][-1] == {"tools": ["add_note"]}
    append_text(policy_path, 'groups = ["editors"]\n')
    assert "refuses these tools" in approve_new_tool("delete_note")
    assert "delete_note" not in policy_path.read_text()
