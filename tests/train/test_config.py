import pytest

from jaxvideo import InputError, load_config
from jaxvideo.train.config_file import as_tree, as_yaml, parse_value, recipes

MINIMAL = {"models": {"student": {"init_from": "m"}}}
ALIAS_BOMB = "k0: &k0 []\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))
MERGE_BOMB = "k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60))
FASTVIDEO_STYLE = """\
models:
  student: {_target_: fastvideo.train.models.wan.WanModel, init_from: org/model, trainable: true}
method: {_target_: fastvideo.train.methods.fine_tuning.finetune.FineTuneMethod}
training:
  distributed: {num_gpus: 8, sp_size: 2, tp_size: 1, pin_cpu_memory: true}
  data: {data_path: données, train_batch_size: 3}
  optimizer: {learning_rate: 1e-6, betas: "0.8,0.99", min_lr_ratio: 0}
  loop: {gradient_accumulation_steps: 5}
  checkpoint:
callbacks:
  ema: {_target_: fastvideo.train.callbacks.ema.EMACallback}
"""


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_fastvideo_file_loads_and_survives_being_written_back(tmp_path, saved):
    (tmp_path / "mine.yaml").write_bytes(saved(FASTVIDEO_STYLE))
    config = load_config(tmp_path / "mine.yaml")
    training = config.training
    assert training.global_batch_size == 3 * 4 * 5
    assert (training.optimizer.learning_rate, training.optimizer.betas) == (1e-6, (0.8, 0.99))
    assert (training.optimizer.min_lr_ratio, training.data.data_path) == (0, "données")
    assert training.checkpoint.output_dir == "runs/mine"
    assert config.callbacks.ema is not None
    (tmp_path / "again.yaml").write_text(as_yaml(as_tree(config)), encoding="utf-8")
    assert load_config(tmp_path / "again.yaml") == config


def test_an_empty_ema_section_turns_the_average_on(tmp_path):
    (tmp_path / "run.yaml").write_text("models: {student: {init_from: m}}\ncallbacks:\n  ema:\n")
    assert load_config(tmp_path / "run.yaml").callbacks.ema is not None
    assert load_config(tmp_path / "run.yaml", {"callbacks.ema": None}).callbacks.ema is None


