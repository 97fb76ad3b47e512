from torch.nn.functional import cross_entropy, mse_loss

import swag_dist


class KindAndDegree(swag_dist.Classification):
    def loss(self, output, batch):
        return {
            "kind": cross_entropy(output[0], batch["y"]),
            "degree": 0.1 * mse_loss(output[1], batch["x"].degree),
        }

    def statistics(self, output):
        return super().statistics(output[0])
