// Obtains, refreshes and revokes tokens with private_key_jwt, then requests machine tokens with a client secret.
import { importJWK } from "jose";
import * as oauth from "openid-client";
import { printResultAndExit, startCallbackServer } from "./loopback.mjs";
import { discoverIssuer, createAuthorizationRequest } from "./relying_party.mjs";

const { issuer, resource, clientId, jwk, machine: machineCredentials } = JSON.parse(process.argv[2]);
const config = await discoverIssuer(issuer, clientId, oauth.PrivateKeyJwt(await importJWK(jwk, "ES256")));
const callbackServer = await startCallbackServer();
const { parameters, checks } = await createAuthorizationRequest(callbackServer.redirectUri);
callbackServer.printAuthorizationUrl(oauth.buildAuthorizationUrl(config, { ...parameters, resource }));
const initialTokens = await oauth.authorizationCodeGrant(config, await callbackServer.callbackUrl, checks, { resource });
const refreshedTokens = await oauth.refreshTokenGrant(config, initialTokens.refresh_token);
await oauth.tokenRevocation(config, refreshedTokens.refresh_token);
const errorAfterRevocation = await oauth.refreshTokenGrant(config, refreshedTokens.refresh_token).catch((error) => error.error);

const machineScopes = [];
for (const authMethod of [oauth.ClientSecretBasic, oauth.ClientSecretPost]) {
  const machineConfig = await discoverIssuer(issuer, machineCredentials.id, authMethod(machineCredentials.secret));
  machineScopes.push((await oauth.clientCredentialsGrant(machineConfig, { resource })).scope);
}

printResultAndExit({ scope: refreshedTokens.scope, afterRevocation: errorAfterRevocation, machineScopes });
