"""Operator actions on clients."""

from authz.common.clock import DAY

# The number of seconds for which a replaced client secret stays valid. The constant is defined here
# so that the CLI can read it without importing `registration`, which imports Authlib.
DEFAULT_SECRET_OVERLAP = DAY
