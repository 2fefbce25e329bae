// The opening view: the advice, and a card for each cluster.
function solidity({ recurrence, empty }) {
  if (empty) return !page.divided && tag("span.badge.shaky", "empty");
  const quality = recurrence >= page.solid ? "solid" : "shaky";
  return recurrence != null && tag(`span.badge.${quality}`, `${quality}: ${percent(recurrence, 1)} comes back`);
}

// Where a cluster's rows are at the next K down (-1) or up (1).
function relatives(cluster, step) {
  const k = ks[ks.indexOf(state.k) + step];
  if (!k) return null;
  const [own, other] = step > 0 ? [0, 1] : [1, 0];
  const flows = level(Math.min(k, state.k)).flows.filter((flow) => flow[own] === cluster).sort((one, next) => next[2] - one[2]);
  const links = flows.map((flow) => link({ view: "clusters", k, cluster: level(k).identities[flow[other]] }, liveName(flow[other], k)));
  const verb = step > 0 ? (links.length > 1 ? "splits into" : "becomes") : "is in";
  return links.length > 0 && tag("p.quiet.relatives", `With ${k} cluster${k > 1 ? "s" : ""} it ${verb} `, joined(links, ", "), ".");
}

// The features that describe a cluster. A binary item is followed by "(high)" or "(low)".
function getLeadingFeatures({ separating, features }) {
  return separating.length ? separating : features;
}

function card(cluster, scale) {
  const own = level().clusters[cluster];
  const reading = { view: "documents", cluster: level().identities[cluster], q: "", value: "" };
  const examples = (title, chosen) => chosen.length > 0 && [tag("h4", title), documentEntry(chosen[0], [], true)];
  return make(cluster === chosenCluster() ? "article.chosen" : "article", { style: colourOf(cluster), tabindex: -1 },
    tag("h3", liveName(cluster)),
    nameField(cluster),
    tag("p.size", tag("span.share", spelt(state.k > 1 ? own.share : [1])), " ", solidity(own)),
    own.suppressed ? tag("p.quiet", `It has under five ${noun}, so this report does not describe it.`) : page.words
      ? [bars(own.features, own.chances, scale), tag("p.quiet", "Most common: ", tag("bdi", own.common.join(", ")))]
      : tag("p.stands", own.separating.length ? `Its ${noun} stand out in ` : "Most common: ", tag("bdi", getLeadingFeatures(own).slice(0, 4).join("; "))),
    rows && page.words && [examples("Typical", own.typical), examples("Most doubtful", own.borderline.filter((row) => row !== own.typical[0]))],
    rows && !own.empty && tag("p.reading", link({ ...reading, order: "typical" }, `Read its ${noun}`)),
    relatives(cluster, -1), relatives(cluster, 1));
}

function keyToCards() {
  const { clusters } = level();
  return tag("p.quiet",
    "The percentage on a card is the cluster's estimated share of the data. ",
    clusters[0].share.length > 1
      ? `Ranges in brackets and black lines are ${page.interval} intervals. `
      : "These figures come from the single best fit, so they have no intervals. ",
    clusters.some((own) => own.recurrence != null)
      ? `The model was fitted afresh several times to part of the ${noun}; a cluster is solid if on average ${percent(page.solid, 1)} or more of it comes back, and shaky otherwise. `
      : state.k > 1 && "These clusters were not tested by fresh fits. ",
    page.words && `Each bar is a feature that sets the cluster apart, and shows ${page.rates ? "how often it occurs there" : `the share of the cluster's ${noun} that have it`}, on one scale for all cards. `,
    rows?.places[state.k].support && page.words && SUPPORT);
}

function advised(sentence) {
  const end = sentence.indexOf(")") + 1;
  return [tag("b", sentence.slice(0, end)), sentence.slice(end)];
}

function clustersView(paper) {
  const { clusters, trusted } = level();
  const scale = largest(clusters.map((own) => own.chances));
  const recommended = page.choice && state.k === page.chosen;
  return [
    tag("h2", `${state.k} cluster${state.k > 1 ? "s" : ""}`, recommended && " (recommended)"),
    recommended && tag("p.advice", advised(page.choice.advice[0].replace(/K=\d+, /, "")), " ",
      link({ view: "number" }, "See the evidence.")),
    page.choice && !recommended && tag("p.advice", "The recommended number is ", link({ k: page.chosen }, String(page.chosen)), "."),
    !trusted && tag("p.advice.doubt", "The computation behind these clusters did not pass all of its own tests, so other groupings may fit as well. ", link({ view: "checks" }, "See why.")),
    keyToCards(),
    tag("div.cards", inOrder().map((cluster) => card(cluster, scale))),
    exportButtons(),
    !page.words && comparisonView(paper),
  ];
}
