// Reading the documents or rows.
const PAGE = 25;
const SUPPORTED = 80;
const openRows = () => new Set(state.open.split(".").filter(Boolean).map(Number));

function standing(row) {
  const { cluster, probability, support, rival } = rows.places[state.k];
  const times = rows.times ? ` · occurs ${counted(rows.times[row])} times` : "";
  if (page.divided) return [` · ${probability[row]}% of it is in this cluster`, times];
  // The model's own probabilities are far too sure of text, so only the low ones say anything.
  const doubt = probability[row] < 95 && ` · probability ${probability[row]}%`;
  if (!support) return [doubt, times];
  return [doubt, ` · support ${support[row]}%`, rival[row] >= 0 && rival[row] !== cluster[row] && [", otherwise ", liveName(rival[row])], times];
}

// The start of a text, and the first of some words if that comes later.
function preview(whole, words, opening) {
  const text = whole.replace(/\s+/g, " ").trim();
  const at = words.length ? text.search(new RegExp(words.join("|"), "iu")) : -1;
  if (at < opening + 50) return shortened(text, 260);
  return text.slice(0, opening) + " … " + shortened(text.slice(at - 40).replace(/^\S{0,20} /, ""), 200);
}

// On a card there is little room, so the preview passes quickly over any letterhead.
function documentEntry(row, hits, onCard = false) {
  const cluster = rows.places[state.k].cluster[row];
  const text = rows.texts[row];
  const body = make("div.text", { dir: "auto" });
  const telling = level().clusters[cluster].features.filter((word) => word.trim()).map((word) => wordSource(word));
  const fill = () => body.hasChildNodes() || body.append(tag("span", marked(text, hits, telling)));
  const values = page.columns.map(({ name, values }, column) => ` · ${name} ${values[rows.columns[column][row]]}`);
  function onclick() {
    const open = openRows();
    entry.open ? open.delete(row) : open.add(row);
    fill();
    remember({ page: state.page, open: [...open].join(".") }, true);
  }
  const entry = make("details.document", { style: colourOf(cluster), open: openRows().has(row) },
    make("summary", { onclick },
      tag("span.quiet", tag("bdi.id", rows.ids[row]), !onCard && [" · ", liveName(cluster)], standing(row), !onCard && values),
      make("span.preview", { dir: "auto" }, marked(onCard ? preview(text, telling.slice(0, 5), 20) : preview(text, hits, 130), hits, []))),
    body);
  if (entry.open) fill();
  return entry;
}

function ordered(found) {
  const { typicality, probability, support = null } = rows.places[state.k];
  const sure = (row) => (support?.[row] ?? 100);
  const keys = {
    typical: (row) => -typicality[row] - 1000 * (sure(row) >= SUPPORTED),
    borderline: (row) => 1e6 * sure(row) + 1e3 * probability[row] + typicality[row],
  };
  const key = Object.hasOwn(keys, state.order) ? keys[state.order] : (row) => row;
  return found.toSorted((one, other) => key(one) - key(other));
}

function pager(current, last) {
  const step = (to, text) => to >= 1 && to <= last && to !== current && link({ page: to }, text);
  return last > 1 && tag("p.actions", step(1, "First"), step(current - 1, "Previous"),
    tag("span", `Page ${current} of ${counted(last)}`), step(current + 1, "Next"), step(last, "Last"));
}

const SUPPORT = `Support is the share of fresh fits that kept a ${noun.slice(0, -1)} in its cluster.`;

function documentsView() {
  const { cluster, support } = rows.places[state.k];
  const [column, chosen, hits] = [page.columns[state.by], chosenCluster(), querySources(state.q)];
  const all = matching(state.q).filter((row) => !column || state.value === "" || rows.columns[state.by][row] === Number(state.value));
  const counts = level().clusters.map(() => 0);
  for (const row of all) counts[cluster[row]]++;
  const found = ordered(all.filter((row) => chosen < 0 || cluster[row] === chosen));
  const last = Math.max(Math.ceil(found.length / PAGE), 1);
  const current = Math.min(Math.max(parseInt(state.page) || 1, 1), last);
  const held = rows.texts.reduce((sum, text) => sum + (text != null), 0);
  const tally = inOrder().filter((own) => counts[own]).sort((one, other) => counts[other] - counts[one]);
  return [
    make("h2", { id: "found", role: "status" }, some(found.length), hits.length > 0 && " found"),
    tag("p.quiet", 'A search finds whole words, all of which must occur. Put a phrase in "quotes", and end a word with * to match its beginning. ',
      `Click a ${noun.slice(0, -1)} to read it whole, with what sets its cluster apart underlined. `, support && SUPPORT,
      held < rows.ids.length && ` This file has room for the text of ${counted(held)} of the ${some(rows.ids.length)}, chosen at random.`),
    tag("p.actions",
      menu("cluster", "Cluster", [["", "All"], ...inOrder().map((own) => [level().identities[own], `${shortened(captionOf(own), 50)} (${counted(counts[own])})`])]),
      page.columns.length > 1 && menu("by", "Filter by", page.columns.map(({ name }, place) => [place, name])),
      column && menu("value", column.name, [["", "All"], ...column.values.entries()]),
      menu("order", "Order", [["typical", "Most typical first"], ["borderline", "Most doubtful first"], ["file", "As in the data"]]),
      button("Export this list", () => exportMemberships(found, "list.csv"))),
    hits.length > 0 && chosen < 0 && tag("p.tally", tally.map((own) =>
      make("a.chip", { style: colourOf(own), href: address({ cluster: level().identities[own] }) }, tag("bdi", captionOf(own)), ` (${counted(counts[own])})`))),
    found.slice((current - 1) * PAGE, current * PAGE).map((row) => documentEntry(row, hits)),
    pager(current, last),
  ];
}
