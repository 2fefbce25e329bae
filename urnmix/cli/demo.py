"""The demo: a simulated corpus, a simulated survey, and scikit-learn's digits."""

from typing import Any

import numpy as np
import pandas as pd

import urnmix as um
from urnmix.cli.session import Session
from urnmix.plots.style import apply_plot_style, create_panels, format_cluster_title
from urnmix.utils.atomic_write import write_atomically
from urnmix.utils.formatting import Heading

OUTPUT_FILES = (
    "corpus-k.png",
    "corpus-words.png",
    "survey-k.png",
    "survey-em-mcmc.png",
    "digits.png",
    "report.html",
)
_THEMES = [
    "budget tax deficit spending revenue debt earmark audit savings treasury",
    "school teacher student college tuition classroom literacy campus degree lesson",
    "river forest drought wildlife reservoir park habitat wetland canyon timber",
    "hospital nurse patient clinic vaccine insurance doctor pharmacy surgery therapy",
]
_COMMON_WORDS = (
    "today announced committee bill vote support state federal program people plan district"
)
_SYMPTOMS = [
    "fever",
    "cough",
    "aches",
    "sneezing",
    "itchy eyes",
    "runny nose",
    "nausea",
    "cramps",
    "fatigue",
]


def simulate_demo_corpus(document_count: int = 300) -> list[str]:
    """Return short simulated documents on four themes."""
    words = np.array(" ".join([*_THEMES, _COMMON_WORDS]).split())
    word_weights = np.array(
        [[4.0 if word in theme.split() else 0.5 for word in words] for theme in _THEMES]
    )
    word_weights[:, -len(_COMMON_WORDS.split()) :] = 4
    word_weights *= np.resize(np.linspace(1.5, 0.5, 10), len(words))
    simulation = um.MultinomialMixture(4).simulate(
        document_count,
        components=word_weights / word_weights.sum(1, keepdims=True),
        weights=[0.35, 0.3, 0.2, 0.15],
        length=20,
        seed=1,
    )
    rng = np.random.default_rng(1)
    word_counts = simulation.data.matrix.toarray()
    return [" ".join(rng.permutation(np.repeat(words, row))) for row in word_counts]


def simulate_survey(respondent_count: int = 400) -> pd.DataFrame:
    """Return simulated binary symptoms of three conditions, with about 5% of answers missing."""
    probabilities = np.kron(np.eye(3), np.ones(3)) * 0.65 + 0.15
    simulation = um.BernoulliMixture(3).simulate(
        respondent_count, components=probabilities, weights=[0.5, 0.3, 0.2], seed=2
    )
    answers = pd.DataFrame(simulation.data.matrix.toarray(), columns=_SYMPTOMS)
    return answers.mask(np.random.default_rng(2).random(answers.shape) < 0.05)


@apply_plot_style
def _plot_digits(fit: Any) -> Any:
    figure, axes = create_panels(fit.k, 5, 1.7, 1.8)
    for cluster, axis in enumerate(axes):
        axis.imshow(fit.components[cluster].reshape(8, 8), cmap="Greys", vmin=0, vmax=1)
        axis.set_title(format_cluster_title(str(cluster), fit.weights[cluster]))
        axis.set_axis_off()
    return figure


def run_demo(session: Session) -> dict[str, Any]:
    """Run the three example analyses, write `OUTPUT_FILES`, and return the --json summary."""
    from matplotlib import pyplot
    from sklearn.datasets import load_digits

    def save_figure(figure: Any, name: str) -> None:
        with write_atomically(session.output_directory / name, session.overwrite) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=110)
        pyplot.close(figure)

    sweep_options: dict[str, Any] = {"draws": 400, "tune": 200, "bootstrap": 10, "seed": 1}
    session.print_status(
        Heading("1. A simulated corpus with 4 themes"),
        "The first run compiles for about half a minute.",
        "",
    )
    corpus = um.read(simulate_demo_corpus())
    corpus_sweep = um.compare_k(
        um.MultinomialMixture(1), corpus, range(1, 7), sampler="gibbs", **sweep_options
    )
    session.print_status(*corpus_sweep.build_blocks(), "", *corpus_sweep.fits[4].build_blocks())
    save_figure(corpus_sweep.plot(), "corpus-k.png")
    save_figure(um.describe(corpus_sweep, corpus, k=4).plot(), "corpus-words.png")
    um.report(
        corpus_sweep, corpus, session.output_directory / "report.html", overwrite=session.overwrite
    )

    session.print_status(Heading("2. A simulated survey with 3 conditions and missing answers"), "")
    survey_sweep = um.compare_k(
        um.BernoulliMixture(1), simulate_survey(), range(1, 5), **sweep_options
    )
    comparison = um.compare_em_mcmc(survey_sweep.fits[3], survey_sweep.posteriors[3])
    session.print_status(*survey_sweep.build_blocks(), "", *comparison.build_blocks())
    save_figure(survey_sweep.plot(), "survey-k.png")
    save_figure(comparison.plot(), "survey-em-mcmc.png")

    session.print_status(Heading("3. Handwritten digits, in black and white"), "")
    digits = load_digits()
    fit = um.fit_em(um.BernoulliMixture(10), digits.data > 7, seed=1)
    agreement = um.compare_partitions(cluster=fit, digit=digits.target)
    session.print_status(
        *fit.build_summary(),
        "How many of each digit fell in each cluster:",
        agreement.cross_table(),
    )
    save_figure(_plot_digits(fit), "digits.png")
    return {
        "corpus_k": corpus_sweep.best_k,
        "survey_k": survey_sweep.best_k,
        "digits_nmi": agreement.nmi.iloc[0, 1],
    }
