// A TypeScript SDK server with one session per client. Its tool logs each run to a file.
// Usage: node counter_server.js PORT LOG
import { randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";
import { createServer } from "node:http";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";

const [port, logPath] = process.argv.slice(2);
const transports = new Map();

async function createTransport() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => transports.set(id, transport),
  });
  const server = new McpServer({ name: "counter", version: "1" });
  server.registerTool("commit", {}, () => {
    appendFileSync(logPath, "run\n");
    return { content: [{ type: "text", text: "done" }] };
  });
  await server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const transport = transports.get(request.headers["mcp-session-id"]) ?? (await createTransport());
  await transport.handleRequest(request, response);
}).listen(Number(port), "127.0.0.1");
