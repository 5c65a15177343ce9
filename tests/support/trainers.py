"""python -m tests.support.trainers lightning|transformers DATA OUTPUT STOP: run an example as one of torchrun's ranks.

It appends each batch that it trains on to OUTPUT-RANK.jsonl, and stops after the steps in STOP, each time to resume.
"""

import contextlib
import json
import os
import sys


class HaltedError(Exception):
    pass


def record(output, inputs):
    with open(f"{output}-{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps(inputs.tolist()), file=file)


def with_lightning(url, output, stop):
    from examples import with_lightning

    class Recorder(with_lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, number):
            if trainer.global_step == stop:
                raise HaltedError
            record(output, batch.inputs)

    with contextlib.suppress(HaltedError):
        with_lightning.main(url, output, 2, [Recorder()])


def with_transformers(url, output, stop):
    from examples import with_transformers

    trainer = with_transformers.make_trainer(url, output)

    def before_a_pass(model, arguments, keywords):
        if model.training and trainer.state.global_step == stop:
            raise HaltedError
        record(output if model.training else f"{output}-val", keywords["input_ids"])

    trainer.model.register_forward_pre_hook(before_a_pass, with_kwargs=True)
    with contextlib.suppress(HaltedError):
        with_transformers.train(trainer)


if __name__ == "__main__":
    name, url, output, stops = sys.argv[1:]
    for stop in [*map(int, stops.split(",")), None]:
        {"lightning": with_lightning, "transformers": with_transformers}[name](url, output, stop)
