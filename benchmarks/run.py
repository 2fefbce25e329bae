"""Entry point of `make bench`. To generate only some tables: `make bench ONLY="search modes"`."""

from benchmarks import (
    authors,
    choosing,
    features,
    interfaces,
    paths,
    point_fits,
    posteriors,
    relatives,
    scale,
    search_parts,
    surveys,
)
from benchmarks.harness import run_all

# Each key is a table identifier: the name in `ONLY` and in the marker in docs/benchmarks.md.
TABLES = {
    "machine": interfaces.describe_machine,
    "latent_classes": point_fits.benchmark_latent_classes,
    "survey_models": surveys.benchmark_survey_models,
    "r_packages": point_fits.benchmark_r_packages,
    "search": point_fits.benchmark_search,
    "search_parts": search_parts.benchmark_search_parts,
    "seeds": point_fits.benchmark_seed_agreement,
    "agreement_with_classes": point_fits.benchmark_agreement_with_classes,
    "senators": authors.benchmark_senator_groups,
    "known_labels": authors.benchmark_known_labels,
    "keywords": authors.benchmark_keywords,
    "recommended_k": choosing.benchmark_recommended_k,
    "class_enumeration": choosing.benchmark_class_enumeration,
    "support": choosing.benchmark_row_support,
    "table_sampler": posteriors.benchmark_table_sampler,
    "text_sampler": posteriors.benchmark_text_sampler,
    "crossover": posteriors.benchmark_sampler_crossover,
    "modes": posteriors.benchmark_multimodal_sampling,
    "loo_against_refits": posteriors.benchmark_loo_against_refits,
    "sampling_memory": posteriors.benchmark_sampling_memory,
    "hidden_markov": relatives.benchmark_hmm,
    "topics": relatives.benchmark_lda,
    "reference_commit": paths.compare_with_reference_commit,
    "features": features.benchmark_analysis_steps,
    "one_process": scale.benchmark_one_process,
    "shards": scale.benchmark_shards,
    "roofline": scale.benchmark_roofline,
    "shapes": scale.benchmark_data_shapes,
    "command_line": interfaces.benchmark_command_line,
    "text_handling": interfaces.benchmark_text_handling,
    "report_in_a_browser": interfaces.benchmark_report_in_browser,
}

if __name__ == "__main__":
    run_all(TABLES)
