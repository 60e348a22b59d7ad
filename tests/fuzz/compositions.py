"""Random specs. Each is drawn to return a gradient, a direction or a step, so most are valid."""

from tests.fuzz.specs import Mask, Spec

FORMS = ["tree", "prefix", "function", "globs", "regex", "by_path"]
_FREEZE = ["freeze"] * 3


class Grammar:
    """`without` names what may not be drawn: specs, values of `via`, "mask" and "undeclared"."""

    def __init__(self, rng, paths, without):
        self.rng, self.paths, self.without = rng, paths, list(without)

    def excluding(self, *names):
        return Grammar(self.rng, self.paths, [*self.without, *names])

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice([x for x in choices if x not in self.without])

    def mask(self):
        components = sorted({part for path in self.paths for part in path.split("/")})
        while True:
            mask = Mask(tuple(self.rng.sample(components, self.pick(1, 1, 2))), self.pick(*FORMS))
            if not all(map(mask.selects, self.paths)) or self.chance(0.1):
                return mask

    def link(self, name, *vias, **options):
        """A link in one of its implementations, where `None` is gradtx's."""
        via = self.pick(None, *vias) if self.chance(0.75) else None
        has_declaration = name in ("scale_by_adam", "scale_by_trust_ratio")
        if via not in (None, "optax") and not has_declaration and "undeclared" not in self.without:
            options["undeclared"] = self.chance(0.6)
        return Spec(name, **options, **({"via": via} if via else {}))

    def chain(self, *links):
        return Spec("chain", *links, **({"via": "named_chain"} if self.chance(0.2) else {}))

    def condition(self, name, inner):
        period = self.pick(2, 3, 5)
        return Spec(name, inner, period=period, on=self.rng.randrange(1, period))

    def freeze(self):
        spec = Spec("freeze", mask=self.mask())
        name = self.pick(None, None, None, *["conditionally_transform"] * 3, "conditionally_mask")
        return self.condition(name, spec) if name else spec

    def decay(self, rate, *vias):
        if "mask" not in self.without and self.chance(0.5):
            return Spec("add_decayed_weights", rate=rate, mask=self.mask())
        return self.link("add_decayed_weights", *vias, rate=rate)

    def trace(self, *vias):
        return self.link("trace", *vias, decay=self.pick(0.5, 0.8), nesterov=self.chance(0.3))

    def adam(self, *vias):
        # A large ε, so that the size of the input matters.
        return self.link("scale_by_adam", *vias, b1=0.7, b2=0.9, eps=self.pick(1e-3, 0.3))

    def rate(self, *vias):
        rate, schedule = self.pick(1e-3, 3e-3), self.pick(None, "linear", "function")
        functions = ("stateless", "tree_map") if vias and not schedule else ()
        return self.link("scale_by_learning_rate", *vias, *functions, rate=rate, schedule=schedule)

    def gradient(self, depth):
        if depth > 0 and self.chance(0.5):
            return self.wrapper("gradient", depth)
        match self.pick(
            "clip", "norm", "norm", "nans", "decay", "decay", "trust", "scale", *_FREEZE
        ):
            case "clip":
                return self.link("clip", "optax", "stateless", "tree_map", limit=0.8)
            case "norm":
                # Inside the split, a function of the whole tree may not mix the parts.
                vias = () if "foreign reduction" in self.without else ("optax", "stateless")
                return self.link("clip_by_global_norm", *vias, limit=self.pick(1.0, 3.0))
            case "nans":
                vias = () if "foreign reduction" in self.without else ("optax",)
                return self.link("zero_nans", *vias)
            case "decay":
                return self.decay(0.3, "rule", "rule", "optax", "stateless", "tree_map")
            case "trust":
                vias = () if "foreign reduction" in self.without else ("optax",)
                return self.link("scale_by_trust_ratio", "rule", *vias)
            case "scale":
                return self.link("scale", "optax", factor=self.pick(1 / 3, 1.7))
        return self.freeze()

    def direction(self, depth):
        if depth > 0 and self.chance(0.6):
            return self.wrapper("direction", depth)
        match self.pick("trace", "adam", "adam", "rms"):
            case "trace":
                return self.trace("rule", "pair", "pair", "optax")
            case "adam":
                return self.adam("rule", "optax")
        return self.link("scale_by_rms", "optax", decay=0.8, eps=0.01)

    def step(self, depth):
        if depth > 0 and self.chance(0.7):
            return self.wrapper("step", depth)
        if self.chance(0.25):
            return self.recipe()
        links = [self.gradient(depth - 1) for _ in range(self.pick(0, 0, 1))]
        links += [self.decay(0.3, "rule")] if self.chance(0.3) else []
        links += [self.direction(depth - 1) for _ in range(self.pick(0, 1, 1, 1))]
        links += [self.gradient(depth - 1) for _ in range(self.pick(0, 0, 1))]
        match self.pick("rate", "rate", "rate", "scale", "two scales"):
            case "rate":
                links += [self.rate("rule", "rule", "optax")]
            case "scale":
                links += [self.link("scale", "optax", factor=-2e-3)]
            case "two scales":
                sign = self.pick({}, {"returns": "step"})
                links += [Spec("scale", factor=2e-3), Spec("scale", factor=-1.0, **sign)]
        return self.chain(*links)

    def recipe(self):
        via = self.pick(None, "optax")
        if self.chance(0.5):
            return Spec("chain", self.trace(), self.rate(), recipe="sgd", via=via)
        decay = (self.excluding("mask") if via else self).decay(0.3)
        return Spec("chain", self.adam(), decay, self.rate(), recipe="adamw", via=via)

    def after_a_step(self):
        match self.pick("clip", "norm", "decay", "trace", "scale", "nonnegative", *_FREEZE):
            case "clip":
                return self.link("clip", "optax", "tree_map", limit=1e-3)
            case "norm":
                return Spec("clip_by_global_norm", limit=3e-3)
            case "decay":
                return self.decay(-1e-3, "rule", "tree_map")
            case "trace":
                return self.trace("rule", "optax")
            case "scale":
                return self.link("scale", "optax", factor=0.7)
            case "nonnegative":
                return Spec("keep_params_nonnegative")
        return self.freeze()

    def wrapper(self, kind, depth):
        def inner(kind=kind, grammar=self):
            return getattr(grammar, kind)(depth - 1)

        names = ["before", "before", "after", "after", "masked", "partition", "partition"]
        names += ["conditionally_mask", "MultiSteps", "apply_if_finite", "cautious", "graft"]
        names += ["flatten", "count_per_leaf", *_FREEZE]
        if kind == "step":
            names += ["lookahead", "sam"] * 3 + ["MultiSteps", "apply_if_finite"]
        else:
            names += ["conditionally_transform"] * 2
        match name := self.pick(*names):
            case "before":
                return self.chain(inner("gradient"), inner())
            case "after":
                return self.chain(
                    inner(), self.after_a_step() if kind == "step" else inner("gradient")
                )
            case "freeze":
                links = [self.freeze(), inner()]
                return self.chain(*(links if self.chance(0.7) else reversed(links)))
            case "masked":
                return self.masked(kind, inner())
            case "partition":
                other = Spec("set_to_zero") if self.chance(0.3) else inner()
                return Spec(name, inner(), other, mask=self.mask())
            case "conditionally_mask" | "conditionally_transform":
                return self.condition(name, inner())
            case "MultiSteps":
                flags = {"varies": self.chance(0.2), "skip_not_finite": self.chance(0.3)}
                return Spec(name, inner(), k=self.pick(1, 2, 2, 3), mean=self.chance(0.7), **flags)
            case "apply_if_finite":
                return Spec(name, inner(), patience=self.pick(1, 3))
            case "cautious":
                return self.signed(name, inner(), downhill=kind == "step")
            case "graft":
                flip = kind == "step" and self.chance(0.7)
                return self.signed(name, inner("direction" if flip else kind), inner(), flip=flip)
            case "flatten":
                masks = "mask", "masked", "partition", "freeze"
                return Spec(name, inner(grammar=self.excluding(*masks, "lookahead")))
            case "count_per_leaf":
                skipping = "MultiSteps", "apply_if_finite", "sam", "reset"
                valid = self.excluding(*skipping, "conditionally_mask", "conditionally_transform")
                return Spec(name, inner(grammar=self if self.chance(0.2) else valid))
            case "lookahead":
                reset = self.pick(None, "reset") == "reset"
                return Spec(name, inner(), period=self.pick(2, 3), share=0.4, reset=reset)
        links = [self.freeze()] if "freeze" not in self.without and self.chance(0.3) else []
        links += [self.pick(Spec("clip_by_global_norm", limit=1.0), self.trace("rule"))]
        adversary = self.chain(*links, self.excluding("undeclared").rate("rule"))
        return Spec("sam", inner(), adversary, period=self.pick(2, 3), reset=self.chance(0.5))

    def masked(self, kind, inner):
        """A masked optimizer needs another for the other leaves, or a freeze."""
        mask = self.mask()
        spec = Spec("masked", inner, mask=mask)
        if kind != "step" or self.chance(0.2):
            return spec
        others = Spec("partition", Spec("scale", factor=1.0), self.step(0), mask=mask)
        return self.chain(spec, others)

    def signed(self, name, *inner, **options):
        """The sign must be given for optax's links, `scale`, and groups whose signs differ."""
        unknown = any(
            spec["via"] == "optax" or spec.name in ("scale", "masked", "partition")
            for each in inner
            for spec in each.walk()
        )
        return Spec(name, *inner, **options, explicit=unknown or self.chance(0.2))
