"""OpenID Connect, for clients that request the `openid` scope."""
