"""Copies metrics and validations to TensorBoard and Weights & Biases. A sink that fails is dropped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from mage_fast.base import ranks
from mage_fast.base.errors import one_line
from mage_fast.base.secrets import secret_options
from mage_fast.records import Metrics


class _Sink(Protocol):
    def log(self, iteration: int, scalars: dict[str, float], is_whole: bool) -> None:
        """Unless `is_whole`, more of that iteration follows."""

    def label(self, caveat: str) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, config: dict[str, Any], first_iteration: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the iterations that a resumed run repeats.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_iteration)

    def log(self, iteration: int, scalars: dict[str, float], is_whole: bool) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, iteration)

    def label(self, caveat: str) -> None:
        self._writer.add_text("caveat", caveat)

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Its own environment variables choose the account, the project and offline mode."""

    def __init__(self, folder: Path, config: dict[str, Any], first_iteration: int) -> None:
        import wandb

        name = folder.resolve().name
        # Its record of the machine has the command line.
        settings = wandb.Settings(x_disable_meta=True) if secret_options(config["env_option"]) else None
        self._run = wandb.init(name=name, group=name, dir=folder, config=config, settings=settings)

    def log(self, iteration: int, scalars: dict[str, float], is_whole: bool) -> None:
        self._run.log(scalars, step=iteration, commit=is_whole)

    def label(self, caveat: str) -> None:
        self._run.notes = caveat

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


_SINKS: dict[str, Callable[[Path, dict[str, Any], int], _Sink]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


class Sinks:
    def __init__(
        self, folder: Path, config: dict[str, Any], first_iteration: int, warn: Callable[[str], None]
    ) -> None:
        self._warn, self._first_iteration = warn, first_iteration
        self._eval_every = config["eval_every"]
        self._open: dict[str, _Sink] = {}
        for name, start in _SINKS.items():
            if config[name] and ranks.leads():
                with self._surviving(name):
                    self._open[name] = start(folder, config, first_iteration)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        for name, sink in list(self._open.items()):
            with self._surviving(name):
                sink.close(failed=failure is not None)

    def log(self, metrics: Metrics) -> None:
        awaits_validation = self._eval_every and metrics.iteration % self._eval_every == 0
        for name, sink in list(self._open.items()):
            with self._surviving(name):
                sink.log(metrics.iteration, _scalars(metrics.line()), is_whole=not awaits_validation)
                if metrics.caveat and metrics.iteration == self._first_iteration:
                    sink.label(metrics.caveat)

    def log_validation(self, line: dict[str, Any]) -> None:
        line = line | {"by_env": {name: part["score"] for name, part in line.get("by_env", {}).items()}}
        scalars = {f"validation/{name}": value for name, value in _scalars(line).items()}
        for name, sink in list(self._open.items()):
            with self._surviving(name):
                sink.log(line["iteration"], scalars, is_whole=True)

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            remedy = f": pip install {name}" if isinstance(error, ImportError) else ""
            self._warn(f"--{name} failed ({one_line(error)}), and the run goes on without it{remedy}")


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """A list by episode becomes name/1, name/2 and so on, and a mapping name/key."""
    flat: dict[str, Any] = {}
    for name, value in line.items():
        parts = dict(enumerate(value, 1)) if isinstance(value, list) else value
        flat |= (
            {f"{name}/{key}": each for key, each in parts.items()}
            if isinstance(parts, dict)
            else {name: value}
        )
    del flat["iteration"]
    return {name: float(value) for name, value in flat.items() if isinstance(value, int | float)}
