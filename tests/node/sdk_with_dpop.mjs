// The TypeScript SDK's client calls `whoami` with DPoP. The script then resends the call with altered headers.
// Usage: CLIENT_ID=... CLIENT_SECRET=... node sdk_with_dpop.mjs ISSUER MCP_URL
import {
  Client,
  ClientCredentialsProvider,
  DpopSession,
  StreamableHTTPClientTransport,
} from "@modelcontextprotocol/client";

const [issuer, url] = process.argv.slice(2);
const dpopSession = await DpopSession.create();
const authProvider = new ClientCredentialsProvider({
  clientId: process.env.CLIENT_ID,
  clientSecret: process.env.CLIENT_SECRET,
  expectedIssuer: issuer,
});
authProvider.dpop = () => dpopSession;

let lastToolCall;
function fetchAndRecord(input, init) {
  if (init?.body?.includes?.("tools/call")) lastToolCall = init;
  return fetch(input, init);
}
const client = new Client({ name: "agent", version: "1.0.0" }, { versionNegotiation: { mode: "auto" } });
await client.connect(new StreamableHTTPClientTransport(new URL(url), { authProvider, fetch: fetchAndRecord }));
const result = await client.callTool({ name: "whoami" });
await client.close();

const { access_token: accessToken, token_type: tokenType } = authProvider.tokens();
const buildProofWithKey = (key) =>
  key.buildProof({ htm: "POST", htu: url, accessToken, nonce: dpopSession.nonceFor(url) });

async function resendToolCall(headerOverrides) {
  const headers = new Headers(lastToolCall.headers);
  for (const [name, value] of Object.entries(headerOverrides)) {
    value === null ? headers.delete(name) : headers.set(name, value);
  }
  const response = await fetch(url, { method: "POST", headers, body: lastToolCall.body });
  return response.ok ? "accepted" : `${response.status} ${(await response.json()).error}`;
}

console.log(
  JSON.stringify({
    toolResult: result.content[0].text,
    tokenType,
    replayed: await resendToolCall({}),
    noProof: await resendToolCall({ DPoP: null }),
    asBearer: await resendToolCall({ DPoP: null, Authorization: `Bearer ${accessToken}` }),
    otherKey: await resendToolCall({ DPoP: await buildProofWithKey(await DpopSession.create()) }),
    newProof: await resendToolCall({ DPoP: await buildProofWithKey(dpopSession) }),
  }),
);
