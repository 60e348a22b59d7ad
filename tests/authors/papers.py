"""The papers' algorithms in float64 NumPy, for those that have no reference on PyPI.

Each yields the point after every step on the problem. None uses gradtx.
"""

import numpy as np
from numpy.linalg import norm

from tests.authors.problem import (
    CURVATURES,
    LEAVES,
    MATRIX,
    SIZE,
    START,
    STEPS,
    TARGETS,
    WARM_UP,
    gradient,
    loss,
)


def by_leaf(f, *vectors):
    """`f` of each leaf. A number is repeated for each of the leaf's elements."""
    result = np.empty(SIZE)
    for part in LEAVES.values():
        result[part] = f(*(v[part] for v in vectors))
    return result


def rms(x):
    return np.sqrt(np.mean(x**2))


def descent(direction, lr=0.1):
    """Steps against `direction(g, x, t)`."""
    x = START
    for t in range(STEPS):
        x = x - lr * direction(gradient(x, t), x, t)
        yield x


class Momentum:
    """Heavy-ball steps, for the wrappers to wrap."""

    def __init__(self, lr, decay):
        self.lr, self.decay, self.velocity = lr, decay, 0

    def __call__(self, g):
        self.velocity = self.decay * self.velocity + g
        return -self.lr * self.velocity


class AdamDirection:
    def __init__(self, b1=0.9, b2=0.999, eps=1e-8):
        self.b1, self.b2, self.eps = b1, b2, eps
        self.m = self.v = self.t = 0

    def __call__(self, g):
        self.t += 1
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + (1 - self.b2) * g**2
        m, v = self.m / (1 - self.b1**self.t), self.v / (1 - self.b2**self.t)
        return m / (np.sqrt(v) + self.eps)


def amsgrad(lr, b1, b2, eps, debias):
    """Reddi et al., 2018. The paper does not debias; optax does, before it takes the maximum."""
    x, m, v, largest = START, 0, 0, 0
    for t in range(STEPS):
        g = gradient(x, t)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        largest = np.maximum(largest, v / (1 - debias * b2 ** (t + 1)))
        x = x - lr * m / (1 - debias * b1 ** (t + 1)) / (np.sqrt(largest) + eps)
        yield x


def yogi(lr, b1, b2, eps):
    """Zaheer et al., 2018, with the debiasing and the first v of TensorFlow Addons."""
    x, m, v = START, 0, 1e-6
    for t in range(STEPS):
        g = gradient(x, t)
        m, v = b1 * m + (1 - b1) * g, v + (1 - b2) * np.sign(g**2 - v) * g**2
        x = x - lr * np.sqrt(1 - b2 ** (t + 1)) / (1 - b1 ** (t + 1)) * m / (np.sqrt(v) + eps)
        yield x


def ademamix(lr, b1, b2, b3s, alphas):
    """Pagliardini et al., 2024, with a b3 and an α for each step."""
    x, fast, slow, v = START, 0, 0, 0
    for t, (b3, alpha) in enumerate(zip(b3s, alphas, strict=True)):
        g = gradient(x, t)
        fast, slow = b1 * fast + (1 - b1) * g, b3 * slow + (1 - b3) * g
        v = b2 * v + (1 - b2) * g**2
        mean = fast / (1 - b1 ** (t + 1)) + alpha * slow
        x = x - lr * mean / (np.sqrt(v / (1 - b2 ** (t + 1))) + 1e-8)
        yield x


def signum(lr, beta):
    """Bernstein et al., 2018."""
    x, m = START, 0
    for t in range(STEPS):
        m = beta * m + (1 - beta) * gradient(x, t)
        x = x - lr * np.sign(m)
        yield x


def trusted(x, g, coefficient=1.0):
    """g at `coefficient` times the length of x, or g itself if either is zero."""
    return g * coefficient * norm(x) / norm(g) if norm(x) and norm(g) else g


def lars(lr, decay, coefficient, momentum):
    """You et al., 2017. As in optax the ratio is over ‖g + λx‖, where they have ‖g‖ + λ‖x‖."""
    x, v = START, 0
    for t in range(STEPS):
        local = by_leaf(lambda x, g: trusted(x, g + decay * x, coefficient), x, gradient(x, t))
        v = momentum * v + lr * WARM_UP[t] * local
        x = x - v
        yield x


