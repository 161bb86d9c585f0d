// Lays out a directed graph in columns, from left to right.

import { h } from "../core/dom.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [264, 46, 72, 10];

/** A node is `{id, tone, content}`, and an edge is `{from, to, tone}`. */
export function graph(name, nodes, allEdges) {
  const depth = new Map(nodes.map((node) => [node.id, 0]));
  const edges = allEdges.filter(({ from, to }) => from !== to && depth.has(from) && depth.has(to));
  deepen(depth, withoutCycles(nodes, edges));
  const columns = Map.groupBy(nodes, (node) => depth.get(node.id));
  const rows = Math.max(...[...columns.values()].map((column) => column.length));
  const place = new Map();
  for (const [across, column] of columns) {
    for (const [down, node] of column.entries()) {
      const top = (down + (rows - column.length) / 2) * (HEIGHT + DOWN);
      place.set(node.id, { x: across * (WIDTH + ACROSS), y: top });
    }
  }
  const [width, height] = [columns.size * (WIDTH + ACROSS) - ACROSS, rows * (HEIGHT + DOWN) - DOWN];
  const lines = edges.map(({ from, to, tone }) =>
    h(`path.${tone ?? ""}`, { d: curve(place.get(from), place.get(to)) }),
  );
  const boxes = nodes.map(({ id, tone, content }) => {
    const { x, y } = place.get(id);
    return h(
      `div.node.${tone}`,
      { key: id, style: pixels({ left: x, top: y, width: WIDTH, height: HEIGHT }) },
      content,
    );
  });
  const drawing = h("svg", { width, height, "aria-hidden": "true" }, lines);
  return h(
    "div.graph",
    { tabindex: 0, role: "group", "aria-label": name },
    h("div", { style: pixels({ width, height }) }, drawing, boxes),
  );
}

/** Workflows can call each other. The edge that closes a circle is drawn, but moves nothing. */
function withoutCycles(nodes, edges) {
  const [open, seen, kept] = [new Set(), new Set(), []];
  const leaving = Map.groupBy(edges, (edge) => edge.from);
  function visit(id) {
    if (seen.has(id)) return;
    seen.add(id);
    open.add(id);
    for (const edge of leaving.get(id) ?? []) {
      if (open.has(edge.to)) continue;
      visit(edge.to);
      kept.push(edge);
    }
    open.delete(id);
  }
  for (const node of nodes) visit(node.id);
  return kept.reverse(); // so that the edges into a node come before those out of it
}

function deepen(depth, edges) {
  for (const { from, to } of edges) depth.set(to, Math.max(depth.get(to), depth.get(from) + 1));
}

function curve(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  return `M${x1},${y1} C${x1 + ACROSS / 2},${y1} ${x2 - ACROSS / 2},${y2} ${x2},${y2}`;
}

const pixels = (sizes) =>
  Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));
