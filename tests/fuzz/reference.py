"""The maths of each transformation, in float64 NumPy and without gradtx.

Gradients, params and updates are dicts from paths to arrays. A leaf that has no gradient, or is
frozen, is left out.
"""

import dataclasses

import numpy as np

from tests.fuzz.specs import Unspecified

LINKS = {}


@dataclasses.dataclass
class Step:
    """What the links share during one update."""

    perturb: object
    """Applied to every link's output, to imitate rounding errors."""
    held: set = dataclasses.field(default_factory=set)
    """The leaves that a conditional freeze has stopped so far."""
    leaf_counts: dict | None = None

    def branch(self):
        """A copy whose conditional freezes do not reach the links outside."""
        return dataclasses.replace(self, held=set(self.held))


def make(spec, params):
    return LINKS[spec.name](spec, params)


def norm(*arrays):
    return np.sqrt(sum(np.sum(np.abs(x) ** 2) for x in arrays))


def zeros(tree):
    return {k: np.zeros_like(x) for k, x in tree.items()}


def only(tree, keep):
    return {k: x for k, x in tree.items() if keep(k)}


def not_finite(tree):
    return [k for k, x in tree.items() if not np.isfinite(x).all()]


class Link:
    takes_nans = False

    def __init_subclass__(cls):
        if not cls.__name__.startswith("_"):
            LINKS[cls.__name__] = cls

    def __init__(self, spec, params):
        self.spec, self.count, self.state = spec, 0, {}
        self.inner = [make(inner, self.inner_params(params)) for inner in spec.inner]

    def __call__(self, grads, params, step):
        if not self.takes_nans and not_finite(grads):
            raise Unspecified(f"a NaN reaches {self.spec.name}")
        updates = self.update(grads, params, step)
        self.count += 1
        return {
            k: np.zeros_like(u) if k in step.held else step.perturb(u)
            for k, u in updates.items()
            if not self.spec.freezes(k)
        }

    def inner_params(self, params):
        return params

    def update(self, grads, params, step):
        return {k: self.leaf(k, g, params[k], self.time(k, step)) for k, g in grads.items()}

    def time(self, k, step):
        return self.count + 1 if step.leaf_counts is None else step.leaf_counts[k]

    def average(self, key, decay, x):
        self.state[key] = decay * self.state.get(key, 0) + (1 - decay) * x
        return self.state[key]


class clip(Link):
    def leaf(self, k, g, p, t):
        return np.clip(g, -self.spec["limit"], self.spec["limit"])


class clip_by_global_norm(Link):
    def update(self, grads, params, step):
        factor = self.spec["limit"] / max(norm(*grads.values()), self.spec["limit"])
        return {k: factor * g for k, g in grads.items()}


class zero_nans(Link):
    takes_nans = True

    def leaf(self, k, g, p, t):
        return np.where(np.isnan(g), 0, g)


class set_to_zero(Link):
    takes_nans = True

    def update(self, grads, params, step):
        return zeros(grads)


class trace(Link):
    def leaf(self, k, g, p, t):
        decay = self.spec["decay"]
        self.state[k] = decay * self.state.get(k, 0) + g
        return g + decay * self.state[k] if self.spec["nesterov"] else self.state[k]


class scale_by_adam(Link):
    def leaf(self, k, g, p, t):
        b1, b2 = self.spec["b1"], self.spec["b2"]
        mean = self.average((k, 1), b1, g) / (1 - b1**t)
        square = self.average((k, 2), b2, g**2) / (1 - b2**t)
        return mean / (np.sqrt(square) + self.spec["eps"])


class scale_by_rms(Link):
    def leaf(self, k, g, p, t):
        return g / np.sqrt(self.average(k, self.spec["decay"], g**2) + self.spec["eps"])


class add_decayed_weights(Link):
    def leaf(self, k, g, p, t):
        decays = self.spec["mask"] is None or self.spec["mask"].selects(k)
        return g + self.spec["rate"] * p if decays else g


