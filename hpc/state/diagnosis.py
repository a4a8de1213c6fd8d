"""Diagnosing a failed program from its output: the cause, a fix, and whether to restart."""

import re
import signal
from dataclasses import dataclass
from typing import Literal

from hpc.errors import BAD_INPUT, FAILED
from hpc.storage.runfolder import Failure

Kind = Literal["repeats", "machine", "shared", "echo", "startup"]
"""The kinds of failure. `repeats` would happen again, so the run is not restarted. `machine` is the
fault of one node, and `shared` that of the network or the storage. `echo` is the error that a rank
gets because another rank has died. `startup` counts as a mistake in the set-up, unless the run has
trained before."""

MORE_MEMORY = "Raise cluster.mem_gb, or cluster.cpus_per_task where memory comes with the CPUs."

KNOWN: list[tuple[str, Kind, str]] = [
    (r"never arrived|could not reach rank 0|rank 0 did not start|no GPU is usable", "startup", ""),
    (r"CUDA out of memory|can't allocate memory|\bMemoryError|CUDA_ERROR_OUT_OF_MEMORY"
     r"|(CUDA error|Cuda failure).*out of memory|Can't allocate \d+ bytes on device"
     r"|Failed to CUDA [cm]alloc", "repeats", "Use more GPUs, or set train.chunk_size."),
    (r"shared memory segment", "repeats", "/dev/shm is full, or too small for NCCL."),
    (r"any NET plugin", "repeats", "NCCL_NET names a plug-in that can't be loaded here."),
    (r"No space left on device|Disk quota exceeded", "shared", "Free some space."),
    (r"uncorrectable ECC|fallen off the bus|uncorrectable NVLink|unspecified launch failure"
     r"|busy or unavailable|CUDA (error: )?unknown error", "machine",
     "The GPU is faulty. Tell the admins."),
    (r"launch timed out", "repeats", "A display limits this GPU's kernels. Use another GPU."),
    (r"no kernel image is available", "repeats",
     "The image has no kernels for this GPU. Build one with `python -m hpc image OUT.sif`, and "
     "--cuda 13 for Blackwell or --cuda 12 for V100 and older."),
    (r"driver.*(too old|insufficient)", "repeats",
     "CUDA 13 needs driver 580. From 525 on, use: python -m hpc image OUT.sif --cuda 12"),
    (r"invalid device ordinal|Duplicate GPU detected|Multiple Ranks are using the same GPU",
     "repeats", "Ask for GPUs with --gpus-per-node, and start one task for each."),
    (r"ibv_reg_mr|ibv_create_(qp|cq)", "repeats", "Run `ulimit -l unlimited` before you submit."),
    (r"no socket interface found|Unable to find address for", "repeats",
     "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names no interface of this node."),
    (r"connectFullMesh failed.*remote=\[127\.", "repeats",
     "A rank gave the others a loopback address. Unset GLOO_SOCKET_IFNAME, or correct it."),
    (r"op\.preamble\.length|Detected mismatch between collectives", "repeats",
     "The ranks called different collectives. Each must call the same ones in the same order."),
    (r"does not have a deterministic implementation", "repeats",
     "This model can't train on a GPU with train.deterministic=true."),
    (r"Too many open files", "repeats", "Raise `ulimit -n` in cluster.setup."),
    (r"nvImageCodec|nvjpeg.*(error|fail)|Failed to decode", "repeats",
     "DALI could not decode an image that PIL can. Try data.backend=opencv."),
    (r"renders views ended with SIG", "machine", ""),
    (r"FATAL:.*(loop device|Transport endpoint)", "machine", "The image could not be mounted."),
    (r"FATAL:.*not in an allowed", "repeats",
     "This site runs images only from certain folders. Copy the image to one of them."),
    (r"version .GLIBC_[\d.]+. not found", "repeats",
     "A library of the host needs a newer system in the image. See --base in `hpc image --help`."),
    (r"^FATAL: |^Error: (statfs|OCI runtime|runc|crun)|^enroot-\w+: "
     r"|^\[ERROR\] (Failed to mount|Invalid argument|Command not found)", "repeats",
     "Check container.image and container.binds."),
    (r"Stale file handle|Input/output error|Transport endpoint is not connected"
     r"|transport endpoint shutdown|Remote I/O error|Read-only file system"
     r"|the storage failed", "shared", "The storage failed."),
    (r"Connection (reset|closed) by (remote )?peer|remote process exited|ncclRemoteError"
     r"|Broken pipe|DistNetworkError|DistStoreError|Watchdog caught collective"
     r"|Timed out waiting \d+ms|Gloo connectFullMesh failed", "echo",
     "It lost the other ranks' connections."),
    (r"ncclSystemError|Got completion .* with (error|status)|No route to host|Connection timed out"
     r"|Network is unreachable", "shared", "The network failed."),
]  # fmt: skip
"""Each entry has a pattern to find in the output, its kind, and the fix. The first match is used.
"""


