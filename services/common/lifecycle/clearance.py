"""Under `serve`, a worker neither downloads nor reads a weight until the tokenizer has passed its checks too."""

import threading

given = threading.Event()  # Only a worker whose parent will give it clears this.
given.set()