def fromage(rates):
    """Bernstein et al., 2020. Where a norm is zero, their code steps along the plain gradient."""
    x = START
    for t, lr in enumerate(rates):
        x = (x - lr * by_leaf(trusted, x, gradient(x, t))) / np.sqrt(1 + lr**2)
        yield x


def sm3(lr, momentum, eps, shape=MATRIX):
    """SM3-II of Anil et al., 2019. An element is covered by one set along each of its axes."""
    covers = [[("b", i)] for i in range(3)] + [list(enumerate(i)) for i in np.ndindex(shape)]
    x, m, bounds = START, 0, {name: 0 for names in covers for name in names}
    for t in range(STEPS):
        g = gradient(x, t)
        v = np.array([min(bounds[name] for name in names) for names in covers]) + g**2
        bounds = {name: v[[name in names for names in covers]].max() for name in bounds}
        m = momentum * m + (1 - momentum) * g / np.sqrt(v + eps)
        x = x - lr * m
        yield x


def polyak(largest, scalings, f_min=0.0, eps=0.0, positive=False):
    """SPS of Loizou et al., 2021, times a factor. `positive` makes it SPS+."""

    def direction(g, x, t):
        gap = loss(x, CURVATURES[t], TARGETS[t]) - f_min
        gap = max(gap, 0) if positive else gap
        return scalings[t] * min(gap / (g @ g + eps), largest) * g if g.any() else g

    return descent(direction, 1)


def optimistic(alpha, beta, direction=lambda g: g):
    """Mokhtari et al., 2020, whose first step has no correction; with Adam, Daskalakis's."""
    x, previous = START, None
    for t in range(STEPS):
        d = direction(gradient(x, t))
        x, previous = x - (alpha + beta) * d + beta * (previous if t else d), d
        yield x


def sophia(lr, b1, b2, eps, decay, gamma, bound, interval):
    """Liu et al., 2024. As in optax, m is debiased, and h is refreshed after the step."""
    x, m, h = START, 0, 0
    for t in range(STEPS):
        m = b1 * m + (1 - b1) * gradient(x, t)
        ratio = m / (1 - b1 ** (t + 1)) / np.maximum(gamma * h, eps)
        x = x - lr * decay * x - lr * np.clip(ratio, -bound, bound)
        if t % interval == 0:
            # This Hessian is diagonal, so Hutchinson's estimate is exact whatever the signs.
            h = b2 * h + (1 - b2) * CURVATURES[t]
        yield x


def mechanic(base, decay, s_init, eps=1e-8, for_torch=False):
    """Cutkosky et al., 2023. The authors' versions for JAX and for torch differ where marked."""
    betas = 1 - 0.1 ** np.arange(1, 7)
    x, v, reward = START, 0, 0
    s, largest = (0 * betas, 1e-6) if for_torch else (0 * betas + s_init, 0)
    for t in range(STEPS):
        g = gradient(x, t)
        # Neither keeps the sum of the steps, so that ε enters it.
        total = (x - START) / (s.sum() + eps)
        h = total @ (g + decay * s.sum() * norm(g) * x / (norm(x) + eps))
        if for_torch:
            reward = np.maximum(betas * reward - s * h, 0)
            largest = np.maximum(betas * largest, abs(h))
        else:
            reward = betas * reward - s * np.clip(h, -largest, largest)
            largest = np.maximum(betas * largest, abs(h) + eps)
        v = betas**2 * v + h**2
        s = (s_init * largest / len(betas) + np.maximum(reward, 0)) / (np.sqrt(v) + eps)
        x = START + s.sum() * (total + base(g))
        yield x


def unit(g):
    return g / norm(g) if g.any() else g


def sam(base, rho, climbs, momentum):
    """Foret et al., 2021: each step uses the gradient at the top of a climb on the same batch."""
    x = START
    for t in range(STEPS):
        top, adversary = x, Momentum(rho, momentum)
        for _ in range(climbs):
            top = top - adversary(unit(gradient(top, t)))
        x = x + base(gradient(top, t))
        yield x


def sam_by_turns(base, rho):
    """The same, with one batch for the climb and the next for the step."""
    x = START
    for t in range(0, STEPS, 2):
        top = x + rho * unit(gradient(x, t))
        x = x + base(gradient(top, t + 1))
        yield from (top, x)


