// The clusters' shares by the values of a column, and over time.
function sharesBy(place) {
  const column = page.columns[place];
  const { values, places, shares, notes, rows: sizes } = level().shares[place];
  const scale = Math.min(Math.ceil(largest(shares) * 10) / 10, 1);
  const labels = values.map((value) => column.values[value]);
  function panel(cluster) {
    const reading = (value) => ({ view: "documents", cluster: level().identities[cluster], by: place, value, q: "" });
    const points = labels.map((label, cell) => ({ label, place: places[cell], estimate: shares[cluster][cell] }));
    return make("article", { style: colourOf(cluster) }, tag("h3", tag("bdi", captionOf(cluster))), column.timed
      ? lineChart(`${nameOf(cluster)} by ${column.name}`, points, scale, (value) => percent(value, 1))
      : bars(labels.map((label, cell) => (rows ? link(reading(values[cell]), label) : label)), shares[cluster], scale));
  }
  return [
    tag("h2", "Shares by ", tag("bdi", column.name)),
    tag("p.quiet", `Each figure is the share of the ${noun} ${column.timed ? "of one period" : "with one value"} that belongs to the cluster, with its ${page.interval} interval. `, notes.join(" ")),
    tag("div.cards", inOrder().filter((cluster) => !level().clusters[cluster].suppressed).map(panel)),
    tag("p.quiet", `The number of ${noun} behind each figure: `, labels.map((label, cell) => `${label}: ${counted(sizes[cell])}`).join("; "), "."),
  ];
}

function sharesView(paper) {
  const { wording } = level();
  return [
    page.columns.length > 1 && tag("p.actions", menu("by", "Column", page.columns.map(({ name }, place) => [place, name]))),
    (paper ? [...page.columns.keys()] : [state.by]).map(sharesBy),
    wording.length > 0 && [
      tag("h2", "Each group's own wording"),
      tag("p.quiet", "A group uses these far more than its clusters explain. They were set aside, so that the clusters are themes and not letterheads."),
      tag("dl.terms", wording.map(([group, words]) => tag("div", tag("dt", group), " ", tag("dd", words))))],
  ];
}