class scale_by_trust_ratio(Link):
    def leaf(self, k, g, p, t):
        return g * norm(p) / norm(g) if norm(p) and norm(g) else g


class scale(Link):
    takes_nans = True

    def leaf(self, k, g, p, t):
        return self.spec["factor"] * g


class scale_by_learning_rate(Link):
    def leaf(self, k, g, p, t):
        factor = {
            None: 1,
            "linear": 1 - 0.75 * min(self.count / 6, 1),
            "function": 1 / (1 + self.count),
        }[self.spec["schedule"]]
        return -self.spec["rate"] * factor * g


class keep_params_nonnegative(Link):
    def leaf(self, k, g, p, t):
        return np.maximum(g, -p)


class freeze(Link):
    takes_nans = True

    def update(self, grads, params, step):
        return grads


class chain(Link):
    takes_nans = True

    def update(self, grads, params, step):
        for link in self.inner:
            grads = link(grads, params, step)
        return grads


class masked(Link):
    takes_nans = True

    def update(self, grads, params, step):
        selects = self.spec["mask"].selects
        inside = self.inner[0](only(grads, selects), params, step)
        return inside | self.outside(only(grads, lambda k: not selects(k)), params, step)

    def outside(self, grads, params, step):
        return grads


class partition(masked):
    def outside(self, grads, params, step):
        return self.inner[1](grads, params, step)


class conditionally_mask(Link):
    takes_nans = True

    def applies(self):
        return self.count % self.spec["period"] < self.spec["on"]

    def update(self, grads, params, step):
        return self.inner[0](grads, params, step) if self.applies() else zeros(grads)


class conditionally_transform(conditionally_mask):
    def update(self, grads, params, step):
        if not self.applies():
            return grads
        updates = self.inner[0](grads, params, step)
        step.held |= grads.keys() - updates.keys()
        return zeros(grads) | updates


class _Guard(Link):
    takes_nans = True

    def is_bad(self, grads):
        if any(map(self.spec.freezes, not_finite(grads))):
            raise Unspecified("whether a guard looks at a leaf that is frozen inside it")
        return bool(not_finite(grads))


class MultiSteps(_Guard):
    seen = made = 0

    def update(self, grads, params, step):
        if self.spec["skip_not_finite"] and self.is_bad(grads):
            return zeros(grads)
        length = self.spec["k"] + (self.made % 2 if self.spec["varies"] else 0)
        for k, g in grads.items():
            self.state[k] = self.state.get(k, 0) + (g / length if self.spec["mean"] else g)
        self.seen += 1
        if self.seen < length:
            return zeros(grads)
        self.seen, self.made = 0, self.made + 1
        return self.inner[0]({k: self.state.pop(k) for k in grads}, params, step)


class apply_if_finite(_Guard):
    in_a_row = 0

    def update(self, grads, params, step):
        self.in_a_row = self.in_a_row + 1 if self.is_bad(grads) else 0
        if 0 < self.in_a_row <= self.spec["patience"]:
            return zeros(grads)
        return self.inner[0](grads, params, step)


class cautious(Link):
    def update(self, grads, params, step):
        updates, sign = {}, -1 if self.spec["downhill"] else 1
        for k, u in self.inner[0](grads, params, step).items():
            agrees = sign * u * grads[k] > 0
            updates[k] = u * agrees / max(np.mean(agrees), 1e-3)
        return updates


class graft(Link):
    def update(self, grads, params, step):
        # The two run side by side, so neither comes after the other's freeze.
        left, right = step.branch(), step.branch()
        directions, lengths = (
            self.inner[0](grads, params, left),
            self.inner[1](grads, params, right),
        )
        step.held |= left.held | right.held
        sign = -1 if self.spec["flip"] else 1
        return {
            k: sign * u * norm(lengths[k]) / norm(u) if norm(u) else u
            for k, u in directions.items()
            if k in lengths
        }


class _Restarting(Link):
    known = frozenset()

    def restart_if(self, due, n, grads, params):
        self.known |= grads.keys()
        if due and self.spec["reset"]:
            if self.known - grads.keys():
                raise Unspecified("whether a leaf without a gradient is restarted")
            self.inner[n] = make(self.spec.inner[n], params)


