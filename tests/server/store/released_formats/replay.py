"""Helpers that replay the recorded requests and normalize the results."""

import base64
import gzip
import json
import re
import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qsl

import httpx2
import redis
from click.testing import CliRunner
from cryptography.fernet import Fernet
from joserfc import jws
from joserfc.jwk import ECKey
from werkzeug import Request, Response

from authz.cli import main
from authz.guard import Guard, Handles, Policy, Rule
from authz.server.app.application import create_app
from authz.server.settings import load_settings
from tests.support.gateway import start_gateway
from tests.support.http import create_http_client
from tests.support.loopback import serve_wsgi_app
from tests.support.processes import Process, allocate_port

VECTOR_DIRECTORY = Path(__file__).parent
ISSUER = "https://auth.example"
RESOURCE = "https://notes.example/mcp"
SHARED_KEY = "a test key for handles and for the gateway"
# In an expected value, this suffix matches any remainder of a string.
WILDCARD = "<random>"
# These keys contain human-readable messages, which a release may reword.
MESSAGE_KEYS = {"error_description", "message", "text"}


def load_vectors(name):
    return json.loads((VECTOR_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def decode_segment(segment):
    return json.loads(base64.urlsafe_b64decode(segment + "=="))


def normalize_value(value):
    """Decode nested JSON, JWTs and `requestState` values, and drop `MESSAGE_KEYS`."""
    if isinstance(value, dict):
        return {key: normalize_value(value[key]) for key in value if key not in MESSAGE_KEYS}
    if isinstance(value, list):
        return [normalize_value(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("{", "[")):
        with suppress(ValueError):
            return normalize_value(json.loads(value))
    if value.startswith("authz.ey"):
        return {"authz.": decode_segment(value.removeprefix("authz."))}
    if re.fullmatch(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", value):
        header, claims, _ = value.split(".")
        return {"header": decode_segment(header), "claims": decode_segment(claims)}
    return value


def assert_matches(actual, expected, path="$"):
    """Compare `actual` with `expected` recursively. Objects in `actual` may have extra keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} has no key {key!r}: {actual}"
            assert_matches(actual[key], value, f"{path}.{key}")
    elif path.endswith("_supported") and isinstance(expected, list):
        assert set(actual) >= set(expected), f"{path} is {actual}, expected at least {expected}"
    elif isinstance(expected, list) and isinstance(actual, list):
        assert len(actual) == len(expected), f"{path} is {actual}, expected {expected}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, str) and expected.endswith(WILDCARD):
        prefix = expected.removesuffix(WILDCARD)
        assert str(actual).startswith(prefix), f"{path} is {actual!r}, expected {expected!r}"
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def connect_database(directory):
    (directory / "data").mkdir(exist_ok=True)
    return closing(sqlite3.connect(directory / "data" / "authz.db"))


def install_snapshot(directory, installation):
    write_files(directory, installation["files"])
    with connect_database(directory) as connection:
        connection.executescript((VECTOR_DIRECTORY / "database.sql").read_text(encoding="utf-8"))


def read_tables(directory):
    with connect_database(directory) as connection:
        connection.row_factory = sqlite3.Row
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {
            name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")]  # noqa: S608
            for (name,) in tables.fetchall()
            if name not in ("alembic_version", "sqlite_sequence", "replicas")
        }


def read_schema(directory):
    """Return the column names of each table and of each named index."""
    with connect_database(directory) as connection:
        objects = connection.execute("SELECT type, name FROM sqlite_master WHERE sql IS NOT NULL")
        return {
            f"{kind} {name}": {
                column
                for (column,) in connection.execute(
                    f"SELECT name FROM pragma_{kind}_info(?)",  # noqa: S608
                    [name],
                )
            }
            for kind, name in objects.fetchall()
        }


def decrypt_column(installation, ciphertext):
    master_key = installation["files"]["keys/master.key"]
    return Fernet(master_key).decrypt(ciphertext.partition(".")[2]).decode()


def run_cli(directory, *arguments):
    result = CliRunner().invoke(main, ["--config", f"{directory}/authz.toml", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def describe_backup(backup_path):
    """Return the backup's header, the keys and type tag of its first batch, and its trailer."""
    header, *batches, trailer = map(
        json.loads, gzip.decompress(backup_path.read_bytes()).splitlines()
    )
    return {
        "header": header | {"schema": WILDCARD, "created_at": WILDCARD},
        "batch": dict.fromkeys(batches[0], WILDCARD) | {"type": batches[0]["type"]},
        "trailer": trailer | {"rows": WILDCARD},
    }


@contextmanager
def open_server(directory, now):
    """Yield the authorization server's WSGI app, with its clock fixed at `now`."""
    app = create_app(load_settings(directory / "authz.toml", {}), clock=lambda: now)
    with closing(app.container.db):
        yield app


def send_request(app, request):
    transport = httpx2.WSGITransport(app, remote_addr="192.0.2.1")
    with create_http_client(transport=transport) as http:
        return http.request(
            request["method"], request["url"], headers=request["headers"], content=request["body"]
        )


def describe_response(response):
    target, _, query = response.headers.get("location", "").partition("?")
    cookies = response.headers.get_list("set-cookie")
    is_html = "html" in response.headers.get("content-type", "html")
    return {
        "status": response.status_code,
        "location": {"target": target, "query": normalize_value(dict(parse_qsl(query)))},
        "cookies": {cookie.partition("=")[0]: True for cookie in cookies},
        "dpop_nonce": response.headers.get("dpop-nonce"),
        "body": None if is_html else normalize_value(response.text.rpartition("\ndata: ")[2]),
    }


def replay_server_requests(directory, installation, requests):
    """Send `requests` to a copy of the snapshot. Return the responses and the rows written."""
    install_snapshot(directory, installation)
    rows_before = read_tables(directory)
    with open_server(directory, installation["now"]) as app:
        responses = [describe_response(send_request(app, request)) for request in requests]
    rows = {
        table: [normalize_value(row) for row in rows if row not in rows_before.get(table, ())]
        for table, rows in read_tables(directory).items()
    }
    return {"responses": responses, "rows": {table: rows[table] for table in rows if rows[table]}}


def sign_jwt(installation, header, claims):
    return jws.serialize_compact(
        header, json.dumps(claims), ECKey.import_key(installation["signing_key"])
    )


@contextmanager
def serve_recorded_issuer(installation, exchanges):
    """Serve the responses in `exchanges`. Yield the URL and the list of requests received."""
    received_requests = []
    post_responses = (
        exchange["response"] for exchange in exchanges if exchange["method"] == "POST"
    )
    get_responses = {exchange["path"]: exchange["response"] for exchange in reversed(exchanges)}

    @Request.application
    def handle_request(request):
        received_requests.append(describe_guard_request(request))
        body = next(post_responses) if request.method == "POST" else get_responses[request.path]
        if request.path == "/revocations":
            # The signature covers the guard's random nonce, so the feed must be signed again.
            feed = normalize_value(body)
            echoed_parameters = {name: request.args[name] for name in ("nonce", "since")}
            body = sign_jwt(installation, feed["header"], feed["claims"] | echoed_parameters)
        return Response(body, content_type="application/json")

    with serve_wsgi_app(handle_request) as port:
        yield f"http://127.0.0.1:{port}", received_requests


def describe_guard_request(request):
    parameters = request.values.to_dict()
    return {
        "method": request.method,
        "path": request.path,
        "authorization": request.headers.get("Authorization"),
        "parameters": parameters | ({"nonce": WILDCARD} if "nonce" in parameters else {}),
    }


@contextmanager
def open_guarded_app(installation, issuer_url, **options):
    """Yield an MCP server behind a guard. Tool results echo the request parameters."""
    handles = Handles(SHARED_KEY, clock=lambda: installation["now"])

    @Request.application
    def call_tool(request):
        params = request.json["params"]
        result = {"received": params}
        if params["name"] == "mint_handle":
            result = {"handle": handles.mint({"cart": 7}, purpose="cart")}
        elif params["name"] == "open_handle":
            result = {"state": handles.open(params["arguments"]["handle"], purpose="cart")}
        elif params["name"] == "pay" and "requestState" not in params:
            result |= {"resultType": "input_required", "requestState": "tool state"}
            result |= {"inputRequests": {"confirm": {"method": "elicitation/create"}}}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result})
        return Response(body, content_type="application/json")

    rules = [
        Rule(tools=["pay"], approval="user"),
        Rule(tools=["refund"], approval={"group": "editors"}),
        Rule(tools=["search", "find_*"], when="name != 'find_all'", rate="5/minute"),
        Rule(tools=["*"]),
    ]
    guard = Guard(
        ISSUER,
        RESOURCE,
        Policy(rules=rules),
        internal_url=issuer_url,
        clock=lambda: installation["now"],
        **installation["guard_credentials"] | {"audit": False} | options,
    )
    with closing(guard):
        yield guard.wsgi(call_tool)


def replay_guard_requests(installation, exchanges, requests, **options):
    """Return the guard's responses to `requests`, and the requests that it sent to the issuer."""
    with (
        serve_recorded_issuer(installation, exchanges) as (issuer_url, received_requests),
        open_guarded_app(installation, issuer_url, **options) as app,
    ):
        return [send_request(app, request) for request in requests], received_requests


def collect_redis_keys(executable, installation, exchanges, request):
    port = allocate_port()
    with Process(executable, "--bind", "127.0.0.1", "--port", port, "--save", "", port=port):
        url = f"redis://127.0.0.1:{port}"
        (response,), _ = replay_guard_requests(installation, exchanges, [request], redis=url)
        assert response.status_code == 200, response.text
        with redis.Redis.from_url(url, decode_responses=True) as connection:
            return sorted(connection.keys())


@contextmanager
def open_gateway(directory, installation, exchanges):
    """Run `authz gateway`. Yield a function that posts a message with an optional session ID."""

    @Request.application
    def handle_request(request):
        received_ids = [
            request.headers.get("Mcp-Session-Id"),
            request.json["params"].get("taskId"),
        ]
        body = {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {"taskId": "task-1", "received": received_ids},
        }
        headers = {"Mcp-Session-Id": "session-1"}
        return Response(json.dumps(body), headers=headers, content_type="application/json")

    def post_message(method, params, session_id=None):
        # The gateway uses the system clock, so it needs a token that is valid now.
        now, token = int(time.time()), normalize_value(installation["access_token"])
        claims = token["claims"] | {"iat": now, "exp": now + 300}
        headers = {"Authorization": f"Bearer {sign_jwt(installation, token['header'], claims)}"}
        headers |= {"Mcp-Session-Id": session_id} if session_id else {}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http.post(f"http://127.0.0.1:{port}/mcp", json=message, headers=headers)

    with (
        serve_recorded_issuer(installation, exchanges) as (issuer_url, _),
        serve_wsgi_app(handle_request) as upstream_port,
        create_http_client() as http,
    ):
        port = allocate_port()
        options = ["--issuer", ISSUER, "--internal-url", issuer_url, "--resource", RESOURCE]
        options += ["--upstream", f"http://127.0.0.1:{upstream_port}"]
        with start_gateway(port, *options, cwd=directory, env={"AUTHZ_GATEWAY_KEY": SHARED_KEY}):
            yield post_message
