import { getJson } from "./api.js";
import { setChildren, h, patchContent } from "./dom.js";
import {
  buildRoute, formatCount, formatNumber, renderCard, renderEmptyState, renderError, renderHeading,
} from "./components.js";
import { renderRawSchema } from "./schema.js";
import { createCallAction, renderCallForm } from "./call-form.js";

const ANNOTATION_LABELS = { readOnlyHint: "read-only", idempotentHint: "idempotent", destructiveHint: "destructive" };
const SEARCH_DEBOUNCE_MS = 80;

/** Returns a function that aborts its previous `AbortSignal` and returns a new one. */
function createSignalFactory(signal) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return AbortSignal.any([signal, controller.signal]);
  };
}

export function showToolsPage({ view, params, signal }) {
  const toolSearch = createToolSearch(signal);
  const detail = h("div", { class: "detail", tabindex: -1 });
  const createSignal = createSignalFactory(signal);
  setChildren(view, renderHeading("Tools"), h("div", { class: "split" }, toolSearch.node, detail));

  async function selectTool([name]) {
    const signal = createSignal();
    toolSearch.markSelected(name);
    if (!name) {
      return setChildren(detail, renderCard("", renderEmptyState("Choose a tool to read its schema and try it",
        h("p", {}, h("kbd", {}, "/"), " searches, ", h("kbd", {}, "↓"), " ", h("kbd", {}, "↑"),
          " move, and ", h("kbd", {}, "Enter"), " opens."))));
    }
    try {
      setChildren(detail, renderToolCard(await getJson("tool", { name }, signal), signal));
      // If focus is still in the list, move it so that Tab enters the form.
      if (document.activeElement.matches(".search-results a")) detail.focus({ preventScroll: true });
      if (matchMedia("(max-width: 860px)").matches) detail.scrollIntoView();
    } catch (error) {
      if (!signal.aborted) setChildren(detail, renderError(error.message));
    }
  }

  selectTool(params);
  return selectTool;
}

function renderToolCard(tool, signal) {
  const hints = Object.keys(ANNOTATION_LABELS).filter((hint) => tool.annotations[hint] === true);
  const tags = [tool.category, ...hints.map((hint) => ANNOTATION_LABELS[hint])];
  return h("section", { class: "card stack" },
    h("div", {}, h("h2", { class: "name title" }, tool.name),
      h("div", { class: "actions" }, tags.map((tag) => h("span", { class: "tag" }, tag)))),
    tool.description && h("p", { class: "prose" }, tool.description),
    renderRawSchema(tool.input_schema),
    renderCallForm({
      title: "Try it", schema: tool.input_schema, examples: tool.examples,
      actions: [createCallAction("Run", tool.name)], signal,
    }));
}

function createToolSearch(pageSignal) {
  const createSignal = createSignalFactory(pageSignal);
  let timer, selectedName;
  const search = h("input", {
    type: "search", placeholder: "Search by name or purpose", "aria-label": "Search tools",
    oninput() {
      clearTimeout(timer);
      timer = setTimeout(loadPage, SEARCH_DEBOUNCE_MS, 0);
    },
  });
  const category = h("select", { "aria-label": "Category", onchange: () => loadPage(0) });
  const total = h("span", { class: "muted small", role: "status" });
  const list = h("ul");
  const moreButton = h("button", { type: "button", hidden: true, onclick: () => loadPage(list.children.length) }, "Show more");
  const results = h("div", { class: "search-results" }, list, moreButton);

  async function loadPage(offset) {
    const signal = createSignal();
    try {
      const page = await getJson("tools", { q: search.value, category: category.value, offset }, signal);
      const items = page.tools.map(({ name, summary }) => h("li", {},
        h("a", { href: buildRoute("tools", name), tabindex: -1, "data-name": name },
          h("span", { class: "name" }, name), h("span", { class: "muted small" }, summary))));
      // Restore focus to the same tool after the list is replaced.
      const focusedName = list.querySelector(":focus")?.dataset.name;
      if (!offset) setChildren(list).parentNode.scrollTo(0, 0);
      list.append(...items);
      const links = items.map((item) => item.firstChild);
      if (offset || focusedName) (links.find((link) => link.dataset.name === focusedName) ?? links[0])?.focus();
      moreButton.hidden = list.children.length >= page.total;
      setChildren(total, page.total ? formatCount(page.total, "tool") : "No tools found");
      patchContent(category, h("option", { value: "" }, "All categories"),
        page.categories.map(([value, size]) => h("option", { value }, `${value} (${formatNumber(size)})`)));
      markSelected(selectedName);
    } catch (error) {
      if (!signal.aborted) setChildren(total, renderError(error.message));
    }
  }

  /** Marks `name` as selected. A roving tabindex makes the list a single tab stop. */
  function markSelected(name) {
    selectedName = name;
    const links = [...list.querySelectorAll("a")];
    const tabStop = links.find((link) => link.dataset.name === name) ?? links[0];
    for (const link of links) {
      link.ariaCurrent = link.dataset.name === name ? "true" : null;
      link.tabIndex = link === tabStop ? 0 : -1;
    }
  }

  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    search.focus();
    search.select();
  }, { signal: pageSignal });

  function onkeydown(event) {
    const focusTargets = [search, ...results.querySelectorAll("a, button:not([hidden])")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !focusTargets.includes(event.target)) return;
    event.preventDefault();
    focusTargets[focusTargets.indexOf(event.target) + step]?.focus();
  }

  loadPage(0);
  const filters = h("div", { class: "filters" }, search, h("div", { class: "row" }, total, category));
  return { markSelected, node: h("section", { class: "card search-panel", onkeydown }, filters, results) };
}
