"""Reading torch's record of collectives, to tell the watchdog what a rank waits for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def read() -> dict[str, Any]:
    """Return the record, and the oldest collective in it that has not ended."""
    c10d = torch._C._distributed_c10d
    dumps = [c10d._dump_fr_trace_json]  # type: ignore[attr-defined]
    if torch.cuda.is_initialized():
        dumps.append(c10d._dump_nccl_trace_json)  # type: ignore[attr-defined]
    entries = [entry for dump in dumps for entry in json.loads(dump()).get("entries", [])]
    return {"recorder": entries, "waiting_in": _oldest_unfinished(entries)}


def _oldest_unfinished(entries: Sequence[Mapping[str, Any]]) -> str | None:
    unfinished = [e for e in entries if not e["retired"] and e["state"] != "completed"]
    if not unfinished:
        return None
    entry = min(unfinished, key=lambda each: each["time_created_ns"])
    name, group = entry["profiling_name"], entry["process_group"][1]
    return f"{name} number {entry['collective_seq_id']} of {group} on {entry['input_sizes']}"
