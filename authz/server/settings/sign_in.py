"""[sign_in]: authentication of local users, and the lifetimes of sessions and setup links."""

from typing import Annotated, Literal

from pydantic import Field

from authz.common.clock import DAY, HOUR, MINUTE
from authz.server.settings.section import CaseInsensitive, Seconds, SettingsSection


class SignInSettings(SettingsSection):
    # If false, local accounts cannot sign in by any method, including passkeys.
    passwords: bool = True
    # The local accounts that must have a passkey or an authenticator app.
    second_factor: Annotated[Literal["optional", "admins", "required"], CaseInsensitive] = (
        "optional"
    )
    session_ttl: Annotated[Seconds, Field(ge=MINUTE)] = 12 * HOUR
    link_ttl: Annotated[Seconds, Field(ge=MINUTE)] = DAY
