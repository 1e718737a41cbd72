import { credentials, sendRequest } from "./api.js";
import { setChildren, h } from "./dom.js";
import { renderError } from "./components.js";

export async function redeemCode(code) {
  const { session } = await sendRequest("api/sign-in", { body: JSON.stringify({ code }), token: null });
  credentials.storeSession(session);
}

export function showSignInPage(view, errorMessage, onSignedIn) {
  const input = h("input", { id: "key", type: "password", required: true, autocomplete: "off" });
  const errorBox = h("div", {}, errorMessage && renderError(errorMessage));

  async function onSubmit(event) {
    event.preventDefault();
    const token = input.value.trim();
    try {
      if (!/^[ -~]+$/.test(token)) throw new Error("An API key contains only printable ASCII characters. Copy it again.");
      await sendRequest("api/sign-in", { body: "{}", token });
      credentials.storeApiKey(token);
      onSignedIn();
    } catch (error) {
      setChildren(errorBox, renderError(error.message));
      input.select();
    }
  }

  setChildren(view, h("form", { class: "card", onsubmit: onSubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" },
      "Open the link that ", h("code", {}, "tu up"), " printed, or paste an admin or caller key."),
    errorBox,
    h("div", { class: "field" }, h("label", { for: "key" }, "Key"), input),
    h("button", { class: "primary" }, "Sign in"),
    h("p", { class: "muted small" },
      "The API key is stored only in this tab. On one machine, the admin key is in ",
      h("code", {}, "~/.tooluniverse/admin.key"), ".")));
  input.focus();
}
