import contextlib
import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.numpy import save_file

from jaxvideo import InputError, Pipeline
from jaxvideo.models.lora_files import read_lora
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.runs import open_model
from jaxvideo.sharding import make_mesh

rng = np.random.default_rng(0)
DOWN, UP = rng.standard_normal((2, 64), np.float32), rng.standard_normal((64, 2), np.float32)
OUT = "blocks.N.attn1.to_out.0.weight"


def pair(stem, down="lora_A.weight", up="lora_B.weight"):
    return {f"{stem}.{down}": DOWN, f"{stem}.{up}": UP}


def weights(model, *loras):
    return {name: np.asarray(w) for name, w in Pipeline.from_pretrained(model, loras=loras).weights.items()}


@pytest.fixture(scope="module")
def base(wan_folder):
    return weights(wan_folder)


@pytest.fixture
def changes(wan_folder, base, tmp_path):
    def of(tensors, scale=1.0, metadata=None):
        save_file(tensors, file := tmp_path / "a.safetensors", metadata)
        differences = {name: weight - base[name] for name, weight in weights(wan_folder, (file, scale)).items()}
        return {name: difference for name, difference in differences.items() if difference.any()}

    return of


KOHYA, COMFY = "lora_unet_blocks_1_self_attn_o", "diffusion_model.blocks.1.self_attn.o"
NATIVE = pair("transformer.blocks.1.attn1.to_out.0")


@pytest.mark.parametrize(
    ("tensors", "header", "scale"),
    [
        (NATIVE, None, 1),
        (NATIVE, {"r": 2, "lora_alpha": 5}, 2.5),
        (NATIVE, {"lora_alpha": 5, "alpha_pattern": {"to_q": 1, "attn1.to_out.0": 3}}, 1.5),
        (NATIVE, {"lora_alpha": 4, "use_rslora": True}, 4 / 2**0.5),
        (pair(COMFY), None, 1),
        (pair(COMFY, "lora_down.weight", "lora_up.weight") | {f"{COMFY}.alpha": np.array(0.5)}, None, 0.25),
        (pair(KOHYA, "lora_down.weight", "lora_up.weight") | {f"{KOHYA}.alpha": np.array(6)}, None, 3),
        (pair("blocks.1.to_out", "lora_A", "lora_B") | {"blocks.1.to_out.lora_alpha": np.array([2.5])}, None, 1.25),
        (pair("blocks.1.attn1.to_out.0") | {"blocks.1.attn1.to_out.0.lora_rank": np.array([2])}, None, 1),
        (pair("pipe.dit.blocks.1.self_attn.o"), None, 1),
        (pair("lycoris_blocks_1_attn1_to_out_0", "lora_down.weight", "lora_up.weight"), None, 1),
        (pair("lora_unet__blocks_1_self_attn_o", "lora_down.weight", "lora_up.weight"), None, 1),
        (pair("transformer._orig_mod.blocks.1.attn1.to_out.0", "lora.down.weight", "lora.up.weight"), None, 1),
        ({f"{COMFY}_lora.down.weight": DOWN, f"{COMFY}_lora.up.weight": UP}, None, 1),
        (pair(COMFY), {"lora_alpha": 5, "alpha_pattern": {"self_attn.o": 3}}, 1.5),
        (NATIVE, {"r": 2}, 4),
        (pair("blocks.1.self_attn.o", "lora_A.default.weight", "lora_B.default.weight"), None, 1),
    ],
)
def test_every_dialect_gives_the_same_change(changes, tensors, header, scale):
    metadata = header and {"lora_adapter_metadata": json.dumps({f"transformer.{k}": v for k, v in header.items()})}
    [(name, change)] = changes(tensors, -0.5, metadata).items()
    assert name == OUT and not change[0].any()
    np.testing.assert_allclose(change[1], -0.5 * scale * UP @ DOWN, atol=1e-5)


