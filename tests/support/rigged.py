"""`tokenyard`, with a step loop that is slow enough to interrupt, and with prompts that break a service.

While the file that BRAKE names exists, steps are slower still.
"""

import os
import sys
import time

CRASH, HANG, LONG_STEP = [66, 66], [77, 77], [88, 88]  # A worker reacts to prompts that start so.
HANG_TEXT, BUG_TEXT = "hang", "confidential bug"  # And a tokenizer to these.
LONG_STEP_SECONDS = 3
PROGRAM = (sys.executable, "-P", __file__)


def rig_worker():
    from tokenyard.worker.backends.cpu.eager import CpuEagerRunner
    from tokenyard.worker.engine.engine import Engine

    step, progress, extra = Engine.step, Engine.progress.fget, [0]

    def rigged_step(engine, **options):
        time.sleep(0.05 if os.path.exists(os.environ.get("BRAKE", "")) else 0.002)
        outputs = step(engine, **options)
        starts = [output.sequence.tokens[:2] for output in outputs]
        if CRASH in starts:
            os._exit(70)
        while HANG in starts:
            time.sleep(1)
        for _ in range(10 * LONG_STEP_SECONDS * (LONG_STEP in starts)):
            time.sleep(0.1)
            extra[0] += 1
        return outputs

    def hung_download(runner, rows):
        while True:
            time.sleep(1)

    if os.environ.get("HUNG_TOWER"):
        CpuEagerRunner.download = hung_download
    Engine.step, Engine.progress = rigged_step, property(lambda engine: progress(engine) + extra[0])


def rig_tokenizer():
    from tokenyard.tokenizer.prompts.encoder import PromptEncoder

    encode = PromptEncoder.encode

    def rigged_encode(encoder, request, *more):
        if request.prompt == BUG_TEXT:
            raise ValueError(f"cannot encode {request.prompt}")
        while request.prompt == HANG_TEXT:
            time.sleep(1)
        return encode(encoder, request, *more)

    PromptEncoder.encode = rigged_encode


if __name__ == "__main__":
    from tokenyard.cli.main import main

    {"worker": rig_worker, "tokenizer": rig_tokenizer}[sys.argv[1]]()
    main()
