// Sign-in, routing by the URL's fragment, and the indicator of how fresh the page is.

import { badge, card, field, fill, h, note } from "./dom.js";
import { Feed } from "./feed.js";
import { fleetPage } from "./fleet.js";
import { jobsPage, pipelinePage, prepullPage } from "./jobs.js";
import { nodePage } from "./node.js";
import { restorePlace, switchPlace } from "./place.js";
import { rolloutPage, rolloutsPage } from "./rollouts.js";

const PAGES = new Map([
  ["fleet", (page, name) => (name ? nodePage(page, name) : fleetPage(page))],
  ["rollouts", (page, namespace, name) => (name ? rolloutPage(page, namespace, name) : rolloutsPage(page, namespace))],
  ["prepulls", (page, name) => (name ? prepullPage(page, name) : jobsPage(page, "prepulls"))],
  ["pipelines", (page, name) => (name ? pipelinePage(page, name) : jobsPage(page, "pipelines"))],
]);
const [main, banner, status, signOut] = ["main", "#banner", "#link", "#sign-out"].map((s) => document.querySelector(s));
const feeds = new Set(), unshown = new Set(); // the latter have yet to give their first data
const CLICK_MS = 300;
let pressedAt = -Infinity;

const page = {
  show(title, ...body) {
    document.title = `${title} · kubetether`;
    fill(main, h("h1", {}, title), body);
  },

  // An element that holds `body` once the view has data, and until then says why not.
  // Its `stop` ends the feed, and its `postpone` delays the start.
  live(path, onData, ...body) {
    const content = h("div", { class: "stack", hidden: "" }, body), waiting = note("Loading…");
    let deferred;
    const show = (head, rows) => {
      clearTimeout(deferred);
      // A button that is redrawn between press and release would lose the click.
      const waitMs = content.hidden ? 0 : pressedAt + CLICK_MS - performance.now();
      if (waitMs > 0) return (deferred = setTimeout(() => feeds.has(feed) && feed.state !== "forbidden" && show(head, rows), waitMs));
      content.hidden = Boolean(head.missing);
      waiting.hidden = !head.missing;
      if (head.missing) waiting.textContent = head.missing;
      else onData(head, rows);
      markShown();
    };
    const markShown = () => {
      unshown.delete(feed);
      if (!unshown.size) restorePlace();
    };
    const feed = new Feed(path, sessionStorage.getItem("token"), show, () => {
      if (feed.state === "unauthorized") return signIn("That sign-in was not accepted, or has expired.");
      if (feed.state === "forbidden") [content.hidden, waiting.hidden] = [true, false];
      if (content.hidden && !["live", "stale"].includes(feed.state)) {
        waiting.textContent = feed.cause ? `Nothing to show: ${feed.cause}.` : "Loading…";
      }
      showFreshness();
      if (feed.state === "forbidden") markShown();
    });
    feeds.add(feed);
    unshown.add(feed);
    const stop = () => {
      feed.stop();
      feeds.delete(feed);
      unshown.delete(feed);
      showFreshness();
    };
    return Object.assign(h("div", {}, waiting, content), { stop, postpone: (delayMs) => feed.postpone(delayMs) });
  },
};

function showFreshness() {
  const first = (state) => [...feeds].find((feed) => feed.state === state);
  const lost = first("disconnected"), stale = first("stale");
  const [tone, word] =
    lost ? ["off", "Disconnected"] : stale ? ["warn", "Out of date"] : first("live") ? ["ok", "Live"]
    : first("loading") ? ["idle", "Loading"] : ["off", "Not allowed"];
  fill(status, feeds.size > 0 && badge(tone, word));
  banner.hidden = !(lost || stale);
  main.classList.toggle("outdated", !banner.hidden);
  if (lost) banner.textContent = `Disconnected: ${lost.cause}. What is shown may be out of date. Trying again…`;
  else if (stale) banner.textContent = `What is shown may be out of date: ${stale.cause}.`;
}

function leave() {
  for (const feed of feeds) feed.stop();
  feeds.clear();
  unshown.clear();
}

function signIn(error) {
  leave();
  showFreshness();
  sessionStorage.removeItem("token");
  signOut.hidden = true;
  const input = h("input", { type: "password", required: "", autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    route();
  };
  page.show("Sign in", h("form", { onsubmit }, card(
    "",
    error && h("p", { role: "alert" }, badge("bad", error)),
    h("p", {}, "Run ", h("code", {}, "cloudcore dashboard"), " to open this page signed in. At cloudcore's own address you can also paste a token, such as one from ", h("code", {}, "kubectl create token"), "."),
    field("Kubernetes token", input),
    h("button", { class: "primary" }, "Sign in"),
  )));
  input.focus();
}

function route() {
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/fleet");
  }
  if (!sessionStorage.getItem("token")) return signIn();
  leave();
  switchPlace();
  signOut.hidden = false;
  const [, asked, ...parts] = location.hash.split("?")[0].split("/"), names = parts.filter(Boolean);
  const view = PAGES.has(asked) ? asked : "fleet";
  for (const a of document.querySelectorAll("nav a")) a.ariaCurrent = a.hash === `#/${view}` ? "page" : null;
  if (names.some((name) => !/^[a-z0-9][a-z0-9.-]{0,252}$/.test(name))) page.show("Not found", note("That is not a valid Kubernetes name."));
  else PAGES.get(view)(page, ...names);
  showFreshness();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

addEventListener("hashchange", route);
addEventListener("pointerdown", () => (pressedAt = performance.now()));
signOut.addEventListener("click", () => signIn());
// A browser has few connections for each server, and a tab that nobody sees should cost cloudcore nothing.
document.addEventListener("visibilitychange", () => {
  for (const feed of feeds) document.hidden ? feed.stop() : feed.start();
});
document.addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});
route();
