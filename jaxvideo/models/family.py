"""What the rest of jaxvideo may know about a model. Methods, loops and pipelines see only these interfaces.

Training a LoRA, with the functions of `jaxvideo.models.lora`:

    base = family.experts[0].load(mesh, dtype, gated=family.has_gate, int8=False)  # frozen; roles may share it
    shapes = adapter_shapes(family.network, rank, target_modules, gated=is_sparse)
    adapter = fresh_adapter(shapes, key)  # jit it with out_shardings to place it
    denoiser = family.network.denoiser(with_adapter(base, adapter, alpha / rank), pattern, dtype, remat)  # in the step

`jaxvideo.models.experts.abstract_weights` gives the tree of `base` from a `Network` alone, for planning.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxvideo.attention import Cache, Pattern, View
from jaxvideo.diffusion.guidance import Handicap, Velocity
from jaxvideo.diffusion.noise import LengthDensity
from jaxvideo.diffusion.streams import Latents
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.models.signatures import Part
from jaxvideo.models.tensors import Shapes

if TYPE_CHECKING:
    from jaxvideo.models.audio import AudioCodec, AudioGeometry
    from jaxvideo.models.experts import Expert
    from jaxvideo.models.lora import Change

Remat = Literal["none", "ops", "projections", "attention", "full", "pairs"]
"""What a block keeps for the backward pass, from most to least. docs/training.md has the table."""

ImageInput = Literal["none", "channels", "frame"]
"""How a model takes a first frame.

`channels` always needs one, as the denoiser's `first_frames`. `frame` may have one: the caller puts it in latent frame
0 and gives that frame timestep 0.
"""


class Denoiser(Protocol):
    def __call__(
        self,
        latents: Latents,
        timesteps: Float[Array, "b t_or_1"],
        text: Float[Array, "b s d"],
        /,
        *,
        first_frames: Float[Array, "b c t h w"] | None = None,
        fps: ArrayLike = ...,
        handicap: Handicap | None = None,
    ) -> Latents:
        """The float32 velocity of video [B, C, T, H, W] or, in a model with sound, of that or of `Streams`.

        `first_frames` is for `channels` models alone: what `Family.encode_first_frame` gives, with no mask channels.
        `fps`, for all samples or for each, is ignored by a model that knows no time. `handicap` goes with `Streams`.
        """
        ...


BlockDenoiser = Callable[[Array, Array, Array, Cache, View], tuple[Array, Cache]]
"""A causal denoiser on one block of a clip. Beside the velocity it returns what `Cache.committed` takes."""


def seeing(denoiser: BlockDenoiser, cache: Cache, view: View) -> Velocity:
    """One block's velocity, given the blocks before it."""
    return lambda latents, timesteps, text: denoiser(latents, timesteps, text, cache, view)[0]


Naming = Literal["diffusers", "original"]


class Spellings(NamedTuple):
    """One tensor's name in each kind of file."""

    diffusers: str
    original: str
    fastvideo: str


class TextLayer(NamedTuple):
    """A tensor between the language model and the denoiser, which a LoRA may change too."""

    spellings: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where a model's weights came from. `runs.pin` and `runs.reopen` get back to exactly those."""

    model: str
    revision: str | None = None
    step: int | None = None
    """The checkpoint, if `model` is a run."""
    override: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Traits:
    """Where a family trains in a way of its own."""

    finetune_only: bool = False
    """It is neither distilled nor given sparse or causal attention."""
    zero_padded_text: bool = True
    """Text rows left out at the end count as zeros, and a dropped caption is all zeros.

    If not, every text has `text_length` rows, and a dropped caption becomes the negative prompt.
    """
    density: LengthDensity | None = None
    """Of noise levels in finetuning. None is the shifted table."""


