// The files that a reader can save from the page.
function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// A leading apostrophe keeps a spreadsheet from running text as a formula.
function csvCell(value) {
  const text = String(value);
  const safe = /^\s*[=+\-@]/.test(text) && !/^[+-]\d+(\.\d+)?$/.test(text) ? "'" + text : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

function exportMemberships(chosen, name) {
  const { cluster, probability, support } = rows.places[state.k];
  const lines = chosen.map((row) => [
    rows.ids[row], ownNumber(cluster[row], state.k), nameOf(cluster[row]), probability[row] / 100, support ? support[row] / 100 : "",
  ]);
  const text = [["id", "cluster", "name", "probability", "support"], ...lines].map((line) => line.map(csvCell).join(","));
  download(name, "text/csv", "\ufeff" + text.join("\r\n") + "\r\n");
}

// What `urnmix name --from` reads.
function exportNames() {
  const entries = ks.map((k) => ({ k, clusters: level(k).digest, names: names[k].map((name, cluster) => name || ownNumber(cluster, k)) }));
  download("names.json", "application/json", JSON.stringify(entries, null, 1));
}

const button = (text, onclick) => make("button", { type: "button", onclick }, text);

function exportButtons() {
  return tag("p.actions",
    button("Export the names", exportNames),
    rows && button("Export the memberships", () => exportMemberships([...rows.ids.keys()], `memberships-${state.k}.csv`)),
    tag("span.quiet", "Names are kept in this browser, not in the file. Export them to pass them on."));
}
