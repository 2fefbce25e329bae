// The whole view is in the address, so that links, reloading and Back keep it.
const DEFAULTS = { view: "clusters", k: page.chosen, cluster: "", q: "", by: "0", value: "", order: "typical", page: "1", open: "" };
let state;

function readAddress() {
  state = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  state.k = ks.includes(Number(state.k)) ? Number(state.k) : page.chosen;
  state.by = page.columns[state.by] ? Number(state.by) : 0;
}

function address(changes) {
  const entries = Object.entries({ ...state, page: "1", open: "", ...changes });
  const kept = entries.filter(([name, value]) => name === "view" || String(value) !== String(DEFAULTS[name]));
  return "#" + new URLSearchParams(kept);
}

// Change the address without drawing anything.
function remember(changes, replace) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  readAddress();
}

function go(changes, replace = false) {
  remember(changes, replace);
  draw();
}

const link = (changes, ...children) => make("a", { href: address(changes) }, ...children);
const level = (k = state.k) => page.levels[k];

// The address names a cluster by its identity, which holds across K. This is its place, or -1.
const chosenCluster = () => (state.cluster === "" ? -1 : level().identities.indexOf(Number(state.cluster)));

// The places of a level's clusters, in the order of their identities.
function inOrder(k = state.k) {
  const { identities } = level(k);
  return [...identities.keys()].sort((one, other) => identities[one] - identities[other]);
}

function menu(name, caption, options) {
  const choices = options.map(([value, text]) => make("option", { value, selected: String(value) === String(state[name]) }, text));
  const onchange = (event) => go({ [name]: event.target.value, ...(name === "by" && { value: "" }) });
  return tag("label", caption + " ", make("select", { id: "menu-" + name, onchange }, choices));
}
