// Helpers for the scripts that use openid-client.
import * as oauth from "openid-client";

export const discoverIssuer = (issuer, clientId, clientAuthentication, algorithm = "oauth2") =>
  oauth.discovery(new URL(issuer), clientId, undefined, clientAuthentication, {
    algorithm,
    execute: [oauth.allowInsecureRequests],
  });

// Returns the parameters of an authorization request and the checks for the authorization response.
export async function createAuthorizationRequest(redirect_uri) {
  const checks = { pkceCodeVerifier: oauth.randomPKCECodeVerifier(), expectedState: oauth.randomState() };
  const parameters = {
    redirect_uri,
    state: checks.expectedState,
    code_challenge: await oauth.calculatePKCECodeChallenge(checks.pkceCodeVerifier),
    code_challenge_method: "S256",
  };
  return { parameters, checks };
}
