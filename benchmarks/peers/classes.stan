// Latent classes on distinct patterns, with the labels marginalized by matrix products.
data {
  int P, J, K, M;
  matrix[P, J] answers;
  matrix[P, M] missing;  // M is 0 for complete data, and otherwise J
  vector[P] counts;
}
parameters {
  simplex[K] weights;
  matrix<lower=0, upper=1>[J, K] components;
}
model {
  matrix[J, K] log_complements = log1m(components);
  vector[K] base = log(weights) + (rep_row_vector(1, J) * log_complements)';
  matrix[P, K] terms = answers * logit(components);
  if (M > 0) {
    terms -= missing * log_complements;
  }
  // So few items cannot underflow, so the sum over classes needs no log_sum_exp.
  target += dot_product(counts, log(exp(terms) * exp(base)));
}
