// The form that runs a tool, and displays its result.

import { postJson } from "./api.js";
import { createArgumentsEditor } from "./arguments.js";
import { setChildren, h } from "./dom.js";
import { renderBadge, formatCount, formatDuration, formatNumber, formatRate, renderError } from "./components.js";

// Laying out longer text blocks the browser's main thread. The download has the full result.
const MAX_DISPLAYED_CHARACTERS = 100_000;

/** `run` takes the arguments as a JSON string, and an `AbortSignal` that cancels the call. */
export const createCallAction = (label, tool) => ({
  label,
  run: (text, signal) => postJson("call", { tool }, text, signal),
});

/** Enter runs the first of `actions`. `extraContent` is rendered between the arguments and the buttons. */
export function renderCallForm({ title, schema, examples, actions, extraContent, signal }) {
  const editor = createArgumentsEditor(schema, examples);
  const result = h("div", { class: "result", "aria-live": "polite" });
  const cancelButton = h("button", { type: "button", hidden: true, onclick: () => activeController.abort() }, "Cancel");
  const buttons = actions.map(({ label }, i) => h("button", { class: i === 0 && "primary" }, label));
  let activeController = null;

  function setRunning(controller) {
    activeController = controller;
    if (document.activeElement === cancelButton) buttons[0].focus();
    cancelButton.hidden = !activeController;
    // Not `disabled`, which would remove keyboard focus.
    for (const button of buttons) button.ariaDisabled = `${Boolean(activeController)}`;
  }

  async function onSubmit(event) {
    event.preventDefault();
    if (activeController) return;
    const action = actions[Math.max(0, buttons.indexOf(event.submitter))];
    setRunning(new AbortController());
    try {
      const text = editor.readArguments();
      setChildren(result, h("p", { class: "muted" }, "Running…"));
      setChildren(result, renderOutcome(await action.run(text, AbortSignal.any([signal, activeController.signal]))));
    } catch (error) {
      setChildren(result, renderError(activeController.signal.aborted ? "Cancelled. The tool may have run." : error.message));
    }
    setRunning(null);
    result.scrollIntoView({ block: "nearest" });
  }

  function onkeydown(event) {
    // During IME composition, Enter confirms the text. Safari reports that only as key code 229.
    if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
    const isCommand = event.ctrlKey || event.metaKey;
    const insertsNewline = event.target.matches(event.shiftKey ? "textarea" : "textarea.json");
    if (insertsNewline && !isCommand) return;
    if (event.repeat) {
      // Auto-repeat would run the tool again as soon as the first call ends.
      event.preventDefault();
    } else if (isCommand || event.target.matches("textarea")) {
      event.preventDefault();
      event.currentTarget.requestSubmit();
    }
  }

  return h("form", { class: "stack call-form", onsubmit: onSubmit, onkeydown },
    h("div", { class: "row" }, h("h2", {}, title), h("div", {}, editor.buttons)),
    editor.node,
    extraContent,
    h("div", { class: "actions" }, buttons, cancelButton,
      h("span", { class: "muted small" }, h("kbd", {}, "Enter"), ` for ${actions[0].label}, `,
        h("kbd", {}, "Shift"), " ", h("kbd", {}, "Enter"), " for a new line")),
    result);
}

function formatWaits({ waited, recovery_wait: recovery, queue_wait: queue, rate_limit_wait: rateLimit }) {
  const waits = { recovery, queue, "rate limit": rateLimit, "back-off": waited - recovery - queue - rateLimit };
  return Object.entries(waits)
    .filter(([, seconds]) => seconds >= waited / 1000)
    .map(([name, seconds]) => `${name} ${formatDuration(seconds)}`)
    .join(", ");
}

function renderOutcome({ text, seconds, report, reason, message, warnings = [] }) {
  const details = [
    formatDuration(seconds),
    report && formatCount(report.attempts, "attempt"),
    report?.waited >= 0.001 && `waited ${formatDuration(report.waited)} (${formatWaits(report)})`,
    report && report.cache !== "off" && `cache: ${report.cache}`,
    report?.endpoint,
    report?.concurrency_limit && `concurrency limit: ${report.concurrency_limit}`,
    report?.learned_rate && `learned rate limit: ${formatRate(report.learned_rate)}`,
    report?.ejected.length && `ejected: ${report.ejected.join(", ")}`,
  ];
  return [
    h("p", {}, renderBadge(reason ?? "succeeded"), " ",
      h("span", { class: "muted small" }, details.filter(Boolean).join(" · "))),
    message && renderError(message),
    warnings.map((warning) => h("p", { class: "warning", role: "note" }, warning)),
    text && !message?.includes(text) && h("pre", { tabindex: 0 }, text.slice(0, MAX_DISPLAYED_CHARACTERS)),
    text.length > MAX_DISPLAYED_CHARACTERS && h("p", { class: "muted small" },
      `These are the first ${formatNumber(MAX_DISPLAYED_CHARACTERS)} of ${formatNumber(text.length)} characters. `,
      h("button", { type: "button", onclick: () => downloadText(text) }, "Download all")),
  ];
}

function downloadText(text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: "result.txt" }).click();
  URL.revokeObjectURL(href);
}
