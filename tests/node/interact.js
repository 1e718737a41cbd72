// Lists and calls tools as a client with every input capability, and prints the results.
// Arguments: a URL or a JSON command line, the calls as JSON, a root's URI, and an API key.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import {
  CreateMessageRequestSchema,
  ElicitRequestSchema,
  ListRootsRequestSchema,
} from "@modelcontextprotocol/sdk/types.js";

const [target, calls, rootUri, apiKey] = process.argv.slice(2);
const capabilities = { elicitation: { form: {}, url: {} }, sampling: {}, roots: {} };
const client = new Client({ name: "typescript", version: "1" }, { capabilities });

client.setRequestHandler(ElicitRequestSchema, ({ params }) => {
  if (params.mode === "url") return { action: "accept" };
  const isClarification = "interpretation" in params.requestedSchema.properties;
  const content = isClarification ? { interpretation: "snake" } : { name: "Rosalind" };
  return { action: "accept", content };
});
client.setRequestHandler(CreateMessageRequestSchema, ({ params }) => ({
  role: "assistant",
  model: "test",
  content: { type: "text", text: params.messages[0].content.text.toUpperCase() },
}));
client.setRequestHandler(ListRootsRequestSchema, () => ({ roots: [{ uri: rootUri }] }));

function createTransport() {
  if (URL.canParse(target)) {
    const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
    return new StreamableHTTPClientTransport(new URL(target), { requestInit: { headers } });
  }
  const [command, ...args] = JSON.parse(target);
  return new StdioClientTransport({ command, args });
}

await client.connect(createTransport());
const { tools } = await client.listTools();
const texts = [];
for (const [name, args] of JSON.parse(calls)) {
  const { content } = await client.callTool({ name, arguments: args });
  texts.push(content.map((block) => block.text).join("\n"));
}
console.log(JSON.stringify({ tools, texts }));
await client.close();