@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ({"lora_config": json.dumps({"r": 2, "lora_alpha": 4, "init_lora_weights": True})}, 2),
        ({"lora_alpha": "3"}, 1.5),
        ({"ss_network_alpha": "1"}, 1),
    ],
)
def test_alpha_in_another_trainers_header(changes, header, scale):
    np.testing.assert_allclose(changes(NATIVE, 1, header)[OUT][1], scale * UP @ DOWN, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "stem", "has_config", "scale"),
    [
        ("adapter_model", COMFY, False, 1),
        ("renamed", "base_model.model.blocks.1.attn1.to_out.0", True, 3),
        ("another", COMFY, True, 1),
    ],
)
def test_a_files_name_does_not_decide_its_strength(wan_folder, base, tmp_path, name, stem, has_config, scale):
    save_file(pair(stem), file := tmp_path / f"{name}.safetensors")
    if has_config:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    np.testing.assert_allclose((weights(wan_folder, file)[OUT] - base[OUT])[1], scale * UP @ DOWN, atol=1e-5)


@pytest.mark.parametrize(
    "field",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"peft_type": "LOHA"},
        {"layer_replication": [[0, 2]]},
        {"lora_alpha": "nan"},
    ],
)
def test_settings_that_change_the_maths_in_other_ways_are_refused(changes, field):
    with pytest.raises(InputError, match=f"settings of the LoRA .* have ({next(iter(field))}|an alpha)"):
        changes(NATIVE, 1, {"lora_config": json.dumps({"r": 2} | field)})


def test_layers_for_clip_features_are_left_out_and_counted(changes, caplog):
    for_clip = pair("diffusion_model.blocks.1.cross_attn.k_img") | pair("lora_unet_blocks_0_cross_attn_v_img")
    for_clip |= {"diffusion_model.img_emb.proj.1.diff_b": UP, "diffusion_model.blocks.0.cross_attn.norm_k_img.diff": UP}
    with caplog.at_level("INFO", "jaxvideo"):
        [change] = changes(pair(COMFY) | for_clip).values()
    np.testing.assert_allclose(change[1], UP @ DOWN, atol=1e-5)
    assert "Left out 6 tensors" in caplog.text


def test_differences_of_weights_biases_and_modulation_load_too(changes):
    places = {
        "blocks.0.norm3.diff": ("blocks.N.norm2.weight", (64,)),
        "blocks.0.cross_attn.norm_k.diff": ("blocks.N.attn2.norm_k.weight", (64,)),
        "blocks.0.ffn.0.diff_b": ("blocks.N.ffn.net.0.proj.bias", (96,)),
        "blocks.0.diff_m": ("blocks.N.scale_shift_table", (1, 6, 64)),
        "head.modulation.diff": ("scale_shift_table", (1, 2, 64)),
        "head.head.diff": ("proj_out.weight", (16, 64)),
        "patch_embedding.diff": ("patch_embedding.weight", (64, 4, 1, 2, 2)),
        "time_projection.1.diff_b": ("condition_embedder.time_proj.bias", (384,)),
    }
    tensors = {key: rng.standard_normal(shape).astype(jnp.bfloat16) for key, (_, shape) in places.items()}
    found = changes({f"diffusion_model.{key}": tensor for key, tensor in tensors.items()}, 2.0)
    assert found.keys() == {name for name, _ in places.values()}
    for key, (name, _) in places.items():
        change = found[name][0] if key.startswith("blocks") else found[name]
        np.testing.assert_allclose(change, 2 * tensors[key].astype(np.float32), atol=1e-5)


def test_several_loras_add_up(wan_folder, base, tmp_path):
    save_file(NATIVE, tmp_path / "a.safetensors")
    save_file({f"{COMFY}.lora_A": DOWN[:1], f"{COMFY}.lora_B": UP[:, 1:].copy()}, tmp_path / "b.safetensors")
    both = weights(wan_folder, tmp_path / "a.safetensors", (tmp_path / "b.safetensors", 0.3))
    np.testing.assert_allclose(both[OUT][1] - base[OUT][1], UP @ DOWN + 0.3 * UP[:, 1:] @ DOWN[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("blocks.1.cross_attn.k_img"), "no tensors for it"),
        (pair(COMFY) | {f"{COMFY}.lora_rank": np.array([4])}, "other than its tensors' rank of 2"),
        (NATIVE | {f"{COMFY}.dora_scale": UP}, f"no place for: {COMFY}.dora_scale"),
        (NATIVE | pair(COMFY), "no place for: transformer.blocks.1"),
        (pair("blocks.2.to_q"), "no place for: blocks.2.to_q"),
        ({f"{COMFY}.lora_A.weight": DOWN}, f"incomplete: {COMFY}.lora_A.weight"),
        (pair("blocks.0.ffn.0"), r"another size: blocks.0.ffn.0.lora_B.weight is \[64, 2\] for a tensor of \[96, 64\]"),
        (pair(COMFY) | {f"{COMFY}.alpha": np.array(np.nan)}, f"NaN or infinity in {COMFY}.alpha"),
        ({}, "no tensors"),
    ],
)
def test_a_lora_that_does_not_fit_is_refused_by_key(changes, tensors, message):
    with pytest.raises(InputError, match=message):
        changes(tensors)


