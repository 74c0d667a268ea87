"""Delivers the list changes and resource updates of one connection to their subscribers."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Raw

from authz.gateway.bridge.calls import Call, MessageQueue
from authz.gateway.bridge.messages import Envelope, JsonObject, encode_json, read_member
from authz.gateway.errors import build_upstream_error
from authz.gateway.message_budget import create_reservation
from authz.guard.mcp.errors import GuardError

if TYPE_CHECKING:
    from authz.gateway.bridge.connection import Connection

LIST_NAMES = "tools", "prompts", "resources"
RESOURCE_UPDATED_METHOD = "notifications/resources/updated"


class Listener:
    """One client's subscriptions on `connection`. The notifications arrive in `queue`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.queue = MessageQueue()
        # The calls share this reservation, because each of their own would count all of `queue`.
        self._reservation = create_reservation()
        self.methods: set[str] = set()
        self.uris: set[str] = set()
        # The `subscriptions/listen` calls to a stateless server, by URI. The lists have key None.
        self._calls: dict[str | None, Call] = {}
        connection.subscriptions.listeners.add(self)
        if connection.error is not None:
            self.queue.set_error(connection.error)

    async def subscribe_lists(self, names: Iterable[str]) -> JsonObject:
        """Subscribe to those lists in `names` that can change, and return them as a filter."""
        capabilities = self._connection.capabilities
        names = [name for name in names if capabilities.get(name, {}).get("listChanged")]
        self.methods = {f"notifications/{name}/list_changed" for name in names}
        notifications = {f"{name}ListChanged": True for name in names}
        if notifications and self._connection.is_stateless:
            await self._start_listen_call(None, notifications)
        return notifications

    async def subscribe_resource(self, uri: str) -> None:
        """Subscribe to `uri`. Raise `GuardError` if the server refuses."""
        if uri in self.uris:
            return
        self.uris.add(uri)
        self._connection.subscriptions.subscriber_counts[uri] += 1
        try:
            if self._connection.is_stateless:
                await self._start_listen_call(uri, {"resourceSubscriptions": [uri]})
            else:
                await self._connection.send_request("resources/subscribe", {"uri": uri})
        except BaseException:
            self.unsubscribe_resource(uri)
            raise

    def unsubscribe_resource(self, uri: str) -> None:
        if uri not in self.uris:
            return
        self.uris.remove(uri)
        connection, counts = self._connection, self._connection.subscriptions.subscriber_counts
        counts[uri] -= 1
        if not counts[uri]:
            del counts[uri]
        if call := self._calls.pop(uri, None):
            if call.reservation is self._reservation:  # `end_call` would close it.
                call.reservation = create_reservation()
            connection.end_call(call)
            if call.queue is not self.queue:  # `subscribe_resource` awaits the acknowledgment.
                call.queue.set_error(build_upstream_error("The subscription has ended."))
        elif uri not in counts:
            call = Call("resources/unsubscribe")
            with suppress(GuardError):
                connection.start_call(call, {"uri": uri}, {})
            connection.calls.pop(call.id, None)  # The response is not needed.

    def close(self) -> None:
        self._connection.subscriptions.listeners.discard(self)
        self._reservation.close()
        for uri in list(self.uris):
            self.unsubscribe_resource(uri)
        if call := self._calls.pop(None, None):
            self._connection.end_call(call)

    async def _start_listen_call(self, uri: str | None, notifications: JsonObject) -> None:
        connection = self._connection
        call = self._calls[uri] = Call("subscriptions/listen")
        connection.start_call(call, {"notifications": notifications}, connection.build_meta())
        acknowledgment = await call.queue.get_message(connection.timeout)
        if acknowledgment is None or not acknowledgment.method:
            raise build_upstream_error("The MCP server did not acknowledge subscriptions/listen.")
        call.queue.move_messages(self.queue)
        call.reservation.close()
        call.queue, call.reservation = self.queue, self._reservation


class SubscriptionTable:
    """The listeners of one connection."""

    def __init__(self) -> None:
        self.listeners: set[Listener] = set()
        # The number of listeners for each URI.
        self.subscriber_counts: Counter[str] = Counter()

    def publish_notification(self, message: Envelope) -> None:
        """Queue a notification from a server of a 2025 revision for each of its subscribers."""
        is_update = message.method == RESOURCE_UPDATED_METHOD
        uri = read_member(message.params, "uri", str) if is_update else None
        # Any other parameter could describe the call of another user.
        params = {} if uri is None else {"uri": Raw(encode_json(uri))}
        notification = Envelope(method=message.method, params=params)
        for listener in self.listeners:
            is_subscribed = uri in listener.uris or message.method in listener.methods
            if is_subscribed and not listener.queue.put_message(notification):
                listener.queue.set_error(build_overflow_error())

    def end_listeners(self, error: GuardError) -> None:
        for listener in self.listeners:
            listener.queue.set_error(error)


def build_overflow_error() -> GuardError:
    return build_upstream_error("The client reads the subscription too slowly. Subscribe again.")
