"""Read a run's folder. `run.json` lists the checkpoints, so writing it is what commits one."""

import re
from collections.abc import Callable

from formats import storage
from formats.hashes import read_checked
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import stored_paths
from runner.train import run_file
from schemas.errors import NotFoundError, RunError, SettingsError
from schemas.run import Checkpoint, RunState

STATE, STATE_COPY = "run.json", "run-copy.json"


def parse_run(location: str) -> tuple["Run", int | None]:
    """Split `RUN` or `RUN#STEP` into the run and the step."""
    match = re.fullmatch(r"(.*)#(\d+)/*", location, re.DOTALL)
    if match and not Run(location).exists():
        return Run(match[1]), int(match[2])
    return Run(location), None


def check_not_a_checkpoint(output: str) -> None:
    """Refuse `RUN#STEP` as a folder to write: it would be found in place of that checkpoint."""
    run, step = parse_run(output)
    if step is not None and run.exists():
        raise SettingsError(
            f"--output {run.url}#{step} names a checkpoint of the run {run.url}, and a folder there would hide it. "
            "Give a name without #STEP. A run resumes from its latest checkpoint; --fork goes on from another."
        )


class Run:
    def __init__(self, location: str) -> None:
        self.url = urls.normalize(location)

    def file(self, name: str) -> str:
        return urls.join(self.url, name)

    def checkpoint_file(self, step: int, part: str) -> str:
        return self.file(f"checkpoints/{step:08}-{part}.safetensors")

    def exists(self) -> bool:
        return any(storage.stat(self.file(name)) for name in (STATE, STATE_COPY))

    def state(self) -> RunState | None:
        def refuse(fault: str) -> None:
            raise RunError(f"{fault}. Copy {self.file(STATE_COPY)} over it, or run the same `runner train` again.")

        return self.state_or_copy(refuse)

    def state_or_copy(self, on_fault: Callable[[str], None]) -> RunState | None:
        """Read `run.json`. Where it is missing or damaged and its copy serves, tell `on_fault` and give the copy."""
        url, damage = self.file(STATE), None
        try:
            return run_file.decode(storage.read(url), url)
        except NotFoundError:
            pass
        except ValueError as error:
            damage = f"{url} is damaged ({error})"
        if copy := self._usable_copy():
            on_fault(damage or f"{url} is missing")
            return copy
        if damage:
            raise RunError(f"{damage}. Restore it from a backup, or give another folder.")
        return None

    def existing_state(self) -> RunState:
        if (state := self.state()) is None:
            raise RunError(f"No run at {self.url}: it has no run.json. Give the --output of a `runner train`.")
        return state

    def diverged(self, step: int, cause: str) -> RunError:
        return RunError(
            f"At step {step:,} {cause}, so the run stops and this state is not saved. See that step's data with "
            f"`runner batch {self.url} --step {step}`. Then resume with --skip-steps, or --fork it with a lower --lr."
        )

    def tokenizer(self, state: RunState) -> Tokenizer:
        info = state.tokenizer
        remedy = "Restore it from a backup, or from the tokenizers folder of the run's dataset."
        paths = stored_paths(info)
        return Tokenizer(info, {name: read_checked(self.file(paths[name]), info.files[name], remedy) for name in paths})

    def checkpoint(self, state: RunState, step: int | None) -> Checkpoint:
        """Find that step's checkpoint, or the latest."""
        for checkpoint in reversed(state.checkpoints):
            if step in (None, checkpoint.step):
                return checkpoint
        if not state.checkpoints:
            raise RunError(f"{self.url} has no checkpoint yet. Let it train until it saves one.")
        kept = ", ".join(str(checkpoint.step) for checkpoint in state.checkpoints)
        raise RunError(f"{self.url} has no checkpoint of step {step}. Choose one of: {kept}.")

    def _usable_copy(self) -> RunState | None:
        """Read the copy of `run.json`, unless it is damaged too or is left over from a run that was cleared away."""
        url = self.file(STATE_COPY)
        try:
            state = run_file.decode(storage.read(url), url)
        except (NotFoundError, ValueError):
            return None
        weights = [self.checkpoint_file(checkpoint.step, "model") for checkpoint in state.checkpoints]
        was_cleared = bool(weights) and not any(map(storage.stat, weights))
        return None if was_cleared else state
