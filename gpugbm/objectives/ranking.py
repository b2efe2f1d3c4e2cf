"""LambdaMART: gradients that order the rows of each query for the best NDCG."""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.shard import Shard
from gpugbm.objectives.base import Differentiate, Objective, weight_or_empty
from gpugbm.queries import Queries, exponential_gain
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.ranking import TRUNCATION_LEVEL, Lambdas, RankedRows


class RankingObjective(Objective):
    """LambdaMART. Only differences between scores count, so they start at zero."""

    def check_target(self, target: Array) -> None:
        if target.size and not 0 <= float(target.min()) <= float(target.max()) <= 31:
            raise ValueError(
                "Relevance must be from 0 to 31, as a row's gain is 2 ** y - 1; y holds values "
                f"from {float(target.min()):g} to {float(target.max()):g}."
            )

    def base_score(self, shard: Shard, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(1)

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight, lambda_mart = weight_or_empty(shard, device), LambdaMart(shard, device, collective)

        def differentiate(scores: Array, gradients: Array) -> None:
            gradient, hessian = lambda_mart(scores[0])
            device.store_gradients(gradient[None], hessian[None], weight, gradients)

        return differentiate


class LambdaMart:
    """One rank's gradients. Making it and calling it are collective calls."""

    def __init__(self, shard: Shard, device: Device, collective: Collective) -> None:
        self._queries = queries = Queries(shard.qid, shard.row_numbers(), device, collective)
        gains = exponential_gain(to_host(queries.spread(shard.target[0])))
        self._gains = device.asarray(queries.shares_of_ideal(gains, TRUNCATION_LEVEL))
        self._discounts = device.asarray(queries.discounts(None))

    def __call__(self, raw: Array) -> tuple[Array, Array]:
        """Each row's float64 gradient and hessian at its raw score, before weights."""
        queries, device = self._queries, self._queries.device
        scores = queries.spread(raw)
        order = queries.rank(scores)
        scores = scores[order]
        odds = device.exp(scores - scores[queries.starts[:-1]][queries.query])
        lambdas = Lambdas(*device.xp.zeros((len(Lambdas._fields), len(order))))
        ranked = RankedRows(queries.starts, scores, odds, self._gains[order], self._discounts)
        device.compute_lambdas(ranked, queries.query, lambdas)
        places = queries.places(order)
        return lambdas.gradient[places], lambdas.hessian[places]
