"""Making the teacher's trajectories from prompts, once, into a folder that a stopped run goes on filling."""

import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.data import open_dataset, open_writer
from jaxvideo.data.provenance import spread
from jaxvideo.data.schema import TEXT, tensor_columns
from jaxvideo.data.source import IndexedSource
from jaxvideo.diffusion.noise import HORIZON, shifted
from jaxvideo.errors import InputError
from jaxvideo.hardware import compute_dtype
from jaxvideo.inference.denoising import Denoising
from jaxvideo.inference.pipeline import Pipeline, sampling_mesh
from jaxvideo.inference.prompts import Prompt
from jaxvideo.models.folder import read_json
from jaxvideo.runs import pin
from jaxvideo.runs.claims import claimed
from jaxvideo.runs.record import check_version
from jaxvideo.storage import AnyPath, check_space, locate, write_atomically
from jaxvideo.train.cast import Cast
from jaxvideo.train.methods.base import Setup
from jaxvideo.train.methods.kd import Kd
from jaxvideo.train.trajectories import STATES, TIMESTEPS, Trajectories, choose_states

logger = logging.getLogger(__name__)

_SETTINGS_FILE, _VERSION = "trajectories.json", 1
_TOKENS_PER_BATCH, _ROWS_PER_FILE = 2**12, 32
_FILES_COMPARED = 16
_MAKING_KEYS = (
    "teacher_inference_steps",
    "teacher_guidance_scale",
    "negative_prompt",
    "trajectories_per_prompt",
    "teacher_path_cache",
)


def open_trajectories(method: Kd, setup: Setup, cast: Cast, rows: IndexedSource) -> Trajectories:
    """The trajectories that `rows` hold, or else those that the teacher makes from their text."""
    stored = rows
    if STATES not in rows.read(0):
        folder = method.teacher_path_cache or f"{setup.config.training.checkpoint.output_dir.rstrip('/')}-trajectories"
        stored = _Maker(method, setup, cast, rows).fill(locate(folder))
    elif given := [f"method.{key}" for key in _MAKING_KEYS if getattr(method, key) != Kd.model_fields[key].default]:
        # Not refused, since the recipes carry them.
        logger.info("These keys change nothing, as the data holds its trajectories already: %s.", ", ".join(given))
    return Trajectories(stored, method, rows.fingerprint)  # they follow from it, and from settings that a resume checks


