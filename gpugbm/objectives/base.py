"""The interface of an objective. Its defaults suit a regression with the identity link."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import largest_magnitude
from gpugbm.data.meta_info import MetaInfo, TargetKind
from gpugbm.objectives.links import IDENTITY, Link
from gpugbm.params import Task
from gpugbm_kernels.device import Array, Device

# Takes the raw scores, float64 [output, row], and fills in each row's weighted gradient and
# hessian, float32 [output, row, 2].
ComputeGradients = Callable[[Array, Array], None]
# An objective's setting as plain JSON: a number, a list of them, or a dataclass's fields by name.
Setting = float | list[float] | dict[str, Any] | None


class Objective:
    """Everything that gpugbm needs to know about one loss.

    A method that takes a `collective` is called on all ranks at once, and must give them all the
    same bits however the rows are spread. `MetaInfo`, `data/exact_sums.py` and `data/quantiles.py`
    provide such sums and quantiles. The targets and weights of `info` are on the device.
    """

    name: ClassVar[str]  # what users pass as `objective`, and what model files record
    task: Task = "regression"
    link: Link = IDENTITY
    # For export. Any objective of XGBoost's with the same link gives the same predictions, such as
    # "reg:squarederror" for the identity, and "count:poisson" for the log.
    xgboost_objective: ClassVar[str]

    setting = 0.0  # a constant of the loss, such as Huber's delta, which `derivatives` is passed
    # The public dataclass by which users choose the setting, or None if they cannot. Its fields
    # have defaults. Unless it has just one, a number, override `__init__` and `user_setting`.
    setting_type: ClassVar[type | None] = None

    max_delta_step: ClassVar[float | None] = None  # the default for the estimator's parameter
    # If this is set, a leaf takes this quantile of its rows' residuals in place of a Newton step.
    # A tuple has a level for each output.
    leaf_quantile: float | tuple[float, ...] | None = None
    fits_intercept: ClassVar[bool] = True  # False if `base_score` and `intercepts` are always zero
    has_own_metric: ClassVar[bool] = True  # False if `default_metric` only stands in for the loss
    # Whether every row's hessian is exactly one before its weight, so that their sum counts rows.
    has_unit_hessian: ClassVar[bool] = False
    # Whether a row's gradients are computed without a look at other rows. They can then be computed
    # for held-out rows too and be discarded, which is cheaper than picking out the training rows.
    # Only such gradients are recorded in a CUDA graph, as the others may wait for the device.
    is_pointwise: ClassVar[bool] = True
    # Whether each output predicts the same column of y, which most metrics take for granted.
    predicts_targets: bool = True
    scratch_bytes: ClassVar[int] = 0  # for each row, roughly what `gradient_function` allocates

    def __init__(self, given: Any = None) -> None:
        """`given` is an instance of `setting_type`, or None for that class's default."""
        if self.setting_type is not None:
            self.setting = float(*astuple(given or self.setting_type()))

    @property
    def user_setting(self) -> Setting:
        """The setting as a model records it: None unless users can choose it."""
        return None if self.setting_type is None else self.setting

    @property
    def target_kind(self) -> TargetKind:
        """How y is to be read."""
        return self.task

    @classmethod
    def accepts(cls, given: Any) -> bool:
        """Whether a user's value is a setting of this objective."""
        return cls.setting_type is not None and isinstance(given, cls.setting_type)

    @classmethod
    def supports(cls, n_classes: int | None) -> bool:
        """Whether it can fit so many classes. The number is None unless the task has classes."""
        return True

    # The labels.

    def count_outputs(self, info: MetaInfo) -> int:
        """How many raw scores a row has, which becomes `info.n_outputs`. It may refuse y's shape.

        The default is one for each target, or for each class if there are over two.
        """
        n_classes = info.n_classes or 0
        return n_classes if n_classes > 2 else len(info.target)

    def check_target(self, target: Array) -> None:
        """Raise ValueError if the loss is undefined for one of these targets. They have no NaN."""

    def check_training_rows(self, info: MetaInfo, collective: Collective) -> None:
        """Raise ValueError if all ranks' targets cannot be fitted, though each is valid."""

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        """The numbers whose product is about the size of a gradient, each under its name.

        A fit is refused, with these names, if that product would underflow a float32.
        """
        return {"targets": largest_magnitude(info.target, collective) or 1.0}

    # The constant that boosting starts from.

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """The raw score that every row starts from in a fit without a margin: float64 [output].

        It should be near the constant with the least loss, as `info.target_means` or
        `info.target_quantiles` often are.
        """
        raise NotImplementedError

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """As `base_score`, for a fit with a margin: the constants to add to `info.base_margin`.

        This default needs a loss that depends only on the target minus the raw score.
        """
        if self.link != IDENTITY:
            raise NotImplementedError(f"{type(self).__name__} has a link, so it must define this.")
        residuals = info.target - device.asarray(info.base_margin)
        return self.base_score(replace(info, target=residuals), device, collective)

    # The gradients.

    @staticmethod
    def derivatives(setting: float, target: float, score: float) -> tuple[float, float]:
        """One row's gradient and hessian at a raw score, before its weight.

        The hessian may be an upper bound on the true one. It must not vanish far from the optimum,
        since `min_child_weight` is compared with its sum; `huber.py` shows a remedy.

        Decorate this with `@inlined`, as it is compiled into a kernel for each device. For the same
        bits on both, write `fma` wherever a product is added to something, and call no function but
        `math.sqrt` and those of `portable_math`.
        """
        raise NotImplementedError

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        """What computes each round's gradients. Override it if they need more than one score.

        If that makes it read other rows, or wait for the device, also set `is_pointwise` to
        False. Otherwise a GPU records it as a CUDA graph.
        """
        weight = info.weight_or_empty(device)
        return partial(
            device.compute_gradients, self.derivatives, self.setting, info.target, weight
        )

    # The loss as a metric, which `eval_metric` names by the objective's name.

    @property
    def default_metric(self) -> str:
        return self.name

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        """Each row's loss, scaled as scikit-learn's metric is if it has one: float64 [k, row].

        The metric is the mean of all k, which are one for each target, or for each quantile.
        `predicted` is on the target's scale. Each array operation rounds once, so the devices
        agree as long as `device.exp` and `device.log` are used in place of the libraries' own.
        A GPU records these operations as a CUDA graph, so none may wait, as `float(array)` does.
        """
        raise NotImplementedError

    def can_evaluate(self, trained: "Objective") -> bool:
        """Whether `loss` is defined for the targets and predictions of a fit with `trained`."""
        # Another link limits the predictions, as a log link makes them positive.
        is_in_range = self.link in (IDENTITY, trained.link)
        return trained.task == self.task and trained.predicts_targets and is_in_range
