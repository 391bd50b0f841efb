// Refreshes the page, and follows its links and forms in place, so that its state survives both.
// Every link and form also works without this script.
import { renderCursor, resetCursor } from "./charts.js";
import { hasUnsavedNote, morphElement } from "./morph.js";

const REFRESH_INTERVAL_MS = 3000;
const FETCH_TIMEOUT_MS = 20000;
const SEARCH_DELAY_MS = 200;
const CONNECTION_LOST = "The connection to the server was lost.";

const content = document.getElementById("content");
const connectionError = document.getElementById("connection-error");
const actionError = document.getElementById("action-error");
const pendingForms = new Set();
let refreshTimer = null;
let refreshController = null;

function showBanner(banner, message) {
  banner.hidden = !message;
  if (banner.textContent !== message) banner.textContent = message;
}

// Resolves to the response with its parsed page, or with the message of its failure.
async function fetchPage(url, options, signals = []) {
  try {
    const signal = AbortSignal.any([AbortSignal.timeout(FETCH_TIMEOUT_MS), ...signals]);
    const response = await fetch(url, { ...options, signal });
    if (response.type === "opaqueredirect") return { isRedirect: true };
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return response.ok ? { page } : { error: page.getElementById("error-message")?.textContent ?? CONNECTION_LOST };
  } catch {
    return { error: CONNECTION_LOST };
  }
}

function scheduleRefresh(delayMs) {
  clearTimeout(refreshTimer);
  // The response to an earlier URL must not overwrite a later one.
  refreshController?.abort();
  if (delayMs) refreshTimer = setTimeout(refreshContent, delayMs);
}

async function refreshContent({ isNavigation = false } = {}) {
  scheduleRefresh(null);
  const { signal } = (refreshController = new AbortController());
  const { page, error, isRedirect } = await fetchPage(location.href, { redirect: "manual" }, [signal]);
  if (signal.aborted) return;
  // A redirect leads to the login form. A reload would discard a note, so the banner is shown instead.
  if (isRedirect ? !hasUnsavedNote(content) : page && "unavailable" in content.dataset) return location.reload();
  if (page) {
    morphElement(content, page.getElementById("content"), isNavigation);
    if (isNavigation) resetCursor();
    renderCursor();
  }
  const isStale = !page && !("unavailable" in content.dataset);
  showBanner(connectionError, isStale ? `${error ?? "Your session has ended."} This page is out of date.` : "");
  scheduleRefresh(REFRESH_INTERVAL_MS);
}

async function navigate(url) {
  showBanner(actionError, "");
  history.pushState(null, "", url);
  await refreshContent({ isNavigation: true });
  document.getElementById(location.hash.slice(1))?.scrollIntoView({ block: "nearest" });
}

function applySearchText(url) {
  const text = document.getElementById("search").value;
  if (text) url.searchParams.set("q", text);
  else url.searchParams.delete("q");
  return url;
}

function search(delayMs) {
  const url = applySearchText(new URL(location.href));
  url.searchParams.delete("page");
  history.replaceState(null, "", url);
  scheduleRefresh(delayMs);
}

function followLink(event) {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  const href = link.getAttribute("href");
  const url = new URL(href, location.href);
  if (url.pathname !== location.pathname || href.startsWith("#")) return;
  // Another asset is another motor, which must not inherit this page's notes.
  if (url.searchParams.get("asset") !== new URLSearchParams(location.search).get("asset")) return;
  event.preventDefault();
  // The link may have been rendered before the last keystroke.
  navigate(link.closest(".state-counts") ? applySearchText(url) : url);
  if (link.closest(".pagination")) scrollTo(0, 0);
}

async function submitForm(event) {
  event.preventDefault();
  const form = event.target;
  if (form.role === "search") return search(SEARCH_DELAY_MS);
  const url = new URL(form.action);
  const body = new URLSearchParams(new FormData(form));
  if (form.method === "get") return navigate(Object.assign(url, { search: body }));
  if (pendingForms.has(form)) return;
  pendingForms.add(form);
  const { error } = await fetchPage(url, { method: "POST", body, redirect: "manual" });
  showBanner(actionError, error ?? "");
  if (!error) {
    form.reset();
    form.closest(".shelving")?.removeAttribute("open");
  }
  await refreshContent();
  pendingForms.delete(form);
}

if (content) {
  content.addEventListener("click", followLink);
  content.addEventListener("submit", submitForm);
  content.addEventListener("input", (event) => event.target.id === "search" && search(SEARCH_DELAY_MS));
  addEventListener("popstate", () => refreshContent({ isNavigation: true }));
  renderCursor();
  scheduleRefresh(REFRESH_INTERVAL_MS);
}
