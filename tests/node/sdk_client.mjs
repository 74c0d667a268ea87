// Signs in with the TypeScript SDK, calls a tool, and calls it again after a token refresh.
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import { printResultAndExit, startCallbackServer } from "./loopback.mjs";

const [serverUrl, clientMetadataUrl, negotiationMode] = process.argv.slice(2);
const callbackServer = await startCallbackServer();
const storage = {};
const authProvider = {
  clientMetadataUrl,
  redirectUrl: callbackServer.redirectUri,
  clientMetadata: { client_name: "Example App", redirect_uris: [callbackServer.redirectUri] },
  redirectToAuthorization: callbackServer.printAuthorizationUrl,
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => storage[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => void (storage[name] = value);
}

const createTransport = () => new StreamableHTTPClientTransport(new URL(serverUrl), { authProvider });
const createClient = () => new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: negotiationMode } });

const unauthorizedTransport = createTransport();
await createClient()
  .connect(unauthorizedTransport)
  .catch((error) => {
    if (!(error instanceof UnauthorizedError)) throw error;
  });
await unauthorizedTransport.finishAuth((await callbackServer.callbackUrl).searchParams);

const client = createClient();
await client.connect(createTransport());
const callWhoami = async () => (await client.callTool({ name: "whoami" })).content[0].text;
const toolResults = [await callWhoami()];
const originalTokens = storage.tokens;
storage.tokens = { ...originalTokens, access_token: "expired" };
toolResults.push(await callWhoami());

printResultAndExit({
  toolResults,
  era: client.getProtocolEra(),
  refreshed: storage.tokens.refresh_token !== originalTokens.refresh_token,
});
