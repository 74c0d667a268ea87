"""A stateless app behind a guard. Arguments: asgi|wsgi ISSUER RESOURCE POLICY PORT."""

import sys

import uvicorn
from werkzeug.serving import run_simple

from authz.guard import Guard

RESULT_BODY = b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}'


async def asgi_app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": RESULT_BODY})


def wsgi_app(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [RESULT_BODY]


if __name__ == "__main__":
    interface, issuer, resource, policy_path, port = sys.argv[1:]
    guard = Guard(issuer, resource, policy_path)
    if interface == "asgi":
        uvicorn.run(guard.asgi(asgi_app), port=int(port), lifespan="off", log_level="warning")
    else:
        run_simple("127.0.0.1", int(port), guard.wsgi(wsgi_app), threaded=True)
