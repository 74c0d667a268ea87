// The TypeScript SDK's client exchanges an ID-JAG for an access token, and calls `whoami` with no browser.
// Usage: CLIENT_ID=... CLIENT_SECRET=... ASSERTION=... node sdk_cross_app_access.mjs ISSUER MCP_URL
import { Client, CrossAppAccessProvider, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [issuer, url] = process.argv.slice(2);
const authProvider = new CrossAppAccessProvider({
  clientId: process.env.CLIENT_ID,
  clientSecret: process.env.CLIENT_SECRET,
  expectedIssuer: issuer,
  assertion: async () => process.env.ASSERTION,
});
const client = new Client({ name: "agent", version: "1.0.0" }, { versionNegotiation: { mode: "auto" } });
await client.connect(new StreamableHTTPClientTransport(new URL(url), { authProvider }));
const result = await client.callTool({ name: "whoami" });
console.log(JSON.stringify(result.content[0].text));
await client.close();
