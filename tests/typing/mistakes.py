"""One mistake a line, each of which a type checker must report."""

import gradtx

gradtx.adam()
gradtx.adam("1e-3")
gradtx.adamw(1e-3, weight_decy=0.1)
gradtx.sgd(0.1, nesterov="yes")
gradtx.clip_by_global_norm()
gradtx.clip_by_global_norm("1")
gradtx.clip_by_global_norm(max_nrom=1.0)
gradtx.scale_by_adam(0.9, 0.999, 1e-8, 0.0, None, True)
gradtx.MultiSteps(gradtx.adam(0.1))
gradtx.MultiSteps(gradtx.adam, 2)
gradtx.chain(gradtx.adam)
gradtx.masked(gradtx.adam(0.1))
gradtx.warmup_cosine_decay_schedule(0, 1e-3, 100)
gradtx.linear_schedule(0, "1", 100)
gradtx.GradientTransformation(print)
gradtx.adam(0.1).update({})
gradtx.softmax_cross_entropy(logit=1.0, labels=1.0)
gradtx.dialects.torch.adam(lr="0.1")
gradtx.adamm(0.1)
