// One node: its state, its traffic and lag, and its objects.

import { badge, byName, bytes, card, count, field, fill, h, moment, note, pager, plural, searchInput, seconds, svg, table } from "./dom.js";
import { BUDGET_WAIT, STATES } from "./fleet.js";

const MIN_PLOT_MINUTES = 30;
const HELD = ["idle held", "Held back"];
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });

// A bar for each minute up to `end`. A minute of which nothing is known has none.
function plot(values, end, format) {
  const known = values.filter((value) => value !== null);
  if (!known.length) return note("No samples yet. They are taken each minute while the node is connected.");
  const width = Math.max(MIN_PLOT_MINUTES, values.length), peak = Math.max(...known);
  const time = (back) => clock.format(new Date((end - back * 60) * 1000));
  const summary = `Latest ${format(known.at(-1))} at ${time(values.length - 1 - values.findLastIndex((value) => value !== null))}, peak ${format(peak)}`;
  const bars = values.map((value, index) => {
    const back = values.length - 1 - index, height = Math.max(1.5, (100 * value) / (peak || 1));
    const box = { x: width - 1 - back + 0.12, width: 0.76, y: 100 - height, height };
    return value !== null && svg("rect", box, svg("title", {}, `${time(back)}: ${format(value)}`));
  });
  return h(
    "figure",
    {},
    h("figcaption", {}, summary),
    svg("svg", { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": summary }, bars),
    h("div", { class: "axis" }, [width - 1, Math.floor(width / 2), 0].map((back) => h("span", {}, time(back)))),
  );
}

function budgetUse(budget) {
  if (!budget) return "none";
  if (budget.error) return "not valid";
  if (budget.usedBytes === null) return `${budget.text}; its use is not known`;
  const bar = h("progress", { value: budget.usedBytes, max: Math.max(1, budget.limitBytes), "aria-label": "Share of the budget that is used" });
  return [h("div", {}, `${bytes(budget.usedBytes)} of ${budget.text}`), bar, note(`until ${moment(budget.periodEnd)}`)];
}

// `node.known` has null for whatever cloudcore does not know.
function facts(node) {
  const known = (value, format) => (value == null || value === "" ? "not known" : format(value));
  const { lastCounts, outbox, lastOutbox, clockSkewSeconds, work, unnamedWork } = node.known;
  const objects = (which) => known(node.known[which], count) + (lastCounts ? ` (${count(lastCounts[which])} as of ${moment(lastCounts.at)})` : "");
  const estimate = (direct) => ({ total = 0 }) => (total ? `about ${bytes(total)}` : bytes(0)) + (direct ? `, and ${bytes(direct)} pulled directly` : "");
  const pairs = [
    ["Last contact", known(node.lastContact, moment)],
    ["Heartbeat", known(node.heartbeatSeconds, (period) => `every ${count(period)} s`)],
    ["Objects in sync", objects("inStep")],
    ["Objects pending", objects("pending")],
    ["Outbox", known(outbox, count) + (lastOutbox == null ? "" : ` (${count(lastOutbox)} at the last report)`)],
    ["Traffic today", known(node.ipBytesToday, estimate(node.directBytesToday))],
    ["Traffic this month", known(node.ipBytesThisMonth, estimate(node.directBytesThisMonth))],
    ["Budget", budgetUse(node.budget)],
    ["Agent", known(node.agent, String)],
    ["Clock skew", known(clockSkewSeconds, (skew) => `${count(skew)} s`)],
    ["Certificate expires", known(node.certificateExpires, moment)],
    ["Work", known(work, () => (work.join(", ") || "none") + (unnamedWork ? `, and ${count(unnamedWork)} more` : ""))],
    ["Last error", node.lastError === "" ? "none" : known(node.lastError, (error) => `${error} (${moment(node.lastErrorAt)})`)],
  ];
  const state = node.held && node.state === "in-step" ? HELD : STATES[node.state];
  const held = node.held > 0 && h("span", {}, `${plural(node.held, "object")} not at the cluster's version`);
  const wait = node.budget?.wait || node.budget?.error;
  return [
    h("p", { class: "verdict" }, badge(...state), node.problem, held),
    wait && h("p", { class: "verdict" }, badge(...BUDGET_WAIT), wait),
    h("dl", {}, pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
    h("p", { class: "labels" }, Object.entries(node.labels).map(([key, value]) =>
      h("a", { href: `#/fleet?${new URLSearchParams({ label: `${key}=${value}` })}`, "data-key": key }, value ? `${key}=${value}` : key))),
  ];
}

function causes({ traffic: rows, pullsDirectly, directBytesToday, directBytesThisMonth }) {
  if (!rows.length) return note("No traffic is counted for this month.");
  return [
    table(["Cause", "Today", "This month"], rows.map(([cause, today, month]) => [cause, bytes(today), bytes(month)])),
    note("An estimate of IP bytes in both directions, with TLS and TCP. Days and months are in UTC."),
    (pullsDirectly || directBytesThisMonth > 0) && note(`Images pulled directly from registries are not counted here, or in the budget. Jobs pulled ${bytes(directBytesToday)} that way today, and ${bytes(directBytesThisMonth)} this month.`),
  ];
}

const DELIVERY = {
  "in-step": () => badge("ok", "On disk"),
  pending: (row) => badge("warn", `Pending since ${moment(row.since)}`),
  removing: (row) => badge("warn", `To be removed since ${moment(row.since)}`),
  refused: (row) => badge("bad", `Refused: ${row.refusal}`),
  behind: () => badge("warn", "Out of date on the node"),
  missing: () => badge("warn", "Not delivered yet"),
  frozen: () => badge("warn", "Frozen"),
  held: (row) => badge(row.holdFailed ? "warn" : HELD[0], HELD[1]),
  unknown: () => badge("idle", "Not known"),
};

export function nodePage(page, name) {
  const [summary, traffic, lag, split, objects, remarks] = Array.from({ length: 6 }, () => h("div"));
  objects.className = "objects";
  split.className = "causes";
  let all = [];
  const list = pager(
    objects,
    (rows) => table(["Kind", "Name", "State", "Version on disk", "ObjectSync"], rows.map((row) => [row.kind, row.name, [DELIVERY[row.state](row), row.hold && note(row.hold)], row.version, row.record])),
    () => (all.length ? "No object matches the search." : "No pin or receipt names this node."),
  );
  const draw = () => list(all.filter((row) => `${row.kind}/${row.name}`.toLowerCase().includes(search.value.trim().toLowerCase())));
  const search = searchInput("Kind or name", draw);
  const showObjects = (head, rows) => {
    const inSync = (row) => Number(row.state === "in-step");
    all = [...rows.values()].sort((a, b) => inSync(a) - inSync(b) || byName(a.kind, b.kind) || byName(a.name, b.name));
    const policies = head.silentPolicies === 1 ? "1 policy that selects this node keeps" : `${head.silentPolicies} policies that select this node keep`;
    fill(
      remarks,
      head.silentPolicies > 0 && note(`${policies} no receipts. Such objects are counted above, but not listed here.`),
      head.unnamed > 0 && note(`Only the oldest pending objects show when they became pending. Of the ${count(head.unnamed)} others, those without a pin or receipt are not listed.`),
      all.some((row) => row.state === "frozen") && note("The node keeps a frozen object as it is, and gets no update of it. “cloudcore why” shows the cause."),
      all.some((row) => row.state === "unknown") && note("“Not known” means that cloudcore lacks either the node's version or the current one. “cloudcore why” shows more about such an object."),
    );
    draw();
  };
  const showNode = (node) => {
    fill(summary, facts(node));
    fill(traffic, plot(node.history.bytes, node.history.end, bytes));
    fill(split, causes(node));
    fill(lag, plot(node.history.lag, node.history.end, seconds));
  };
  page.show(name, page.live(
    `fleet/${name}`,
    showNode,
    card("", summary),
    h("div", { class: "pair" }, card("Traffic per minute", traffic), card("Delivery lag", lag)),
    card("Traffic by cause", split),
    card("Objects", page.live(`fleet/${name}/objects`, showObjects, h("div", { class: "filters" }, field("Search", search)), remarks, objects)),
  ));
}
