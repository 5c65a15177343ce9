"""The client's side."""

from formats.children import Parent
from schemas.errors import RunError


def main() -> None:
    parent = Parent(clean_up=lambda: None)

    def work() -> None:
        try:
            _log_all(parent)
        except Exception as error:
            raise RunError(str(error) or type(error).__name__) from None

    parent.answer(work)


def _log_all(parent: Parent) -> None:
    """Log until told to finish. Charts go by our `step`, since the service's own cannot go back to a checkpoint."""
    import wandb

    _, (identity,) = parent.receive()
    run = wandb.init(**identity, resume="allow", allow_val_change=True)
    run.define_metric("*", step_metric="step")
    if location := run.dir if run.offline else run.url:
        parent.send("note", f"Weights & Biases: {location}")
    next_entry = run.step
    while (message := parent.receive())[0] == "log":
        step, numbers = message[1]
        entry = max(step, next_entry)
        run.log(numbers | {"step": step}, step=entry, commit=True)
        next_entry = entry + 1
    run.finish()
