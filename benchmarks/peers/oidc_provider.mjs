// npm oidc-provider in its fastest configuration: in-memory storage, ES256 access tokens,
// no ID tokens and no logging.
// Usage: node oidc_provider.mjs PORT RESOURCE REDIRECT_URI
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "../../tests/node/node_modules/oidc-provider/lib/index.js";

const [port, resource, redirectUri] = process.argv.slice(2);
const scope = "notes:read";

// The built-in store keeps only 1,000 entries, and scans a grant's list of tokens.
const rows = new Map();
class Adapter {
  constructor(kind) { this.kind = kind; }
  async upsert(id, payload) {
    rows.set(this.kind + id, payload);
    if (this.kind === "Session") rows.set("uid" + payload.uid, payload);
  }
  async find(id) { return rows.get(this.kind + id); }
  async findByUid(uid) { return rows.get("uid" + uid); }
  async consume(id) { rows.get(this.kind + id).consumed = Math.floor(Date.now() / 1000); }
  async destroy(id) { rows.delete(this.kind + id); }
  async revokeByGrantId() {}
}

const signingJwk = generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey.export({ format: "jwk" });
const provider = new Provider(`http://127.0.0.1:${port}`, {
  adapter: Adapter,
  jwks: { keys: [signingJwk] },
  cookies: { keys: ["benchmark"] },
  clientDefaults: { id_token_signed_response_alg: "ES256" },
  clients: [
    { client_id: "machine", client_secret: "secret", grant_types: ["client_credentials"], response_types: [] },
    {
      client_id: "app",
      token_endpoint_auth_method: "none",
      grant_types: ["authorization_code", "refresh_token"],
      redirect_uris: [redirectUri],
    },
  ],
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  issueRefreshToken: () => true,
  expiresWithSession: () => false,
  rotateRefreshToken: true,
  ttl: { AccessToken: 900, ClientCredentials: 900, RefreshToken: 86400, Grant: 86400, Session: 86400, Interaction: 600 },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      useGrantedResource: () => true,
      getResourceServerInfo: () => ({ scope, accessTokenFormat: "jwt", jwt: { sign: { alg: "ES256" } } }),
    },
  },
});

function createGrant() {
  const grant = new provider.Grant({ accountId: "alice", clientId: "app" });
  grant.addResourceScope(resource, scope);
  return grant.save();
}

async function createRefreshTokens(tokenCount) {
  // Delete the tokens and codes of earlier rounds, which would slow down garbage collection.
  for (const rowKey of rows.keys()) if (/^(RefreshToken|AuthorizationCode)/.test(rowKey)) rows.delete(rowKey);
  const client = await provider.Client.find("app");
  const tokens = [];
  while (tokens.length < tokenCount) {
    const payload = { client, accountId: "alice", grantId: await createGrant(), gty: "authorization_code", scope, resource };
    tokens.push(await new provider.RefreshToken(payload).save());
  }
  return tokens;
}

const handleRequest = provider.callback();
createServer(async (request, response) => {
  if (request.url.startsWith("/interaction/")) {
    const result = { login: { accountId: "alice" }, consent: { grantId: await createGrant() } };
    await provider.interactionFinished(request, response, result);
  } else if (request.url.startsWith("/seed/")) {
    response.end(JSON.stringify(await createRefreshTokens(Number(request.url.slice(6)))));
  } else {
    handleRequest(request, response);
  }
}).listen(port, "127.0.0.1");
