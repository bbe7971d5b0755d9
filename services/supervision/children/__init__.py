"""Child processes: starting one, telling whether it hangs, explaining why it ended, and when to restart it."""