@dataclass(frozen=True)
class Cause:
    text: str
    kind: Kind = "repeats"
    exit_status: int = FAILED

    def failure(self, rank: int, host: str, *, trained_before: bool) -> Failure:
        return Failure(
            cause=self.text,
            rank=rank,
            host=host,
            transient=trained_before if self.kind == "startup" else self.kind != "repeats",
            blames_host=self.kind == "machine",
            echo=self.kind == "echo",
            exit_status=self.exit_status,
        )


def own_error(output: str) -> str | None:
    """Return the last "error:" message that one of our commands printed."""
    errors = re.findall(r"(?m)^error: (.*(?:\n {7}.*)*)", output)
    return re.sub(r"\n {7}", "\n", errors[-1]) if errors else None


def kind_of(message: str) -> Kind:
    return next((kind for pattern, kind, _ in KNOWN if re.search(pattern, message)), "repeats")


def diagnose(output: str, returncode: int, *, out_of_memory: bool = False) -> Cause:
    # Apptainer reports a signal as a shell does, and Python as a negative number.
    number = -returncode if returncode < 0 else returncode - 128
    killer = next((each for each in signal.Signals if each == number), None)
    if killer == signal.SIGKILL and out_of_memory:
        return Cause(f"the kernel killed it because memory ran out.\n{MORE_MEMORY}")
    if killer and killer not in (signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGFPE):
        return Cause(f"it was killed by {killer.name}.", "machine")

    if message := own_error("\n".join(output.splitlines()[-20:])):
        return Cause(message, kind_of(message), BAD_INPUT if returncode == BAD_INPUT else FAILED)
    # The program survived whatever it printed before its last traceback, so only that is searched.
    # Indented lines are source code, and are skipped.
    last_part = output.rpartition("Traceback (most recent call last)")[2]
    lines = re.sub(r"(?m)^\[rank\d+\]: ?", "", last_part).splitlines()[-200:]
    lines = [line for line in lines if line.strip() and not line.startswith("    ")]
    for pattern, kind, fix in KNOWN:
        if line := next((line for line in lines if re.search(pattern, line)), None):
            return Cause(f"{line.strip()[:300]}\n{fix}".strip(), kind)
    if nccl := re.search(r"Last error:\n(.+)", "\n".join(lines)):
        return Cause(f"NCCL failed: {nccl[1][:300]}\nSee nccl-*.log in the attempt's logs.")
    if killer:
        return Cause(f"it crashed with {killer.name}.", "machine")
    raised = [
        n for n, line in enumerate(lines) if re.match(r"[\w.]+(Error|Exception|Quit)\b", line)
    ]
    if raised:  # DALI's messages start with a heading, and go on in the next lines.
        heading = lines[raised[-1]].endswith(":")
        return Cause(" ".join(lines[raised[-1] :][: 4 if heading else 1])[:300])
    said = f" Its last line: {lines[-1].strip()[:300]}" if lines else ""
    return Cause(f"it exited with status {returncode}.{said}")
