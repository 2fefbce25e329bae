"""Migration of a stored model frame from formats 1 to 4.

It is applied whenever a frame is read, because ArviZ can open a posterior without `load`.
"""

import json
from typing import Any

import xarray as xr

from urnmix.models.empirical_prior import COUNT_POOLING_EXPONENT, ITEM_POOLING_EXPONENT


def migrate_posterior_data(posterior: xr.DataTree) -> xr.Dataset:
    """Return a posterior's stored frame. Format 1 marked a user's prior on the root group."""
    stored = posterior["constant_data"].to_dataset(inherit=False)
    return stored.assign_attrs(own="prior") if "prior" in posterior.attrs else stored


def migrate_frame(stored: xr.Dataset) -> xr.Dataset:
    """Return the stored frame in the current format."""
    if "learned" in stored.attrs:
        return stored
    encoder, settings = json.loads(stored.attrs["coding"]), json.loads(stored.attrs["model"])
    if "recipe" in encoder:
        encoder["schema"] = _convert_recipe(encoder.pop("recipe"), encoder["covariates"])
    encoder["schema"].setdefault("cells", {})
    if "design" not in encoder["schema"] and _convert_groups_to_units(encoder):
        stored = stored.rename_vars(groups="units")
    # Up to format 4, the encoder held what the model learned, and the model what was sampled.
    groups = encoder.pop("groups", {})
    encoder["group_names"] = groups.get("names", [])
    learned = {
        "group_sizes": groups.get("sizes", []),
        "group_features": groups.get("own_words", []),
        "keyword_priors": encoder.pop("keywords", {}),
    }
    auto_priors = sampled_priors = _list_sampled_priors(settings)
    if settings.get("pooling") in (COUNT_POOLING_EXPONENT, ITEM_POOLING_EXPONENT):
        auto_priors = sorted({"concentration", *sampled_priors})
    return stored.assign_attrs(
        model=json.dumps(migrate_model_settings(settings)),
        coding=json.dumps(encoder),
        learned=json.dumps(learned),
        auto_priors=json.dumps(auto_priors),
        sampled_priors=json.dumps(sampled_priors),
        own=stored.attrs.get("own", ""),
    )


def migrate_model_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the samplers' flags, and the empty covariates that format 1 gave to every model."""
    return {
        name: value
        for name, value in settings.items()
        if name not in ("sampled", "samples_spread") and value != []
    }


def _list_sampled_priors(settings: dict[str, Any]) -> list[str]:
    sampled = settings.get("sampled", False)
    if isinstance(sampled, list):  # LDA
        flags = dict(zip(("weight_concentration", "concentration"), sampled))
    else:
        flags = {"concentration": sampled, "group_concentration": settings.get("samples_spread")}
    return sorted(name for name, is_sampled in flags.items() if is_sampled)


def _convert_groups_to_units(encoder: dict[str, Any]) -> bool:
    """Make the groups of a weighted survey its sampling units, as they were up to format 3.

    Return whether there were such groups.
    """
    schema = encoder["schema"]
    columns = {role: name for name, role in schema["roles"].items()}
    if "survey weight" not in columns or "group" not in columns:
        return False
    schema["roles"][columns["group"]] = "other"
    schema["design"] = {"sampling_units": columns["group"]}
    encoder["unit_names"] = encoder.pop("groups")["names"]
    return True


def _convert_recipe(recipe: dict[str, Any], covariates: dict[str, Any]) -> dict[str, Any]:
    """Return the schema for the ``recipe`` of format 1."""
    roles = dict.fromkeys(recipe.get("other", []), "other")
    role_by_key = {"id": "id", "text_column": "text", "sequence": "sequence", "time": "time"}
    roles |= dict.fromkeys(covariates.get("levels", []), "covariate")
    roles |= {recipe[key]: role for key, role in role_by_key.items() if recipe.get(key)}
    layouts = {"wide": "symbols", "long": "long", "id": "table"}
    return {
        "roles": roles,
        "layout": next((layout for key, layout in layouts.items() if key in recipe), "matrix"),
        "text": recipe.get("text"),
        "long": recipe.get("long", []),
        "transposed": recipe.get("dropped", []) if "transpose" in recipe else None,
    }
