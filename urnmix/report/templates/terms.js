// Technical terms. Each is explained below whatever text uses it.
const TERMS = {
  elpd: `How well the model predicts ${noun} that it was not fitted to, in nats. Higher is better.`,
  gain: "How much higher the elpd is than in the row above.",
  se: "The standard error of that gain. A gain below about twice this may be chance.",
  "log L": "The log probability of the data under the best fit. It always rises with K.",
  params: "The number of free parameters.",
  entropy: "How distinct the clusters are, from 0 to 1. At 1, every membership is certain.",
  utility: "The gain in prediction, weighed against the number of clusters and their recurrence. Higher is better.",
  ordering: "1 if the clusters can be put in one order in which every item only rises or only falls.",
  solid: "The number of clusters that keep their members when the model is fitted afresh.",
  scan: "The same kind of score as elpd, from a quick first pass over many values of K.",
  "a token": "The prediction score for each word or count.",
  recurs: "How well the clusters come back when the model is fitted afresh, from 0 to 1.",
  recurrence: `How much of a cluster comes back when the model is fitted afresh to part of the ${noun}, from 0 to 1.`,
  trusted: "Whether the computation passed its own tests for convergence.",
  nats: "The unit of a log probability. One nat more means 2.7 times as probable.",
  LOO: `Leave-one-out: each of the ${noun} is predicted from all the others.`,
  PSIS: "A shortcut that estimates leave-one-out predictions without fitting again.",
  "K-fold": `Prediction of each part of the ${noun} by a fit to the other parts. Higher is better.`,
  BIC: "A score of fit with a charge for every parameter. Lower is better.",
  AIC: "A score like BIC, with a smaller charge for every parameter.",
  ICL: "BIC with a further charge for clusters that overlap.",
  Laplace: "An approximation to the probability of the data under a K, as a cost. Lower is better.",
  "P(K": "The probability of each number of clusters, given the data and the priors.",
  LRT: "A test of one K against the one before. A small p speaks for the larger K.",
  identify: "A model is identified if no other values of its parameters describe the data equally well.",
  prior: "What the model assumes before it sees the data.",
  EM: "The method that finds the single best-fitting clusters.",
  MCMC: "The method that draws many plausible sets of clusters, and so gives intervals.",
  chains: "Independent runs of MCMC. They should end up agreeing.",
  modes: "Different groupings, each of which is better than any small change to it.",
  optimum: "A grouping that no small change improves. Independent runs may end at different ones.",
  "R-hat": "How far independent runs of MCMC disagree. It is near 1 when they agree, and above 1.01 they cannot be trusted.",
  ESS: "The effective sample size: how many independent draws the draws are worth.",
  "Log joint": "The log probability of the data together with the clusters, by which runs are compared.",
  divergences: "Steps at which the sampler lost accuracy. There should be none.",
  relabelling: "Matching the clusters of different draws, whose numbers are arbitrary.",
  ARI: "The agreement of two groupings: 1 if they are the same, and 0 if they agree only by chance.",
};

function glossary(texts) {
  const used = Object.keys(TERMS).filter((term) => texts.some((text) => wordPattern(term).test(text)));
  const implied = Object.keys(TERMS).filter((term) => term === "nats" && used.includes("elpd"));
  const entries = [...new Set([...used, ...implied])].map((term) =>
    tag("div", tag("dt", term.replace("P(K", "P(K)")), " ", tag("dd", TERMS[term])));
  return entries.length > 0 && tag("dl.terms", entries);
}

const explained = (lines) => [tag("p", lines.join(" ")), glossary(lines)];
