// An MCP server on the TypeScript SDK with no OAuth code. Usage: node plain_notes.mjs PORT
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import * as z from "zod";

const buildTextResult = (text) => ({ content: [{ type: "text", text }] });

function createNotesServer({ requestInfo }) {
  const server = new McpServer({ name: "notes", version: "1.0.0" });
  const noteToolConfig = { inputSchema: z.object({ note_id: z.string() }) };
  server.registerTool("whoami", {}, () => {
    const { headers } = requestInfo;
    return buildTextResult(`${headers.get("x-authz-username")}, token ${headers.get("authorization")}`);
  });
  server.registerTool("add_note", noteToolConfig, ({ note_id }) => buildTextResult(`Added ${note_id}.`));
  server.registerTool("delete_note", noteToolConfig, ({ note_id }) => {
    console.log(`deleted ${note_id}`);
    return buildTextResult(`Deleted ${note_id}.`);
  });
  server.registerTool("purge", {}, () => buildTextResult("Purged."));
  return server;
}

createServer(toNodeHandler(createMcpHandler(createNotesServer))).listen(Number(process.argv[2]), "127.0.0.1");
