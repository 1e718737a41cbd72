// A time-series line chart. Its labels are HTML, so that they do not scale with the SVG.

import { h, createSvg } from "./dom.js";

const MIN_SPAN_SECONDS = 30;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => unit * step >= value);
}

/** Splits `points` into line segments at each point where `key` is null. */
function splitSegments(points, key) {
  const segments = [[]];
  for (const point of points) {
    if (point[key] == null) segments.push([]);
    else segments.at(-1).push(point);
  }
  return segments.filter((segment) => segment.length);
}

/** Each of `series` is `{ key, label, variant }`. `minAxisTop` is the y-axis maximum of an empty chart. */
export function renderChart({ title, points, series, format, minAxisTop }) {
  const lastPoint = points.at(-1) ?? { at: 0 };
  const span = Math.max(MIN_SPAN_SECONDS, lastPoint.at - (points[0]?.at ?? 0));
  const values = series.flatMap(({ key }) => points.map((point) => point[key] ?? 0));
  const axisTop = roundUp(Math.max(minAxisTop, ...values));
  const toX = (point) => (100 - (100 * (lastPoint.at - point.at)) / span).toFixed(2);
  const lines = series.flatMap(({ key, variant }) => splitSegments(points, key).map((segment) => {
    const path = segment.map((point) => `${toX(point)},${(100 - (100 * point[key]) / axisTop).toFixed(2)}`);
    return createSvg("g", { class: variant },
      createSvg("polygon", { points: `${toX(segment[0])},100 ${path.join(" ")} ${toX(segment.at(-1))},100` }),
      createSvg("polyline", { points: [path[0], ...path].join(" ") }));
  }));
  const legend = series.map(({ key, label, variant }) =>
    h("span", { class: variant }, `${label} `, h("b", {}, lastPoint[key] == null ? "–" : format(lastPoint[key]))));
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  return h("section", { class: "card chart" },
    h("div", { class: "row" }, h("h2", {}, title), h("div", { class: "legend" }, legend)),
    h("div", { class: "plot" },
      h("div", { class: "y" }, [axisTop, axisTop / 2, 0].map((value) => h("span", {}, format(value)))),
      createSvg("svg", { ...box, role: "img", "aria-label": `${title}, over time` },
        createSvg("path", { d: "M0 0H100M0 50H100M0 100H100" }), lines),
      h("div", { class: "x" }, h("span", {}, `${Math.round(span)} s ago`), h("span", {}, "now"))));
}
