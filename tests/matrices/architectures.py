"""The parameter trees of public architectures, each with its true axes.

Those of Flax and Equinox come from the libraries' own modules. The others have the names and the
layouts of the models' checkpoints, with fewer layers. Sizes coincide wherever they can.
"""

from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.traverse_util import unflatten_dict

import gradtx
from gradtx import DimensionNumbers as Axes

KEY = jax.random.key(0)


class Model(NamedTuple):
    params: Any
    axes: dict[str, Axes]
    """Patterns for the matrices. All other leaves are no matrices."""
    stacked: Any = None
    """What the user has to say."""


def shapes(paths):
    leaves = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in paths.items()}
    return unflatten_dict(leaves, sep="/")


def linen(module, *input_shape):
    return jax.eval_shape(lambda: module.init(KEY, jnp.ones(input_shape))["params"])


def attention(first=0):
    heads = dict.fromkeys(
        ("query/kernel", "key/kernel", "value/kernel"), Axes(first, (first + 1, first + 2))
    )
    return heads | {"out/kernel": Axes((first, first + 1), first + 2)}


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(12)(nn.LayerNorm()(x))
        return x + nn.Dense(768)(nn.gelu(nn.Dense(3072)(nn.LayerNorm()(x)))), None


class ViT(nn.Module):
    """ViT-B/16. Scanned, it has as many layers as heads."""

    scanned: bool

    @nn.compact
    def __call__(self, image):
        x = nn.Conv(768, (16, 16), 16, name="embedding")(image).reshape(1, -1, 768)
        x += self.param("pos_embedding", nn.initializers.zeros, x.shape)
        x = jnp.concatenate([self.param("cls", nn.initializers.zeros, (1, 1, 768)), x], 1)
        scan = nn.scan(Encoder, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)
        x, _ = (scan if self.scanned else Encoder)(name="encoder")(x, None)
        return nn.Dense(1000, name="head")(x[:, 0])


def vit():
    axes = {"embedding/kernel": Axes((0, 1, 2), 3)} | attention() | {"kernel": Axes(0, 1)}
    return Model(linen(ViT(False), 1, 32, 32, 3), axes)


def scanned_vit():
    axes = {"embedding/kernel": Axes((0, 1, 2), 3), "head/kernel": Axes(0, 1)} | attention(1)
    return Model(linen(ViT(True), 1, 32, 32, 3), axes | {"kernel": Axes(1, 2)}, "encoder")


class Factorized(nn.Module):
    """Convolutions with no bias, as in ResNet and Inception, in one to three dimensions."""

    @nn.compact
    def __call__(self, x):
        for window in (1, 1), (3, 3), (1, 3), (3, 1), (3,), (3, 3, 3):
            x = nn.BatchNorm(False)(nn.Conv(3, window, use_bias=False)(x))
        return nn.ConvTranspose(8, (2, 2), name="up")(x)


def inception():
    axes = {"Conv_4": Axes((0, 1), 2), "Conv_5": Axes((0, 1, 2, 3), 4)}
    return Model(linen(Factorized(), 1, 4, 4, 4, 3), axes | {"kernel": Axes((0, 1, 2), 3)})


def experts():
    """A Switch Transformer's feed-forward layers: 8 layers of 8 experts."""
    lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    params = linen(nn.vmap(nn.vmap(nn.Dense, **lift), **lift)(64), 8, 8, 16)
    return Model({"experts": params}, {"kernel": Axes(2, 3)}, 2)


def nnx_grouped_queries():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Dict(
            embed=nnx.Embed(100, 256, rngs=rngs),
            attention=nnx.MultiHeadAttention(8, 256, num_kv_heads=2, use_bias=False, rngs=rngs),
            front=nnx.Conv(80, 256, 3, rngs=rngs),
            norm=nnx.RMSNorm(256, rngs=rngs),
        )

    params = nnx.state(nnx.eval_shape(build), nnx.Param)
    return Model(params, attention() | {"front/kernel": Axes((0, 1), 2)})


def equinox_block(key):
    return {
        "attention": eqx.nn.MultiheadAttention(4, 32, key=key),
        "mlp": eqx.nn.MLP(32, 32, 128, 1, key=key),
        "norm": eqx.nn.LayerNorm(32),
    }


def equinox_arrays(build):
    return jax.eval_shape(lambda: eqx.filter(build(), eqx.is_array))


def equinox_layers():
    def build():
        convolutions = [eqx.nn.Conv(n, 1 + (n == 1), 3, 3, key=KEY) for n in (1, 2, 3)]
        return equinox_block(KEY) | {
            "embedding": eqx.nn.Embedding(100, 32, key=KEY),
            "cell": eqx.nn.GRUCell(8, 32, key=KEY),
            "stem": convolutions,
        }

    axes = {f"stem/{n}/weight": Axes(range(1, n + 3), 0) for n in range(3)}
    dense = dict.fromkeys(("*_proj/weight", "mlp/*/weight", "weight_?h"), Axes(1, 0))
    return Model(equinox_arrays(build), axes | dense)


