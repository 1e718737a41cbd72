import { getJson, startPolling, postJson, baseUrl } from "./api.js";
import { buildDiscoverUrl } from "./discover.js";
import { setChildren, h, patchContent } from "./dom.js";
import {
  buildRoute, formatCount, formatNumber, renderBadge, renderCard, renderEmptyState, renderError,
  renderHeading, renderSnippet, renderTable,
} from "./components.js";
import { renderRawSchema } from "./schema.js";
import { createCallAction, renderCallForm } from "./call-form.js";

const MAX_DISPLAYED_TOOLS = 50;

const getAccess = (publication) =>
  publication ? (publication.status === "suspended" ? "suspended" : "published") : "private";

/** Returns the manifest's tools, plus the published tools that are no longer in it. */
function listOperations({ tools, published }) {
  const operations = new Map(tools.map((tool) => [tool.name, { ...tool }]));
  for (const publication of published) {
    const placeholder = { name: publication.tool, summary: "The computer no longer exposes this tool." };
    operations.set(publication.tool, { ...(operations.get(publication.tool) ?? placeholder), publication });
  }
  return [...operations.values()];
}

export async function showComputersPage(page) {
  await (page.params[1] ? showOperationPage(page) : showListPage(page));
}

function showListPage({ view, signal }) {
  let computers = [];
  const filter = h("input", { type: "search", placeholder: "Filter tools", "aria-label": "Filter tools", oninput: renderList });
  const [errorBox, list] = [h("div"), h("div", { class: "stack" })];
  setChildren(view,
    renderHeading("My Computers", "A shared tool is private until you test and publish it.", filter),
    errorBox, list);

  function renderList() {
    filter.hidden = !computers.length;
    const query = filter.value.trim().toLowerCase();
    patchContent(list, computers.length ? computers.map((item) => renderComputerCard(item, query)) : renderCard("",
      renderEmptyState("No computer shares tools yet",
        "Create an API key here:", renderSnippet("tu key create my-laptop --role computer"),
        "Then run this on the computer, which needs no open port:",
        renderSnippet(`tu serve tools.py --share --service ${baseUrl}`))));
  }

  startPolling(async () => {
    computers = await getJson("computers", {}, signal);
    patchContent(errorBox);
    renderList();
  }, (error) => patchContent(errorBox, renderError(error.message)), signal);
}

function renderComputerCard(computer, query) {
  const { name, owner, replicas, tools } = computer;
  const matches = listOperations(computer).filter((tool) => `${tool.name} ${tool.summary}`.toLowerCase().includes(query));
  const rows = matches.slice(0, MAX_DISPLAYED_TOOLS).map((tool) => [
    h("a", { class: "name", href: buildRoute("computers", name, tool.name) }, tool.name),
    renderBadge(getAccess(tool.publication)),
    tool.summary,
  ]);
  const details = [formatCount(tools.length, "tool"), replicas && formatCount(replicas, "replica"), `key ${owner}`];
  return h("section", { class: "card" },
    h("div", { class: "row" },
      h("h2", {}, name, " ", renderBadge(replicas ? "online" : "offline")),
      h("span", { class: "muted small" }, details.filter(Boolean).join(" · "))),
    rows.length ? renderTable(["Tool", "Access", "Description"], rows) : renderEmptyState("No tools found"),
    matches.length > rows.length &&
      h("p", { class: "muted small" }, `Use the filter to find the other ${formatNumber(matches.length - rows.length)}.`));
}

async function showOperationPage({ view, params: [computerName, name], signal }) {
  const computer = (await getJson("computers", {}, signal)).find((item) => item.name === computerName);
  const operation = computer && listOperations(computer).find((item) => item.name === name);
  if (!operation) throw new Error(`${computerName} shares no tool named ${name}.`);
  const tool = operation.mesh_name && (await getJson("tool", { name: operation.mesh_name }, signal));
  const access = createAccessCard(operation.publication, signal);
  const title = h("input", { id: "public-name", placeholder: name, autocomplete: "off" });
  const publishAction = {
    label: "Test and publish",
    async run(text, signal) {
      const outcome = await postJson("publish", { computer: computerName, tool: name, title: title.value }, text, signal);
      access.updateCard({ id: outcome.id });
      return outcome;
    },
  };
  setChildren(view,
    h("a", { class: "small", href: buildRoute("computers") }, "← My Computers"),
    renderHeading(h("span", { class: "name" }, name), [`On ${computerName} `, renderBadge(computer.replicas ? "online" : "offline")]),
    h("div", { class: "aside" },
      h("section", { class: "card stack" },
        h("p", { class: "prose" }, tool?.description || operation.summary),
        tool && [renderRawSchema(tool.input_schema), renderCallForm({
          title: "Test call", schema: tool.input_schema, examples: tool.examples, signal,
          actions: [createCallAction("Test", tool.name), publishAction],
          extraContent: h("div", { class: "field" },
            h("div", {}, h("label", { for: "public-name" }, "Public name"),
              h("span", { class: "muted small" }, " used when you publish")),
            title),
        })]),
      access.node));
}

function createAccessCard(initialPublication, signal) {
  const node = h("section", { class: "card stack access", "aria-live": "polite", tabindex: -1 });
  const descriptions = {
    private: "Only admins, and API keys that name this computer, can call this tool. Publishing makes a test call, and creates a public page if it succeeds.",
    published: "Anyone with this URL can read its page. Calling it requires an API key.",
    suspended: "This tool has changed since it was tested, so calls are rejected. Publish it again to keep its URL.",
  };

  async function unpublishTool(publication) {
    if (!confirm("Unpublish this tool? Its URL permanently stops working.")) return;
    try {
      await postJson("unpublish", { id: publication.id }, "", signal);
      updateCard(null);
      node.focus();
    } catch (error) {
      updateCard(publication, error.message);
    }
  }

  function updateCard(publication, errorMessage) {
    const access = getAccess(publication);
    setChildren(node,
      h("div", { class: "row" }, h("h2", {}, "Access"), renderBadge(access)),
      h("p", { class: "muted" }, descriptions[access]),
      errorMessage && renderError(errorMessage),
      publication && [
        h("a", { class: "small", href: buildRoute("discover", publication.id) }, buildDiscoverUrl(publication.id)),
        h("div", {}, h("button", { type: "button", class: "danger", onclick: () => unpublishTool(publication) }, "Unpublish")),
      ]);
  }

  updateCard(initialPublication);
  return { node, updateCard };
}
