# %% [markdown]
# # gradtx in two minutes
#
# We build an optimizer from primitives, train a digit classifier with it, and then let `jax.grad`
# repair a poor learning rate. Run this file as a script, or cell by cell in an editor.

# %%
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradtx

# %% [markdown]
# ## The data and the model
#
# 1,797 handwritten digits of 8×8 pixels (Alpaydin and Kaynak, 1998), as scikit-learn ships them.
# The validation images steer the learning rate. The test images are only ever scored.

# %%
images, labels = load_digits(return_X_y=True)
rows = np.arange(len(labels))
rows, test_rows = train_test_split(rows, test_size=360, stratify=labels, random_state=0)
train_rows, validation_rows = train_test_split(
    rows, test_size=237, stratify=labels[rows], random_state=0
)
images, labels = jnp.asarray(images / 16), jnp.asarray(labels)


def new_network(key, widths=(64, 128, 10)):
    return [
        {
            "kernel": jax.random.normal(jax.random.fold_in(key, n), (inputs, outputs))
            / inputs**0.5,
            "bias": jnp.zeros(outputs),
        }
        for n, (inputs, outputs) in enumerate(itertools.pairwise(widths))
    ]


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def loss(params, rows):
    log_odds = jax.nn.log_softmax(logits(params, images[rows]))
    return -jnp.take_along_axis(log_odds, labels[rows, None], axis=1).mean()


def accuracy(params, rows):
    return float(jnp.mean(logits(params, images[rows]).argmax(axis=1) == labels[rows]))


rng = np.random.default_rng(0)
start = new_network(jax.random.key(0))


def shuffled_batches():
    return rng.permutation(train_rows).reshape(-1, 40)


# %% [markdown]
# ## An optimizer from primitives
#
# This is AdamW with clipping and a warm-up. An optimizer is a pytree, so it passes through `jit`
# like any other argument.


# %%
def optimizer(learning_rate):
    return gradtx.chain(
        gradtx.clip_by_global_norm(1.0),
        gradtx.scale_by_adam(),
        gradtx.add_decayed_weights(0.01, mask="kernel"),
        gradtx.scale_by_learning_rate(learning_rate),
    )


@jax.jit
def train(tx, params, state, batches):
    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, batch)
        return gradtx.apply_gradients(tx, grads, state, params), value

    (params, state), losses = jax.lax.scan(step, (params, state), batches)
    return params, state, losses.mean()


EPOCHS = 30
total_steps = EPOCHS * len(shuffled_batches())
tx = optimizer(gradtx.warmup_cosine_decay_schedule(0, 0.01, 50, total_steps))
params, state = start, tx.init(start)

print("Training")
for epoch in range(1, EPOCHS + 1):
    params, state, mean_loss = train(tx, params, state, shuffled_batches())
    if epoch == 1 or epoch % 5 == 0:
        rate = gradtx.get_hyperparameter(tx, "learning_rate", state)
        score = accuracy(params, validation_rows)
        print(f"  epoch {epoch:2}  rate {rate:.4f}  loss {mean_loss:.4f}  validation {score:.1%}")
print(f"Held-out accuracy: {accuracy(params, test_rows):.1%}")

# %% [markdown]
# ## A learning rate by gradient descent
#
# One epoch at a rate of 1e-4 hardly trains. The validation loss after that epoch is a
# differentiable function of the rate, dead ReLUs and all, so a second optimizer can descend it.
# Working on the logarithm keeps the rate positive.

# %%
batches = shuffled_batches()


def after_one_epoch(log_rate):
    tx = optimizer(jnp.exp(log_rate))
    return train(tx, start, tx.init(start), batches)[0]


meta_gradient = jax.jit(jax.value_and_grad(lambda x: loss(after_one_epoch(x), validation_rows)))

log_rate = poor_log_rate = jnp.log(1e-4)
outer = gradtx.adam(gradtx.cosine_decay_schedule(0.4, 30), b1=0.5)
outer_state = outer.init(log_rate)

print("\nLearning the learning rate")
for outer_step in range(31):
    value, slope = meta_gradient(log_rate)
    if outer_step % 5 == 0:
        print(f"  step {outer_step:2}  rate {jnp.exp(log_rate):.4f}  validation loss {value:.3f}")
    log_rate, outer_state = gradtx.apply_gradients(outer, slope, outer_state, log_rate)

before, after = (accuracy(after_one_epoch(x), test_rows) for x in (poor_log_rate, log_rate))
print(f"Held-out accuracy after one epoch: {before:.1%} at the poor rate, {after:.1%} now")
