"use strict";
// Users' text reaches the page only as text nodes, so markup in it stays text.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = ["#1f6fc4", "#d9620b", "#21883a", "#cf2f3a", "#8453c2", "#0d8794", "#c23d96",
                 "#8a6d1a"];
const colour = (head) => COLOURS[head % COLOURS.length];
const range = (count) => [...Array(count).keys()];
const LISTED = 5;
const SPACE = "▁"; // begins a word
const bare = (piece) => piece.replace(/^▁+/, "") || "␣";
const isolated = (piece) => element("bdi", "", bare(piece));

const view = { ...data.opening, query: 0, pointing: false, held: false };
const site = () => data.sites[view.site];
let weight; // (head, query, key) => number, for the layer in view

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function choice(label, pressed, onclick, head) {
  const button = element("button", "", label);
  button.setAttribute("aria-pressed", pressed);
  button.onclick = onclick;
  if (head !== undefined) button.style.setProperty("--colour", colour(head));
  return button;
}

/** Replaces a group's buttons, leaving the keyboard focus where it was. */
function fill(id, buttons) {
  const old = [...byId(id).querySelectorAll("button")];
  const focused = old.indexOf(document.activeElement);
  old.forEach((button) => button.remove());
  byId(id).append(...buttons);
  buttons[focused]?.focus({ preventScroll: true });
}

/** A layer is stored as base64 of little-endian int16 [heads, queries, keys], with a step. */
function unpack({ weights, step }) {
  const text = atob(weights);
  const bytes = new DataView(new ArrayBuffer(text.length));
  for (let i = 0; i < text.length; i++) bytes.setUint8(i, text.charCodeAt(i));
  const [rows, columns] = [site().queries.length, site().keys.length];
  return (head, query, key) =>
    step * bytes.getInt16(2 * ((head * rows + query) * columns + key), true);
}

const strength = (value) => Math.abs(value) / site().layers[view.layer].scale;
const strongestFirst = (links) => [...links].sort((a, b) => Math.abs(b.value) - Math.abs(a.value));

/** For each key, one link from this query for each head in view. */
const linksOf = (query) => site().keys.map((_, key) =>
  view.heads.map((head) => ({ key, head, value: weight(head, query, key) })));

function showSite() {
  const { queries, keys, layers, queryTitle, keyTitle, softmax } = site();
  view.layer = Math.min(view.layer, layers.length - 1);
  view.query = Math.min(view.query, queries.length - 1);
  byId("query-title").textContent = queryTitle;
  byId("key-title").textContent = keyTitle;
  byId("unnormalised").hidden = softmax;
  fill("sites", Object.keys(data.sites).map((name) =>
    choice(name, name === view.site, () => { view.site = name; showSite(); })));
  fill("queries", queries.map(queryButton));
  byId("keys").replaceChildren(...keys.map((label) =>
    element("div", "token", element("span", "bands"), isolated(label))));
  // Plain inline spans, so that the browser joins and orders letters as in the text itself.
  byId("reading").replaceChildren(...keys.flatMap((label) =>
    [label.startsWith(SPACE) ? " " : "", element("span", "", label === SPACE ? "\u2009" : bare(label))]));
  showLayer();
}

function queryButton(label, query) {
  const button = element("button", "token", isolated(label));
  const point = () => { Object.assign(view, { query, pointing: true }); showQuery(); };
  button.onpointermove = () => {
    if (!view.held && !(view.pointing && view.query === query)) point();
  };
  button.onfocus = () => { if (button.matches(":focus-visible")) point(); };
  button.onclick = () => { view.held = !(view.held && view.query === query); point(); };
  button.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    byId("queries").children[query + step]?.focus();
  };
  return button;
}

function showLayer() {
  weight = unpack(site().layers[view.layer]);
  fill("layers", range(site().layers.length).map((layer) =>
    choice(layer, layer === view.layer, () => { view.layer = layer; showLayer(); })));
  showHeads();
}

