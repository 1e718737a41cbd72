// The application shell: routing, the signed-in user and the theme.

import { credentials, getJson, sendRequest } from "./api.js";
import { showComputersPage } from "./computers.js";
import { showDiscoverPage } from "./discover.js";
import { setChildren, h } from "./dom.js";
import { showOverviewPage } from "./overview.js";
import { renderError, buildRoute } from "./components.js";
import { redeemCode, showSignInPage } from "./sign-in.js";
import { showToolsPage } from "./tools.js";

// `render` may return a function that takes new `params`, to update the page without rebuilding it.
const PAGES = new Map([
  ["overview", { title: "Overview", render: showOverviewPage }],
  ["tools", { title: "Tools", render: showToolsPage }],
  ["computers", { title: "My Computers", render: showComputersPage, isAdminOnly: true }],
  ["discover", { title: "Discover", render: showDiscoverPage }],
]);

const main = document.querySelector("main");
let user = null;
let signInError = "";
let currentPage = null;

function parseRoute() {
  try {
    return location.hash.slice(2).split("/").map(decodeURIComponent);
  } catch {
    return [];
  }
}

async function navigate() {
  let [section, ...params] = parseRoute();
  if (section === "sign-in" && params[0]) {
    history.replaceState(null, "", buildRoute("overview"));
    await redeemCode(params[0]).catch((error) => (signInError = error.message));
    return loadUser();
  }
  if (!PAGES.has(section)) [section, params] = ["overview", []];
  if (currentPage?.section === section && currentPage.update) return currentPage.update(params);
  if (currentPage) main.focus({ preventScroll: true });
  await showPage(section, params);
}

async function showPage(section, params) {
  currentPage?.abortController.abort();
  const page = (currentPage = { section, abortController: new AbortController() });
  const { signal } = page.abortController;
  const { title, render } = PAGES.get(section);
  const isAccessible = user || (section === "discover" && params[0]);
  const view = h("div", { class: isAccessible ? section : "sign-in" });
  document.title = `${isAccessible ? title : "Sign in"} · ToolUniverse Mesh`;
  renderHeader(section, isAccessible);
  setChildren(main, view);
  scrollTo(0, 0);
  if (!isAccessible) return showSignInPage(view, signInError, loadUser);
  try {
    page.update = await render({ view, params, user, signal });
  } catch (error) {
    if (!signal.aborted) setChildren(view, renderError(error.message));
  }
}

function renderHeader(section, isAccessible) {
  const links = [...PAGES]
    .filter(([, page]) => user && (user.role === "admin" || !page.isAdminOnly))
    .map(([name, { title }]) =>
      h("a", { href: buildRoute(name), "aria-current": name === section && "page" }, title));
  setChildren(document.querySelector("nav"), links);
  setChildren(document.querySelector("#account"), user
    ? [h("span", { class: "muted", title: `Role: ${user.role}` }, user.name),
       h("button", { class: "secondary", type: "button", onclick: signOut }, "Sign out")]
    : isAccessible && h("a", { href: buildRoute("discover") }, "Sign in"));
}

async function signOut() {
  // This tab may have both an API key and a session token.
  for (let token; (token = credentials.get()); ) {
    credentials.clear();
    // Ignore errors: the token is already deleted from this browser.
    await sendRequest("api/sign-out", { body: "{}", token }).catch(() => {});
  }
  // Reload to clear from memory all data fetched with this token.
  location.reload();
}

async function loadUser() {
  user = null;
  try {
    if (credentials.get()) [user, signInError] = [await getJson("me"), ""];
  } catch (error) {
    signInError ||= error.message;
  }
  if (currentPage) currentPage.update = null;
  await navigate();
}

function setUpTheme() {
  const button = document.querySelector("#theme");
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const getTheme = () => localStorage.getItem("toolmesh.theme") ?? (prefersDark.matches ? "dark" : "light");
  const applyTheme = () => {
    document.documentElement.dataset.theme = getTheme();
    button.textContent = getTheme() === "dark" ? "Light theme" : "Dark theme";
  };
  button.addEventListener("click", () => {
    localStorage.setItem("toolmesh.theme", getTheme() === "dark" ? "light" : "dark");
    applyTheme();
  });
  prefersDark.addEventListener("change", applyTheme);
  applyTheme();
}

document.querySelector("#skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", navigate);
addEventListener("signedout", (event) => {
  if (!user) return;
  signInError = event.detail;
  loadUser();
});
setUpTheme();
loadUser();
