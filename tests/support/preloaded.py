"""What the server of `forks` imports once, for all the processes that it makes."""

import gc

import s3fs  # noqa: F401
import torch._dynamo  # noqa: F401

import pipelines.execute.graph
import pipelines.job.prepare  # noqa: F401
import runner.evaluate.evaluation
import runner.train.training  # noqa: F401
import tests.support.forks  # noqa: F401

gc.freeze()
