"""One `[[virtual_servers]]` table: its guard, and the application that the guard protects."""

import asyncio
import time
from collections.abc import Sequence

from authz.common.text import format_suggestion
from authz.errors import ConfigurationError
from authz.gateway.guards import GuardFactory, list_card_paths
from authz.gateway.inventory.reporter import StateReporter
from authz.gateway.inventory.virtual import merge_member_reports
from authz.gateway.settings import GatewaySettings, VirtualServerSettings
from authz.gateway.upstream import NOT_FOUND_RESPONSE, GuardedUpstream
from authz.gateway.virtual.app import VirtualApp
from authz.gateway.virtual.directory import MemberDirectory
from authz.gateway.virtual.members import Member
from authz.gateway.virtual.names import validate_prefixes
from authz.guard.issuer.back_channel import Backchannel
from authz.guard.mcp.errors import HttpResponse
from authz.guard.middleware.asgi_scope import AsgiScope
from authz.protocol.inventory import ServerReport
from authz.protocol.urls import get_origin


class VirtualServer:
    """Has no members until `set_members`, so that it keeps its sessions when they change."""

    def __init__(
        self,
        settings: GatewaySettings,
        virtual_settings: VirtualServerSettings,
        guard_factory: GuardFactory,
    ) -> None:
        self.settings = virtual_settings
        self.guard, signing_key = guard_factory.create_guard(settings, virtual_settings)
        self.guard.pipeline.is_virtual = True
        # The member's guard records the span of a forwarded request.
        self.guard.pipeline.tracer = None
        self._virtual_app = VirtualApp(self.guard.pipeline, signing_key)
        self.app = self.guard.asgi(self._virtual_app)
        self.card_paths = list_card_paths(self.guard)
        # The longest `timeout` of a member.
        self.drain_timeout = 0.0
        # A virtual server cannot be a member.
        self.member_request_count = 0
        backchannel = self.guard.backchannel if virtual_settings.report_activity else None
        self._reporter = StateReporter(self.guard.resource, backchannel, self._build_report)

    def set_members(self, upstreams: Sequence[GuardedUpstream]) -> None:
        """Replace the members, on the event loop if it runs. Unchanged members keep their lists."""
        members = {member.upstream: member for member in self._virtual_app.directory.members}
        if list(members) != list(upstreams):
            directory = MemberDirectory(
                [members.get(item) or Member(item) for item in upstreams],
                self.select_backchannel(upstreams),
            )
            self._virtual_app.replace_directory(directory)
            self.drain_timeout = max((item.settings.timeout for item in upstreams), default=0)

    def select_backchannel(self, upstreams: Sequence[GuardedUpstream]) -> Backchannel | None:
        """Return the client that a member on another origin needs, or None if there is none.

        Raise `ConfigurationError` if the gateway lacks the client credentials.
        """
        origin = get_origin(self.guard.resource)
        urls = [url for item in upstreams if get_origin(url := item.guard.resource) != origin]
        if urls and self.guard.backchannel is None:
            raise ConfigurationError(
                f"The member {urls[0]} is on another origin, which requires client credentials. "
                "Run `authz clients create` with --for-resource for this URL and for each member, "
                "and set AUTHZ_CLIENT_ID and AUTHZ_CLIENT_SECRET to the printed values."
            )
        return self.guard.backchannel if urls else None

    def start(self) -> None:
        for observer in self.guard.observers:
            observer.start()
        self._reporter.start()

    def _build_report(self) -> ServerReport:
        members = self._virtual_app.directory.members
        reports = [member.upstream.monitor.tracker.build_report() for member in members]
        return merge_member_reports(self.guard.resource, reports)

    async def close(self, deadline: float) -> None:
        self._virtual_app.close()
        await self._reporter.close()
        await asyncio.to_thread(self.guard.close, deadline - time.monotonic())

    async def build_card_response(self, scope: AsgiScope) -> HttpResponse:
        return NOT_FOUND_RESPONSE


def select_members(
    names: Sequence[str], upstreams: Sequence[GuardedUpstream]
) -> list[GuardedUpstream]:
    """Return the server with each of `names`. Raise `ConfigurationError` if a name is invalid."""
    validate_prefixes(names)
    members = []
    for name in names:
        matches = [upstream for upstream in upstreams if upstream.settings.name == name]
        if len(matches) != 1:
            known_names = [item.settings.name for item in upstreams if item.settings.name]
            hint = "" if matches else format_suggestion(name, known_names)
            raise ConfigurationError(
                f"servers contains {name!r}, but {len(matches)} [[servers]] tables have that name."
                + (hint or f' Set name = "{name}" in exactly one.')
            )
        members += matches
    return members