def graft(direction, magnitude):
    """Agarwal et al., 2020, layer by layer."""
    return descent(
        lambda g, *_: by_leaf(lambda d, m: norm(m) * unit(d), direction(g), magnitude(g)), 1
    )


def hypergradient(direction, lr, alpha, normalized=False, per_leaf=False):
    """Baydin et al., 2018: the additive rule, or the multiplicative one."""

    def agreement(g, d):
        return unit(g) @ unit(d) if normalized else g @ d

    x, d = START, 0 * START
    for t in range(STEPS):
        g = gradient(x, t)
        gain = alpha * (by_leaf(agreement, g, d) if per_leaf else agreement(g, d))
        lr = lr * (1 + gain) if normalized else lr + gain
        d = direction(g)
        x = x - lr * d
        yield x


def accumulated(base, lengths, gather):
    """One step on each window of gradients."""
    x = START
    for first, k in zip(np.cumsum(lengths) - lengths, lengths, strict=True):
        yield from [x] * (k - 1)
        x = x + base(gather([gradient(x, t) for t in range(first, first + k)], axis=0))
        yield x


def averaged(lr, decay, debias):
    """Steps against a weighted sum of all gradients so far."""
    seen = []

    def direction(g, x, t):
        seen.append(g)
        weights = (1 - decay) * decay ** np.arange(t, -1, -1)
        return weights @ seen / (weights.sum() if debias else 1)

    return descent(direction, lr)


def private(base, bound, examples):
    """Abadi et al., 2016, without the noise."""
    x = START
    for t in range(STEPS):
        each = np.outer(examples, gradient(x, t))
        x = x + base(np.mean([g / max(1, norm(g) / bound) for g in each], axis=0))
        yield x


def unitwise_clip(clipping, eps, shape, axes):
    """Brock et al., 2021. A unit's weights lie along `axes`, and a vector is one unit."""

    def clip(g, x):
        g, x, along = (g, x, 0) if g.size == 3 else (g.reshape(shape), x.reshape(shape), axes)
        size, weight = (np.sqrt((v**2).sum(along, keepdims=True)) for v in (g, x))
        bound = clipping * np.maximum(weight, eps)
        return (g * bound / np.maximum(size, bound)).ravel()

    return descent(lambda g, x, t: by_leaf(clip, g, x))


def centralized(shape, inputs):
    """Yong et al., 2020: each output's weights, which lie along `inputs`, get a mean of 0."""

    def centre(g):
        if g.size == 3:
            return g
        return (g.reshape(shape) - g.reshape(shape).mean(inputs, keepdims=True)).ravel()

    return descent(lambda g, *_: by_leaf(centre, g))


def dog(distance, first_rate=None, eps=1e-8):
    x, squares = START, eps
    for t in range(STEPS):
        g = gradient(x, t)
        distance, squares = max(distance, norm(x - START)), squares + g @ g
        x = x - (first_rate if t == 0 and first_rate else distance / np.sqrt(squares)) * g
        yield x


def dowg(squared_distance):
    x, v = START, 0
    for t in range(STEPS):
        g = gradient(x, t)
        squared_distance = max(squared_distance, norm(x - START) ** 2)
        v += squared_distance * g @ g
        x = x - squared_distance / np.sqrt(v) * g
        yield x


def acprop(lr, b1, b2, eps):
    """The paper centres g on the new mean. gradtx follows optax, which takes the one before."""
    x, m, s = START, 0, 0
    for t in range(STEPS):
        g = gradient(x, t)
        x = x - lr * g / ((np.sqrt(s / (1 - b2**t)) if t else 1) + eps)
        m = b1 * m + (1 - b1) * g
        s = b2 * s + (1 - b2) * ((g - m) / b1) ** 2 + eps
        yield x


def simplified_ademamix(lr, b1, b2, alpha, eps=1e-8):
    x, m, v = START, 0, 0
    for t in range(STEPS):
        g = gradient(x, t)
        m, v = b1 * m + g, b2 * v + (1 - b2) * g**2
        x = x - lr * (m + alpha * g) / (np.sqrt(v / (1 - b2 ** (t + 1))) + eps)
        yield x
