"""What `tokenyard check` prints: the plan, then what is wrong."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ...common.errors import Diagnosis, Problems, describe_problem, printable
from ...common.settings.parallel import ParallelSettings
from ...common.units import format_bytes

if TYPE_CHECKING:
    from ...worker.startup.preflight import Findings

Json = dict[str, Any]
_SIZES = {"weights": "weight_bytes", "KV cache": "kv_cache_bytes", "other": "other_bytes", "total": "total_bytes"}


def print_report(
    model: str, found: "Findings", parallel: ParallelSettings, problems: Problems, notices: list[str], as_json: bool
) -> None:
    said = (*notices, found.described and found.described.notice, found.estimate and found.estimate.notice)
    _print(_plan(model, found, parallel), problems, [each for each in said if each], as_json)


def report_only(diagnosis: Diagnosis, as_json: bool) -> NoReturn:
    (problems := Problems()).add(diagnosis)
    _print(None, problems, [], as_json)
    sys.exit(1)


def _print(plan: Json | None, problems: Problems, notices: Sequence[str], as_json: bool) -> None:
    if as_json:
        listed = {
            name: [
                {"error": each.error, "where": each.where, "because": each.because, "fix": each.fix} for each in kind
            ]
            for name, kind in (("problems", problems.errors), ("warnings", problems.warnings))
        }
        return print(json.dumps({"ok": not problems.errors, "plan": plan, **listed, "notices": notices}, indent=2))
    lines = [*(_describe(plan) if plan else ()), *notices]
    lines += [line for each in problems.warnings for line in describe_problem(each, "warning")]
    lines += [line for each in problems.errors for line in describe_problem(each)]
    lines += ["No problem was found."] * (not problems.errors)
    print("\n".join(map(printable, lines)))


def _plan(model: str, found: "Findings", parallel: ParallelSettings) -> Json | None:
    described, load_plan, hardware, estimate = found.described, found.load_plan, found.hardware, found.estimate
    if not (described and load_plan and hardware and estimate):
        return None
    ranks = [
        {
            "rank": rank,
            "first_layer": each.layers.start,
            "layers": len(each.layers),
            "weight_bytes": each.weight_bytes,
            "kv_cache_bytes": each.cache_bytes,
            "other_bytes": each.other_bytes,
            "total_bytes": each.weight_bytes + each.cache_bytes + each.other_bytes,
            "available_bytes": each.memory.available,
        }
        for rank, each in enumerate(estimate.ranks)
    ]
    return {
        "model": model,
        "architecture": described.model.name,
        "weight_types": load_plan.types,
        "device": "gpu" if hardware.on_gpu else "cpu",
        "hardware": hardware.label,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "data_parallel_size": parallel.data_parallel_size,
        "ranks": ranks,
        "max_model_len": estimate.length,
        "kv_cache_tokens": estimate.cache_tokens,
        "full_length_sequences": min(estimate.sequences, estimate.cache_tokens // estimate.length),
        "max_num_seqs": estimate.sequences,
        "state_bytes": estimate.state_bytes,
        "host_tier_bytes": estimate.host_tier_bytes,
        "host_tier_tokens": estimate.host_tier_tokens,
    }


def _describe(plan: Json) -> Iterator[str]:
    layout = " ".join(f"-{kind[0]}p {plan[f'{kind}_parallel_size']}" for kind in ("tensor", "pipeline", "data"))
    yield f"{plan['model']}: {plan['architecture']} in {plan['weight_types']}, with {layout}, on {plan['hardware']}"
    rows = [["rank", "layers", *_SIZES, "of"]]
    for each in plan["ranks"]:
        layers = f"{each['first_layer']}-{each['first_layer'] + each['layers'] - 1}"
        rows.append(
            [str(each["rank"]), layers, *(format_bytes(each[key]) for key in (*_SIZES.values(), "available_bytes"))]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    if not any(each["kv_cache_bytes"] for each in plan["ranks"]):
        yield f"The longest input is {plan['max_model_len']:,} tokens. This model needs no KV cache."
        return
    count, most = plan["full_length_sequences"], plan["max_num_seqs"]
    yield (
        f"The longest context is {plan['max_model_len']:,} tokens. The KV cache holds {plan['kv_cache_tokens']:,}: "
        f"{count:,} sequence{'s' * (count != 1)} of that length"
        + f", or up to {most:,} shorter ones" * (count < most)
        + "."
    )
    if plan["state_bytes"]:
        yield f"That counts each sequence's recurrent state, which takes {format_bytes(plan['state_bytes'])} of it."
    if plan["host_tier_bytes"]:
        yield f"A host tier of {format_bytes(plan['host_tier_bytes'])} keeps {plan['host_tier_tokens']:,} more tokens."