def test_command_line_values():
    words = {
        "training.vsa.tile": "[2, 4,4]",
        "training.optimizer.learning_rate": "3e-4",
        "training.loop.max_train_steps": "20",
        "training.checkpoint.output_dir": "007",
        "training.model.precondition_outputs": "TRUE",
        "training.model.enable_gradient_checkpointing_type": "none",
        "training.vsa.sparsity": "None",
    }
    training = load_config(MINIMAL, {key: parse_value(key, text) for key, text in words.items()}).training
    assert (training.vsa.tile, training.vsa.sparsity, training.optimizer.learning_rate) == ((2, 4, 4), None, 3e-4)
    assert (training.loop.max_train_steps, training.checkpoint.output_dir) == (20, "007")
    assert (training.model.precondition_outputs, training.model.enable_gradient_checkpointing_type) == (True, "none")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("training.vsa.sparsty", 0.8, "training.vsa.sparsty: unknown key. Did you mean 'sparsity'"),
        ("training.vsa.sparsity", 80, "training.vsa.sparsity: .*less than 1, not 80"),
        ("training.vsa", 0.8, "training.vsa: must be a section"),
        ("training.vsa.tile_size", [4], "training.vsa.tile_size: "),
        ("training.data.training_cfg_rate", 5, "training_cfg_rate: .*less than or equal to 1"),
        ("training.model.weighting_scheme", "cosmap", "weighting_scheme: .*'logit_normal'"),
        ("training.optimizer.lr_scheduler", "piecewise_constant", "lr_milestones"),
        ("training.performance.profile_steps", [5, 4], "profile_steps must be a first and a last"),
        ("training.distributed.tp_sise", 1, "training.distributed.tp_sise: unknown key. Did you mean 'tp_size'"),
        ("models.student.lora.enabled", True, "Did you mean 'enable'"),
        ("learning-rate", 1, ": learning-rate: unknown key. Did you mean 'training.optimizer.learning_rate'"),
        ("training.data.num_gpus", 1, "Did you mean 'training.distributed.num_gpus'"),
        ("training.vsa.zzz", 1, "training.vsa.zzz: unknown key. The keys here are: sparsity"),
        ("method._target_", "os.system", "'os.system' is not supported"),
        ("models.student.init_from", None, "models.student.init_from: Field required"),
        ("models.student.init_from.x", 1, "models.student.init_from must be a section"),
    ],
)
def test_a_wrong_key_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        load_config(MINIMAL, {key: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a run file"),
        (b"a: 1\na: 2", "duplicate key"),
        (b"a:\n\tb: 1", "line 2"),
        (b"a: caf\xe9\n", "UTF-8"),
        (b"a: &a [*a]", "aliases"),
        (ALIAS_BOMB.encode(), "aliases"),
        (b"[" * 2000, "YAML"),
        (MERGE_BOMB.encode(), "aliases"),
        (b"a: " + b"[" * 30 + b"]" * 30, "levels"),
        (b"? [a]\n: 1", "line 1 is not plain text"),
        (b"a: !!python/object:os.system x", "YAML"),
        (b"training: {data: {seed: 2026-02-30}}", "seed: .*integer, not '2026-02-30'"),
        (b"training: {loop: {max_train_steps: %s}}" % (b"9" * 5000), "max_train_steps: "),
        (b"training: {loop: {max_train_steps: %s}}" % (b"9" * 400), "max_train_steps: the number is too large"),
        (b"training: {data: {global_batch_size: 100000000}}", "global_batch_size: .*65536"),
        (b"training: {loop: {gradient_accumulation_steps: 100000000}}", "100,000,000 rows"),
        (b"callbacks: {validation: {dataset_file: p, num_videos_per_prompt: 100000}}", "per_prompt: .*1000"),
        (b"extends: lora", "no recipe 'lora'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"run.yaml.*{message}"):
        load_config(tmp_path / "run.yaml")


def test_each_alias_of_an_anchor_is_its_own_section(tmp_path):
    roles = "student: &wan {init_from: m, trainable: true, lora: {enable: true, rank: 4}}, critic: *wan"
    (tmp_path / "run.yaml").write_text(f"models: {{{roles}}}")
    models = load_config(tmp_path / "run.yaml", {"models.critic.lora.rank": 8}).models
    assert (models.student.lora.rank, models.critic.lora.rank) == (4, 8)


def test_a_file_extends_a_recipe_and_keeps_its_own_folder(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: tiny-wan/dmd2\ntraining: {optimizer: {betas: null, eps: 0.5}}")
    config = load_config(tmp_path / "mine.yaml")
    optimizer = config.training.optimizer
    assert (optimizer.learning_rate, optimizer.betas, optimizer.eps) == (2e-4, (0.9, 0.999), 0.5)
    assert (config.method.target, config.training.checkpoint.output_dir) == ("dmd2", "runs/mine")


def test_every_recipe_loads_by_name():
    assert load_config("wan2.1-14b/vsa").training.checkpoint.output_dir == "runs/wan2.1-14b-vsa"
    with pytest.raises(InputError, match="Did you mean 'wan2.1-14b/vsa'"):
        load_config("wan2.1-14B/vsa")
    for name in filter(lambda name: name.startswith(("wan", "tiny")), recipes()):
        assert name.split("/")[0].rpartition("-")[2] in str(load_config(name).models).lower()


def from_text(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    return load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "0x1F", "1_000", "+5", "2026-02-30", "2026-02-28", ".inf", "="])
def test_a_name_that_looks_like_something_else_keeps_its_spelling(tmp_path, name):
    training = f"training:\n  checkpoint:\n    output_dir: {name}\n  data: {{data_path: {{{name}: 2}}}}"
    config = from_text(tmp_path, f"extends: lora_t2v\n{training}")
    assert (config.training.checkpoint.output_dir, config.training.data.data_path) == (name, {name: 2})
    assert from_text(tmp_path, as_yaml(as_tree(config))) == config


def test_numbers_stay_numbers_in_any_spelling(tmp_path):
    training = "{loop: {max_train_steps: 1e3}, data: {seed: 0x10}, optimizer: {learning_rate: 1.0e-4, eps: 1_0}}"
    config = from_text(tmp_path, f"extends: lora_t2v\ntraining: {training}")
    optimizer = config.training.optimizer
    values = config.training.loop.max_train_steps, config.training.data.seed, optimizer.learning_rate, optimizer.eps
    assert [(type(value), value) for value in values] == [(int, 1000), (int, 16), (float, 1e-4), (float, 10)]


def test_merge_keys_give_way_to_own_keys_and_to_earlier_merges(tmp_path):
    roles = "student: &s {init_from: a, lora: {rank: 2}}, teacher: &t {init_from: b, frozen_dtype: int8}"
    critic = from_text(tmp_path, f"models: {{{roles}, critic: {{lora: {{rank: 4}}, <<: [*t, *s]}}}}").models.critic
    assert (critic.init_from, critic.frozen_dtype, critic.lora.rank) == ("b", "int8", 4)


@pytest.mark.parametrize(
    "empty",
    ["models:\n  student:\n    lora:\n      # rank: 8\n", "models:\n", "training:\n  checkpoint:\n", "method:\n"],
)
def test_an_empty_section_changes_nothing(tmp_path, empty):
    recipe = "extends: wan2.1-1.3b/lora-dmd2\n"
    assert from_text(tmp_path, recipe + empty) == from_text(tmp_path, recipe)


def test_null_is_the_default_even_for_a_section(tmp_path):
    assert not from_text(tmp_path, "extends: lora_t2v\nmodels: {student: {lora: null}}").models.student.lora.enable
    assert from_text(tmp_path, "extends: tiny-wan/pcm\n").callbacks.ema is not None
    assert from_text(tmp_path, "extends: tiny-wan/dmd2\ncallbacks:\n  ema:\n").callbacks.ema.decay == 0.98


def test_a_rank_turns_a_lora_on_unless_it_is_switched_off():
    on, off = (load_config(MINIMAL, {"models.student.lora": {"rank": 32} | own}) for own in ({}, {"enable": False}))
    assert (on.models.student.lora.enable, on.training.optimizer.learning_rate) == (True, 1e-4)
    assert (off.models.student.lora.enable, off.training.optimizer.learning_rate) == (False, 1e-5)
    with pytest.raises(InputError, match="lora: give a rank"):
        load_config(MINIMAL, {"models.student.lora.alpha": 8})


def test_brackets_on_the_command_line_are_a_mapping_unless_the_key_takes_a_name():
    words = {"training.data.data_path": "{a: 2, gs://b/c: 1}", "training.checkpoint.output_dir": "[1]"}
    training = load_config(MINIMAL, {key: parse_value(key, text) for key, text in words.items()}).training
    assert (training.data.data_path, training.checkpoint.output_dir) == ({"a": 2, "gs://b/c": 1}, "[1]")
