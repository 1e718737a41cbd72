import { getJson, startPolling } from "./api.js";
import { renderChart } from "./chart.js";
import { setChildren, h, patchContent } from "./dom.js";
import {
  buildRoute, formatCount, formatDuration, formatNumber, formatRate, renderBadge, renderCard,
  renderEmptyState, renderError, renderHeading, renderSnippet, renderTable,
} from "./components.js";
import { TrafficHistory, computeQuantile, sum } from "./traffic.js";

const HEALTH_ORDER = ["down", "degraded", "up", "idle"];
const MAX_DISPLAYED_UPSTREAMS = 200;
const MAX_DISPLAYED_FAILURES = 20;

// Module-level, so that the chart history persists across navigation.
const traffic = new TrafficHistory();

export function showOverviewPage({ view, user, signal }) {
  const [errorBox, content] = [h("div"), h("div", { class: "stack" })];
  const isAdmin = user.role === "admin";
  setChildren(view, errorBox, content);

  async function updatePage() {
    const { status, latency_bounds: bounds } = await getJson("status", {}, signal);
    traffic.add(status, bounds, performance.now() / 1000);
    patchContent(errorBox);
    patchContent(content,
      renderHeading("Overview", isAdmin ? describeInvoker(status) : "The upstreams that this API key can access. Traffic requires the admin role."),
      isAdmin && [renderTiles(status), renderCharts()],
      h("div", { class: "stack" }, status.problems.map(renderError)),
      renderUpstreams(status, bounds, isAdmin),
      renderFailures(status));
  }

  startPolling(updatePage, (error) => patchContent(errorBox, renderError(`${error.message} Retrying.`)), signal);
}

function describeInvoker({ invoker, revision, version }) {
  const invokerCount = traffic.invokers.size;
  const label = invokerCount > 1 ? `Charts sum ${invokerCount} invokers; tables show ${invoker}` : `Invoker ${invoker}`;
  return `${label} · config revision ${revision} · version ${version}`;
}

function renderTiles({ upstreams, total_tools: toolCount, gated_tools_count: gatedCount }) {
  const endpoints = upstreams.flatMap((upstream) => upstream.endpoints);
  const sumField = (list, key) => sum(list.map((item) => item[key]));
  const unhealthyCount = upstreams.filter(({ health }) => health === "down" || health === "degraded").length;
  const openBreakerCount = sum(endpoints.map((item) => (item.breaker !== "closed") + item.open_tools.length));
  const failureCount = sumField(upstreams, "failures");
  const waitingCount = sumField(upstreams, "waiting_calls");
  const renderTile = (label, value, detail, isError) =>
    h("div", { class: "card tile" },
      h("span", { class: "muted" }, label),
      h("b", {}, formatNumber(value)),
      h("span", { class: `small ${isError ? "danger" : "muted"}` }, detail));
  return h("div", { class: "tiles" },
    renderTile("Tools", toolCount, gatedCount ? `${formatNumber(gatedCount)} more need an API key` : "available"),
    renderTile("Upstreams", upstreams.length, `${unhealthyCount || "none"} down or degraded`, unhealthyCount),
    renderTile("Endpoints", endpoints.length,
      openBreakerCount ? formatCount(openBreakerCount, "open breaker") : "no open breaker", openBreakerCount),
    renderTile("Calls", sumField(upstreams, "calls"), `${formatNumber(failureCount)} failed`),
    renderTile("In flight", sumField(endpoints, "in_flight"),
      `${formatNumber(sumField(endpoints, "queued"))} queued${waitingCount ? `, ${formatWaitingCalls(waitingCount)}` : ""}`,
      waitingCount));
}

function renderCharts() {
  const { points } = traffic;
  return h("div", { class: "pair" },
    renderChart({
      title: "Calls per second", points, format: formatNumber, minAxisTop: 1,
      series: [
        { key: "calls", label: "All", variant: "series-1" },
        { key: "failures", label: "Failed", variant: "danger" },
      ],
    }),
    renderChart({
      title: "Latency", points, format: formatDuration, minAxisTop: 0.01,
      series: [
        { key: "p95", label: "p95", variant: "series-2" },
        { key: "p50", label: "Median", variant: "series-1" },
      ],
    }));
}

