"""A variational autoencoder of 8 x 8 digits, whose KL term is annealed. Both terms are logged."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import gdjax as gd

images = load_digits().data / 16
first, second = jax.random.split(jax.random.key(0))
start = {
    "encoder": gd.models.init_mlp(first, [64, 64, 2 * 4]),
    "decoder": gd.models.init_mlp(second, [4, 64, 64]),
}


def loss(params, X, *, key, step):
    mean, log_variance = jnp.split(gd.models.mlp(params["encoder"], X), 2, axis=1)
    codes = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    logits = gd.models.mlp(params["decoder"], codes)
    reconstruction = optax.losses.sigmoid_binary_cross_entropy(logits, X).sum(axis=1).mean()
    kl = (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(axis=1).mean() / 2
    weight = jnp.minimum(step / 2000, 1)
    return reconstruction + weight * kl, {"reconstruction": reconstruction, "kl": kl}


options = {"optimizer": optax.adam, "learning_rate": 0.003, "batch_size": 64}
run = gd.minimize(loss, start, images[:1792], steps=3000, record_every=250, **options)
for step, *values in zip(*run.history.values(), strict=True):
    print("step {:4}   loss {:5.2f}   reconstruction {:5.2f}   kl {:5.2f}".format(step, *values))
