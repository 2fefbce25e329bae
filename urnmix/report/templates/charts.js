// Bars and lines. They are drawings and not backgrounds, so that they print.
function bar([value, low, high], scale) {
  const x = (own) => (100 * own) / (scale || 1) + "%";
  return make("svg.bar", { "aria-hidden": true, height: 12 },
    make("rect.track", { width: "100%", height: 12 }),
    make("rect.filled", { width: x(value), height: 12 }),
    low != null && [[low, high, 6, 6], [low, low, 2, 10], [high, high, 2, 10]].map(([from, to, y1, y2]) =>
      make("line.interval", { x1: x(from), x2: x(to), y1, y2 })));
}

function bars(labels, estimates, scale) {
  return tag("ul.bars", estimates.map((estimate, place) =>
    tag("li", tag("bdi.label", labels[place]), bar(estimate, scale), tag("span.value", spelt(estimate, scale)))));
}

// `points` have a `place`, a `label` and an `estimate`. The axis runs from 0 to `scale`.
function lineChart(title, points, scale, format, marked) {
  const [width, height, left, right, top, bottom] = [340, 150, 52, 26, 10, 22];
  points = points.filter(({ place, estimate }) => place != null && estimate[0] != null);
  if (!points.length) return null;
  const [first, last] = [points[0].place, points.at(-1).place];
  const x = ({ place }) => left + ((place - first) / (last - first || 1)) * (width - left - right);
  const y = (value) => height - bottom - (value / (scale || 1)) * (height - top - bottom);
  const trace = (own, part) => own.map((point) => `${x(point)},${y(point.estimate[part])}`).join("L");
  let reached = -Infinity;
  const labelled = points.filter((point) => x(point) - reached > 7 * point.label.length + 10 && (reached = x(point)));
  return make("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    [0, scale / 2, scale].map((value) => [
      make("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      make("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value))]),
    labelled.map((point) => make("text", { x: x(point), y: height - 5, "text-anchor": "middle" }, point.label)),
    points[0].estimate[1] != null && make("path.band", { d: `M${trace(points, 1)}L${trace(points.toReversed(), 2)}Z` }),
    make("path.trace", { d: "M" + trace(points, 0) }),
    points.map((point) => make(point.label === marked ? "circle.marked" : "circle",
      { cx: x(point), cy: y(point.estimate[0]), r: point.label === marked ? 6 : 3 },
      tag("title", `${point.label}: ${point.estimate.map(format).join(", ")}`))));
}
