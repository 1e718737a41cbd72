// UI components and formatters shared by several pages.

import { h } from "./dom.js";

const BADGE_VARIANTS = {
  success: ["up", "closed", "online", "published", "succeeded"],
  warning: ["degraded", "half-open", "suspended", "rate_limited", "invalid_arguments"],
  neutral: ["idle", "private", "offline"],
};

export function renderBadge(state, text = state) {
  const variant = Object.keys(BADGE_VARIANTS).find((name) => BADGE_VARIANTS[name].includes(state)) ?? "danger";
  return h("span", { class: `badge ${variant}` }, text);
}

export const buildRoute = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

export const formatNumber = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });

export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;

export const formatDuration = (seconds) =>
  seconds < 1 ? `${formatNumber(seconds * 1000)} ms` : `${formatNumber(seconds)} s`;

export const formatRate = (perSecond) => `${perSecond.toLocaleString("en", { maximumSignificantDigits: 3 })}/s`;

export const renderHeading = (title, subtitle, ...controls) =>
  h("div", { class: "heading" },
    h("div", {}, h("h1", {}, title), subtitle && h("p", { class: "muted" }, subtitle)),
    controls);

export const renderCard = (title, ...content) =>
  h("section", { class: "card" }, title && h("h2", {}, title), content);

export const renderEmptyState = (title, ...hints) =>
  h("div", { class: "empty" }, h("strong", {}, title), hints);

/** Renders an error `message`, with its backtick-quoted spans as code. */
export function renderError(message) {
  const parts = message.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));
  return h("p", { class: "error-message", role: "alert" }, parts);
}

/** A heading that starts with # marks a numeric column. */
export function renderTable(headings, rows) {
  const getCellClass = (i) => headings[i].startsWith("#") && "number";
  const head = headings.map((text, i) =>
    h("th", { scope: "col", class: getCellClass(i) }, text.replace("#", "")));
  const body = rows.map((row) => h("tr", {}, row.map((cell, i) => h("td", { class: getCellClass(i) }, cell))));
  return h("div", { class: "scroll" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

export const renderSnippet = (text) => h("pre", { class: "snippet" }, text);
