"""The evidence that an answer crashes workers. `scheduling/quarantine.py` weighs it."""

from dataclasses import dataclass

QUARANTINE_TOKENS = 16  # A suspect that generates this many more tokens is cleared.


@dataclass(slots=True)
class Suspicion:
    crashes: int = 0  # Of the workers that held it.
    crashes_alone: int = 0  # Those in which it was the only answer running.
    tokens_at_crash: int = -1  # How many it had generated at the last crash.
    prompt_steps: int = 0  # How many steps its worker has spent on its prompt.
    prompt_steps_at_crash: int = 0
    prefill_clearings: int = 0  # How often it was cleared because two crashes hit its prompt at different places.
    group: int = 0  # The suspects of one group are quarantined together. It is 0 until the answer is a suspect.
    is_alone: bool = False  # Its group has no other member.
    is_quarantined: bool = False  # Its worker has confirmed that only its group is running.
