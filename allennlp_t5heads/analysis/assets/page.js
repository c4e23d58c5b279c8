"use strict";
// Users' text reaches the page only as text nodes, so markup in it stays text.

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const data = JSON.parse(byId("data").textContent);
const nav = document.querySelector("nav");
const SPACE = "▁"; // begins a word
const MAP_PIXELS = data.headCount > 8 ? 36 : 44;
const FAINTEST_LINE = 0.01;
const EIGHT_COLOURS = ["#1f6fc4", "#d9620b", "#21883a", "#cf2f3a", "#8453c2", "#0d8794",
                       "#c23d96", "#8a6d1a"];

/** [red, green, blue] for each head. Turning by the golden angle keeps neighbours far apart. */
const colours = range(data.headCount).map((head) => {
  const pen = document.createElement("canvas").getContext("2d");
  const turned = `oklch(${[0.57, 0.48, 0.38][head % 3]} 0.17 ${255 + 137.5 * head})`;
  pen.fillStyle = data.headCount > EIGHT_COLOURS.length ? turned : EIGHT_COLOURS[head];
  pen.fillRect(0, 0, 1, 1);
  return pen.getImageData(0, 0, 1, 1).data.slice(0, 3);
});
const colour = (head, alpha = 1) => `rgba(${colours[head]}, ${alpha})`;

// What the reader has chosen. No heads means all. The encoder's rows are source tokens and the
// other sites' are target tokens, so each text has a held and a pointed token of its own.
const view = { site: "", layer: 0, heads: [], held: {}, pointed: {}, pointing: false };
const site = () => data.sites[view.site];
const side = () => (view.site === "encoder" ? "source" : "target");
const layerNumber = () => Math.min(view.layer, site().layers.length - 1);
const layer = () => site().layers[layerNumber()];
const query = () => view.held[side()] ?? view.pointed[side()] ?? 0;

function heads() {
  const chosen = layer().heads.filter((head) => view.heads.includes(head));
  return chosen.length ? chosen : layer().heads;
}

// The weights

/** One head's weights for one query. A layer is stored as int16 [kept heads, queries, keys]. */
function weightsOf(stored, head, query) {
  if (!stored.multiples) {
    const text = atob(stored.base64);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    stored.multiples = new Int16Array(bytes.buffer);
  }
  const { queries, keys } = site();
  const start = (stored.heads.indexOf(head) * queries.length + query) * keys.length;
  const weights = new Float32Array(keys.length);
  for (let key = 0; key < keys.length; key++) {
    weights[key] = stored.step * stored.multiples[start + key];
  }
  return weights;
}

/** For each key, the chosen heads' weights, and the head and value of the strongest. */
function linksOf(query) {
  const chosen = heads();
  const rows = chosen.map((head) => weightsOf(layer(), head, query));
  return site().keys.map((_, key) => {
    const values = rows.map((row) => row[key]);
    const value = values.reduce((best, next) => (Math.abs(next) > Math.abs(best) ? next : best));
    return { query, key, values, value, head: chosen[values.indexOf(value)] };
  });
}

const strength = (value) => Math.abs(value) / layer().scale;
const strongestFirst = (links) => [...links].sort((a, b) => Math.abs(b.value) - Math.abs(a.value));

// The view in the URL

function readUrl() {
  const url = new URLSearchParams(location.hash.slice(1));
  const below = (limit, text) => (/^\d+$/.test(text) && +text < limit ? +text : undefined);
  view.site = Object.keys(data.sites).find((name) => name === url.get("site")) ?? data.opening.site;
  view.layer = below(Infinity, url.get("layer")) ?? data.opening.layer;
  view.heads = url.get("heads")?.split(",").flatMap((text) => below(data.headCount, text) ?? [])
    ?? data.opening.heads;
  view.held = {
    source: below(data.sites.encoder.queries.length, url.get("source")),
    target: below(data.sites.cross.queries.length, url.get("target")),
  };
  showSite();
}

function writeUrl() {
  const fields = { site: view.site, layer: view.layer, heads: view.heads.join() || "all" };
  const pairs = Object.entries({ ...fields, ...view.held }).filter(([, it]) => it !== undefined);
  try {
    history.replaceState(null, "", `#${pairs.map((pair) => pair.join("=")).join("&")}`);
  } catch {
    // A frame in a notebook has no URL to change.
  }
}

// Elements

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const bare = (piece) => piece.replace(/^▁+/, "") || "␣";
const isolated = (piece) => element("bdi", "", bare(piece));

function coloured(target, head) {
  target.style.setProperty("--colour", colour(head));
  return target;
}

function shade(target, { head, value }) {
  target.style.backgroundColor = colour(head, 0.65 * strength(value));
  target.classList.add("shaded");
  target.classList.toggle("negative", value < 0);
  return target;
}

