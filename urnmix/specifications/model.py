"""The base classes of the public models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import urnmix
from urnmix.data.dataset import Data, Dataset
from urnmix.errors import InvalidArgumentError, InvalidDataError, validate_integer
from urnmix.inference.bound_model import BoundModel
from urnmix.preprocessing.conversion import as_dataset
from urnmix.preprocessing.encoders import ENCODERS, FeatureEncoder, Kind
from urnmix.specifications.capabilities import Trait, get_schema_traits, require_supported
from urnmix.specifications.model_frame import ModelFrame

if TYPE_CHECKING:
    import pymc as pm

MAX_CLUSTERS = 2000
MODELS: dict[str, type[Model]] = {}  # every subclass registers itself when it is defined

_reused_encoder: ContextVar[FeatureEncoder | None] = ContextVar("reused_encoder", default=None)


@contextmanager
def reuse_encoder(encoder: FeatureEncoder | None) -> Iterator[None]:
    """Make models of the same kind encode data by ``encoder`` inside the block.

    A user's function that calls `to_pymc` on a fold then gets the features and levels of all rows.
    """
    token = _reused_encoder.set(encoder)
    try:
        yield
    finally:
        _reused_encoder.reset(token)


@dataclass(frozen=True)
class Model(ABC):
    """An immutable statement of a model's assumptions. It holds no data and no inference state."""

    k: int

    kind: ClassVar[Kind]  # the type of its features

    def __init_subclass__(cls) -> None:
        MODELS[cls.__name__] = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", validate_integer("k", self.k, 1, MAX_CLUSTERS))

    @abstractmethod
    def bind_frame(self, model_frame: Any) -> BoundModel:
        """Compose the model from its parts, and bind it to the rows of ``model_frame``."""

    @property
    def traits(self) -> set[Trait]:
        """The properties by which the capability table knows this model."""
        return set()

    @property
    def cluster_names(self) -> tuple[str, ...]:
        """The names that the user gave, if any."""
        return ()

    @property
    def reused_encoder(self) -> FeatureEncoder | None:
        """The encoder of an enclosing `reuse_encoder` block, if it suits this model."""
        encoder = _reused_encoder.get()
        return encoder if encoder is not None and encoder.kind == self.kind else None

    def with_k(self, k: int) -> Self:
        """Return the same model with another number of clusters."""
        return replace(self, k=k)

    def resize_frame(self, model_frame: ModelFrame, k: int) -> ModelFrame:
        """Return ``model_frame``, whose model this is, with ``k`` clusters."""
        return replace(model_frame, model=self.with_k(k))

    def count_pinned_clusters(self, model_frame: ModelFrame) -> int:
        """Return the number of clusters that keywords, known labels or priors tie to a name."""
        return 0

    def to_settings(self) -> dict[str, Any]:
        """Return the class name and the arguments, in types that JSON can hold."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"class": type(self).__name__, **arguments}

    def read_data(self, data: Any, weights: Any = None, covariates: Any = None) -> Dataset:
        """Convert ``data`` to a dataset, and raise if the model cannot use its side information."""
        dataset = as_dataset(data, weights, covariates, self.reused_encoder)
        require_supported(*self.traits, *get_schema_traits(dataset.schema))
        return dataset

    def encode_data(self, data: Any, weights: Any = None, covariates: Any = None) -> ModelFrame:
        """Encode and deduplicate ``data`` for this model."""
        dataset = self.read_data(data, weights, covariates)
        encoder = self.reused_encoder or ENCODERS[self.kind].from_dataset(dataset)
        return self.initialize_priors(ModelFrame.from_dataset(self, dataset, encoder))

    def initialize_priors[Frame: ModelFrame](self, model_frame: Frame) -> Frame:
        """Give each "auto" prior a default value, and list it in the frame's ``auto_priors``."""
        return model_frame

    def estimate_priors(self, model_frame: ModelFrame, seed: int = 0) -> ModelFrame:
        """Return ``model_frame`` with empirical Bayes estimates of its ``auto_priors``."""
        return model_frame

    def add_hyperpriors(self, model_frame: ModelFrame) -> ModelFrame:
        """Return ``model_frame`` with a hyperprior on each of its ``auto_priors``."""
        return replace(model_frame, sampled_priors=model_frame.auto_priors)

    def get_extra_coords(self, encoder: FeatureEncoder) -> dict[str, list[str]]:
        """Return the labels of the dimensions that only this model's parameters have."""
        return {}


def require_model(model: Any, *operations: str) -> Model:
    """Return ``model``, if it is a `Model` that supports ``operations``."""
    if not isinstance(model, Model):
        raise InvalidArgumentError(
            f"Pass a model such as MultinomialMixture(k=3) first, not {model!r:.60}."
        )
    require_supported(*operations, *model.traits)
    return model


def build_model(settings: dict[str, Any]) -> Model:
    """Invert `Model.to_settings`."""
    arguments: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    class_name = str(arguments.pop("class"))
    if class_name in urnmix.__all__:
        getattr(urnmix, class_name)  # a public model is registered when it is first imported
    if class_name not in MODELS:
        raise InvalidDataError(
            f"This result needs the model class {class_name!r}. Import it first."
        )
    return MODELS[class_name](**arguments)


@dataclass(frozen=True)
class GenerativeModel(Model):
    """A model with priors and a likelihood."""

    concentration: Any = None
    weight_concentration: Any = 1.0

    @abstractmethod
    def build_pymc_model(self, model_frame: Any, marginalize: bool) -> "pm.Model":
        """Return `to_pymc` for encoded data."""

    def to_pymc(self, data: Data, marginalize: bool = True) -> "pm.Model":
        """Declare the model in PyMC.

        Parameters
        ----------
        data : Dataset, DataFrame, array or sparse matrix
        marginalize : bool
            If true, the labels are summed out. If false, the model is the generative story, with
            ``labels`` and a dense ``observed``.

        Returns
        -------
        pymc.Model
            With ``weights`` over ``cluster`` and ``components`` over ``cluster`` and ``feature``.

        Examples
        --------
        >>> story = um.BernoulliMixture(2, 1.0).to_pymc([[1, 0], [0, 1]], marginalize=False)
        >>> list(story.named_vars)
        ['weights', 'components', 'labels', 'observed']
        """
        model_frame = self.encode_data(data).estimate_priors().with_hyperpriors()
        pymc_model = model_frame.generative_model.build_pymc_model(model_frame, marginalize)
        pymc_model.urnmix_rows = model_frame.fingerprint  # a potential does not show its rows
        return pymc_model
