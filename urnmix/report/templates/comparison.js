// Every feature in every cluster, in one aligned table.
const PRINTED_COLUMNS = 5;

// Three digits of the largest figure in a row, and as many decimals of the others.
function figure(value, row) {
  const size = largest(row.means.flat().map(Math.abs)) || 1;
  return value.toLocaleString("en", { maximumFractionDigits: Math.min(Math.max(2 - Math.floor(Math.log10(size)), 0), 20) });
}

function comparisonCell(row, cluster) {
  if (!(row.means ?? row.cells)[cluster]) return tag("td", "–");
  if (row.means) {
    const [mean, spread] = row.means[cluster];
    return tag("td", tag("b", figure(mean, row)), spread != null && ` (SD ${figure(spread, row)})`);
  }
  const estimate = row.cells[cluster];
  if (!page.words) return make("td", { style: colourOf(cluster) }, bar(estimate, 1), spelt(estimate, 1));
  const depth = estimate[0] / (largest(row.cells) || 1);
  return make("td.shaded", { style: `--depth:${depth}` }, percent(estimate[0], largest(row.cells)));
}

function comparisonTable(clusters) {
  const items = Map.groupBy(level().table, (row) => row.item);
  const head = clusters.map((cluster) => make("th", { scope: "col", style: colourOf(cluster) },
    liveName(cluster), tag("span.quiet.share", spelt(level().clusters[cluster].share.slice(0, 1)))));
  const bodies = [...items].map(([item, own]) => {
    const title = [tag("bdi", item), own[0].label && tag("span.question", " ", own[0].label)];
    const single = own.length === 1;
    const caption = (row) => (single ? [title, row.level && tag("span.level", " = ", tag("bdi", row.level))] : tag("bdi.level", row.level ?? "mean"));
    return tag("tbody",
      !single && tag("tr.item", make("th", { scope: "rowgroup", colspan: clusters.length + 1 }, tag("span", title))),
      own.map((row) => tag("tr", make("th", { scope: "row" }, caption(row)), clusters.map((cluster) => comparisonCell(row, cluster)))));
  });
  return make("div.scroll.tall", { tabindex: 0, role: "region", "aria-label": "The clusters side by side" },
    tag(page.words ? "table.comparison.words" : "table.comparison", tag("thead", tag("tr", tag("td"), head)), bodies));
}

function comparisonView(paper) {
  const clusters = inOrder();
  const width = paper ? Math.ceil(clusters.length / Math.ceil(clusters.length / PRINTED_COLUMNS)) : clusters.length;
  const starts = [...clusters.keys()].filter((place) => place % width === 0);
  return [
    tag("h2", "The clusters side by side"),
    tag("p.quiet", page.words
      ? "Each row is one of the features that set a cluster apart, with its rate in every cluster. The darkest cell of a row has the highest rate."
      : "Each cell is the chance that a member of the cluster gives this answer. A full bar is 100%.",
      level().table.some((row) => row.means) && " A count or a measurement has its mean, any standard deviation (SD), and the chances of its ranges. Those chances come from a Poisson or normal curve, and can differ from the rows' own values."),
    starts.map((start) => comparisonTable(clusters.slice(start, start + width))),
  ];
}