/** A button that changes the view. `showChoices` asks `isChosen` whether it is pressed. */
function choice(label, isChosen, choose) {
  const onclick = (event) => {
    choose(event);
    showChoices();
    writeUrl();
    if (getComputedStyle(nav).position === "sticky") revealHeld(); // or the bar would scroll away
  };
  return Object.assign(element("button", "choice", label), { isChosen, onclick });
}

function revealHeld() {
  document.querySelector("#queries [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}

function replaceButtons(id, buttons) {
  byId(id).replaceChildren(byId(id).firstChild, ...buttons);
}

function chooseHead(head, event) {
  const combining = event.shiftKey || byId("combine").checked;
  const others = view.heads.filter((other) => other !== head);
  if (!combining) view.heads = [head];
  else view.heads = view.heads.includes(head) ? others : [...others, head].sort((a, b) => a - b);
}

// Drawing, from what changes seldom to what changes often

function showSite() {
  const { queries, keys, layers, queryTitle, keyTitle, softmax } = site();
  byId("query-title").textContent = queryTitle;
  byId("key-title").textContent = keyTitle;
  byId("unnormalised").hidden = softmax;
  replaceButtons("layers", range(layers.length).map((number) =>
    choice(number, () => number === layerNumber(), () => { view.layer = number; })));
  byId("queries").replaceChildren(...queries.map(queryButton));
  byId("keys").replaceChildren(...keys.map((label) =>
    element("div", "token", isolated(label), element("small"))));
  // Plain inline spans, so that the browser joins and orders letters as in the text itself.
  byId("reading").replaceChildren(...keys.flatMap((label) => [
    label.startsWith(SPACE) ? " " : "",
    element("span", "", label === SPACE ? "\u2009" : bare(label)),
  ]));
  byId("reading").className = keys.length > 80 ? "long" : "";
  const rows = Math.max(queries.length, keys.length);
  byId("lines").setAttribute("viewBox", `0 0 1 ${rows}`);
  byId("lines").style.setProperty("--rows", rows);
  showOverview();
  showChoices();
}

function queryButton(label, row) {
  const button = element("button", "token", isolated(label));
  const point = () => { view.pointed[side()] = row; view.pointing = true; showQuery(); };
  const hold = (held) => { view.held[side()] = held; point(); writeUrl(); };
  const isHolding = () => view.held[side()] !== undefined;
  button.onpointermove = ({ pointerType }) => {
    if (pointerType !== "touch" && !isHolding() && !(view.pointing && query() === row)) point();
  };
  button.onclick = () => hold(view.held[side()] === row ? undefined : row);
  button.onfocus = () => {
    if (button.matches(":focus-visible")) hold(isHolding() ? row : undefined);
  };
  button.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = byId("queries").children[row + step];
    if (!next) return;
    view.held[side()] = row + step;
    next.focus({ preventScroll: true });
    showQuery();
    writeUrl();
    revealHeld();
  };
  return button;
}

function showOverview() {
  const numbers = range(data.headCount);
  const rowOf = (stored, number) => numbers.map((head) => {
    if (!stored.heads.includes(head)) return element("span", "pruned", "pruned");
    const isChosen = () => number === layerNumber() && heads().includes(head);
    const button = choice(smallMap(stored, head), isChosen, (event) => {
      if (number === layerNumber()) chooseHead(head, event);
      else Object.assign(view, { layer: number, heads: [head] });
    });
    button.title = `layer ${number}, head ${head}`;
    button.tabIndex = -1; // The keyboard makes the same choices in the bar above.
    return coloured(button, head);
  });
  byId("maps").replaceChildren(
    element("span", "", "layer"),
    ...numbers.map((head) => element("span", "", `head ${head}`)),
    ...site().layers.flatMap((stored, number) =>
      [element("span", "", number), ...rowOf(stored, number)]));
}

/** A pixel shows the strongest of the weights that fall in it, so that none is lost. */
function smallMap(stored, head) {
  const { queries, keys } = site();
  const [width, height] = [keys, queries].map(({ length }) => Math.min(length, MAP_PIXELS));
  const pooled = new Float32Array(width * height);
  queries.forEach((_, row) => {
    const first = Math.floor(row * height / queries.length) * width;
    weightsOf(stored, head, row).forEach((value, key) => {
      const pixel = first + Math.floor(key * width / keys.length);
      if (Math.abs(value) > Math.abs(pooled[pixel])) pooled[pixel] = value;
    });
  });
  const image = new ImageData(width, height);
  pooled.forEach((value, pixel) => {
    if (value > 0) image.data.set(colours[head], 4 * pixel);
    // The root makes faint patterns visible.
    image.data[4 * pixel + 3] = 255 * Math.sqrt(Math.abs(value) / stored.scale);
  });
  const canvas = Object.assign(element("canvas"), { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function showChoices() {
  for (const button of document.querySelectorAll(".choice")) {
    button.setAttribute("aria-pressed", button.isChosen());
  }
  headButtons.forEach((button, head) => {
    button.disabled = !layer().heads.includes(head);
    button.title = button.disabled ? "pruned from this layer" : "";
  });
  showQuery();
}

function showQuery() {
  [...byId("queries").children].forEach((button, row) => {
    button.classList.toggle("pointed", row === query());
    button.setAttribute("aria-pressed", row === view.held[side()]);
    button.tabIndex = row === query() ? 0 : -1;
  });
  const links = linksOf(query());
  for (const link of links) {
    shade(byId("keys").children[link.key], link).lastChild.textContent = link.value.toFixed(3);
    shade(byId("reading").children[link.key], link);
  }
  const ordered = strongestFirst(links);
  byId("pointed").textContent = bare(site().queries[query()]);
  byId("spoken").textContent = ordered.slice(0, 3).map(({ key, value }) =>
    `, ${bare(site().keys[key])} ${value.toFixed(2)}`).join("");
  // A text too long for its box scrolls to the strongest word. The last token is often a sink.
  const word = ordered.find(({ key }) => key < links.length - 1) ?? ordered[0];
  const reading = byId("reading");
  reading.scrollTop = reading.children[word.key].offsetTop - reading.clientHeight / 2 + 10;
  showTable(ordered);
  showLines(ordered);
}

function showTable(links) {
  const chosen = heads();
  const columns = chosen.length > 1 ? chosen : [];
  const subject = [view.site, layerNumber(), query(), chosen].join();
  if (subject !== view.tabled) byId("weights").scrollTop = 0;
  view.tabled = subject;
  const cell = ({ head, value }, className, ...more) =>
    shade(element("td", className, value.toFixed(3), ...more), { head, value });
  document.querySelector("thead").replaceChildren(element("tr", "",
    element("th", "", "token ", element("small", "", "position")),
    element("th", "", "strongest"),
    ...columns.map((head) => coloured(element("th", "", `head ${head}`), head))));
  document.querySelector("tbody").replaceChildren(...links.map((link) => element("tr", "",
    element("th", "", isolated(site().keys[link.key]), " ", element("small", "", link.key)),
    cell(link, "strongest", element("small", "", ` head ${link.head}`)),
    ...columns.map((head, at) => cell({ head, value: link.values[at] }, "")))));
}

/** The token's own lines. Until one is pointed at, the others' strongest lie faintly behind. */
function showLines(links) {
  const alone = view.pointing || view.held[side()] !== undefined;
  const others = alone ? [] : range(site().queries.length).filter((row) => row !== query());
  const behind = others.flatMap((row) => strongestFirst(linksOf(row)).slice(0, 3));
  const visible = [...links, ...behind].filter(({ value }) => strength(value) >= FAINTEST_LINE);
  byId("lines").replaceChildren(...visible.reverse().map((link) => {
    const [own, share] = [link.query === query(), strength(link.value)];
    const line = document.createElementNS(byId("lines").namespaceURI, "line");
    const attributes = {
      x1: 0, y1: link.query + 0.5, x2: 1, y2: link.key + 0.5,
      stroke: colour(link.head),
      opacity: own ? Math.sqrt(share) : 0.35 * share,
      "stroke-width": own ? 1 + 3 * share : 1,
      "stroke-dasharray": link.value < 0 ? "6 5" : "none",
    };
    for (const [name, value] of Object.entries(attributes)) line.setAttribute(name, value);
    return line;
  }));
}

// Start

for (const id of ["model", "source", "target"]) byId(id).textContent = data[id];
byId("unknown").hidden = !data.sites.cross.keys.concat(data.sites.cross.queries)
  .some((label) => label.startsWith("\ufffd"));
if (data.unknown) byId("lacking").append(", here ", element("bdi", "", [...data.unknown].join(" ")));
document.title = `Attention: ${data.source}`;
replaceButtons("sites", Object.keys(data.sites).map((name) =>
  choice(name, () => name === view.site, () => { view.site = name; showSite(); })));
const headButtons = range(data.headCount).map((head) => coloured(
  choice(head, () => heads().includes(head), (event) => chooseHead(head, event)), head));
const showsAll = () => heads().length === layer().heads.length;
replaceButtons("heads", [choice("all", showsAll, () => { view.heads = []; }), ...headButtons]);
byId("maps").style.cssText = `--heads: ${data.headCount}; --map: ${MAP_PIXELS}px`;
byId("queries").onpointerleave = () => { view.pointing = false; showQuery(); };
nav.onkeydown = (event) => {
  if (/^(Arrow(Up|Down)|Page|Home|End)/.test(event.key)) event.preventDefault();
};
// The table and the overview each take a column for every head.
const hasRoom = () => 0.73 * innerWidth >= Math.max(850, 250 + data.headCount * (MAP_PIXELS + 58));
const arrange = () => document.querySelector("main").classList.toggle("stacked", !hasRoom());
byId("overview").open = !arrange();
addEventListener("resize", arrange);
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--nav", `${nav.offsetHeight}px`);
}).observe(nav);
addEventListener("hashchange", () => { readUrl(); revealHeld(); });
readUrl();
requestAnimationFrame(revealHeld);
