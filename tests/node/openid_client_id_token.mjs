// Runs openid-client as a relying party.
// Prints the authorization URL, reads the callback URL from stdin, and prints the validated claims.
// Usage: node openid_client_id_token.mjs ISSUER CLIENT_ID REDIRECT_URI RESOURCE [USE_DPOP]
import { createInterface } from "node:readline/promises";
import * as oauth from "openid-client";
import { discoverIssuer, createAuthorizationRequest } from "./relying_party.mjs";

const [issuer, clientId, redirect_uri, resource, useDpop] = process.argv.slice(2);
const config = await discoverIssuer(issuer, clientId, oauth.None(), "oidc");
oauth.enableNonRepudiationChecks(config);
const dpopOptions = useDpop ? { DPoP: oauth.getDPoPHandle(config, await oauth.randomDPoPKeyPair()) } : {};
const { parameters, checks } = await createAuthorizationRequest(redirect_uri);
Object.assign(checks, { expectedNonce: oauth.randomNonce(), maxAge: 300 });
const url = oauth.buildAuthorizationUrl(config, {
  ...parameters,
  resource,
  scope: "openid profile email",
  nonce: checks.expectedNonce,
  max_age: checks.maxAge,
});
console.log(url.href);

const stdinReader = createInterface({ input: process.stdin });
const callbackUrl = new URL(await stdinReader.question(""));
stdinReader.close();

const tokens = await oauth.authorizationCodeGrant(config, callbackUrl, checks, undefined, dpopOptions);
const claims = tokens.claims();
const refreshedTokens = await oauth.refreshTokenGrant(config, tokens.refresh_token, undefined, dpopOptions);
const userinfo = await oauth.fetchUserInfo(config, refreshedTokens.access_token, claims.sub, dpopOptions);
console.log(JSON.stringify({ claims, refreshedClaims: refreshedTokens.claims(), userinfo, type: tokens.token_type }));
