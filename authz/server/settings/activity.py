"""[activity]: the retention and the export of the activity log."""

import re
from typing import Annotated, Self
from urllib.parse import unquote

from pydantic import AfterValidator, Field, model_validator

from authz.common.environment import read_environment_secret
from authz.errors import ConfigurationError
from authz.protocol.urls import split_url
from authz.server.settings.section import NonNegativeInt, SettingsSection

DAYS_PER_MONTH = 31

_HEADER_PATTERN = re.compile(r" *([\w-]+) *= *([!-~](?:[ -~]*[!-~])?) *", re.ASCII)


def _check_otlp_url(url: str) -> str:
    if not split_url(url).path.strip("/"):
        raise ValueError("must include the path for logs, as in http://collector:4318/v1/logs")
    return url


class ActivitySettings(SettingsSection):
    # With a value of 0, only the daily totals are stored.
    retention_days: Annotated[NonNegativeInt, Field(le=36500)] = 30
    totals_retention_months: Annotated[NonNegativeInt, Field(ge=1, le=1200)] = 13
    # The size of the reports that are stored for each resource.
    max_megabytes_per_hour: Annotated[NonNegativeInt, Field(ge=1)] = 2000
    otlp_url: Annotated[str, AfterValidator(_check_otlp_url)] | None = None
    otlp_headers_env: str | None = None

    @model_validator(mode="after")
    def _check_totals_retention(self) -> Self:
        if self.retention_days > self.totals_retention_months * DAYS_PER_MONTH:
            raise ValueError(
                f"has retention_days = {self.retention_days}, which is longer than "
                f"totals_retention_months = {self.totals_retention_months}. "
                "Increase totals_retention_months."
            )
        return self

    @model_validator(mode="after")
    def _check_otlp_headers(self) -> Self:
        if self.otlp_headers_env is None:
            return self
        if not re.fullmatch(r"[A-Za-z_]\w*", self.otlp_headers_env, re.ASCII):
            raise ValueError(
                "needs the name of an environment variable in otlp_headers_env, not its value."
            )
        if self.otlp_url is None:
            raise ValueError("has otlp_headers_env without otlp_url. Set otlp_url.")
        return self

    def read_otlp_headers(self) -> dict[str, str]:
        """Return the headers in `otlp_headers_env`, in the format of OTEL_EXPORTER_OTLP_HEADERS.

        Raise `ConfigurationError` if the variable is unset or malformed.
        """
        if self.otlp_headers_env is None:
            return {}
        headers = {}
        for item in (read_environment_secret(self.otlp_headers_env) or "").split(","):
            if not (match := _HEADER_PATTERN.fullmatch(unquote(item))):
                raise ConfigurationError(
                    f"activity.otlp_headers_env: set the variable {self.otlp_headers_env} to "
                    "NAME=VALUE pairs of ASCII text, separated by commas."
                )
            headers[match[1].lower()] = match[2]
        return headers
