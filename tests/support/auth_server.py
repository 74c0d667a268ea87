"""An authorization server for tests, run in a thread with an adjustable clock or as a process."""

import json
import sys
from contextlib import ExitStack
from functools import cached_property

import tomli_w
from click.testing import CliRunner
from jinja2 import BytecodeCache

from authz.cli import main
from authz.protocol.urls import build_well_known_url
from authz.server.app.application import create_app
from authz.server.container import open_container
from authz.server.keys.master import generate_master_key
from authz.server.settings import load_settings
from authz.server.store.database import get_sqlite_path
from tests.support.clock import AdjustableClock
from tests.support.databases import build_sqlite_template
from tests.support.event_loop import serve_with_production_adapter
from tests.support.http import create_http_client
from tests.support.loopback import serve_wsgi_app
from tests.support.processes import Process, allocate_port

NOTES_RESOURCE = "https://notes.example/mcp"
FILES_RESOURCE = "https://files.example/mcp"

APP_CLIENT_ID = "https://app.example/client.json"
APP_REDIRECT_URI = "https://app.example/callback"
LOOPBACK_REDIRECT_URI = "http://127.0.0.1:4567/callback"
SDK_REDIRECT_URI = "http://127.0.0.1/cimd/callback"


def build_notes_resource(url=NOTES_RESOURCE):
    return {
        "url": url,
        "name": "Notes",
        "default_scopes": ["notes:read"],
        "scopes": {
            "notes:read": {"description": "Read your notes"},
            "notes:write": {"description": "Change your notes", "implies": ["notes:read"]},
            "notes:admin": {
                "description": "Manage everyone's notes",
                "implies": ["notes:write"],
                "groups": ["editors"],
            },
        },
    }


def build_files_resource(url=FILES_RESOURCE):
    scopes = {"files:read": {"description": "Read your files"}}
    return {"url": url, "name": "Files", "default_scopes": ["files:read"], "scopes": scopes}


def build_client_document(client_id=APP_CLIENT_ID, **fields):
    return {
        "client_id": client_id,
        "client_name": "Example App",
        "redirect_uris": [APP_REDIRECT_URI, "http://127.0.0.1/callback", SDK_REDIRECT_URI],
        "grant_types": ["authorization_code", "refresh_token"],
        "token_endpoint_auth_method": "none",
    } | fields


class _InMemoryBytecodeCache(BytecodeCache):
    """A template cache shared by all servers, because compilation dominates test duration."""

    def __init__(self):
        self._bytecode = {}

    def load_bytecode(self, bucket):
        bucket.code = self._bytecode.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket):
        self._bytecode[bucket.key, bucket.checksum] = bucket.code


_TEMPLATE_CACHE = _InMemoryBytecodeCache()


def _copy_sqlite_template_if_missing(database_url):
    """Skip the creation of the schema. The server still initializes the installation."""
    if (path := get_sqlite_path(database_url)) and not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(build_sqlite_template())


class AuthServer:
    """A server installation in `directory`, with the metadata document of APP_CLIENT_ID pinned.

    `path` is the path of the issuer URL, and `settings` are top-level keys of authz.toml.
    """

    def __init__(self, directory, *, path="", **settings):
        self.directory, self.port, self.clock = directory, allocate_port(), AdjustableClock()
        self.config_path = directory / "authz.toml"
        self.app = None
        self._cleanup = ExitStack()
        (directory / "metadata").mkdir(parents=True)
        (directory / "keys").mkdir()
        (directory / "keys" / "master.key").write_text(generate_master_key())
        self.settings = {
            "issuer": f"http://127.0.0.1:{self.port}{path}",
            "resources": [build_notes_resource(), build_files_resource()],
        }
        self.pin_document(build_client_document())
        self.update_settings(**settings)
        self.http = self._cleanup.enter_context(create_http_client())

    @property
    def issuer(self):
        return self.settings["issuer"]

    def update_settings(self, **settings):
        """Replace top-level keys of authz.toml, and restart the in-process app if there is one."""
        self.settings |= settings
        self.config_path.write_text(tomli_w.dumps(self.settings))
        self.__dict__.pop("metadata", None)
        if self.app is not None:
            self.restart()

    def pin_document(self, document):
        file_stem = "".join(char if char.isalnum() else "-" for char in document["client_id"])
        (self.directory / "metadata" / f"{file_stem}.json").write_text(json.dumps(document))
        if self.app is not None:
            self.restart()

    def restart(self):
        settings = load_settings(self.config_path, {})
        _copy_sqlite_template_if_missing(settings.database.get_secret_value())
        self.app = create_app(
            settings,
            clock=self.clock,
            monotonic_clock=self.clock.get_monotonic_time,
            allowed_loopback_address="127.0.0.1",
        )
        self.app.flask_app.jinja_env.bytecode_cache = _TEMPLATE_CACHE
        self.container = self.app.container
        self._cleanup.callback(self.container.db.close)

    def start(self):
        """Serve from a thread of the test process, using `self.clock`. Return `self`."""
        self.restart()
        self._cleanup.enter_context(serve_with_production_adapter(self._handle_request, self.port))
        return self

    def start_wsgi(self):
        """Like `start`, but serve `self.app` with a threaded WSGI server, as a host would."""
        self.restart()
        self._cleanup.enter_context(serve_wsgi_app(lambda *args: self.app(*args), self.port))
        return self

    def _handle_request(self, environ):
        return self.app.handle_request(environ)

    def start_process(self, *arguments, port=None, env=None):
        """Run `authz serve` and return the Process. Each call starts an additional replica."""
        port = port or self.port
        command = sys.executable, "-m", "authz", "serve", "--port", port, *arguments
        process = Process(*command, port=port, cwd=self.directory, env=env)
        self._cleanup.enter_context(process)
        url = f"http://127.0.0.1:{port}/"
        process.wait_until(lambda: self.http.get(url) is not None)
        return process

    @cached_property
    def container(self):
        """The dependency container for test setup and assertions, also after `start_process`."""
        container = open_container(
            load_settings(self.config_path, {}),
            clock=self.clock,
            monotonic_clock=self.clock.get_monotonic_time,
        )
        self._cleanup.callback(container.db.close)
        return container

    @cached_property
    def metadata(self):
        return self.http.get(build_well_known_url(self.issuer, "oauth-authorization-server")).json()

    def invoke_cli(self, *arguments, input=None, env=None):
        """Run a CLI command in process, using the system clock, and return click's Result."""
        arguments = ["--config", str(self.config_path), *map(str, arguments)]
        return CliRunner().invoke(main, arguments, input=input, env=env, catch_exceptions=False)

    def run_cli(self, *arguments, **options):
        """Run a CLI command, assert success, and return stdout, parsed if --json is passed."""
        result = self.invoke_cli(*arguments, **options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    def close(self):
        self._cleanup.close()
