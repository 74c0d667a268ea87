// A loopback redirect server. The test reads the authorization URL from stdout and acts as the user.
import { once } from "node:events";
import { createServer } from "node:http";

export async function startCallbackServer() {
  const server = createServer((_, response) => response.end()).listen(0, "127.0.0.1");
  await once(server, "listening");
  server.unref();
  const redirectUri = `http://127.0.0.1:${server.address().port}/callback`;
  const callbackUrl = once(server, "request").then(([request]) => new URL(request.url, redirectUri));
  return {
    redirectUri,
    printAuthorizationUrl(url) {
      server.ref();
      console.log(`Visit ${url}`);
    },
    callbackUrl,
  };
}

export function printResultAndExit(result) {
  process.stdout.write(`Result ${JSON.stringify(result)}\n`, () => process.exit(0));
}
