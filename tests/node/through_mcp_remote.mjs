// Calls a tool through mcp-remote, as a client that supports only the stdio transport does.
import { fileURLToPath } from "node:url";
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { printResultAndExit } from "./loopback.mjs";

const proxyPath = fileURLToPath(new URL("node_modules/mcp-remote/dist/proxy.js", import.meta.url));
const args = [proxyPath, ...process.argv.slice(2)];
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command: process.execPath, args, env: process.env }));
const result = await client.callTool({ name: process.env.TOOL_NAME ?? "whoami" });
await client.close();

printResultAndExit(result.content[0].text);
