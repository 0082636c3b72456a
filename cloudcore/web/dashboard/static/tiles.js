// A map with a tile for each node. A few tiles show their names, and many show only a sign.

import { arrows, fill, h, href } from "./dom.js";

const MAX_NAMED_TILES = 48;

function tileAbove(tiles, at, way) {
  const from = tiles[at];
  let to = at;
  while (tiles[to]?.offsetTop === from.offsetTop) to += way;
  const top = tiles[to]?.offsetTop, distance = (index) => Math.abs(tiles[index].offsetLeft - from.offsetLeft);
  while (tiles[to + way] && tiles[to + way].offsetTop === top && distance(to + way) < distance(to)) to += way;
  return to;
}

export const nodeTile = (name) => h("a", { href: href("fleet", name), tabindex: -1, "data-key": name });

// A named tile shows `brief`. The readout and a screen reader give `full`.
export function describeTile(tile, [tone, word], brief, full) {
  const about = (text) => [word, text].filter(Boolean).join(" · ");
  tile.className = `tile ${tone}`;
  tile.ariaLabel = `${tile.dataset.key}: ${about(full)}`;
  tile.dataset.about = about(brief);
}

// `show(layout, tileCount, draw)` calls `draw` for the content, unless `layout` equals the last one.
export function tileMap() {
  const map = h("div", { class: "map" }), readout = h("p", { class: "readout" });
  let shown;
  arrows(map, ".tile", tileAbove);
  for (const event of ["pointerover", "focusin"]) {
    map.addEventListener(event, ({ target }) => (readout.textContent = target.closest(".tile")?.ariaLabel ?? readout.textContent));
  }
  function show(layout, tileCount, draw) {
    if (shown === (shown = JSON.stringify(layout))) return;
    map.classList.toggle("named", tileCount <= MAX_NAMED_TILES);
    readout.textContent = tileCount > MAX_NAMED_TILES ? "Point at a node, or move among them with the arrow keys." : "";
    const focused = map.querySelector(":focus"); // moving a tile takes the focus from it
    fill(map, draw());
    if (focused?.isConnected) focused.focus({ preventScroll: true });
    if (!map.querySelector('.tile[tabindex="0"]')) map.querySelector(".tile")?.setAttribute("tabindex", 0);
  }
  return { elements: [map, readout], show };
}
