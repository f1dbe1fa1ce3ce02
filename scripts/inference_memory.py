"""Peak device memory of each stage of `preprocess`, `generate` and validation, compiled for an H100 with no GPU.

Fails if a stage of Wan 1.3B at 81 x 480 x 832 needs more than a 16 GB card has. Needs the environment of
`make compile-gpu`.
"""

import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxvideo.attention import dense_pattern
from jaxvideo.diffusion.samplers import SolverState, unipc
from jaxvideo.hardware import GIB, Machine
from jaxvideo.inference.denoising import sampling_step
from jaxvideo.models import t5, text
from jaxvideo.models.experts import abstract_weights, weight_bytes
from jaxvideo.models.wan.autoencoder import decode_chunk, encode_chunk
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.models.wan.transformer import TEXT_LENGTH, TransformerConfig
from jaxvideo.models.wan.vae import VaeConfig, decoder_blueprint, encoder_blueprint
from jaxvideo.sharding import make_mesh
from jaxvideo.train.config_file import load_config
from jaxvideo.train.plan import plan
from scripts.gpus import CUDNN, absent_devices, peak_bytes, prepare

LIMIT = 14 * GIB
BFLOAT16, FLOAT32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)

UMT5 = t5.T5Config("umt5", 256384, 4096, 64, 10240, 64, 24, "gated-gelu")
VAE = VaeConfig()
WAN_1_3B = WanNetwork(TransformerConfig(num_attention_heads=12, num_layers=30, ffn_dim=8960))
WAN_5B = WanNetwork(TransformerConfig(24, 128, 30, 14336, 48, 48))
LATENTS, LATENTS_5B = (16, 21, 60, 104), (48, 31, 44, 80)
FRAME = (480, 832, 3)


class Stage(NamedTuple):
    title: str
    program: int
    """Bytes of arguments, temporaries and outputs, counting a donated buffer once."""
    resident: int
    """Bytes of what else is on the device meanwhile."""


def array(shape: tuple[int, ...], dtype: Any = FLOAT32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.P())


def arrays(shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: array(shape, dtype) for name, shape in shapes.items()}


def text_stage(title: str, dtype: np.dtype, resident: int) -> Stage:
    """One layer on a full batch, beside the next layer's weights and as many other batches as ever wait."""
    weights, prompts = arrays(t5.layer_blueprint(UMT5).shapes, dtype), text.BATCH_TOKENS // TEXT_LENGTH
    hidden, lengths = array((prompts, TEXT_LENGTH, UMT5.d_model), dtype), array((prompts,), jnp.int32)
    program = peak_bytes(text.run_layer.lower(UMT5, weights, hidden, lengths).compile())
    return Stage(title, program, resident + weight_bytes(weights) + int(text.MEMORY_SHARE * LIMIT))


def chunk_bytes(run: Any, dtype: np.dtype, weights: Any, first: Any, later: Any) -> int:
    """The larger of a clip's first chunk and its later ones, which carry the history."""
    start = run.trace(VAE, dtype, weights, first, None)
    past = [array(kept.shape, kept.dtype) for kept in start.out_info[1]]
    programs = [traced.lower().compile() for traced in (start, run.trace(VAE, dtype, weights, later, past))]
    assert "dim_labels=bf012" not in programs[1].as_text(), "a 3-D convolution has its channels first"
    return max(map(peak_bytes, programs))


def step_bytes(network: WanNetwork, mesh: Mesh, latents: tuple[int, ...], *, with_image: bool = False) -> int:
    """One guided step, with prompts of the greatest length."""
    channels, frames, height, width = latents
    compiled = sampling_step.lower(
        network,
        "frame" if with_image else "none",
        BFLOAT16,
        abstract_weights(network, mesh, BFLOAT16, gated=False),
        dense_pattern((frames, height // 2, width // 2)),
        SolverState.start(array((1, *latents))),
        unipc(50, 3.0)[0],
        array((1, 2, TEXT_LENGTH, UMT5.d_model)),
        array((1, channels, 1, height, width)) if with_image else None,
        5.0,
        array((1,), jnp.uint32),
        1,
    ).compile()
    assert CUDNN in compiled.as_text(), "attention fell back to XLA"
    return peak_bytes(compiled)


def stages(mesh: Mesh) -> Iterator[Stage]:
    encoder = arrays(encoder_blueprint(VAE).shapes, FLOAT32)
    decoder = arrays(decoder_blueprint(VAE).shapes, BFLOAT16)
    transformer = weight_bytes(abstract_weights(WAN_1_3B, mesh, BFLOAT16, gated=False))
    pixels, latent = functools.partial(array, dtype=jnp.uint8), array((LATENTS[0], 1, *LATENTS[2:]))

    yield text_stage("preprocess: UMT5, float32", FLOAT32, 0)
    encoding = chunk_bytes(encode_chunk, FLOAT32, encoder, pixels((1, *FRAME)), pixels((4, *FRAME)))
    yield Stage("preprocess: VAE encode, float32", encoding, 2 * (81 * math.prod(FRAME) + 4 * math.prod(LATENTS)))
    yield text_stage("generate: UMT5, bfloat16", BFLOAT16, transformer + weight_bytes(decoder))
    step, decoding = step_bytes(WAN_1_3B, mesh, LATENTS), chunk_bytes(decode_chunk, BFLOAT16, decoder, latent, latent)
    lora = plan(load_config("wan2.1-1.3b/lora"), Machine.named("h100-1"))
    for command, state in (("generate", 0), ("LoRA validation", int(lora.work.memory(lora.layout).state))):
        yield Stage(f"{command}: guided step, bfloat16", step, state + weight_bytes(decoder))
        yield Stage(f"{command}: VAE decode, bfloat16", decoding, state + transformer)


def main() -> None:
    prepare()
    mesh, faults = make_mesh(devices=absent_devices("h100", 1)), []
    with jax.set_mesh(mesh):
        for title, program, resident in stages(mesh):
            total = program + resident
            print(f"{title}: {program / GIB:.2f} + {resident / GIB:.2f} resident = {total / GIB:.2f} GiB", flush=True)
            if total > LIMIT:
                faults.append(f"{title} needs more than {LIMIT // GIB} GiB")

        plain, with_image = (step_bytes(WAN_5B, mesh, LATENTS_5B, with_image=image) for image in (False, True))
        print(f"TI2V-5B at 121 x 704 x 1280, guided step: {plain / GIB:.2f} GiB; with an image {with_image / GIB:.2f}")
        modulation_per_token = math.prod(LATENTS_5B[1:]) // 4 * 6 * WAN_5B.config.width * FLOAT32.itemsize
        if with_image - plain >= modulation_per_token:
            faults.append("an image makes TI2V-5B hold its modulation for every token")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
