// Why this number of clusters, and whether the result can be trusted.
function numberView() {
  const { advice, reasons, columns, rows: body, ks: tried, gain, recurrence } = page.choice;
  function chart(title, values, scale, format) {
    const points = tried.map((k, place) => ({ place, label: String(k), estimate: [values[place]] }));
    const drawn = lineChart(title, points, scale, format, String(page.chosen));
    return drawn && tag("article", tag("h3", title), drawn, tag("p.quiet", "The number of clusters runs along the bottom, and the recommended one is ringed."));
  }
  const first = (k) => (ks.includes(k) ? link({ view: "clusters", k }, String(k)) : String(k));
  return [
    tag("h2", "How many clusters?"),
    tag("p.advice", advised(advice[0]), " ", advice.slice(1).join(" ")),
    tag("p.quiet", "K stands for the number of clusters."),
    tag("div.cards.pair",
      chart(`How much better new ${noun} are predicted than by the worst K, in nats`, gain, Number((largest(gain) * 1.05).toPrecision(2)), counted),
      chart("How much of the clusters comes back in fresh fits", recurrence, 1, (value) => percent(value, 1))),
    glossary(["nats"]),
    ks.length > 1 && splitsChart(),
    tag("h2", "The evidence in full"),
    explained(reasons),
    table(["K", ...columns], body.map((row, place) => [first(tried[place]), ...row])),
    glossary(columns),
  ];
}

const CHECKS = "Data sets were simulated from the model and compared with the real one. A check fails if the real data lie far outside the simulated ones, as a p below 0.01 shows. The clusters may still be a useful summary, but the model then leaves something out.";

function checksView() {
  const { diagnostics, notes, checks, unchecked, methods } = level();
  const scale = methods && largest([methods.em, methods.mcmc]);
  return [
    tag("h2", "Did the computation work?"),
    explained([...diagnostics, ...notes]),
    tag("h2", "Does the model describe the data?"),
    checks
      ? [tag("p", CHECKS), table(["Check", "p", "Outcome"], checks.map(([name, p, passed]) =>
          [capitalized(name), p?.toFixed(3), tag(passed ? "span.badge.solid" : "span.badge.shaky", passed ? "passed" : "failed")])),
        checks.map(([name, , , advice]) => advice && tag("p", tag("b", capitalized(name) + ": "), advice))]
      : tag("p", unchecked ?? "This was not checked for these clusters. The command urnmix check does so."),
    methods && [
      tag("h2", "Do two methods agree?"),
      explained([`These are the clusters' shares by EM and by MCMC. The two groupings agree to an ARI of ${methods.agreement.toFixed(2)}.`]),
      tag("div.cards.methods", inOrder().map((cluster) => make("article", { style: colourOf(cluster) },
        tag("h3", liveName(cluster)), bars(["EM", "MCMC"], [methods.em[cluster], methods.mcmc[cluster]], scale))))],
    tag("h2", "To reproduce this"),
    tag("dl.terms", Object.entries(page.settings).map(([name, value]) => tag("div", tag("dt", name), " ", tag("dd", value)))),
  ];
}
