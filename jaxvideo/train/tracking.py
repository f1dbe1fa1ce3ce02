"""Experiment trackers. Only the run's own report runs unasked, and one that fails never stops training."""

import io
import logging
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import write_atomically
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, as_yaml
from jaxvideo.train.report import Report
from jaxvideo.train.validation import Sample

logger = logging.getLogger(__name__)


class Tracker(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def videos(self, step: int, samples: Sequence[Sample]) -> None: ...

    def close(self) -> None: ...


class Wandb:
    def __init__(self, config: RunConfig, run: RunFolder, resumed_step: int) -> None:
        import wandb

        # Kept in the run folder, so that a resumed run goes on in the same wandb run.
        if not (id_file := run.path / "wandb_id").exists():
            write_atomically(id_file, secrets.token_hex(8))
        labels = config.training.tracker
        self._video = wandb.Video
        self._run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            project=labels.project_name,
            name=labels.run_name or run.path.name,
            entity=labels.entity or None,
            dir=run.outbox.path,
            config=as_tree(config),
            allow_val_change=True,
            reinit="create_new",
        )
        # wandb's own step may only rise, and a resume repeats the steps since the last checkpoint.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def videos(self, step: int, samples: Sequence[Sample]) -> None:
        videos = [self._video(io.BytesIO(one.path.read_bytes()), caption=one.caption, format="mp4") for one in samples]
        self._run.log({"validation": videos, "step": step})

    def close(self) -> None:
        self._run.finish()


class TensorBoard:
    def __init__(self, config: RunConfig, run: RunFolder, resumed_step: int) -> None:
        from tensorboardX import SummaryWriter

        # The purge hides what an earlier attempt logged after the checkpoint.
        self._writer: Any = SummaryWriter(
            str(run.outbox.path / "tensorboard"), purge_step=resumed_step + 1, flush_secs=30
        )
        self._writer.add_text("config", f"```yaml\n{as_yaml(as_tree(config))}```", resumed_step)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name in values.keys() - {"step"}:
            self._writer.add_scalar(name, values[name], step)

    def videos(self, step: int, samples: Sequence[Sample]) -> None:
        """TensorBoard plays only GIFs."""
        from PIL import Image

        for sample in samples:
            first, *rest = map(Image.fromarray, sample.video.frames)
            first.save(gif := io.BytesIO(), "GIF", append_images=rest, duration=1000 / sample.video.fps, loop=0)
            image = {"height": first.height, "width": first.width, "encoded_image_string": gif.getvalue()}
            value = {"tag": f"validation/{sample.path.stem}", "image": image}
            self._writer.file_writer.add_summary({"value": [value]}, step)

    def close(self) -> None:
        self._writer.close()


_TRACKERS = {"report.html": Report, "wandb": Wandb, "tensorboard": TensorBoard}


class Trackers:
    """All the trackers of a run, behind one that cannot fail."""

    def __init__(self, config: RunConfig, run: RunFolder, resumed_step: int, names: Collection[str]) -> None:
        self._open: dict[str, Tracker] = {}
        for name in _TRACKERS.keys() & names:
            try:
                self._open[name] = _TRACKERS[name](config, run, resumed_step)
            except ImportError as error:
                logger.warning("Training goes on without %s (%s). Install the '%s' extra.", name, error, name)
            except Exception as error:
                logger.warning("Training goes on without %s, which did not start: %s", name, error)
        self._failed: set[str] = set()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if values:
            self._each(lambda tracker: tracker.scalars(step, values))

    def videos(self, step: int, samples: Sequence[Sample]) -> None:
        if samples:
            self._each(lambda tracker: tracker.videos(step, samples))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in self._open.items():
            try:
                call(tracker)
            except Exception as error:
                if name not in self._failed:
                    logger.warning("%s failed, and training goes on. Later failures are not shown: %s", name, error)
                self._failed.add(name)
