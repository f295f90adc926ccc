"""A scikit-learn estimator around `tfdpsc.fit`. It needs scikit-learn 1.6 or later.

scikit-learn clones an estimator and fits it many times on the same people, and its users share
pickles. So clones charge one ledger, and a fitted pickle holds the export in place of the run.
"""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tfdpsc.api.arguments import prediction_rows
from tfdpsc.api.classifier import Classifier, Location
from tfdpsc.api.fitting import Model, fit
from tfdpsc.data import cells
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.report import Privacy
from tfdpsc.serving.predictions import Predictions, PushedVersion, with_rejected_rows

# All that a fitted pickle keeps beside the export. The other parameters may hold paths.
_SHAREABLE = ("epsilon", "classes_", "n_features_in_", "feature_names_in_")
_ONE_BUDGET = (
    "An estimator and its clones share one budget, since cross_val_score, GridSearchCV and their "
    "like fit again and again on the same people. To choose settings within one budget, use "
    "`tfdpsc.tune`. To measure a model, `score` it on held-out rows."
)
_ONLY_PREDICTS = (
    "This estimator comes from a fitted one's pickle, which holds neither records nor ledger, so "
    "it only predicts. Use the original, or make a new one with the same `output_dir`."
)


class PrivateClassifier(ClassifierMixin, BaseEstimator):
    """A differentially private classifier of raw tables, which says which answers to trust.

    Its `classes_` are found privately, so a label that very few rows have is left out.

    Args:
        model: What `tfdpsc.fit` takes. By default the built-in model for the data.
        epsilon: The cost of one fit. The first is also the limit for this estimator and its clones
            together, unless `options` has a `total_epsilon`.
        target: Arguments of `Classifier.calibrate`, such as `{"target_risk": 0.05}`.
        output_dir: Keeps the run and its ledger, so that the same fit is free in a later process.
        ledger: A ledger file that other estimators and runs charge too.
        options: Other arguments of `tfdpsc.fit`. Here `calibration_fraction` is 0.2 by default.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        epsilon: float = 3.0,
        target: Mapping[str, Any] | None = None,
        output_dir: Location | None = None,
        ledger: Location | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.epsilon, self.target = model, epsilon, target
        self.output_dir, self.ledger, self.options = output_dir, ledger, options

    def fit(self, X: Any, y: Any, groups: Any = None) -> "PrivateClassifier":
        """Trains and calibrates. `groups` is each row's person, or the name of that column.

        Raises:
            InputError: The data was refused, for instance as scaled with its own figures.
            UnmetError: The budget is spent, or the target cannot be certified.
        """
        # A refused fit must leave this estimator's columns as they were, so another takes them.
        table, y = PrivateClassifier()._table(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(table, y)
        check_classification_targets(y)
        labels = np.array(cells.texts_of(y), object)  # As text, they are names and never indices.
        options = {"verbose": 0, "calibration_fraction": 0.2, **(self.options or {})}
        places: Any = {"ledger": self._ledger(), "output_dir": self.output_dir or self._folder.name}
        try:
            trained = fit(
                self.model, table, labels, epsilon=self.epsilon, groups=groups, **places, **options
            )
        except UnmetError as error:
            if "Nothing was spent" not in str(error):
                raise
            raise UnmetError(f"{error} {_ONE_BUDGET}") from None
        self._table(X, reset=True)
        self._model: Classifier | PushedVersion = trained
        self._by_index = _typed(trained.classes, y.dtype)
        self.classes_ = np.sort(self._by_index)
        return self.calibrate(**self.target or {})

    def calibrate(self, **target: Any) -> "PrivateClassifier":
        """Chooses the rule anew from the held-out rows, as `Classifier.calibrate` does."""
        self._classifier().calibrate(**target)
        return self

    def export(self, directory: Location, *, push_anyway: bool = False) -> Path:
        """Pushes a SavedModel for TensorFlow Serving, as `Classifier.export` does."""
        return self._classifier().export(directory, push_anyway=push_anyway)

    def predict(self, X: Any) -> np.ndarray:
        """Returns a label for every row: the answer or, for a rejected row, the likeliest class."""
        answers = self._answers(X)
        return self._by_index[np.where(answers.accepted, answers.prediction, answers.top_class)]

    def accepted(self, X: Any) -> np.ndarray:
        """Marks the rows that the model answers. What is certified holds for these alone."""
        return self._answers(X).accepted

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each row's probabilities, in the order of `classes_`."""
        return self._answers(X).probabilities[:, np.argsort(self._by_index)]

    @property
    def privacy_(self) -> Privacy:
        """The guarantee."""
        return self._model.privacy

    def _answers(self, X: Any) -> Predictions:
        check_is_fitted(self)
        table = self._table(X, reset=False)
        if isinstance(self._model, Classifier):
            return self._model.predict(table)
        rows = prediction_rows(table, self._model.schema)
        return with_rejected_rows(self._model.predict(rows.records), rows.is_blank)

    def _table(self, X: Any, reset: bool) -> pandas.DataFrame:
        """Makes a table of an array too, so that its columns are scaled and filled in privately."""
        is_frame = isinstance(X, pandas.DataFrame)
        X = validate_data(
            self, X, reset=reset, skip_check_array=is_frame, ensure_all_finite="allow-nan"
        )
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])])
        return pandas.DataFrame(X).set_axis(names, axis=1)

    def _classifier(self) -> Classifier:
        check_is_fitted(self)
        if not isinstance(self._model, Classifier):
            raise InputError(_ONLY_PREDICTS)
        return self._model

    @functools.cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        """A private folder that goes with this estimator. In it, the same fit again is free."""
        return tempfile.TemporaryDirectory(prefix="tfdpsc-")

    @functools.cached_property
    def _budget(self) -> str | None:
        """The name of the temporary folder with the clones' ledger, which outlasts any of them."""
        return Path(tempfile.mkdtemp(prefix="tfdpsc-budget-")).name

    def _ledger(self) -> Location | None:
        if self._budget is None:
            raise InputError(_ONLY_PREDICTS)
        if self.ledger or self.output_dir:  # An output folder has a ledger of its own.
            return self.ledger
        if not (folder := Path(tempfile.gettempdir(), self._budget)).is_dir():
            raise InputError(
                "The budget that this estimator shares with its clones is on another machine, or "
                "was deleted. Give `ledger` a file that every worker can reach."
            )
        return folder / "ledger.json"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.non_deterministic = True
        return tags

    def __sklearn_clone__(self) -> "PrivateClassifier":
        clone = super().__sklearn_clone__()
        clone._budget = self._budget
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Returns the parameters, which a worker process needs, or once fitted what may ship."""
        if not hasattr(self, "_model"):
            state = {**vars(self), "_budget": self._budget}
            return {name: value for name, value in state.items() if name != "_folder"}
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(self._model, Classifier):  # A pickle is not served, so no gate stops it.
                folder = self._model.export(scratch, push_anyway=True)
            else:
                folder = self._model.folder
            paths = sorted(filter(Path.is_file, folder.rglob("*")))
            export = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        shared = {name: vars(self)[name] for name in _SHAREABLE if name in vars(self)}
        blank = dict.fromkeys([*self.get_params(deep=False), "_budget"])
        return blank | shared | {"_by_index": self._by_index, "export": export}

    def __setstate__(self, state: dict[str, Any]) -> None:
        export = state.pop("export", {})
        self.__dict__.update(state)
        for name, content in export.items():
            path = Path(self._folder.name, "1", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if export:
            self._model = PushedVersion(Path(self._folder.name))


def _typed(names: Sequence[str], dtype: np.dtype) -> np.ndarray:
    """Gives released class names the labels' type, but never its width, which one label sets."""
    if dtype.kind == "b":
        return np.array([name.lower() == "true" for name in names])
    texts = np.array(names, object)
    return pandas.to_numeric(texts).astype(dtype) if dtype.kind in "iuf" else texts
