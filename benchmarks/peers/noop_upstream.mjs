// An upstream that returns constant responses, to isolate the overhead of a proxy.
// Usage: node noop_upstream.mjs PORT
import { createServer } from "node:http";

const content = [{ type: "text", text: "Added n1." }];
const resultBody = JSON.stringify({ jsonrpc: "2.0", id: 1, result: { resultType: "complete", content } });
const notification = JSON.stringify({ jsonrpc: "2.0", method: "notifications/tools/list_changed" });

createServer((request, response) => {
  request.resume().on("end", () => {
    const isListen = request.headers["mcp-method"] === "subscriptions/listen";
    if (!isListen && request.headers["mcp-name"] !== "add_streamed_note") {
      response.setHeader("Content-Type", "application/json");
      return response.end(resultBody);
    }
    response.writeHead(200, { "Content-Type": "text/event-stream" }).flushHeaders();
    if (!isListen) return setImmediate(() => response.end(`event: message\ndata: ${resultBody}\n\n`));
    const timer = setInterval(() => response.write(`data: ${notification}\n\n`), 1000);
    response.on("close", () => clearInterval(timer));
  });
}).listen({ port: Number(process.argv[2]), host: "127.0.0.1", backlog: 4096 });