def test_what_is_no_lora_is_refused(wan_folder, tmp_path):
    (tmp_path / "lora.pt").write_bytes(b"PK\3\4 a pickle")
    for name, message in {"absent": "no LoRA at", "lora.pt": "Give a .safetensors file", "": "holds 0"}.items():
        with pytest.raises(InputError, match=message):
            Pipeline.from_pretrained(wan_folder, loras=[tmp_path / name])


@pytest.mark.parametrize("loras", ["a.safetensors", {"a.safetensors": 0.5}, ("a", 0.5), [("a", float("nan"))]])
def test_a_scale_is_never_dropped(wan_folder, loras):
    with pytest.raises(InputError, match="a list of paths, or of"):
        Pipeline.from_pretrained(wan_folder, loras=loras)


def test_any_keys_and_shapes_are_refused_or_fit_their_tensors(wan_folder, tmp_path):
    network, random, loaded = open_model(wan_folder)[0].network, np.random.default_rng(1), 0
    stems = ["blocks.0.to_q", "blocks.0.norm3", "patch_embedding", "head.head", "blocks.1", "head", ""]
    endings = ["lora_A", "lora_up.weight", "lora_B.bias", "alpha", "diff", "diff_b", "diff_m"]
    shapes = [(), (0,), (64,), (2, 64), (64, 2), (1, 64), (16, 64), (64, 64), (1, 2, 64), (6, 64), (64, 1, 1)]
    for _ in range(300):
        stem = random.choice(stems)
        tensors = pair(stem) if random.integers(2) else {}
        tensors[f"{stem}.{random.choice(endings)}"] = np.ones(shapes[random.integers(len(shapes))], np.float16)
        save_file(tensors, tmp_path / "a.safetensors")
        with contextlib.suppress(InputError):
            for name, layer, factors in read_lora(tmp_path / "a.safetensors", network):
                target = network.weight_shapes(gated=False)[name][layer is not None :]
                assert functools.reduce(np.matmul, factors).size == np.prod(target)
                loaded += 1
    assert loaded > 10


@pytest.mark.parametrize(("naming", "prefix"), [(0, ""), (1, "model.diffusion_model."), (2, "transformer.")])
def test_replacement_weights_in_any_naming(wan_folder, base, tmp_path, naming, prefix):
    files, network = TensorFiles(wan_folder / "transformer"), open_model(wan_folder)[0].network
    renamed = {prefix + network.spellings(name)[naming]: -files.read(name) for name in files.shapes}
    save_file(renamed, tmp_path / "mine.safetensors")
    family, _ = open_model(wan_folder, override=tmp_path / "mine.safetensors" if naming else tmp_path)
    for name, weight in family.experts[0].load(make_mesh(), jnp.float32, gated=False).items():
        np.testing.assert_array_equal(weight, -base[name])


def test_the_original_names_are_those_that_diffusers_converts(wan_folder):
    names, network = TensorFiles(wan_folder / "transformer").shapes, open_model(wan_folder)[0].network
    converted = convert_wan_transformer_to_diffusers({network.spellings(name).original: name for name in names})
    assert converted == {name: name for name in names}


def test_bad_replacement_weights_are_refused(wan_folder, tmp_path):
    with pytest.raises(InputError, match="no replacement weights at .*absent"):
        open_model(wan_folder, override=tmp_path / "absent")
    save_file(NATIVE, tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match="missing: .*unexpected: transformer.blocks.1"):
        open_model(wan_folder, override=tmp_path / "lora.safetensors")
