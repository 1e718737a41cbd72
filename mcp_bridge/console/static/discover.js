import { getJson, sendRequest, baseUrl } from "./api.js";
import { setChildren, h } from "./dom.js";
import {
  buildRoute, renderBadge, renderCard, renderEmptyState, renderError, renderHeading, renderSnippet,
} from "./components.js";
import { renderParameterTable, renderRawSchema } from "./schema.js";
import { createCallAction, renderCallForm } from "./call-form.js";

export const buildDiscoverUrl = (id) => `${baseUrl}/discover/${id}`;

export async function showDiscoverPage(page) {
  await (page.params[0] ? showToolPage(page) : showListPage(page));
}

async function showListPage({ view, user, signal }) {
  const tools = await getJson("published", {}, signal);
  const cards = tools.map(({ id, name, summary, status, mesh_name: meshName }) =>
    h("a", { class: "card stack", href: buildRoute("discover", id) },
      h("div", { class: "row" }, h("h2", {}, name), renderBadge(status)),
      h("p", { class: "muted" }, summary),
      h("span", { class: "name muted small" }, meshName)));
  const hint = user.role === "admin"
    ? h("p", {}, "Test and publish a tool under ", h("a", { href: buildRoute("computers") }, "My Computers"), ".")
    : "Tools that this API key can call appear here once an admin publishes them.";
  setChildren(view,
    renderHeading("Discover", "Published tools. Each passed a live test."),
    cards.length ? h("div", { class: "grid" }, cards) : renderCard("", renderEmptyState("Nothing is published yet", hint)));
}

/** Requires no sign-in, like the public endpoint that it fetches. */
async function showToolPage({ view, params: [id], user, signal }) {
  const tool = await sendRequest(`${baseUrl}/expert-sessions/public/${encodeURIComponent(id)}`, { signal, token: null });
  const schema = tool.input_schema;
  const date = new Date(tool.published_at * 1000).toLocaleDateString("en", { dateStyle: "long" });
  const isSuspended = tool.status === "suspended";
  setChildren(view,
    user && h("a", { class: "small", href: buildRoute("discover") }, "← Discover"),
    renderHeading(tool.name, [`Tested and published on ${date} `, renderBadge(tool.status)]),
    h("div", { class: "aside" },
      h("section", { class: "card stack" },
        isSuspended && renderError("Its provider has changed this tool. Calls are rejected until it is published again."),
        tool.description && h("p", { class: "prose" }, tool.description),
        (!user || isSuspended) && renderParameterTable(schema),
        renderRawSchema(schema),
        user && !isSuspended && renderCallForm({ title: "Try it", schema, actions: [createCallAction("Run", tool.id)], signal })),
      renderUsage(tool)));
}

/** The shell commands include no provider-supplied text, to prevent command injection. */
function renderUsage({ id, mesh_name: meshName }) {
  const renderStep = (text, command) => h("div", {}, h("p", { class: "muted small" }, text), renderSnippet(command));
  return h("section", { class: "card stack" },
    h("h2", {}, "Use it"),
    h("p", { class: "muted" }, "Request an API key from this mesh's admin, and set ", h("code", {}, "TU_API_KEY"), " to it."),
    renderStep("From ToolUniverse", `tu connect ${id} \\\n  --service ${baseUrl}`),
    renderStep("Over HTTP", [
      `curl ${baseUrl}/tools/call \\`,
      '  -H "Authorization: Bearer $TU_API_KEY" \\',
      `  --json '{"arguments": {},\n  "tool": "${id}"}'`,
    ].join("\n")),
    renderStep(`Over MCP, at ${baseUrl}/mcp`, meshName));
}