class TextEncoder(Protocol):
    def __call__(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """One float32 [tokens, width] embedding per prompt, without padding."""
        ...


class Autoencoder(Protocol):
    def encode(self, frames: np.ndarray, blank: int = 0) -> Float[Array, "c t h w"]:
        """uint8 [F, H, W, 3], then `blank` grey frames, to stored-form latents. Returns before the device is done."""
        ...

    def decode(self, latents: ArrayLike) -> Iterator[np.ndarray]:
        """Stored-form latents [C, T, H, W] to consecutive uint8 [frames, H, W, 3] pieces of the clip."""
        ...

    def decode_stream(self, blocks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """The same for a clip that comes in consecutive blocks."""
        ...


class Network(Protocol):
    """A denoiser's architecture, without weights. Equal architectures compare equal and so share compiled code."""

    @property
    def heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def layers(self) -> int: ...

    def without_audio(self) -> "Network":
        """The part that denoises video alone. Its tensors are some of this one's."""
        ...

    def weight_shapes(self, *, gated: bool) -> dict[str, tuple[int, ...]]:
        """The tensors that it needs. `gated` adds those of sparse attention."""
        ...

    def spellings(self, name: str) -> Spellings:
        """The names of the tensor that diffusers calls `name`."""
        ...

    def denoiser(self, weights: Weights, pattern: Pattern, dtype: DTypeLike, remat: Remat = "none") -> Denoiser:
        """The function that `weights` define, computing in `dtype` on the current mesh. No gate is a zero gate."""
        ...

    def block_denoiser(self, weights: Weights, dtype: DTypeLike, remat: Remat = "none") -> BlockDenoiser: ...

    def empty_cache(self, latent_shape: Sequence[int], dtype: DTypeLike) -> Cache:
        """Room for latents of shape [B, C, T, H, W], on the current mesh."""
        ...

    def forward_flops(self, pattern: Pattern, text_tokens: int) -> float:
        """Matrix FLOPs of one pass over one sample."""
        ...

    def attention_flops(self, pattern: Pattern) -> float:
        """The part of those that self-attention takes."""
        ...

    def activations_per_token(self, remat: Remat, pattern: Pattern, head_padding: float) -> tuple[float, float]:
        """How many values all blocks keep for the backward pass, and how many one block works with meanwhile.

        Splitting the heads over devices has made them `head_padding` times as many.
        """
        ...


class WeightSource(Protocol):
    """Where a denoiser's weights come from: safetensors files or a training checkpoint."""

    shapes: dict[str, tuple[int, ...]]

    @property
    def fingerprint(self) -> str:
        """Tells these weights from others, and survives copying."""
        ...

    def load(self, shapes: Shapes, mesh: Mesh, dtype: DTypeLike) -> Weights: ...


class Family(Protocol):
    """One opened model of some family. Opening reads its configs and no weights."""

    folder: ModelFolder
    network: Network
    geometry: LatentGeometry
    audio: "AudioGeometry | None"
    """None for a model without sound."""
    text_width: int
    audio_text_width: int
    """An encoded prompt is the video's text and then the sound's, side by side."""
    text_length: int
    """Prompts are cut at this many tokens."""
    default_settings: Mapping[str, Any]
    """Fields of the sampling record: a released model's published ones, else the family's size and rate."""
    usual_sparsity: float
    """For weights with a sparse-attention gate, if nothing records theirs. 0 if it is not known."""
    traits: Traits
    naming: Naming
    """Of the denoiser's files, and so of those that are exported."""
    image_input: ImageInput
    boundary: float | None
    """With two experts, expert 0 serves timesteps of at least `1000 * boundary` and expert 1 the rest."""
    experts: Sequence["Expert"]
    """The weights of one expert or two. They share `network`, and so compiled code."""
    origin: Origin
    text_changes: Sequence["Change"]
    """What LoRAs add to the `text_layers`."""

    @property
    def text_layers(self) -> Mapping[str, TextLayer]:
        """By their stored names."""
        ...

    @property
    def has_gate(self) -> bool:
        """Whether the stored denoiser was trained with sparse attention."""
        ...

    def encode_first_frame(self, autoencoder: Autoencoder, frame: np.ndarray, num_frames: int) -> Array:
        """The normalised condition for a clip of `num_frames` that starts with the uint8 [H, W, 3] `frame`.

        It is [C, T, H, W] for a `channels` model, which datasets store as `first_frame_latent`, and [C, 1, H, W] for
        a `frame` model. Give a float32 autoencoder. Returns before the device is done.
        """
        ...

    def signature(self, part: Part) -> str:
        """Of an encoder's weights, for `signatures.same_weights`. It fetches them if they are not on this disk."""
        ...

    def normalise(self, stored: Array) -> Array:
        """Stored latents [..., C, T, H, W] to the space that the denoiser works in."""
        ...

    def denormalise(self, latents: Array) -> Array: ...

    def load_text_encoder(self, dtype: DTypeLike) -> TextEncoder: ...

    def load_autoencoder(self, dtype: DTypeLike) -> Autoencoder: ...

    def load_audio_codec(self) -> "AudioCodec":
        """Only for a model with sound."""
        ...


def latent_statistics(family: Family) -> np.ndarray:
    """[2, channels]: the mean and the deviation that the model normalises latents by."""
    levels: Any = np.arange(2, dtype=np.float32).repeat(family.geometry.channels).reshape(2, -1, 1, 1, 1)
    mean, one_above = np.asarray(family.denormalise(levels)).reshape(2, -1)
    return np.stack([mean, one_above - mean])