def scanned_equinox():
    params = equinox_arrays(lambda: eqx.filter_vmap(equinox_block)(jax.random.split(KEY, 4)))
    return Model(params, dict.fromkeys(("*_proj/weight", "mlp/*/weight"), Axes(2, 1)), True)


def maxtext_shapes(layers):
    """Mixtral's. A scan puts its axis second."""
    block = {
        "self_attention/query/kernel": (4096, 32, 128),
        "self_attention/key/kernel": (4096, 8, 128),
        "self_attention/value/kernel": (4096, 8, 128),
        "self_attention/out/kernel": (32, 128, 4096),
        "MoeBlock_0/gate/kernel": (4096, 8),
        "MoeBlock_0/wi_0": (8, 4096, 14336),
        "MoeBlock_0/wo": (8, 14336, 4096),
        "pre_self_attention_layer_norm/scale": (4096,),
    }
    scanned = {f"decoder/layers/{k}": (s[0], *layers, *s[1:]) for k, s in block.items()}
    return shapes(scanned | {"token_embedder/embedding": (32000, 4096)})


def maxtext():
    axes = attention() | {"gate": Axes(0, 1), "MoeBlock_0": Axes(1, 2)}
    return Model(maxtext_shapes(()), axes, "MoeBlock_0/w*")


def scanned_maxtext():
    axes = {"out": Axes((0, 2), 3), "self_attention": Axes(0, (2, 3)), "gate": Axes(0, 2)}
    stacked = gradtx.by_path({"MoeBlock_0/w*": 2, "layers": (1,)}, default=0)
    return Model(maxtext_shapes((32,)), axes | {"MoeBlock_0": Axes(2, 3)}, stacked)


def scanned_t5x():
    """Its projections have the names and the three axes of Flax's attention, but no heads."""
    block = {f"attention/{name}/kernel": (512, 8, 384) for name in ("query", "key", "value")}
    block |= {"attention/out/kernel": (384, 8, 512), "pre_attention_layer_norm/scale": (512, 8)}
    return Model(shapes(block), {"kernel": Axes(0, 2)}, gradtx.by_path({"*": (1,)}))


def hugging_face_llama():
    layer = {
        "self_attn/q_proj": (4096, 4096),
        "self_attn/k_proj": (1024, 4096),
        "self_attn/o_proj": (4096, 4096),
        "mlp/up_proj": (14336, 4096),
        "mlp/down_proj": (4096, 14336),
        "input_layernorm": (4096,),
    }
    paths = {f"model/layers/0/{name}/weight": shape for name, shape in layer.items()}
    paths |= dict.fromkeys(("model/embed_tokens/weight", "lm_head/weight"), (128256, 4096))
    return Model(shapes(paths), dict.fromkeys(("*_proj", "lm_head"), Axes(1, 0)))


def hugging_face_t5():
    paths = {
        "shared/weight": (32128, 512),
        "encoder/block/0/layer/0/SelfAttention/relative_attention_bias/weight": (32, 8),
        "encoder/block/0/layer/1/DenseReluDense/wi/weight": (2048, 512),
    }
    return Model(shapes(paths), {"wi": Axes(1, 0)})


def scanned_flax_llama():
    """Hugging Face's Flax names, with the layers stacked."""
    paths = {f"layers/self_attn/{x}_proj/kernel": (64, 64, 64) for x in "qkvo"}
    paths |= {"layers/input_layernorm/weight": (64, 64), "embed_tokens/embedding": (100, 64)}
    return Model(shapes(paths), {"kernel": Axes(1, 2)}, "layers")


def torchvision_resnet():
    convolutions = {"conv1": (64, 3, 7, 7), "layer2/0/downsample/0": (128, 64, 1, 1)}
    others = {"bn1": (64,), "layer2/0/downsample/1": (128,), "fc": (1000, 512)}
    paths = {f"{name}/weight": shape for name, shape in (convolutions | others).items()}
    return Model(
        shapes(paths), dict.fromkeys(convolutions, Axes((1, 2, 3), 0)) | {"fc": Axes(1, 0)}
    )


PLAIN = [vit, inception, nnx_grouped_queries, equinox_layers, hugging_face_llama, hugging_face_t5]
PLAIN += [torchvision_resnet]
STACKED = [scanned_vit, experts, scanned_equinox, scanned_maxtext, scanned_t5x, scanned_flax_llama]