function renderUpstreams(status, bounds, isAdmin) {
  if (!status.upstreams.length) {
    return renderCard("Upstreams", renderEmptyState("No upstreams yet",
      isAdmin && ["Connect an MCP server, and it appears here.", renderSnippet("tu connect http://localhost:8000/mcp")]));
  }
  const getRank = (upstream) => HEALTH_ORDER.indexOf(upstream.health);
  const headings = ["Upstream", "Kind", "Health", "#Tools"];
  const upstreams = status.upstreams.toSorted((a, b) => getRank(a) - getRank(b)).slice(0, MAX_DISPLAYED_UPSTREAMS);
  const omittedCount = status.upstreams.length - upstreams.length;
  const rows = upstreams.map((upstream) => {
    const { name, transport, health, cause, tools } = upstream;
    const healthCell = [renderBadge(health), health !== "up" && cause && renderNote(cause)];
    const row = [h("b", {}, name), h("span", { class: "muted" }, transport), healthCell, formatNumber(tools)];
    if (!isAdmin) return row;
    const p95 = computeQuantile(0.95, upstream.latency_counts, bounds);
    return [...row, formatNumber(upstream.calls), formatNumber(upstream.failures), p95 ? formatDuration(p95) : "–",
      renderDetails(upstream)];
  });
  if (isAdmin) headings.push("#Calls", "#Failed", "#p95", "Endpoints and breakers");
  return renderCard("Upstreams", renderTable(headings, rows),
    omittedCount > 0 && renderNote([`${formatNumber(omittedCount)} more are at least as healthy. `, h("code", {}, "tu status"), " lists them all."]));
}

const renderNote = (text) => h("div", { class: "muted small" }, text);

const formatWaitingCalls = (count) => `${formatNumber(count)} waiting for recovery`;

function renderDetails({ health, cause_detail: detail, waiting_calls: waitingCount, endpoints, problems }) {
  return [
    detail && h("div", { class: `cause small ${health === "down" ? "danger" : "muted"}` }, detail),
    waitingCount > 0 && renderNote(formatWaitingCalls(waitingCount)),
    endpoints.map((item) => renderEndpoint(item, [detail, ...problems])),
    problems.filter((text) => text !== detail).map(renderNote),
  ];
}

function formatLearnedRateLimit({ tool, rate, pause_seconds: pauseSeconds }) {
  const parts = [pauseSeconds && `paused for ${formatDuration(pauseSeconds)}`, rate && `learned rate limit ${formatRate(rate)}`];
  return `${tool}: ${parts.filter(Boolean).join(", ")}`;
}

/** Omits the endpoint's last error if one of `displayedErrors` contains it. */
function renderEndpoint(status, displayedErrors) {
  const { address, breaker, in_flight: inFlightCount, queued, open_tools: openTools, last_error: error, stderr } = status;
  const { concurrency_limit: limit, concurrency_mode: mode, ejected_tools: ejectedTools } = status;
  const load = [
    inFlightCount && `${inFlightCount} in flight`,
    queued && `${queued} queued`,
    limit && `${mode} limit ${limit}`,
  ].filter(Boolean);
  return h("div", { class: "endpoint" },
    h("div", {}, renderBadge(breaker), " ", h("code", {}, address), " ",
      h("span", { class: "muted small" }, load.join(", "))),
    openTools.length > 0 && renderNote(`Open for ${openTools.join(", ")}`),
    ejectedTools.length > 0 && renderNote(`Ejected for ${ejectedTools.join(", ")}`),
    status.learned_rate_limits.map(formatLearnedRateLimit).map(renderNote),
    error && !displayedErrors.some((text) => text.includes(error)) && renderNote(error),
    stderr && h("details", {}, h("summary", {}, "stderr"), h("pre", {}, stderr)));
}

function renderFailures({ recent_failures: failures }) {
  const rows = failures.slice(0, MAX_DISPLAYED_FAILURES).map(({ at, tool, reason, message }) => [
    h("time", { class: "muted" }, new Date(at * 1000).toLocaleTimeString([], { hour12: false })),
    h("a", { class: "name", href: buildRoute("tools", tool) }, tool),
    renderBadge(reason),
    message,
  ]);
  return renderCard("Recent failures",
    rows.length ? renderTable(["Time", "Tool", "Reason", "Cause"], rows) : renderEmptyState("No call has failed"));
}
