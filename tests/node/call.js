// Calls tools through the official TypeScript SDK, and prints the results.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, value, size] = process.argv.slice(2);
const client = new Client({ name: "typescript", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));

// A JavaScript number cannot represent 2^53 + 1 or "1.0", so send raw JSON and read text results.
const rawValue = JSON.parse(value, (_, item, { source }) =>
  typeof item === "number" ? JSON.rawJSON(source) : item,
);
const callTool = async (name, args) =>
  (await client.callTool({ name, arguments: args })).content[0].text;

const { tools } = await client.listTools();
const echoText = await callTool("real_echo", { value: rawValue });
const blob = await callTool("real_blob", { size: Number(size) });
const isComplete = blob === "x".repeat(Number(size));
console.log(JSON.stringify({ tools: tools.map((tool) => tool.name), echoed: echoText, whole: isComplete }));
await client.close();
