// openid-client gets a DPoP-bound token by the device grant or by PAR, refreshes it and uses it.
// Prints the URL for the user to open and, with PAR, reads the callback URL from stdin.
// Usage: node openid_client_with_dpop.mjs device|par ISSUER MCP_URL CLIENT_ID REDIRECT_URI
import { createInterface } from "node:readline/promises";
import * as oauth from "openid-client";
import { discoverIssuer, createAuthorizationRequest } from "./relying_party.mjs";

const [flow, issuer, resource, clientId, redirect_uri] = process.argv.slice(2);
const config = await discoverIssuer(issuer, clientId, oauth.None());
const dpopOptions = { DPoP: oauth.getDPoPHandle(config, await oauth.randomDPoPKeyPair()) };
const accessParameters = { resource, scope: "notes:write" };

async function runDeviceFlow() {
  const deviceAuthorization = await oauth.initiateDeviceAuthorization(config, accessParameters);
  console.log(deviceAuthorization.verification_uri_complete);
  return oauth.pollDeviceAuthorizationGrant(config, deviceAuthorization, undefined, dpopOptions);
}

async function runParFlow() {
  const { parameters, checks } = await createAuthorizationRequest(redirect_uri);
  console.log((await oauth.buildAuthorizationUrlWithPAR(config, { ...parameters, ...accessParameters }, dpopOptions)).href);
  for await (const callbackUrl of createInterface({ input: process.stdin })) {
    return oauth.authorizationCodeGrant(config, new URL(callbackUrl), checks, undefined, dpopOptions);
  }
}

const initialTokens = await (flow === "device" ? runDeviceFlow() : runParFlow());
const refreshedTokens = await oauth.refreshTokenGrant(config, initialTokens.refresh_token, undefined, dpopOptions);
const toolCall = { jsonrpc: "2.0", id: 1, method: "tools/call", params: { name: "whoami" } };
const headers = new Headers({ "Content-Type": "application/json", Accept: "application/json, text/event-stream" });
const response = await oauth.fetchProtectedResource(
  config, refreshedTokens.access_token, new URL(resource), "POST", JSON.stringify(toolCall), headers, dpopOptions,
);
console.log(JSON.stringify({ tokenTypes: [initialTokens.token_type, refreshedTokens.token_type], body: await response.text() }));
