"""[tokens] and [keys]: token and grant lifetimes, and the signing key settings."""

from typing import Annotated, Literal

from pydantic import Field

from authz.common.clock import DAY, HOUR
from authz.server.settings.section import Seconds, SettingsSection

SigningAlgorithm = Literal["ES256", "RS256", "Ed25519"]


class TokenSettings(SettingsSection):
    access_ttl: Annotated[Seconds, Field(ge=1, le=DAY)] = 900
    refresh_grace: Annotated[Seconds, Field(le=HOUR)] = 120
    grant_idle_ttl: Annotated[Seconds, Field(ge=1)] = 30 * DAY
    grant_ttl: Annotated[Seconds, Field(ge=1)] = 365 * DAY


class KeySettings(SettingsSection):
    algorithm: SigningAlgorithm = "ES256"
    # A value of 0 disables automatic rotation. `authz keys rotate` still works.
    rotate_after: Seconds = 30 * DAY
