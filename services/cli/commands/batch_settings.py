"""The flags that `run-batch` has beyond those of `serve`."""

from dataclasses import dataclass

from ...common.settings.fields import setting
from ...common.units import parse_count


@dataclass(frozen=True)
class BatchSettings:
    input_file: str | None = setting(
        None, "The requests, as JSON Lines: a file, a pipe, or an http(s) URL to download. Required.", short="-i"
    )
    output_file: str | None = setting(
        None, "Where the results go: a file, a pipe, or an http(s) URL that takes a PUT. Required.", short="-o"
    )
    output_tmp_dir: str | None = setting(
        None,
        "The folder for a copy of an input that is a pipe or a URL, and for the results until they are uploaded to a "
        "URL. Default: ~/.cache/tokenyard/batches.",
    )
    max_inflight: int | None = setting(
        None,
        "The maximum number of requests that are under way at once. Default: twice --max-num-seqs for each replica.",
        parse_count,
    )
    enable_metrics: bool = setting(
        False, "Serve Prometheus metrics at /metrics on --host and --port. Without it, those two flags have no effect."
    )
