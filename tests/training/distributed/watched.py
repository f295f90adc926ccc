"""Runs commands as one worker, each in a fork, and saves what that worker alone can see.

Each line of input is a JSON [arguments, TF_CONFIG, file for the weights, step to die at].
In place of that step, "misread" has the worker decode some records a little differently.
"""

import dataclasses
import json
import os
import signal

import numpy as np

from tests.forking import serve
from tfdpsc.components import workers
from tfdpsc.data.reading import read
from tfdpsc.launch.main import main
from tfdpsc.privacy import sampling
from tfdpsc.training import loop


def attempt(arguments, config, weights_file, fatal_step):
    train, draw_batch = loop.take_steps, sampling.draw_batch

    def watched(model, units, *others, **options):
        outcome = train(model, units, *others, **options)
        np.savez(weights_file, *model.get_weights(), rows=units.features.shape[0])
        return outcome

    def mortal(plan, num_units, step, *others):
        if step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return draw_batch(plan, num_units, step, *others)

    def misread(*given, **options):
        dataset = read(*given, **options)
        x = np.array(dataset.records.x)
        x[:20] += 1e-3
        return dataclasses.replace(dataset, records=dataclasses.replace(dataset.records, x=x))

    loop.take_steps, sampling.draw_batch = watched, mortal
    if fatal_step == "misread":
        workers.read = misread
    os.environ["TF_CONFIG"] = json.dumps(config)
    signal.alarm(90)
    return main(arguments)


if __name__ == "__main__":
    serve(attempt)
