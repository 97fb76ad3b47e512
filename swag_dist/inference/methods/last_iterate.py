"""The weights that training ended with, still at the high learning rate."""

from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted


class LastIterate(Method):
    """The weights that training ended with: what one would have without SWAG, and without annealing."""

    name, position = "last_iterate", 10
    essential, cheap_baseline, predicts = True, True, False

    def fit(self, context: FitContext) -> Fitted:
        return Fitted(context.last_iterate)
