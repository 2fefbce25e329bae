// Names that the reader gives. The browser keeps them, under the digest of each K's clusters.
const typed = {};
try {
  for (const k of ks) typed[k] = JSON.parse(localStorage.getItem(storageKey(k))) ?? {};
} catch {
  // Where storage is barred, typing a name says so.
}

function storageKey(k) {
  return `urnmix-${k}-${level(k).digest}`;
}

const isNumber = (name) => /^\d+$/.test(name);

// The result's own number for a cluster. After a merge, that need not be its place.
function ownNumber(cluster, k) {
  const saved = level(k).clusters[cluster].name;
  return isNumber(saved) ? saved : String(cluster);
}

function ownName(k, cluster) {
  const saved = level(k).clusters[cluster]?.name;
  return typed[k]?.[cluster] ?? (isNumber(saved) ? undefined : saved);
}

// A cluster without a name takes that of its counterpart at the nearest K, if it is free.
function givenNames(k) {
  const names = level(k).clusters.map((_, cluster) => ownName(k, cluster));
  for (const other of ks.toSorted((one, next) => Math.abs(one - k) - Math.abs(next - k))) {
    level(k).identities.forEach((identity, cluster) => {
      const name = ownName(other, level(other).identities.indexOf(identity));
      if (!names[cluster] && !names.includes(name)) names[cluster] = name;
    });
  }
  return names;
}

let names = {};
const settleNames = () => (names = Object.fromEntries(ks.map((k) => [k, givenNames(k)])));
const numbered = (cluster, k = state.k) => "Cluster " + (k === page.chosen ? ownNumber(cluster, k) : level(k).identities[cluster]);
const nameOf = (cluster, k = state.k) => names[k][cluster] || numbered(cluster, k);
const colourOf = (cluster, k = state.k) => `--colour:${page.colours[level(k).identities[cluster] % page.colours.length]}`;

// An unnamed cluster is easier to recognise by its first words.
function captionOf(cluster, k = state.k) {
  const words = getLeadingFeatures(level(k).clusters[cluster]).slice(0, 3).join(", ");
  return nameOf(cluster, k) + (names[k][cluster] || !page.words || !words ? "" : ": " + words);
}

function nameField(cluster) {
  const k = state.k;
  const fault = make("span.fault", { role: "alert" });
  let settled = typed[k]?.[cluster];
  function oninput({ target }) {
    const name = target.value.trim();
    const taken = names[k].some((other, place) => other === name && place !== cluster);
    fault.textContent = taken ? "Another cluster has this name." : isNumber(name) ? "A name needs more than digits." : "";
    typed[k] = { ...typed[k], [cluster]: fault.textContent ? settled : name || undefined };
    try {
      localStorage.setItem(storageKey(k), JSON.stringify(typed[k]));
    } catch {
      fault.textContent = "This browser will not keep names. Export them before you leave.";
    }
    settleNames();
    document.querySelectorAll("[data-name]").forEach((node) => (node.textContent = nameOf(...JSON.parse(node.dataset.name))));
  }
  const onchange = () => (settled = typed[k]?.[cluster]);
  const attributes = { oninput, onchange, value: names[k][cluster], placeholder: "Give it a name", "aria-label": "Name of " + numbered(cluster) };
  return [make("input.name", attributes), fault];
}

// A name that follows the typing.
const liveName = (cluster, k = state.k) => make("bdi", { "data-name": `[${cluster},${k}]` }, nameOf(cluster, k));
