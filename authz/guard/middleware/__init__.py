"""The ASGI and WSGI adapters around the request pipeline."""
