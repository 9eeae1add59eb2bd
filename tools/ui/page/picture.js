// The ranks on their nodes, coloured by their group along one axis, and what the chosen rank holds.
import { state, update } from "./address.js";
import * as format from "./format.js";
import { el, fill, share, tone } from "./parts.js";

const MEANINGS = {
  tp: "splits the linears and the heads",
  sp: "splits the tokens, and the heads inside attention",
  ring: "splits the tokens inside attention too",
  dp: "splits the batch",
  replicas: "holds copies of the sharded weights",
  pp: "splits the layers",
  ep: "shares out the experts, on ranks that it borrows from the other axes",
};
const FEW = 16, MANY = 128;  // ranks up to which each is drawn large, and with its shares

export function showPicture(card, picture) {
  const { axes, totals, ranks_per_node: perNode } = picture;
  const count = axes.tp.places.length, plain = count > MANY;
  const used = Object.keys(axes).filter((name) => axes[name].size > 1);
  const axis = used.includes(state.axis) ? state.axis : (used[0] ?? "dp"), { size, groups } = axes[axis];
  const second = axis === "ep" ? "experts" : "heads";
  const bar = second === "heads" && !totals.heads ? "linear_heads" : second;

  const cells = axes.tp.places.map((_, rank) => {
    const held = !plain && heldBy(picture, rank);
    const properties = { onmouseenter: () => choose(rank), onclick: () => choose(rank), onfocus: () => choose(rank) };
    if (plain) return el("div.rank", properties);
    return el("div.rank", { ...properties, tabIndex: 0 },
      `${rank}`, share(held.tokens, totals.tokens), share(held[bar], totals[bar]));
  });
  const nodes = Array.from({ length: Math.ceil(count / perNode) }, (_, node) =>
    el("div.node", !plain && el("span", `node ${node}`), el("div", cells.slice(node * perNode, (node + 1) * perNode))));
  const buttons = used.map((name) =>
    el("button.small", { ariaPressed: name === axis, onclick: () => update({ axis: name }) },
      `${name} ${axes[name].size}`));
  const number = count / size === 1 ? "One group" : `${format.count(count / size)} groups`;
  const caption = el("p.muted.small",
    size > 1 && `${number} of ${format.count(size)} along ${axis}, which ${MEANINGS[axis]}. `,
    plain ? "Each box is a node. Point at a rank to see its group."
      : `A rank's bars are its tokens and its ${second}.`);
  const holdings = el("div.holdings");
  cells.forEach((cell, rank) => cell.style.setProperty("--tone", tone(groups[rank])));

  function choose(rank) {
    const held = heldBy(picture, rank);
    cells.forEach((cell, other) => {
      cell.classList.toggle("peer", groups[other] === groups[rank]);
      cell.classList.toggle("chosen", other === rank);
    });
    holdings.style.setProperty("--tone", tone(groups[rank]));
    fill(holdings,
      el("p", el("b", `Rank ${rank}, node ${Math.floor(rank / perNode)}`),
        el("span.muted", used.map((name) => `${name} ${axes[name].places[rank]}`).join(" · "))),
      holding("Tokens", held.tokens, totals.tokens),
      holding("Tokens in attention", held.attended, totals.tokens),
      totals.heads > 0 && holding("Query heads", held.heads, totals.heads),
      totals.heads > 0 && holding("KV heads", held.kv_heads, totals.kv_heads),
      totals.linear_heads > 0 && holding("Linear attention's key heads", held.linear_heads, totals.linear_heads),
      totals.experts > 0 && holding("Experts of a layer", held.experts, totals.experts),
      axes.pp.size > 1 && holding("Layers", held.layers, totals.layers),
      picture.samples.length > 1 && holding("Samples of a step", held.samples, totals.samples));
  }

  const kind = plain ? "div.nodes.many" : count > FEW ? "div.nodes" : "div.nodes.few";
  const sizes = { "--columns": Math.min(perNode, plain ? 4 : 8), "--side": `${count > 1024 ? 6 : 13}px` };
  fill(card,
    el("div.heading", el("h2", "Ranks"), el("div.axes", buttons), caption),
    el("div.cluster", el(kind, sizes, nodes), holdings));
  choose(0);
}

function heldBy(picture, rank) {
  const { tp, sp, ring, dp, replicas, pp, ep } =
    Object.fromEntries(Object.entries(picture.axes).map(([name, { places }]) => [name, places[rank]]));
  return {
    tokens: picture.tokens[ring][sp],
    attended: picture.attended[ring],
    heads: picture.heads[tp][sp],
    kv_heads: picture.kv_heads[tp][sp],
    linear_heads: picture.linear_heads[tp][sp],
    experts: picture.experts[ep],
    layers: picture.layers[pp],
    samples: picture.samples[replicas * picture.axes.dp.size + dp],
  };
}

function holding(name, spans, whole) {
  const size = spans.reduce((sum, [start, stop]) => sum + stop - start, 0);
  const title = spans.map(([start, stop]) => `${format.count(start)} to ${format.count(stop - 1)}`).join(", ");
  return el("div", { title },
    el("p", name, el("span.muted", `${format.count(size)} of ${format.count(whole)}`)), share(spans, whole));
}
