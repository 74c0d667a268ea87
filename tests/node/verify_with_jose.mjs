// Verifies each token on standard input against a published JWKS, and prints the token's kid.
import { createInterface } from "node:readline";
import { createRemoteJWKSet, jwtVerify } from "jose";

const [jwksUri, issuer, audience] = process.argv.slice(2);
// The test simulates months of key rotation in seconds, so the JWKS refetch cooldown is disabled.
const keys = createRemoteJWKSet(new URL(jwksUri), { cooldownDuration: 0, timeoutDuration: 60000 });

for await (const token of createInterface({ input: process.stdin })) {
  try {
    const { protectedHeader } = await jwtVerify(token, keys, { issuer, audience, typ: "at+jwt" });
    console.log(protectedHeader.kid);
  } catch (error) {
    console.log(`rejected: ${error}`);
  }
}
