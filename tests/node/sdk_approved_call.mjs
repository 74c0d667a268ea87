// The TypeScript SDK's client calls `delete_note` once, and accepts every URL elicitation.
// Usage: TOKEN=... node sdk_approved_call.mjs MCP_URL NOTE_ID
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, note_id] = process.argv.slice(2);
const client = new Client(
  { name: "deleter", version: "1.0.0" },
  { capabilities: { elicitation: { url: {} } }, versionNegotiation: { mode: "auto" } },
);
client.setRequestHandler("elicitation/create", ({ params }) => {
  console.log(`open ${params.url}`);
  return { action: "accept" };
});
const requestInit = { headers: { Authorization: `Bearer ${process.env.TOKEN}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
const result = await client.callTool({ name: "delete_note", arguments: { note_id } });
console.log(result.content[0].text);
await client.close();
