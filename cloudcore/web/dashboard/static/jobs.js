// Pre-pull jobs and pipelines: the list of each, and one's grid of nodes by images or tasks.

import { arrows, badge, byName, card, count, field, fill, h, link, moment, note, pager, table } from "./dom.js";

const TONES = new Map(Object.entries({
  ok: ["Completed", "Succeed", "Successful", "Success", "Pulled"],
  bad: ["Failure", "Failed"],
  busy: ["InProgress", "Running"],
  warn: ["Ignored", "Rescued"],
  skip: ["Skipped"],
}).flatMap(([tone, phases]) => phases.map((phase) => [phase, tone])));
const WORST_FIRST = ["bad", "busy", "warn", "idle", "ok", "skip"];
const KINDS = { prepulls: ["Pre-pull jobs", "ImagePrePullJob"], pipelines: ["Pipelines", "Pipeline"] };
const MAX_CELLS = 4000;

const toneOf = (phase) => TONES.get(phase) ?? "idle";
const phase = (word) => badge(toneOf(word), word);

function progress(job) {
  if (!job.total) return "";
  const text = `${count(job.done)} of ${count(job.total)} nodes done${job.failed ? `, ${count(job.failed)} failed` : ""}`;
  return h("span", { class: "progress" }, h("progress", { value: job.done, max: job.total, "aria-hidden": "true" }), text);
}

export function jobsPage(page, view) {
  const [title, kind] = KINDS[view], body = h("div");
  const list = pager(
    body,
    (jobs) => table(["Name", "Phase", "Progress", "Created"], jobs.map(([name, job]) => [link(view, name), phase(job.phase), progress(job), moment(job.created)])),
    () => `There is no ${kind} in this cluster.`,
  );
  const show = (_, rows) => list([...rows].sort(([a, x], [b, y]) => byName(y.created, x.created) || byName(a, b)));
  page.show(title, page.live(view, show, card("", body)));
}

// `explain(node, column, row)` gives what is shown for the chosen cell.
function gridPage(page, view, name, explain) {
  const [summary, grid, legend] = [h("div"), h("div", { class: "grid" }), h("p", { class: "legend" })];
  const detail = h("section", { class: "card detail", "aria-label": "Chosen cell", "aria-live": "polite" }, note("Choose a cell to see its result."));
  let columns = [], rows = new Map(), chosen, told;

  const cell = (node, word, index) => h("td", {}, h("button", {
    class: `cell ${toneOf(word)}`,
    tabindex: -1,
    title: word,
    "data-key": `${node}/${index}`,
    "aria-label": `${node}, ${columns[index].name}: ${word}`,
    "aria-pressed": String(chosen?.node === node && chosen.index === index),
    onclick: () => {
      chosen = { node, index };
      draw();
      detail.scrollIntoView({ block: "nearest" });
    },
  }));
  const drawTable = (nodes) => {
    const element = h("div", { class: "scroll" }, h(
      "table",
      {},
      h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "Node"), columns.map((column) => h("th", { scope: "col" }, column.name)))),
      h("tbody", {}, nodes.map((node) => h("tr", {}, h("th", { scope: "row" }, link("fleet", node)), rows.get(node).cells.map((word, index) => cell(node, word, index))))),
    ));
    (element.querySelector('[aria-pressed="true"]') ?? element.querySelector(".cell"))?.setAttribute("tabindex", 0);
    return element;
  };
  const list = pager(
    grid,
    drawTable,
    () => (rows.size ? "No node matches the search." : "No node has a result yet."),
    () => Math.max(5, Math.min(25, Math.floor(MAX_CELLS / (columns.length || 1)))),
  );
  arrows(grid, ".cell", (_, at, way) => at + way * columns.length);

  function draw() {
    const rank = (row) => Math.min(...row.cells.map((word) => WORST_FIRST.indexOf(toneOf(word))));
    const found = [...rows].filter(([node]) => node.includes(search.value.trim().toLowerCase())).map(([node, row]) => [rank(row), node]);
    list(found.sort(([x, a], [y, b]) => x - y || byName(a, b)).map(([, node]) => node));
    const row = rows.get(chosen?.node), column = columns[chosen?.index];
    if (!row || !column || told === (told = JSON.stringify([chosen, column, row.cells[chosen.index], row.reasons]))) return;
    fill(detail, h("h2", {}, `${column.name} on ${chosen.node}`), h("p", {}, phase(row.cells[chosen.index])), explain(chosen.node, column, row));
  }

  const search = h("input", { type: "search", placeholder: "Node name", oninput: draw });
  const show = (job, latest) => {
    [columns, rows] = [job.columns, latest];
    fill(summary, h("p", { class: "verdict" }, phase(job.phase), progress(job)), job.reason && note(job.reason));
    fill(legend, [...new Set([...rows.values()].flatMap((row) => row.cells))].sort().map(phase));
    draw();
  };
  const results = card("", h("div", { class: "filters" }, field("Search", search)), grid, legend);
  page.show(name, page.live(`${view}/${name}`, show, card("", summary), h("div", { class: "split" }, results, detail)));
}

const block = (title, text) => text && [h("h3", {}, title), h("pre", { tabindex: 0, "data-key": title }, text)];

export function prepullPage(page, name) {
  gridPage(page, "prepulls", name, (_, column, row) => [block("Image", row.reasons[column.number]), block("Node", row.reason)].flat());
}

export function pipelinePage(page, name) {
  let output;
  gridPage(page, "pipelines", name, (node, column) => {
    const body = h("div");
    const attempt = (result) => h(
      "div",
      {},
      note(`Attempt ${result.attempt}: ${result.phase}${result.rc == null ? "" : `, exit status ${result.rc}`}`),
      block("Error", result.error),
      block("Standard output", result.stdout),
      block("Standard error", result.stdErr),
    );
    const show = (head) => fill(body, head.attempts.length ? head.attempts.map(attempt) : note("No result."), head.reason && note(head.reason));
    output?.stop();
    return (output = page.live(`pipelines/${name}/${column.number}/${node}`, show, body));
  });
}
