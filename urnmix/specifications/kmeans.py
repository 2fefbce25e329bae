"""k-means, the hard-assignment baseline."""

from dataclasses import dataclass

from urnmix.inference.kmeans import BoundKMeans
from urnmix.models.families.multinomial import Multinomial
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.specifications.capabilities import Trait
from urnmix.specifications.model import Model
from urnmix.specifications.model_frame import ModelFrame


@dataclass(frozen=True)
class KMeans(Model):
    """k-means on rows scaled to unit Euclidean length, by scikit-learn's solver.

    It minimizes Σ_i ‖x_i − μ[z_i]‖². It has no likelihood, so it cannot be sampled.

    Parameters
    ----------
    k : int
        The number of clusters.
    tfidf : bool
        Whether to weight each feature by its inverse document frequency first.

    Returns
    -------
    KMeans
        An immutable specification, to pass to `fit_em`.

    References
    ----------
    Lloyd (1982), Least squares quantization in PCM.

    Examples
    --------
    >>> um.fit_em(um.KMeans(2), [[9, 0], [8, 1], [0, 9]], seed=1).labels.tolist()
    [0, 0, 1]
    """

    tfidf: bool = False

    kind = "counts"

    @property
    def traits(self) -> set[Trait]:
        """The keys of this model in the capability table."""
        return {Trait.KMEANS}

    def bind_frame(self, model_frame: ModelFrame) -> BoundKMeans:
        """Bind the model to the rows of ``model_frame``."""
        data = model_frame.data
        family = Multinomial(data.matrix, 1.0)
        return BoundKMeans(self.k, DirichletMixing(1.0), family, data, self.tfidf)
