// Runs oidc-provider as an upstream identity provider. Usage: node upstream_provider.mjs PORT SETTINGS_FILE
// SETTINGS_FILE is JSON with the keys `client` and `accounts`, and is reloaded for each account lookup.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, settingsPath] = process.argv.slice(2);
const readSettings = () => JSON.parse(readFileSync(settingsPath, "utf8"));

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [readSettings().client],
  claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
  // The built-in interaction pages load a font from another host.
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  findAccount(_context, sub) {
    const claims = readSettings().accounts[sub];
    return claims ? { accountId: sub, claims: () => ({ sub, ...claims }) } : undefined;
  },
});

async function handleInteraction(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><input name="login"><button>Sign in</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("login");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = accountId
    ? { login: { accountId }, consent: { grantId: await grant.save() } }
    : { error: "access_denied" };
  return provider.interactionFinished(request, response, result);
}

const handleProviderRequest = provider.callback();
createServer((request, response) =>
  (request.url.startsWith("/interaction/") ? handleInteraction : handleProviderRequest)(request, response),
).listen(port, "127.0.0.1");
