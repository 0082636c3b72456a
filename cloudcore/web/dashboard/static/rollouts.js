// EdgeRollouts: a list, and for one rollout its waves by nodes, the causes of failures, and its history.

import { badge, byName, card, count, field, fill, h, href, link, moment, note, pager, plural, searchInput, table } from "./dom.js";
import { describeTile, nodeTile, tileMap } from "./tiles.js";

// Worst first.
const NODE_TONES = new Map(Object.entries({
  Failed: "bad",
  Reverting: "warn back",
  Offline: "off",
  Pulling: "busy pull",
  Updating: "busy",
  Soaking: "busy soak",
  Waiting: "idle",
  Reverted: "skip",
  Healthy: "ok",
}));
const WORST_FIRST = [...NODE_TONES.keys()];
const PHASE_TONES = new Map(Object.entries({ Progressing: "busy", Paused: "warn", Complete: "ok", RolledBack: "bad", Superseded: "skip" }));

const nodeState = (state) => [NODE_TONES.get(state) ?? "idle", state];
const byState = (a, b) => WORST_FIRST.indexOf(a) - WORST_FIRST.indexOf(b);
const phaseTone = (phase) => PHASE_TONES.get(phase) ?? "idle";

// Green is for a rollout that has nothing left to send, and no failed node.
function phaseBadge(rollout) {
  const tone = phaseTone(rollout.phase);
  return badge(tone === "ok" && (rollout.failed || !rollout.ready) ? "warn" : tone, rollout.phase);
}

const waveText = ({ wave, waves }) => (wave ? `${wave} of ${waves}` : "");

function nodesText({ revision, nodes, healthy, failed, offline }) {
  const parts = [`${count(healthy)} of ${count(nodes)} healthy`, failed && `${count(failed)} failed`, offline && `${count(offline)} offline`];
  return revision ? parts.filter(Boolean).join(", ") : "";
}

export function rolloutsPage(page, namespace) {
  const body = h("div", { class: "rollouts" });
  const cells = ([name, one]) => [
    h("a", { href: href("rollouts", ...name.split("/")), "data-key": name }, name),
    phaseBadge(one), one.revision || "", one.stableRevision || "", waveText(one), nodesText(one), one.message,
  ];
  const list = pager(
    body,
    (shown) => table(["Name", "Phase", "Revision", "Stable", "Wave", "Nodes", "Message"], shown.map(cells)),
    () => `There is no EdgeRollout in ${namespace ? `the namespace ${namespace}` : "the namespaces that cloudcore watches"}.`,
  );
  const show = (_, rows) => list([...rows].sort(([a], [b]) => byName(a, b)));
  // It stays outside the view, for a viewer who may list rollouts only in some namespaces.
  const input = h("input", { value: namespace, placeholder: "All namespaces", spellcheck: "false", autocapitalize: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = href("rollouts", ...[input.value.trim()].filter(Boolean));
  };
  page.show(
    "Rollouts",
    h("form", { class: "filters", onsubmit }, field("Namespace", input), h("button", {}, "Show")),
    page.live(namespace ? `rollouts/${namespace}` : "rollouts", show, card("", body)),
  );
}

function facts(rollout) {
  const pairs = [
    ["Revision", rollout.revision],
    ["Stable revision", rollout.stableRevision],
    ["Wave", waveText(rollout)],
    ["Revision on disk", `${count(rollout.updated)} of ${plural(rollout.nodes, "node")}`],
  ];
  return [
    h("p", { class: "verdict" }, phaseBadge(rollout), nodesText(rollout)),
    rollout.message && h("p", {}, rollout.message),
    rollout.conflict && rollout.conflict !== rollout.message && h("p", {}, badge("warn", rollout.conflict)),
    rollout.revision > 0 && h("dl", {}, pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
  ];
}

function historyTable(entries) {
  if (!entries.length) return note("There is no revision yet.");
  const cells = ({ revision, outcome, createdAt, changes = [], message }) =>
    [revision, badge(phaseTone(outcome), outcome), moment(createdAt), changes.join(", "), message];
  return table(["Revision", "Outcome", "Created", "Changes", "Message"], entries.map(cells).reverse());
}

export function rolloutPage(page, namespace, name) {
  const [summary, unlisted, causes, revisions] = [h("div"), note(), h("div", { class: "node-causes" }), h("div", { class: "rollouts" })];
  const map = tileMap(), tiles = new Map();
  let rollout, rows = new Map(), names = [];

  const cells = (node) => {
    const { wave, state, cause } = rows.get(node);
    return [link("fleet", node), wave, badge(...nodeState(state)), cause ?? note("The status has no room for this cause.")];
  };
  const list = pager(
    causes,
    (shown) => table(["Node", "Wave", "State", "Cause"], shown.map(cells)),
    () => "None of the nodes shown has failed, or has a cause to wait.",
    () => 20,
  );

  const drawState = ([state, nodes]) => h(
    "div",
    { class: "state" },
    h("p", {}, badge(nodeState(state)[0], `${count(nodes.length)} ${state}`)),
    h("div", { class: "tiles" }, nodes.map((node) => tiles.get(node).element)),
  );
  const drawWave = (states, index) => {
    const size = plural(states.reduce((sum, [, nodes]) => sum + nodes.length, 0), "node");
    const title = `Wave ${index + 1}`, about = index < rollout.wave ? size : `${size}, not opened`;
    return h("div", { class: "wave", role: "group", "aria-label": title }, h("h3", {}, title, h("span", {}, about)), states.map(drawState));
  };

  function draw() {
    const text = search.value.trim().toLowerCase(), shown = names.filter((node) => node.includes(text));
    const waves = Array.from({ length: rollout.waves }, () => new Map());
    for (const node of shown) {
      const { wave, state } = rows.get(node), states = waves[wave - 1];
      (states.get(state) ?? states.set(state, []).get(state)).push(node);
    }
    const layout = waves.map((states) => [...states].sort(([a], [b]) => byState(a, b)));
    const empty = names.length ? "No node matches the search." : "No node is listed in this rollout.";
    map.show([rollout.wave, layout, empty], shown.length, () => (shown.length ? layout.map(drawWave) : note(empty)));
    const explained = shown.filter((node) => rows.get(node).cause || rows.get(node).state === "Failed");
    const lacksCause = (node) => Number(!rows.get(node).cause);
    list(explained.sort((a, b) => byState(rows.get(a).state, rows.get(b).state) || lacksCause(a) - lacksCause(b)));
  }

  function update(head, latest) {
    [rollout, rows] = [head, latest];
    for (const node of tiles.keys()) if (!rows.has(node)) tiles.delete(node);
    for (const [node, row] of rows) {
      const tile = tiles.get(node) ?? tiles.set(node, { element: nodeTile(node) }).get(node);
      if (tile.row === row) continue;
      const given = row.revision && `given revision ${row.revision}`;
      describeTile(tile.element, nodeState(row.state), given, [given, row.cause].filter(Boolean).join(", "));
      tile.row = row;
    }
    names = [...rows.keys()].sort(byName);
    fill(summary, facts(rollout));
    fill(unlisted, rollout.nodes > rows.size && `${plural(rollout.nodes - rows.size, "more node")} not listed in the status.`);
    fill(revisions, historyTable(rollout.history));
    draw();
  }

  const search = searchInput("Node name", draw);
  page.show(`${namespace}/${name}`, page.live(
    `rollouts/${namespace}/${name}`,
    update,
    card("", summary),
    h("div", { class: "filters" }, field("Search", search)),
    card("Failures and waits", causes),
    card("Waves", unlisted, map.elements),
    card("History", revisions),
  ));
}
