// The page's data, and how it becomes elements. Users' text only ever enters as text nodes.
const page = JSON.parse(document.getElementById("page").textContent);
const ks = Object.keys(page.levels).map(Number);
const noun = page.noun;
const DRAWN = new Set(["svg", "g", "rect", "line", "path", "circle", "text", "title"]);

// `selector` is a tag with classes, as in "p.quiet". "svg:a" is a link within a drawing.
function make(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = DRAWN.has(tag) || tag === "svg:a"
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const tag = (selector, ...children) => make(selector, {}, ...children);
const counted = (number) => Math.round(number).toLocaleString("en");
const some = (number) => `${counted(number)} ${number === 1 ? noun.slice(0, -1) : noun}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const shortened = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const joined = (nodes, joint) => nodes.flatMap((node, place) => (place ? [joint, node] : [node]));
const largest = (numbers) => numbers.flat(Infinity).reduce((most, own) => Math.max(most, own ?? 0), 0);

// The decimals of a percentage, enough for a scale that ends at `scale`.
const decimals = (scale) => (scale > 0.3 ? 0 : scale > 0.03 ? 1 : 2);
const percent = (value, scale = value * 3) => (100 * value).toFixed(value ? decimals(scale) : 0) + "%";

// An estimate is [value], or [value, low, high].
function spelt([value, low, high], scale = value * 3) {
  const range = low == null ? "" : ` (${percent(low, scale).slice(0, -1)}–${percent(high, scale).slice(0, -1)})`;
  return [tag("b", percent(value, scale)), range];
}

function table(head, body) {
  const cells = (row) => row.map((cell, place) => (place ? tag("td", cell) : make("th", { scope: "row" }, cell)));
  return make("div.scroll", { tabindex: 0 }, tag("table.figures",
    tag("thead", tag("tr", head.map((cell) => make("th", { scope: "col" }, cell)))),
    tag("tbody", body.map((row) => tag("tr", cells(row))))));
}