class lookahead(_Restarting):
    def __init__(self, spec, params):
        super().__init__(spec, params)
        self.slow = dict(params)

    def update(self, grads, params, step):
        period = self.spec["period"]
        self.restart_if(self.count % period == 0, 0, grads, params)
        updates = self.inner[0](grads, params, step)
        for k, u in updates.items():
            if self.time(k, step) % period == 0:
                self.slow[k] = self.slow[k] + self.spec["share"] * (params[k] + u - self.slow[k])
                updates[k] = self.slow[k] - params[k]
        return updates


class sam(_Restarting):
    def update(self, grads, params, step):
        phase = self.count % self.spec["period"]
        self.restart_if(phase == 0, 1, grads, params)
        for k in grads:
            self.state.setdefault(k, params[k])
        if phase < self.spec["period"] - 1:
            climbs = self.inner[1](grads, params, step.branch())
            return zeros(grads) | {k: -u for k, u in climbs.items()}
        start = {k: self.state.pop(k) for k in grads}
        # A leaf that the optimizer holds still must yet come back from the climb.
        updates = self.inner[0](grads, params | start, step.branch())
        return {k: start[k] + u - params[k] for k, u in updates.items()}


class flatten(Link):
    takes_nans = True

    def inner_params(self, params):
        # A vector's start matters to `lookahead` only, which is not drawn in here.
        return {}

    def update(self, grads, params, step):
        def joined(tree):
            return {"all": np.concatenate([tree[k].ravel() for k in grads])}

        if not grads:
            return {}
        vector = self.inner[0](joined(grads), joined(params), Step(step.perturb))["all"]
        pieces = np.split(vector, np.cumsum([g.size for g in grads.values()])[:-1])
        return {k: x.reshape(grads[k].shape) for k, x in zip(grads, pieces, strict=True)}


class count_per_leaf(Link):
    takes_nans = True

    def update(self, grads, params, step):
        self.state |= {k: self.state.get(k, 0) + 1 for k in grads}
        return self.inner[0](grads, params, dataclasses.replace(step, leaf_counts=self.state))


class split_real_and_imaginary(Link):
    takes_nans = True

    def inner_params(self, params):
        parts = {}
        for k, x in params.items():
            parts |= {f"{k}/re": x.real, f"{k}/im": x.imag} if np.iscomplexobj(x) else {k: x}
        return parts

    def update(self, grads, params, step):
        step.held |= {f"{k}/{part}" for k in step.held for part in ("re", "im")}
        parts = self.inner[0](self.inner_params(grads), self.inner_params(params), step)
        step.held |= {k.removesuffix("/re") for k in step.held}
        joined = {k: parts[f"{k}/re"] + 1j * parts[f"{k}/im"] for k in grads if f"{k}/re" in parts}
        return only(parts, grads.__contains__) | joined


class Reference:
    """A composition in float64, and copies with rounding errors that show how sensitive it is.

    No fixed tolerance suits both a plain step and one that lies next to a kink, or that is the
    difference of two params. The copies' errors are a few times those of float32.
    """

    def __init__(self, spec, params, copies=6):
        self.rng = np.random.default_rng(0)
        self.exact, *self.copies = (make(spec, params) for _ in range(copies + 1))

    def perturb(self, x, size=1e-6):
        return x * (1 + size * self.rng.standard_normal(np.shape(x)))

    def update(self, grads, params):
        """The updates, and a tolerance for each of their elements."""
        updates = self.exact(grads, params, Step(lambda x: x))
        others = [
            copy(
                {k: self.perturb(g) for k, g in grads.items()},
                {k: self.perturb(p, 4e-7) for k, p in params.items()},
                Step(self.perturb),
            )
            for copy in self.copies
        ]
        return updates, {
            k: 1e-5 * abs(u) + 4 * np.max([abs(other[k] - u) for other in others], axis=0)
            for k, u in updates.items()
        }
