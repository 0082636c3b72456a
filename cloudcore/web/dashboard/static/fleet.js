// The map of all nodes. A tile lasts as long as its node, so that a change updates only one tile.

import { badge, byName, card, count, field, fill, h, link, moment, note, pager, plural, table } from "./dom.js";
import { Selection } from "./selection.js";
import { describeTile, nodeTile, tileMap } from "./tiles.js";

// Worst first.
export const STATES = {
  failing: ["bad", "Failing"],
  offline: ["off", "Offline"],
  pending: ["warn", "Pending"],
  unknown: ["idle", "Not known"],
  "in-step": ["ok", "In sync"],
};
const RANKS = Object.keys(STATES);
const MAX_GROUPS = 60;

function detail(row) {
  const contact = row.state === "offline" && row.lastContact && `last contact ${moment(row.lastContact)}`;
  return [row.problem || [row.counts, contact].filter(Boolean).join(", "), row.budgetWait].filter(Boolean).join("; ");
}

// A node that waits for its budget is still in sync, but needs attention.
export const BUDGET_WAIT = ["warn", "Waits for its budget"];
const stateOf = (row) => (row.budgetWait && row.state === "in-step" ? BUDGET_WAIT : STATES[row.state]);

const labelOf = (labels, key) => (Object.hasOwn(labels, key) ? labels[key] : undefined);

export function fleetPage(page) {
  const query = new URLSearchParams(location.hash.split("?")[1]);
  const tiles = new Map();
  let rows = new Map(), names = [], offered = "";

  const choose = (key, value) => {
    value ? query.set(key, value) : query.delete(key);
    history.replaceState(history.state, "", `#/fleet${query.size ? `?${query}` : ""}`);
    key === "label" ? selection.follow(value) : draw();
  };
  const input = (key, attributes) =>
    h("input", { value: query.get(key), "data-key": `input/${key}`, spellcheck: "false", autocapitalize: "off", oninput: (e) => choose(key, e.target.value), ...attributes });
  const group = h("select", { "data-key": "input/group", onchange: () => choose("group", group.value) });
  const label = input("label", { list: "labels", placeholder: "region in (north), tier!=test", "aria-describedby": "selector-note" });
  const selectorNote = h("p", { id: "selector-note", class: "note", "aria-live": "polite" });
  const selection = new Selection(page, label.value, draw);
  const suggestions = h("datalist", { id: "labels" });
  const totals = h("div", { class: "totals", role: "group", "aria-label": "Filter by state" });
  const map = tileMap(), attention = h("div");
  const list = pager(
    attention,
    (shown) => table(["Node", "State", "Why"], shown.map((name) => [link("fleet", name), badge(...stateOf(rows.get(name))), detail(rows.get(name))])),
    () => "None of the nodes shown needs attention.",
    () => 20,
  );

  function update(_, latest) {
    rows = latest;
    let changed = rows.size !== tiles.size, relabelled = changed || !offered;
    for (const name of tiles.keys()) if (!rows.has(name)) tiles.delete(name);
    for (const [name, row] of rows) {
      if (!tiles.has(name)) {
        tiles.set(name, { element: nodeTile(name) });
        changed = true;
      }
      const tile = tiles.get(name);
      if (tile.row === row) continue;
      relabelled ||= JSON.stringify(tile.row?.labels) !== JSON.stringify(row.labels);
      tile.row = row;
      describeTile(tile.element, stateOf(row), row.problem || row.counts, detail(row));
    }
    if (changed) names = [...rows.keys()].sort(byName);
    if (relabelled) offerLabels();
    draw();
  }

  function offerLabels() {
    const values = new Map();
    for (const { labels } of rows.values()) {
      for (const key in labels) (values.get(key) ?? values.set(key, new Set()).get(key)).add(labels[key]);
    }
    const all = [...values.keys()].sort(byName), keys = all.filter((key) => values.get(key).size <= MAX_GROUPS);
    const pairs = keys.flatMap((key) => [...values.get(key)].map((value) => `${key}=${value}`)).slice(0, 500);
    const titles = all.map((key) => (keys.includes(key) ? key : `${key} (${count(values.get(key).size)} values, too many)`));
    if (offered === (offered = JSON.stringify([titles, pairs]))) return;
    fill(suggestions, pairs.map((value) => h("option", { value })));
    fill(group, h("option", { value: "" }, "Nothing"), titles.map((title) => h("option", { disabled: !keys.includes(title) }, title)));
    group.value = keys.includes(query.get("group")) ? query.get("group") : "";
  }

  function draw() {
    const invalid = !selection.waiting && selection.invalid;
    label.ariaInvalid = invalid ? "true" : null;
    fill(selectorNote, selection.waiting ? "The label selector is not applied yet." : invalid && badge("bad", `The label selector is not valid, so it is ignored: ${invalid}`));
    if (!offered || selection.names === undefined) return; // the nodes, or the first selection, have yet to come
    const text = (query.get("search") ?? "").trim().toLowerCase(), state = query.get("state") ?? "";
    const found = names.filter((name) => name.includes(text) && (selection.names?.has(name) ?? true));
    const shown = found.filter((name) => !state || rows.get(name).state === state);
    const total = (key, label) => h(
      "button",
      { "aria-pressed": String(state === key), "data-key": `state-${key}`, onclick: () => choose("state", state === key ? "" : key) },
      h("b", {}, count(found.filter((name) => !key || rows.get(name).state === key).length)), " ", label,
    );
    fill(totals, total("", h("span", {}, "All nodes")), ["in-step", "pending", "failing", "offline", "unknown"].map((key) => total(key, badge(...STATES[key]))));
    drawMap(shown);
    const rank = (name) => RANKS.indexOf(rows.get(name).state);
    list(shown.filter((name) => rows.get(name).state !== "in-step" || rows.get(name).budgetWait).sort((a, b) => rank(a) - rank(b)));
  }

  function drawMap(shown) {
    const groups = new Map();
    for (const name of shown) {
      const value = group.value && labelOf(rows.get(name).labels, group.value);
      const title = group.value && (value === undefined ? `without ${group.value}` : `${group.value}=${value}`);
      (groups.get(title) ?? groups.set(title, []).get(title)).push(name);
    }
    const sections = () => [...groups.keys()].sort(byName).map((title) => h(
      "div",
      {},
      title && h("h3", {}, title, h("span", {}, plural(groups.get(title).length, "node"))),
      h("div", { class: "tiles" }, groups.get(title).map((name) => tiles.get(name).element)),
    ));
    const empty = names.length ? "No node matches the search and filters." : "No edge node has joined yet. Make a token with “cloudcore token”, then run “edgecore join” on a device.";
    map.show([[...groups], empty], shown.length, () => (shown.length ? sections() : note(empty)));
  }

  page.show("Fleet", page.live(
    "fleet",
    update,
    totals,
    card(
      "",
      h("div", { class: "filters" },
        field("Search", input("search", { type: "search", placeholder: "Node name" })),
        field("Label", label),
        field("Group by", group),
        suggestions),
      selectorNote,
      map.elements,
    ),
    card("Needs attention", attention),
  ));
}