function showHeads() {
  const all = range(data.heads);
  const headButton = (label, head) => choice(label, view.heads.includes(head), (event) => {
    const toggled = all.filter((other) => view.heads.includes(other) !== (other === head));
    view.heads = event.shiftKey && toggled.length ? toggled : [head];
    showHeads();
  }, head);
  fill("heads", [
    choice("all", view.heads.length === data.heads, () => { view.heads = all; showHeads(); }),
    ...all.map((head) => headButton(head, head)),
  ]);
  fill("maps", all.map((head) =>
    headButton(element("span", "", smallMap(head), `head ${head}`), head)));
  showQuery();
}

function smallMap(head) {
  const canvas = element("canvas");
  [canvas.width, canvas.height] = [site().keys.length, site().queries.length];
  const image = new ImageData(canvas.width, canvas.height);
  const positive = [1, 3, 5].map((at) => parseInt(colour(head).slice(at, at + 2), 16));
  for (let cell = 0; cell < canvas.width * canvas.height; cell++) {
    const value = weight(head, Math.floor(cell / canvas.width), cell % canvas.width);
    if (value > 0) image.data.set(positive, 4 * cell);
    image.data[4 * cell + 3] = 255 * Math.sqrt(strength(value)); // the root shows faint patterns
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function shade(target, head, value) {
  const alpha = Math.round(170 * strength(value)).toString(16).padStart(2, "0");
  target.style.backgroundColor = colour(head) + alpha;
  target.classList.toggle("negative", value < 0);
  return target;
}

function showQuery() {
  const { queries, keys } = site();
  [...byId("queries").children].forEach((button, query) => {
    button.classList.toggle("pointed", query === view.query);
    button.setAttribute("aria-pressed", view.held && query === view.query);
    button.tabIndex = query === view.query ? 0 : -1;
  });
  byId("pointed").textContent = bare(queries[view.query]);
  const links = linksOf(view.query);
  links.forEach((byHead, key) => {
    byId("keys").children[key].firstChild.replaceChildren(
      ...byHead.map(({ head, value }) => shade(element("i"), head, value)));
    const { head, value } = strongestFirst(byHead)[0];
    shade(byId("reading").children[key], head, value);
  });
  const listed = strongestFirst(links.flat()).filter(({ value }) => value).slice(0, LISTED);
  byId("strongest").replaceChildren(...listed.map(({ key, head, value }) =>
    element("tr", "",
      element("td", "", value.toFixed(3)),
      element("td", "", isolated(keys[key])),
      element("td", "", `position ${key}, head ${head}`))));
  drawLines();
}

/** Lines from the token pointed at or, until there is one, from every token. */
function drawLines() {
  const canvas = byId("lines");
  const { queries, keys } = site();
  const row = byId("keys").firstChild.offsetHeight;
  const height = row * Math.max(queries.length, keys.length);
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const single = view.pointing || view.held;
  const faintest = single ? 0.01 : 0.04;
  for (const query of single ? [view.query] : range(queries.length)) {
    const visible = linksOf(query).flat().filter(({ value }) => strength(value) >= faintest);
    // Heads share a line where they share a key, so the strongest is drawn last.
    for (const { key, head, value } of strongestFirst(visible).reverse()) {
      pen.strokeStyle = colour(head);
      pen.globalAlpha = single ? Math.sqrt(strength(value)) : strength(value);
      pen.lineWidth = single ? 1 + 3 * strength(value) : 1.5;
      pen.setLineDash(value < 0 ? [6, 5] : []);
      pen.beginPath();
      pen.moveTo(0, (query + 0.5) * row);
      pen.lineTo(width, (key + 0.5) * row);
      pen.stroke();
    }
  }
}

for (const id of ["model", "source", "target"]) byId(id).textContent = data[id];
document.title = `Attention: ${data.source}`;
byId("queries").onpointerleave = () => { view.pointing = false; drawLines(); };
const nav = document.querySelector("nav");
new ResizeObserver(() => {
  document.body.style.setProperty("--nav", `${nav.offsetHeight}px`);
  drawLines();
}).observe(nav);
showSite();
