"""Train and score a trial's models through the `runner` command, one on each GPU at a time."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from formats.children import Child
from formats.storage import urls
from schemas.errors import RunError
from schemas.reporter import Reporter
from schemas.settings import settings_of
from schemas.stored import Frozen
from schemas.train import MachineConfig, TrainConfig

# The child is the command, and also ends with its parent, since it holds the run's lock.
_RUNNER = (
    "from formats import children, storage; parent = children.Parent(storage.discard_staged); "
    "_, (credentials, arguments) = parent.receive(); storage.urls.remember(credentials); "
    "from runner.cli import main; main(arguments)"
)
_SAVING_SECONDS, _POLL_SECONDS = 60, 0.2
_SLIGHT_PADDING = 0.005


class Score(Frozen, frozen=True, kw_only=True):
    """A model's result. Its run had so many `tokens`, which were so many `epochs` of its dataset."""

    bits_per_byte: float
    tokens: int
    epochs: float


class Run(NamedTuple):
    """A model to train on `data` with some `flags` of `runner train`, and to score on `held_out`."""

    title: str
    url: str
    data: str
    held_out: str
    flags: Mapping[str, Any]


def visible_gpus() -> list[str]:
    """Ask torch, in a process of its own, and name each GPU as CUDA_VISIBLE_DEVICES does."""
    code = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout.split()
    count = int(answer[-1]) if answer else 0
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


@dataclass
class _UnderWay:
    run: Run
    gpus: list[str]
    command: "_Command"
    trained: dict[str, Any] | None = None


def run_all(runs: Sequence[Run], on_score: Callable[[Run, Score], None], reporter: Reporter) -> None:
    """On the CPU, a run has all the cores and so runs alone."""
    gpus = visible_gpus() if len(runs) > 1 and any(run.flags.get("device") != "cpu" for run in runs) else []
    waiting, under_way, warned = list(_with_equal_tokens(runs)), list[_UnderWay](), set[str]()
    try:
        while waiting or under_way:
            while waiting and (own := _room_for(waiting[0], gpus, under_way)) is not None:
                run = waiting.pop(0)
                reporter.note(f"{run.title}: training" + f" on GPU {','.join(own)}" * bool(own) + f" in {run.url}")
                arguments = ["train", run.data, f"--output={run.url}", *_flags(run.flags)]
                under_way.append(_UnderWay(run, own, _Command(arguments, own)))
            Child.with_news([each.command.child for each in under_way], _POLL_SECONDS)
            for each in [each for each in under_way if each.command.child.process.poll() is not None]:
                result = each.command.result(each.run.title)
                if each.trained is None:
                    each.trained, each.command = result, _Command(_evaluation(each.run), each.gpus)
                    continue
                under_way.remove(each)
                on_score(each.run, score := _score(each.run, each.trained, result))
                reporter.note(f"{each.run.title}: {score.bits_per_byte:.4f} bits per byte")
                for warning in each.trained["warnings"]:
                    if warning not in warned:
                        warned.add(warning)
                        reporter.warn(warning)
    finally:
        for each in under_way:
            each.command.child.process.terminate()  # The runner then saves.
        for each in under_way:
            each.command.close()


def row_length(run: Run) -> int:
    """Give a run's `seq_len`. Only the runner knows a model's default."""
    return int(run.flags.get("seq_len") or _plan(run)["seq_len"])


def _with_equal_tokens(runs: Sequence[Run]) -> Iterator[Run]:
    """Lengthen the runs whose rows have padding, which the runner's `--tokens` counts and a trial's must not."""
    plans: dict[str, Mapping[str, Any]] = {}
    for run in runs:
        if tokens := run.flags.get("tokens"):
            alike = repr([run.data, {**run.flags, "seed": None}])
            plan = plans[alike] = plans.get(alike) or _plan(run)
            if plan["padding"] > _SLIGHT_PADDING:
                flags = {name: value for name, value in run.flags.items() if name != "tokens"}
                run = run._replace(flags=flags | {"steps": round(plan["steps"] * tokens / plan["tokens"])})
        yield run


def _plan(run: Run) -> Mapping[str, Any]:
    """Ask for the plan of a new run, since one that has begun may have other steps."""
    command = _Command(["train", run.data, f"--output={run.url}-plan", "--dry-run", *_flags(run.flags)], [])
    try:
        command.child.process.wait()
    finally:
        command.child.hang_up()
    return dict(command.result(run.title)["plan"])


def _room_for(run: Run, gpus: list[str], under_way: Sequence[_UnderWay]) -> list[str] | None:
    """Give a run its GPUs, or none where it is to run alone on what there is. None means that it must wait."""
    ranks = run.flags.get("nproc", 1)
    if any(each.run.url == run.url for each in under_way):  # Two trials may judge one model.
        return None
    if run.flags.get("device") == "cpu" or ranks >= len(gpus):
        return None if under_way else []
    free = [gpu for gpu in gpus if all(each.gpus and gpu not in each.gpus for each in under_way)]
    return free[:ranks] if len(free) >= ranks else None


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    settings = settings_of(TrainConfig)
    for name, value in values.items():
        flag = settings[name].flag
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        else:
            yield from (f"{flag}={item}" for item in (value if settings[name].repeated else [value]))


def _evaluation(run: Run) -> list[str]:
    machine = {name: value for name, value in run.flags.items() if name in MachineConfig.__struct_fields__}
    return ["eval", run.url, run.held_out, "--split=train", *_flags(machine)]


def _score(run: Run, trained: Mapping[str, Any], evaluated: Mapping[str, Any]) -> Score:
    bits, plan = evaluated["bits_per_byte"], trained["plan"]
    if bits is None or not bits < float("inf"):
        raise RunError(f"{run.title} has no bits per byte. See {run.url}; if its loss has diverged, lower `lr`.")
    return Score(bits_per_byte=bits, tokens=plan["tokens"], epochs=plan["data"][0]["epochs"])


class _Command:
    """One call of `runner ... --json`. It has its own session, so a Ctrl-C reaches it once, from this process."""

    def __init__(self, arguments: Sequence[str], gpus: Sequence[str]) -> None:
        self._files = contextlib.ExitStack()
        self._out, self._errors = (self._files.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        self.child = Child(_RUNNER, environment, stdout=self._out, stderr=self._errors, start_new_session=True)
        self.child.send("run", urls.known_credentials(), [*arguments, "--json"])

    def result(self, title: str) -> dict[str, Any]:
        """Read what the command has printed, once it has ended."""
        self._out.seek(0)
        self._errors.seek(0)
        printed, errors = self._out.read().decode(errors="replace"), self._errors.read().decode(errors="replace")
        self.close()
        if status := self.child.process.returncode:
            _, is_ours, cause = f"\n{errors}".rpartition("\nerror: ")
            ended = f"The runner ended with status {status}. Build again to resume.\n{errors[-3000:]}"
            raise RunError(f"{title}: {cause if is_ours else ended}".strip())
        return dict(json.JSONDecoder().raw_decode(printed, f"\n{printed}".rindex("\n{\n"))[0])  # A model may print.

    def close(self) -> None:
        try:
            self.child.reap(_SAVING_SECONDS)
        finally:
            self.child.close()
            self._files.close()
