// How the clusters divide as K grows. Every cluster in the drawing is a link to its card.
function splitsChart() {
  const [width, gap, pitch, top] = [page.words ? 230 : 150, 70, 30, 30];
  const height = top + pitch * ks.at(-1);
  const y = {};
  ks.forEach((k, step) => {
    const flows = step ? level(ks[step - 1]).flows : [];
    function origin(cluster) {
      const own = flows.filter((flow) => flow[1] === cluster);
      const sum = (term) => own.reduce((total, flow) => total + term(flow), 0);
      return own.length ? sum((flow) => flow[2] * y[ks[step - 1]][flow[0]]) / sum((flow) => flow[2]) : height;
    }
    y[k] = [];
    inOrder(k).sort((one, other) => origin(one) - origin(other))
      .forEach((cluster, rank) => (y[k][cluster] = top + ((rank + 0.5) * (height - top)) / k));
  });
  const left = (step) => 4 + step * (width + gap);
  const thickest = largest(ks.map((k) => level(k).flows.map((flow) => flow[2])));
  const ribbons = ks.flatMap((k, step) => level(k).flows.map(([from, to, share]) => {
    const [x, start, end] = [left(step) + width, y[k][from], y[ks[step + 1]][to]];
    const d = `M${x},${start}C${x + gap / 2},${start} ${x + gap / 2},${end} ${x + gap},${end}`;
    return make("path.ribbon", { d, style: colourOf(to, ks[step + 1]), "stroke-width": 1 + (22 * share) / thickest });
  }));
  const nodes = ks.map((k, step) => [
    make("text.heading", { x: left(step), y: 18 }, `${k} cluster${k > 1 ? "s" : ""}`, k === page.chosen && " (recommended)"),
    inOrder(k).map((cluster) => make("svg:a", { href: address({ view: "clusters", k, cluster: level(k).identities[cluster] }), style: colourOf(cluster, k) },
      tag("title", captionOf(cluster, k)),
      make("rect.node", { x: left(step), y: y[k][cluster] - 12, width, height: 24, rx: 3 }),
      make("rect.filled", { x: left(step), y: y[k][cluster] - 12, width: 8, height: 24 }),
      make("text", { x: left(step) + 13, y: y[k][cluster] + 4 }, shortened(captionOf(cluster, k).replace(/^Cluster (\d+:)/, "$1"), (width - 55) / 6)),
      make("text.share", { x: left(step) + width - 4, y: y[k][cluster] + 4, "text-anchor": "end" }, percent(level(k).clusters[cluster].share[0]))))]);
  const whole = left(ks.length) - gap + 30;
  return [
    tag("h2", "How the clusters divide"),
    tag("p.quiet", `A band carries ${noun} from one cluster to another. A cluster keeps its number and colour for as long as it keeps most of its ${noun}. Click one to open its card.`),
    tag("div.scroll", make("svg.splits", { width: whole, viewBox: `0 0 ${whole} ${height}` }, ribbons, nodes)),
  ];
}
