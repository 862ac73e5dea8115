"""The networks that convnet.py trains: a small one, and ResNet-9.

A network's ``layers`` has the shared variables of each layer, by name and in order. Of those,
``params`` are trained, and ``statistics`` are batch norm's running ones. Called on images, it
returns the logits and the updates of the statistics. The class's constants say how it is trained.
"""

import math

import numpy as np
import pytensor
import pytensor.tensor as pt

from platoon_ops import parallel, training

CLASSES = 10


def parameter(value):
    return pytensor.shared(value.astype("float32"), shape=value.shape)


def he_normal(rng, shape):
    return rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)


def rectified(x):
    return pt.switch(x > 0, x, 0)


class Small:
    """Two convolutions, each pooled, and two dense layers."""

    WIDTH, LEAST_SIDE = 16, 4
    NESTEROV, WEIGHT_DECAY = False, 0

    def __init__(self, channels, side, width, seed):
        rng = np.random.default_rng(seed)
        weights = {
            "conv 1": he_normal(rng, (width, channels, 3, 3)),
            "conv 2": he_normal(rng, (2 * width, width, 3, 3)),
            "hidden": he_normal(rng, (8 * width, 2 * width * (side // 4) ** 2)),
            "classifier": he_normal(rng, (CLASSES, 8 * width)) / 4,
        }
        self.layers = {
            name: [parameter(weight), parameter(np.zeros(len(weight)))]
            for name, weight in weights.items()
        }
        self.params = [param for layer in self.layers.values() for param in layer]
        self.statistics = []

    def __call__(self, x, *, learning):
        # Pooling commutes with the bias and the rectifier, which then have a quarter of the work.
        for filters, biases in (self.layers["conv 1"], self.layers["conv 2"]):
            x = training.max_pool(training.conv(x, filters, padding=1), 2)
            x = rectified(x + biases[:, None, None])
        weights, biases = self.layers["hidden"]
        x = rectified(x.reshape((x.shape[0], weights.type.shape[1])) @ weights.T + biases)
        weights, biases = self.layers["classifier"]
        return x @ weights.T + biases, []


class Block:
    """A 3 x 3 convolution, batch norm over this rank's rows, perhaps pooling, and a rectifier."""

    def __init__(self, inputs, outputs, rng, pooled=False):
        self.filters = parameter(he_normal(rng, (outputs, inputs, 3, 3)))
        self.norm = parallel.BatchNorm(outputs, dtype="float32", over="rank")
        self.pooled = pooled
        self.params = [self.filters, *self.norm.parameters]
        self.statistics = [self.norm.mean, self.norm.variance]

    def __call__(self, x, learning):
        x = self.norm(training.conv(x, self.filters, padding=1), training=learning)
        return rectified(training.max_pool(x, 2) if self.pooled else x)


class ResNet9:
    """Blocks of 1, 2, 4 and 8 times ``width`` channels, of which the last three are pooled.

    A residual pair of blocks follows the second and the fourth. The classifier reads the maximum of
    each channel.
    """

    WIDTH, LEAST_SIDE = 64, 8
    NESTEROV, WEIGHT_DECAY = True, 5e-4

    def __init__(self, channels, side, width, seed):
        rng = np.random.default_rng(seed)
        self.last_side = side // 8
        self.blocks = {
            "block 1": Block(channels, width, rng),
            "block 2": Block(width, 2 * width, rng, pooled=True),
            "residual 2a": Block(2 * width, 2 * width, rng),
            "residual 2b": Block(2 * width, 2 * width, rng),
            "block 3": Block(2 * width, 4 * width, rng, pooled=True),
            "block 4": Block(4 * width, 8 * width, rng, pooled=True),
            "residual 4a": Block(8 * width, 8 * width, rng),
            "residual 4b": Block(8 * width, 8 * width, rng),
        }
        self.classifier = parameter(he_normal(rng, (CLASSES, 8 * width)))
        blocks = self.blocks.values()
        self.params = [*(param for block in blocks for param in block.params), self.classifier]
        self.statistics = [variable for block in blocks for variable in block.statistics]
        self.layers = {name: block.params + block.statistics for name, block in self.blocks.items()}
        self.layers["classifier"] = [self.classifier]

    def __call__(self, x, *, learning):
        def through(first, second, x):
            return self.blocks[second](self.blocks[first](x, learning), learning)

        x = through("block 1", "block 2", x)
        x = x + through("residual 2a", "residual 2b", x)
        x = through("block 3", "block 4", x)
        x = x + through("residual 4a", "residual 4b", x)
        features = training.max_pool(x, self.last_side)[:, :, 0, 0]
        # The maxima are large, and unscaled logits would not bear the other layers' learning rate.
        logits = features @ self.classifier.T / np.float32(8)
        updates = [update for block in self.blocks.values() for update in block.norm.updates]
        return logits, updates if learning else []


NETWORKS = {"small": Small, "resnet9": ResNet9}
