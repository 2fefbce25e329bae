// The bar at the top, and drawing whatever the address asks for.
const VIEWS = new Map([
  ["clusters", ["Clusters", clustersView]],
  page.words && ks.at(-1) > 1 && ["compare", ["Compare", comparisonView]],
  page.documents && ["documents", [capitalized(noun), documentsView]],
  page.columns.length > 0 && ["shares", ["Shares", sharesView]],
  page.choice && ["number", ["How many?", numberView]],
  ["checks", ["Checks", checksView]],
].filter(Boolean));
const [view, query, navigation] = ["#view", "#query", "nav"].map((selector) => document.querySelector(selector));

function drawNavigation() {
  const tabs = [...VIEWS].map(([name, [title]]) =>
    make("a", { id: "tab-" + name, href: address({ view: name }), "aria-current": name === state.view && "page" }, title));
  const steps = ks.map((k) => make(k === page.chosen ? "a.recommended" : "a",
    { id: "k-" + k, href: address({ k }), "aria-current": k === state.k && "true", title: k === page.chosen && "Recommended" }, String(k)));
  document.getElementById("tabs").replaceChildren(...tabs);
  document.getElementById("switch").replaceChildren(...(ks.length > 1 ? [tag("span", "Clusters:"), ...steps] : []));
  if (query && query.value !== state.q) query.value = state.q;
}

function draw() {
  const focused = document.activeElement;
  if (!VIEWS.has(state.view)) state.view = "clusters";
  drawNavigation();
  view.replaceChildren(tag("section", VIEWS.get(state.view)[1](false)));
  const chosen = view.querySelector("article.chosen");
  if (!focused.isConnected) (document.getElementById(focused.id) ?? chosen ?? view).focus({ preventScroll: true });
  return chosen;
}

// Back restores the browser's own place on the page; a link starts at the top, or at its card.
function follow(event) {
  const href = event.target.closest("a[href^='#']")?.getAttribute("href");
  if (!href || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", href);
  readAddress();
  reveal(draw());
}

function reveal(chosen) {
  if (chosen) chosen.scrollIntoView();
  else scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight));
}

// Paper gets every part, but of the documents only those on the screen.
function fillPaper() {
  const parts = [...VIEWS].filter(([name]) => name === state.view || !["documents", "compare"].includes(name));
  document.getElementById("paper").replaceChildren(...parts.map(([, [, content]]) => tag("section", content(true))));
}

readAddress();
settleNames();
if (page.documents) await unpackRows();
const opening = draw();
if (opening) reveal(opening);
document.addEventListener("click", follow);
// Firefox would leave the focus under the bar.
view.addEventListener("keyup", ({ key, target }) => key === "Tab" && target.scrollIntoView({ block: "nearest" }));
addEventListener("popstate", () => (readAddress(), draw()));
addEventListener("beforeprint", fillPaper);
addEventListener("afterprint", () => document.getElementById("paper").replaceChildren());
new ResizeObserver(() => document.documentElement.style.setProperty("--bar", navigation.offsetHeight + "px")).observe(navigation);
query?.addEventListener("input", () => {
  const searching = state.view === "documents";
  go({ view: "documents", q: query.value, ...(!searching && { cluster: "", value: "" }) }, searching && state.q !== "");
  reveal(null);
});
