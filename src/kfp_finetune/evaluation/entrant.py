"""An existing model that is to be evaluated, prompted as it was in its training."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import seen_prompts
from kfp_finetune.data.prepare import prepare_held_out
from kfp_finetune.data.trained_with import TrainedWith
from kfp_finetune.errors import DataError
from kfp_finetune.evaluation.incumbent import own_held_out_rows
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.inference import PROMPT_SETTINGS
from kfp_finetune.storage import Source, Store, open_model

_COLUMNS = (
    "prompt_column", "response_column", "prompt_template", "response_template", "text_column",
)  # fmt: skip
_READING = (*_COLUMNS, "extra_columns", "row_system_prompt", "good_label", "training_objective")


@dataclass(frozen=True)
class Entrant:
    """A whole model, or a base and its adapter."""

    base: Source
    adapter: Source | None
    store: Store

    @classmethod
    def open(cls, uri: str | Path, setting: str, store: Store) -> "Entrant":
        """Open any location that ``open_model`` takes."""
        return cls(*open_model(uri, store, setting), store)

    @property
    def export(self) -> Source:
        """What the training made: the adapter, or else the model."""
        return self.adapter or self.base

    @cached_property
    def trained_with(self) -> TrainedWith:
        """What the model's files and the result beside them say of its training."""
        return TrainedWith(self.export, self.store)

    def prompting(self, given: Mapping[str, Any], other: "Entrant | None") -> dict[str, Any]:
        """Return how the model is prompted. One that we did not train follows the ``other``."""
        own = self.trained_with.settings(PROMPT_SETTINGS, given)
        if not other or own or self.trained_with.result:
            return own
        theirs = other.trained_with.settings(PROMPT_SETTINGS, given)
        result = other.trained_with.result
        is_its_base = result and result.inputs["model"].fingerprint == self.base.origin.fingerprint
        return {n: value for n, value in theirs.items() if is_its_base or n == "system_prompt"}

    def readings(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the column settings to try in turn: the training's, and then none."""
        if not given.keys().isdisjoint(_COLUMNS):
            return [{}]
        learned = self.trained_with.settings(_READING, given)
        if learned.get("training_objective") == "sft":  # That is what auto came to.
            del learned["training_objective"]
        return [*filter(None, [learned]), {}]

    def prepare(self, dataset: Source, values: Mapping[str, Any]) -> PreparedData:
        """Tokenise all the rows of a dataset for this model."""
        settings = DataSettings.from_values(values)
        location = self.store.address(dataset.path)
        return PreparedData(prepare_held_out(location, self.base.path, settings, self.store))

    def seen(self, data: PreparedData) -> set[int]:
        """Return the prompts of some rows that the model is known to have been trained on."""
        rows = own_held_out_rows(self.export, self.store)
        return seen_prompts(data, rows, None, self.base.path) if rows else set()


def prepare_rows(
    dataset: Source, model: Entrant, against: Entrant | None, given: Mapping[str, Any]
) -> list[PreparedData]:
    """Tokenise a dataset for each model. Both read the same columns, so that their rows pair up."""
    readings = [*model.readings(given)[:-1], *(against or model).readings(given)]
    errors = []
    for reading in readings:
        try:
            rows = model.prepare(dataset, {**reading, **model.prompting(given, against), **given})
        except DataError as error:
            errors.append(error)
            continue
        if not against:
            return [rows]
        values = {**reading, **against.prompting(given, model), **given}
        return [rows, against.prepare(dataset, values)]
    raise errors[0]