class _Maker:
    def __init__(self, method: Kd, setup: Setup, cast: Cast, prompts: IndexedSource) -> None:
        (self._family, record), data = cast["teacher"], setup.config.training.data
        if record.causal or self._family.image_input == "channels":
            raise InputError("The teacher must be a bidirectional text-to-video model. Set models.teacher.init_from.")
        count, scale = method.teacher_inference_steps, method.teacher_guidance_scale
        grid = HORIZON * shifted(1 - np.arange(count + 1) / count, setup.shift)
        self._kept = [*choose_states(grid[:-1], method), count]
        self._timesteps, self._prompts, self._seed = grid[self._kept], prompts, data.seed
        self._count = len(prompts) * method.trajectories_per_prompt
        self._dtype = compute_dtype(setup.config.training.compute_dtype)
        self._record = record.changed(
            "The teacher",
            solver="phased",
            timesteps=grid[:-1].tolist(),
            steps=count,
            guidance=scale,
            guidance_2=scale,
            negative_prompt=method.negative_prompt,
            num_frames=self._family.geometry.clip_size((data.num_latent_t, 1, 1))[0],
            height=data.num_height,
            width=data.num_width,
        )
        self._shape = self._family.geometry.latent_shape(self._record.num_frames, data.num_height, data.num_width)
        self._settings = {
            "version": _VERSION,
            "teacher": pin(self._family).fingerprint,
            "prompts": prompts.fingerprint,
            "trajectories": self._count,
            "seed": data.seed,
            "steps": count,
            "shift": setup.shift,
            "guidance": scale,
            "negative_prompt": self._record.negative_prompt if scale > 1 else None,
            "timesteps": self._timesteps.round(3).tolist(),
            "shape": list(self._shape),
        }

    def fill(self, folder: AnyPath) -> IndexedSource:
        """Make the files that are missing. Each appears whole, so a stopped run goes on where it was."""
        self._check(folder)
        present = {path.name for path in folder.glob("*.parquet")}
        files = {
            f"{start:09}.parquet": range(self._count)[start : start + _ROWS_PER_FILE]
            for start in range(0, self._count, _ROWS_PER_FILE)
        }
        missing = {name: numbers for name, numbers in files.items() if name not in present}
        numbers = list(itertools.chain(*missing.values()))
        if any(cluster.from_each_host(len(numbers))):
            check_space(folder, 2 * len(numbers) * len(self._kept) * math.prod(self._shape), "the trajectories")
            with claimed(folder, "making trajectories in", "method.teacher_path_cache"):
                logger.info("The teacher is making %d trajectories in %s.", len(numbers), folder)
                if cluster.is_leader():
                    write_atomically(folder / _SETTINGS_FILE, json.dumps(self._settings, indent=2) + "\n")
                rows = iter(
                    tqdm(self._rows(numbers), "Trajectories", len(numbers), disable=cluster.progress_is_hidden())
                )
                for name, own in missing.items():
                    self._write(folder / name, list(itertools.islice(rows, len(own))))
                cluster.wait_for_all()
        return open_dataset({str(folder): 1})

    def _rows(self, numbers: Sequence[int]) -> Iterator[dict[str, Any]]:
        teacher, texts = Pipeline(self._family, self._record, self._dtype, sampling_mesh()), self._negative_text()
        tokens = math.prod(self._family.geometry.token_grid(self._shape))
        batch = jax.process_count() * max(1, min(_ROWS_PER_FILE, _TOKENS_PER_BATCH // tokens))
        for start in range(0, len(numbers), batch):
            yield from self._make(teacher, texts, numbers[start : start + batch], batch)

    def _check(self, folder: AnyPath) -> None:
        mend = "Set method.teacher_path_cache to a new folder."
        if not (file := folder / _SETTINGS_FILE).exists():
            if folder.is_file() or any(folder.glob("[!.]*")):
                raise InputError(f"{folder} holds files that are not jaxvideo's trajectories. {mend}")
            return
        check_version(stored := read_json(file), _VERSION, file)
        if stored.get("prompts") != self._prompts.fingerprint and self._prompts.continues(stored.get("prompts")):
            self._settings["prompts"] = stored["prompts"]
            self._compare_text(folder, mend)
        if changes := [
            f"{key} {stored.get(key)}, not {new}" for key, new in self._settings.items() if stored.get(key) != new
        ]:
            raise InputError(f"The trajectories in {folder} were made with {'; '.join(changes)}. {mend}")

    def _prompt(self, number: int) -> dict[str, Any]:
        order = self._prompts.order()
        return self._prompts.read(order[number % len(order)], [TEXT])

    def _compare_text(self, folder: AnyPath, mend: str) -> None:
        """A version 1 fingerprint does not tell prompts of one length apart, but each trajectory holds its text."""
        paths = sorted(folder.glob("[!.]*.parquet"))
        for place in spread(range(len(paths)), _FILES_COMPARED):
            stored = open_dataset({paths[place]: 1})
            for row in (stored.read(index, [TEXT]) for index in range(len(stored))):
                number = int(row["id"].rpartition("#")[2])
                if not np.array_equal(row[TEXT], np.asarray(self._prompt(number)[TEXT], np.float32)):
                    raise InputError(f"The trajectories in {folder} were made from other prompts. {mend}")

    def _negative_text(self) -> dict[str, np.ndarray]:
        texts = [self._record.negative_prompt] if self._record.guidance > 1 else []
        return dict(zip(texts, self._family.load_text_encoder(self._dtype)(texts), strict=True)) if texts else {}

    def _make(self, teacher: Pipeline, texts: dict[str, np.ndarray], numbers: Sequence[int], batch: int) -> list[dict]:
        rows = [self._prompt(number) for number in numbers]
        texts = texts | {
            f"\0{number}": row[TEXT][: self._family.text_length] for number, row in zip(numbers, rows, strict=True)
        }
        seeds = (np.random.SeedSequence([self._seed, number]).generate_state(1).item() for number in numbers)
        prompts = [Prompt(caption=f"\0{number}", seed=seed) for number, seed in zip(numbers, seeds, strict=True)]
        filled = list(itertools.islice(itertools.cycle(prompts), batch))  # one shape, and so one compilation
        path = Denoising(self._family, teacher.experts, self._record, filled, texts, teacher.mesh, self._dtype).states()
        states = np.stack([cluster.to_host(state) for step, state in enumerate(path) if step in self._kept], axis=1)
        if not np.isfinite(states).all():
            raise InputError(f"The teacher '{self._family.folder.name}' gives NaN or infinity. Check its weights.")
        return [
            {
                "id": f"{row['id']}#{number}",
                TEXT: row[TEXT],
                STATES: own.astype(jnp.bfloat16),
                TIMESTEPS: self._timesteps,
            }
            for number, row, own in zip(numbers, rows, states, strict=False)
        ]

    def _write(self, path: AnyPath, rows: Sequence[dict]) -> None:
        if cluster.is_leader():
            columns = tensor_columns(STATES, TIMESTEPS)
            with open_writer(path, model=self._family.folder.name, text_only=True, columns=columns) as writer:
                for row in rows:
                    writer.write(row)
