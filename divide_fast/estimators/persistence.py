"""Conversion between a fitted estimator and the content of a model file."""

from dataclasses import fields
from typing import Any

import torch

from divide_fast.embedding.encoder import Encoder
from divide_fast.serialization.format_v2 import MODEL_ATTRIBUTES, SAMPLE_ATTRIBUTES
from divide_fast.serialization.saved_model import SavedModel


class SamplesNotSavedError(AttributeError, ValueError):
    """Per-sample state was requested of a model that was saved without it."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} needs the training samples, and this model was saved without them. Save the fitted model "
            "with save(path, include_samples=True), or call predict and transform on the data"
        )


def export_estimator(estimator: Any, include_samples: bool) -> SavedModel:
    if include_samples and "labels_" not in vars(estimator):
        raise SamplesNotSavedError("save(path, include_samples=True)")
    if not include_samples and estimator._imputer.cell_model is None:
        raise ValueError(
            "this model was fitted with format 1, whose predict and impute use single training samples. "
            "Pass include_samples=True to save those too, or fit it again to get a model without them"
        )
    # The saved model is not tied to this run's random generator, checkpoint directory or process group.
    parameters = estimator.get_params() | {
        "checkpoint": None,
        "distributed": False,
        "without": tuple(estimator.without),
    }
    if not isinstance(estimator.random_state, int | None):
        parameters["random_state"] = estimator._seed
    if hasattr(view_weights := parameters.get("view_weights"), "tolist"):
        parameters["view_weights"] = (
            view_weights.to_dict() if hasattr(view_weights, "to_dict") else view_weights.tolist()
        )
    if estimator.view_sizes is not None and not isinstance(estimator.view_sizes, list | tuple):
        parameters["view_sizes"] = [int(size) for size in estimator.view_sizes]
    encoder = {field.name: getattr(estimator._encoder, field.name) for field in fields(Encoder) if field.init}
    network = {name: tensor.cpu().numpy() for name, tensor in encoder.pop("network").state_dict().items()}
    attributes = {name: getattr(estimator, name) for name in MODEL_ATTRIBUTES}
    if not include_samples:
        attributes["_schema"] = estimator._schema.anonymize()
    sample_attributes = {name: getattr(estimator, name) for name in SAMPLE_ATTRIBUTES if include_samples}
    return SavedModel(estimator._method.name, parameters, encoder, network, attributes, sample_attributes)


def restore_estimator(estimator_type: Any, model: SavedModel) -> Any:
    estimator = estimator_type(**model.parameters)
    vars(estimator).update({name: model.attributes[name] for name in MODEL_ATTRIBUTES})
    vars(estimator).update(
        {name: model.sample_attributes[name] for name in SAMPLE_ATTRIBUTES if model.sample_attributes}
    )
    network = estimator._method.build(model.encoder["preprocessor"], estimator._architecture, seed=0)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in model.network.items()})
    estimator._encoder = Encoder(network=network, **model.encoder)
    estimator._set_derived_attributes()
    return estimator
